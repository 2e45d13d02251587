"""Checks a forward pass's tensors, and converts them to the NumPy arrays that a table reads."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from stepwell import _native, _torch_private
from stepwell._rows import Floats, Keys
from stepwell._table_arguments import as_keys
from stepwell._tensors import readable

# The checks of shapes serve both live modules, which have arrays by then, and frozen ones.
Shaped = Tensor | Keys | Floats


def refuse_tracing() -> None:
    """Raises under a tool that records operators. It would not see the table being read."""
    tool = _torch_private.active_transform()
    if tool is None and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        tool = "CUDA graph capture"
    if tool is not None:
        raise RuntimeError(
            f"a stepwell.nn table cannot be read under {tool}: its rows are not a tensor, so the "
            "result would not depend on the ids. Call the module outside, and pass its output in"
        )


def dense(name: str, tensor: Tensor) -> Tensor:
    """Returns a tensor with the same values that is safe to read, or raises and names `name`."""
    tensor = readable(name, tensor)
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    return tensor


def kind_of(given: object) -> str:
    """For an error: a tensor's dtype, or the class of anything else."""
    return str(given.dtype) if isinstance(given, Tensor) else type(given).__name__


def parts_of_feature(name: str, given: Any) -> tuple[Any, Any, Any]:
    """One feature's ids, lengths and weights, unchecked. Those that it lacks are None."""
    parts = (given, None) if isinstance(given, Tensor) else given
    if not isinstance(parts, tuple | list) or len(parts) not in (2, 3) or isinstance(parts[0], int):
        raise TypeError(
            f"{name} must be a tensor of ids, (values, lengths) or (values, lengths, weights), "
            f"got {type(given).__name__}"
        )
    return parts[0], parts[1], parts[2] if len(parts) == 3 else None


def check_feature(name: str, ids: Shaped, lengths: Shaped | None, weights: Shaped | None) -> None:
    """Refuses parts of a feature whose shapes do not fit together."""
    if lengths is not None and (ids.ndim != 1 or lengths.ndim != 1):
        raise ValueError(
            f"the values and lengths of {name} must be 1-D, got shapes {list(ids.shape)} "
            f"and {list(lengths.shape)}"
        )
    if ids.ndim not in (1, 2):
        raise ValueError(
            f"the ids of {name} must have shape [batch] or [batch, bag], got {list(ids.shape)}"
        )
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(
            f"the weights of {name} must have its ids' shape {list(ids.shape)}, got "
            f"{list(weights.shape)}"
        )


def check_bag_weights(weights: Shaped, ids: Shaped, mode: str) -> None:
    if mode != "sum" or weights.shape != ids.shape:
        raise ValueError(
            f"per_sample_weights needs mode 'sum' and the ids' shape {list(ids.shape)}, "
            f"got mode {mode!r} and shape {list(weights.shape)}"
        )


def check_columns(shape: Sequence[int], names: Collection[str]) -> None:
    """For a collection's input that is one tensor. It has all features, also with `only`."""
    if len(shape) not in (2, 3) or shape[1] != len(names):
        raise ValueError(
            f"ids must have shape [batch, {len(names)}] or [batch, {len(names)}, bag], with all "
            f"the features {list(names)}, got {list(shape)}; to pass fewer, use a dict and only="
        )


def to_integers(name: str, tensor: Any) -> Keys:
    """Converts ids or offsets. The array shares the tensor's memory where it can."""
    is_usual = type(tensor) is Tensor and tensor.dtype is torch.int64 and tensor.is_cpu
    if is_usual and _native.is_plain_tensor(tensor) and (array := tensor.numpy()).flags.carray:
        return array  # type: ignore[no-any-return]
    if not isinstance(tensor, Tensor) or tensor.is_floating_point() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must be a tensor of integers, got {kind_of(tensor)}")
    return as_keys(dense(name, tensor).cpu().numpy())


def as_plain_ids(ids: object) -> Tensor:
    return torch.from_numpy(to_integers("ids", ids))


def to_floats(name: str, tensor: Tensor) -> Floats:
    """Converts per-sample weights. The array shares the tensor's memory where it can."""
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        raise TypeError(f"{name} must be a tensor of real numbers, got {kind_of(tensor)}")
    return dense(name, tensor).detach().to("cpu", torch.float32).contiguous().numpy()


def has_tangent(tensor: Tensor) -> bool:
    """Whether forward-mode differentiation is following the tensor."""
    return forward_ad.unpack_dual(tensor).tangent is not None


def needs_derivative(tensor: Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or has_tangent(tensor)


def bag_lengths(ids: Keys, offsets: Tensor | None, include_last_offset: bool) -> Keys | None:
    """Returns the number of ids in each bag, or None if each line of `ids` is a bag."""
    if ids.ndim == 2 and offsets is None:
        return None
    starts = None if offsets is None else to_integers("offsets", offsets)
    if ids.ndim != 1 or starts is None or starts.ndim != 1:
        raise ValueError("ids must be 2-D, with no offsets, or 1-D, with 1-D offsets")
    bounds = starts if include_last_offset else np.concatenate([starts, [len(ids)]])
    lengths: Keys = bounds[1:] - bounds[:-1]
    if len(bounds) == 0 or bounds[0] != 0 or bounds[-1] != len(ids) or lengths.min(initial=0) < 0:
        raise ValueError(f"offsets must start at 0, never decrease, and cover the {len(ids)} ids")
    return lengths


def split_jagged(jagged: Any) -> dict[str, Any]:
    """Cuts a KeyedJaggedTensor into each feature's values, lengths and weights, as views."""
    names, lengths = list(jagged.keys()), jagged.lengths()
    is_ragged = hasattr(jagged, "variable_stride_per_key") and jagged.variable_stride_per_key()
    if not names or len(set(names)) < len(names) or is_ragged or lengths.numel() % len(names):
        raise ValueError(f"the features {names} must each occur once, and have one batch size")
    lengths = lengths.reshape(len(names), lengths.numel() // len(names))
    sizes = lengths.sum(1).tolist()
    parts = [jagged.values().split(sizes), lengths.unbind()]
    if (weights := jagged.weights_or_none()) is not None:
        parts.append(weights.split(sizes))
    return dict(zip(names, zip(*parts, strict=True), strict=True))
