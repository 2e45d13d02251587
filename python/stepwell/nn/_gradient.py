"""The `.grad` of a handle: a tensor of one element that stands for the gradient of all its rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._process_groups import has_several_ranks
from stepwell._table_sets import TableSets
from stepwell.nn import _stand_in
from stepwell.nn._records import Record

_ADVICE = (
    "You can take its 2-norm, ask whether it is finite, copy it, scale it by a number, or zero it. "
    "For anything else, register a hook on the module's output"
)


@functools.cache
def _memory(device: torch.device) -> Tensor:
    """NaN, so that native code which reads it directly finds nothing plausible."""
    with torch.inference_mode(False):
        return torch.full((1,), math.nan, dtype=torch.float32, device=device)


class RowGradient(Tensor):
    """Holds the gradients of a module's passes. It is float32, as they are."""

    table_sets: TableSets
    records: list[Record]  # The link has the same list.

    @staticmethod
    def of(table_sets: TableSets, records: list[Record], device: torch.device) -> RowGradient:
        gradient: RowGradient = _memory(device).as_subclass(RowGradient)
        gradient.table_sets, gradient.records = table_sets, records
        return gradient

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the gradient of a table's rows, from {len(self.records)} passes>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _stand_in.name_of(func)
        if name in _OF_LISTS:
            return _OF_LISTS[name](func, *args, **kwargs)
        if name == "mul" and len(args) == 2 and not isinstance(args[0], RowGradient):
            args = args[::-1]
        own = args[0] if args and isinstance(args[0], RowGradient) else None
        if name in _stand_in.SAME_TENSOR or name == "clone":
            with _torch_private.without_torch_function():
                result = func(*args, **kwargs)
                if own is None:  # As in x.to(gradient).
                    return result
                is_alias = result.data_ptr() == own.data_ptr()
            return own if is_alias else _copy(own, result)
        if own is not None and name in _OF_ONE and kwargs.get("out") is None:
            return _OF_ONE[name](*args, **kwargs)
        return _stand_in.describe(func, args, kwargs, _refusal)

    def _squared_norm(self, *, exact: bool) -> float:
        """Unless `exact`, it may be 0 in place of any finite number."""
        divided = self.table_sets.divide([record.read() for record in self.records])
        trained = (own for table_set, own in divided if own and not table_set._is_read_only)
        return sum(_native.squared_norm(own, exact) for own in trained)

    def _is_finite(self) -> bool:
        """For a sharded table, on all ranks."""
        first = self.table_sets.all[0]
        if has_several_ranks() and not hasattr(first, "_holds_on_all_ranks"):
            raise RuntimeError(
                "GradScaler would skip other steps on each rank, as each has its own gradient for "
                "this table; use the optimizer's loss_scale"
            )
        is_finite = math.isfinite(self._squared_norm(exact=False))
        return bool(getattr(first, "_holds_on_all_ranks", bool)(is_finite))


def _refusal(name: str) -> RuntimeError:
    return RuntimeError(f"{name} cannot reach the gradient of a table's rows. {_ADVICE}")


def _number(value: Any) -> float:
    if isinstance(value, Tensor) and (value.numel() != 1 or isinstance(value, RowGradient)):
        raise _refusal("a product with a tensor")
    return float(value)


def _squares(gradient: RowGradient) -> float:
    if has_several_ranks():
        raise RuntimeError(
            "the norm of a table's gradient differs from rank to rank until the step; pass "
            "max_grad_norm to the optimizer, and log its grad_norm"
        )
    return gradient._squared_norm(exact=True)


def _refuse_derivative(_: Tensor) -> None:
    raise _refusal("a derivative under create_graph=True")


def _result(gradient: RowGradient, value: float, dtype: torch.dtype | None = None) -> Tensor:
    """A number that depends on the gradient, as a tensor that cannot pass for a constant."""
    result = torch.tensor(value, dtype=torch.float64, device=gradient.device)
    result = result.to(dtype or gradient.dtype)
    if torch.is_grad_enabled() and any(record.has_graph for record in gradient.records):
        result.requires_grad_().register_hook(_refuse_derivative)
    return result


def _norm(
    gradient: RowGradient, order: Any = None, dim: Any = None, keepdim: bool = False, **options: Any
) -> Tensor:
    order = options.get("ord", options.get("p", order))
    if order not in (None, 2, "fro"):
        raise _refusal(f"a norm of order {order}")
    norm = _result(gradient, math.sqrt(_squares(gradient)), options.get("dtype"))
    return norm[None] if keepdim else norm


