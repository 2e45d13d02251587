"""Brings an operator's per-tensor arguments to one length, and calls it."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

_POWERS = ("beta1_pows", "beta2_pows")
_ONE_OR_EACH = ("lr", "l2", "coeff", "lr_ratio", "with_decay")  # One value may serve all tensors.
_OPTIONAL = ("master_params", "moments2_max")
_PER_TENSOR = ("grads", "velocities", "moments1", "moments2", *_POWERS, *_ONE_OR_EACH, *_OPTIONAL)
_OFF = {"skip_update": False, "max_grad_norm": 0}  # What the library takes for None.
# Where one of these is an array of one element, the library reads it itself, perhaps on a GPU.
_READ_IN_PLACE = ("lr", *_POWERS)


class RowSparse(NamedTuple):
    """A gradient that is `values[i]` in row `rows[i]` and zero elsewhere. Duplicates are summed."""

    rows: Any
    values: Any


def as_gradient(grad: Any) -> Any:
    """Paddle's own kind of sparse gradient as a RowSparse, and anything else as it is."""
    if not hasattr(grad, "is_selected_rows") or not grad.is_selected_rows():
        return grad
    values = grad._get_tensor_from_selected_rows()
    return RowSparse(sys.modules["paddle"].to_tensor(grad.rows(), "int64", values.place), values)


def _is_list(value: object) -> bool:
    if type(value) in (list, tuple, float, int, bool):  # The tests below are slow.
        return isinstance(value, (list, tuple))
    return isinstance(value, Iterable) and not (
        hasattr(value, "__dlpack__") or isinstance(value, (str, bytes, Mapping))
    )


def _listed(operation: str, name: str, value: Any) -> tuple[Any, ...]:
    if not _is_list(value) or hasattr(value, "rows"):
        raise TypeError(
            f"{operation}: {name} must be a list with an entry for each tensor, "
            f"got {type(value).__name__}"
        )
    return tuple(value)


def _spread(value: Any, count: int, *, keep_array: bool) -> tuple[Any, ...]:
    """A value for each of `count` tensors. A single one, alone or in a list, serves them all."""
    shape: Any = getattr(value, "shape", [])
    is_vector = len(shape) == 1 and (shape[0] != 1 or not keep_array)
    values = tuple(value) if is_vector or _is_list(value) else (value,)
    return values * count if len(values) == 1 else values


def _mark_changed(params: tuple[Any, ...]) -> None:
    """Lets autograd notice a backward pass through weights that have since been updated."""
    params = tuple(p for p in params if type(p) is not np.ndarray)
    if params and (torch := sys.modules.get("torch")):
        torch.autograd.graph.increment_version([p for p in params if isinstance(p, torch.Tensor)])
    if paddle := sys.modules.get("paddle"):
        for param in params:
            if isinstance(param, paddle.Tensor):
                param._bump_inplace_version()


def call_operator(operator: Callable[..., None], arguments: Mapping[str, Any]) -> None:
    """Calls it with the arguments of its namesake in ops.py."""
    operation, options = operator.__name__, dict(arguments)
    columns = {"params": _listed(operation, "params", options.pop("params"))}
    count = len(columns["params"])
    one_or_each = _ONE_OR_EACH + _POWERS * bool(options.get("use_global_beta_pow"))
    for name in (each for each in _PER_TENSOR if each in options):
        value = options.pop(name)
        if name in one_or_each:
            column = _spread(value, count, keep_array=name in _READ_IN_PLACE)
        elif name in _OPTIONAL and value is None:
            column = (None,) * count
        else:
            column = _listed(operation, name, value)
        if len(column) != count:
            raise ValueError(
                f"{operation}: {name} has {len(column)} entries, but params has {count}"
            )
        columns[name] = column
    if "paddle" in sys.modules:
        columns["grads"] = tuple(map(as_gradient, columns["grads"]))
    options |= {name: off for name, off in _OFF.items() if options[name] is None}
    operator(**columns, **options)
    _mark_changed(columns["params"])
