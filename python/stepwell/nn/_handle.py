"""A table module's one parameter, by which an optimizer finds the tables.

Its one element means nothing. A tool that loops over `model.parameters()` and computes with it, or
writes it, would miss the rows, so that raises.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from stepwell import _torch_private
from stepwell._tensors import LINK, plain
from stepwell.nn import _optimizer_checks, _stand_in
from stepwell.nn._gradient import RowGradient
from stepwell.nn._link import Link

# A handle among the `inputs` of backward() gets its gradient as usual.
_HARMLESS = ("requires_grad_", "share_memory_", "backward", "__reduce_ex__")


def _refusal(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} was given the handle of a stepwell.nn table, and cannot reach its rows. Leave "
        "module.handle and its _extra_state out, and instead:\n"
        "  to set rows, use init= or table.assign(), and to read them, table.items()\n"
        "  to copy them, as for a target network, use the module's load_state_dict()\n"
        "  to average them, assign() the average of what items() and lookup() give\n"
        "  to train them, use stepwell.optim, whose weight_decay is a penalty\n"
        "  for other penalties, hooks and autograd.grad, use the module's output\n"
        "  under FSDP, pass what stepwell.distributed.shard(model) returns as ignored_params"
    )


class Detached(Tensor):
    """What `detach()`, `.data` or a conversion makes of a handle. It refuses the same."""

    _stepwell_link: Link

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<the handle of a stepwell.nn table>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _stand_in.name_of(func)
        own = args[0] if args else None
        if name == "data=":
            if getattr(args[1], LINK, None) is not getattr(own, LINK, None):
                raise _refusal("an assignment to .data")
        elif name in _stand_in.SAME_TENSOR and isinstance(own, Detached):
            with _torch_private.without_torch_function():
                result = func(*args, **kwargs)
                if result is not own:
                    result = result.as_subclass(Detached)
                    result._stepwell_link = own._stepwell_link
                return result
        elif name in _HARMLESS or name in _stand_in.SAME_TENSOR:  # The second as in x.to(handle).
            with _torch_private.without_torch_function():
                return func(*args, **kwargs)
        return _stand_in.describe(func, args, kwargs, _refusal)


_ARITHMETIC = re.compile(r"(_foreach_|__r?)?(add|sub|mul|div|truediv|lerp|stack|mean)(__|cmul)?")


class Saved(Tensor):
    """A handle's entry in `state_dict()`. It can be stored and moved, but not averaged or written,
    since a loop that did so to every entry would miss the rows."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _stand_in.name_of(func)
        is_only_read = name == "copy_" and not isinstance(args[0], Saved)
        if _ARITHMETIC.fullmatch(name) or (_stand_in.writes(name) and not is_only_read):
            raise _refusal(f"{name}, on an entry of state_dict(),")
        if name == "data":
            return args[0]
        with _torch_private.without_torch_function():
            if name in ("__reduce_ex__", "__deepcopy__"):
                args = args[0].detach(), *args[1:]
            return func(*args, **(kwargs or {}))


class Handle(Detached, Parameter):
    """`adopt` makes one. Its `.grad` is a `RowGradient`, which autograd itself never sees."""

    def __new__(cls, data: Tensor, requires_grad: bool = True, **_: Any) -> Any:
        """For tools that rebuild a parameter by its type. The module adopts the result."""
        return Parameter(plain(data), requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        return Parameter(plain(self).clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _torch_private.without_torch_function():
            return Parameter.__reduce_ex__(self, protocol)

    @property
    def grad(self) -> Tensor | None:
        return self._stepwell_link.gradient(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        link = self._stepwell_link
        if value is None or (
            isinstance(value, RowGradient) and value.table_sets is link.table_sets
        ):
            link.set_gradient(value)
        elif isinstance(value, RowGradient) or torch.count_nonzero(value):
            raise _refusal("an assignment to .grad")
        else:
            link.set_gradient(RowGradient.of(link.table_sets, [], self.device))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # PyTorch's other name for it.


def adopt(parameter: Tensor, link: Link) -> None:
    """Makes a parameter the link's handle. It stays the same object, which optimizers may hold."""
    setattr(parameter, LINK, link)
    parameter.__class__ = Handle
    _optimizer_checks.install()


@contextlib.contextmanager
def as_plain_parameter(module: torch.nn.Module, link: Link) -> Iterator[None]:
    """Lets PyTorch convert, load or replace the module's handle, and adopts what it leaves."""
    if isinstance(module.handle, Handle):
        module.handle.__class__ = Parameter  # type: ignore[assignment]
    try:
        yield
    finally:
        if isinstance(module.handle, Parameter):
            adopt(module.handle, link)
