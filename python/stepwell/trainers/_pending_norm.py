"""The result of a `clip_grad_norm_` whose work has been left to the next step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class PendingNorm(Tensor):
    """A tensor that stands for the norm, which the step supplies through `resolve`.

    Code that looks at it earlier, say to decide whether to step, must get the true value too. It
    then calls `clip_now`, at the cost of the pass over the gradients that was to be saved.
    """

    _clip_now: Callable[[], Tensor] | None
    _value: Tensor

    @classmethod
    def of(cls, clip_now: Callable[[], Tensor]) -> PendingNorm:
        norm = torch.full((), torch.nan, device="cpu").as_subclass(cls)
        norm._clip_now = clip_now
        return norm

    def resolve(self, value: Tensor) -> None:
        if self._clip_now is not None:
            self._value, self._clip_now = value, None

    def value(self) -> Tensor:
        if self._clip_now is not None:
            self.resolve(self._clip_now())
        return self._value

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = {name: _replaced(value) for name, value in (kwargs or {}).items()}
        return function(*_replaced(args), **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().__reduce_ex__(protocol)


def _replaced(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_replaced, value))
    return value.value() if isinstance(value, PendingNorm) else value
