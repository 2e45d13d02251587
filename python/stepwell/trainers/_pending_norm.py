"""The result of a `clip_grad_norm_` whose work has been left to the next step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from stepwell._torch_private import as_subclass


class PendingNorm(Tensor):
    """A tensor that stands for the norm, which the step supplies through `resolve`.

    Code that looks at it earlier, say to decide whether to step, must get the true value too. It
    then calls `measure` if there is one, and else `clip_now`, at the cost of the pass over the
    gradients that was to be saved.
    """

    _clip_now: Callable[[], Tensor] | None
    _measure: Callable[[], Tensor] | None
    _value: Tensor | None

    @classmethod
    def of(
        cls, clip_now: Callable[[], Tensor], measure: Callable[[], Tensor] | None = None
    ) -> PendingNorm:
        norm: PendingNorm = as_subclass(torch.full((), torch.nan, device="cpu"), cls)
        norm._clip_now, norm._measure, norm._value = clip_now, measure, None
        return norm

    def resolve(self, value: Tensor) -> None:
        self._value = value if self._value is None else self._value
        self._clip_now = self._measure = None

    def settle(self) -> None:
        """Clips now, unless that has been done."""
        if self._clip_now is not None:
            self.resolve(self._clip_now())

    def value(self) -> Tensor:
        if self._value is None and self._measure is not None:
            self._value = self._measure()
        elif self._value is None:
            self.settle()
        return cast(Tensor, self._value)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = {name: _replaced(value) for name, value in (kwargs or {}).items()}
        return function(*_replaced(args), **keywords)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For the few functions, such as `torch.tensor`, that do not ask the method above."""
        return cls.__torch_function__(function, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().__reduce_ex__(protocol)


def _replaced(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_replaced, value))
    return value.value() if isinstance(value, PendingNorm) else value
