"""The part of an operator's call that needs the arrays' own libraries."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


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


def call_operator(operator: Callable[..., tuple[Any, ...]], arguments: dict[str, Any]) -> None:
    """Calls it with the arguments of its namesake in ops.py."""
    paddle = sys.modules.get("paddle")
    params = operator(arguments, as_gradient if paddle else None)
    # Lets autograd notice a backward pass through weights that have since been updated.
    if not (tensors := [p for p in params if type(p) is not np.ndarray]):
        return
    if torch := sys.modules.get("torch"):
        torch.autograd.graph.increment_version([p for p in tensors if isinstance(p, torch.Tensor)])
    for param in tensors:
        if paddle and isinstance(param, paddle.Tensor):
            param._bump_inplace_version()