class _Squares(Tensor):
    """The squares of a gradient. They can only be summed."""

    gradient: RowGradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _stand_in.name_of(func) == "sum" and len(args) == 1 and not kwargs:
            return _result(args[0].gradient, _squares(args[0].gradient))
        return _stand_in.describe(func, args, kwargs or {}, _refusal)


def _power(gradient: RowGradient, exponent: Any = 2) -> Tensor:
    if _number(exponent) != 2:
        raise _refusal(f"a power of {exponent}")
    squares: _Squares = _memory(gradient.device).as_subclass(_Squares)
    squares.gradient = _copy(gradient)
    return squares


def _asking(question: Callable[[float], bool]) -> Callable[[RowGradient], Tensor]:
    """The answer is one element, for `all()` or `any()`. A NaN hides an infinity."""
    return lambda gradient: torch.tensor([question(_squares(gradient))], device=gradient.device)


def _copy(gradient: RowGradient, memory: Tensor | None = None) -> RowGradient:
    """Records never change, so the copy shares them."""
    with _torch_private.without_torch_function():
        memory = gradient.clone() if memory is None else memory
        copy: RowGradient = memory.as_subclass(RowGradient)
    copy.table_sets, copy.records = gradient.table_sets, list(gradient.records)
    return copy


def _times(gradient: RowGradient, other: Any) -> Tensor:
    return _power(gradient) if other is gradient else _scale(_copy(gradient), other)


def _scale(gradient: RowGradient, other: Any) -> RowGradient:
    if (factor := _number(other)) != 1:
        gradient.records[:] = [record.scaled(factor) for record in gradient.records]
    return gradient


def _dividing(multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda gradient, other: multiply(gradient, 1 / n if (n := _number(other)) else math.inf)


def _zero(gradient: RowGradient, value: Any = 0) -> RowGradient:
    if _number(value) != 0:
        raise _refusal("fill_")
    gradient.records.clear()
    return gradient


def _assign(gradient: RowGradient, other: Tensor) -> None:
    if not isinstance(other, RowGradient) or other.table_sets is not gradient.table_sets:
        raise _refusal("an assignment to .data")
    gradient.records[:] = other.records


_OF_ONE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), _norm),
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), _times),
    **dict.fromkeys(("mul_", "__imul__"), _scale),
    **dict.fromkeys(("div", "__truediv__"), _dividing(_times)),
    **dict.fromkeys(("div_", "__idiv__", "__itruediv__"), _dividing(_scale)),
    **dict.fromkeys(("detach_", "requires_grad_"), lambda gradient, *_, **__: gradient),
    **dict.fromkeys(("pow", "__pow__", "square"), _power),
    **dict.fromkeys(("zero_", "fill_"), _zero),
    **{name: _asking(getattr(math, name)) for name in ("isfinite", "isnan", "isinf")},
    "__deepcopy__": lambda gradient, _: _copy(gradient),
    "data=": _assign,
}


def _for_each(func: Any, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    """For the `torch._foreach_` functions whose further arguments hold for every tensor."""
    name = func.__name__.removeprefix("_foreach_")
    if args and isinstance(args[0], list | tuple):
        raise _refusal(f"{func.__name__} of two lists")
    results = [
        [_OF_ONE[name](each, *args, **kwargs)]
        if isinstance(each, RowGradient)
        else func([each], *args, **kwargs)
        for each in tensors
    ]
    return tensors if name.endswith("_") else tuple(result[0] for result in results)


def _unscale(func: Any, tensors: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    if inverse.is_cpu:  # GradScaler has only queued the copy of its scale to the host.
        _torch_private.wait_for_gpus()
    if dense := [each for each in tensors if not isinstance(each, RowGradient)]:
        func(dense, found_inf, inverse)
    for each in tensors:
        if isinstance(each, RowGradient) and not _scale(each, inverse)._is_finite():
            found_inf.fill_(1)


_OF_LISTS: dict[str, Callable[..., Any]] = {
    **{f"_foreach_{name}": _for_each for name in ("norm", "mul_", "div_", "zero_")},
    _torch_private.GRAD_SCALERS_CHECK: _unscale,
}
