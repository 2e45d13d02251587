"""PyTorch tensors that are not plain: DTensors, the handles of tables, and those without memory.

The library reads and writes a tensor's memory directly, so it takes only plain tensors, whose
values are what lies there.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._table_arguments import lacks_storage

# The attribute that makes a parameter the handle of a table. bindings/torch/reader.cpp uses it.
LINK = "_stepwell_link"
_ORDINARY = (Tensor, torch.nn.Parameter)  # Handles and DTensors have classes of their own.


def is_dtensor(tensor: object) -> bool:
    return type(tensor) not in _ORDINARY and hasattr(type(tensor), "placements")


def any_is_dtensor(tensors: Iterable[object]) -> bool:
    kinds = set(map(type, tensors)).difference(_ORDINARY)
    return bool(kinds) and any(hasattr(kind, "placements") for kind in kinds)


def plain(handle: Tensor) -> Tensor:
    """The memory of a table's handle, as a tensor that refuses nothing."""
    with _torch_private.without_torch_function():
        return handle.detach()


def local(tensor: Any) -> Tensor:
    """This rank's elements, in the same memory."""
    if type(tensor) in _ORDINARY:
        return tensor  # type: ignore[no-any-return]
    if hasattr(tensor, LINK):
        return plain(tensor)
    result: Tensor = _torch_private.local_part(tensor) if is_dtensor(tensor) else tensor
    return result


def placed_like(tensor: Any, param: Any) -> Tensor:
    """A gradient or some state, spread over the ranks as its parameter is."""
    if is_dtensor(tensor) != is_dtensor(param):
        raise ValueError("a parameter, its gradient and its state must all be DTensors, or none")
    if is_dtensor(param) and (
        tensor.placements != param.placements or tensor.device_mesh != param.device_mesh
    ):
        tensor = tensor.redistribute(param.device_mesh, param.placements)
    result: Tensor = tensor
    return result


def own_part(whole: Tensor, param: Any) -> Tensor:
    """A DTensor like `param`, with this rank's elements of `whole`. It sends no message."""
    spread = sys.modules["torch.distributed.tensor"].distribute_tensor
    part: Tensor = spread(whole.detach(), param.device_mesh, param.placements, src_data_rank=None)
    return part


def _stored_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The strided tensors that hold its data."""
    if tensor.is_sparse:
        return _torch_private.sparse_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.values(), tensor.crow_indices(), tensor.col_indices()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.values(), tensor.ccol_indices(), tensor.row_indices()
    return (tensor,) if tensor.layout == torch.strided else ()


def why_unreadable(tensor: Tensor) -> str | None:
    """Says why PyTorch itself could not give the tensor's values, as in "is a meta tensor"."""
    if _torch_private.is_wrapper(tensor):
        kind = type(tensor).__name__
        kind = "fake or traced tensor" if kind in ("Tensor", "Parameter") else kind
        return f"has no memory of its own: it is a {kind}"
    if tensor.is_meta:
        return "is a meta tensor, which has no values"
    if tensor.is_nested or tensor.is_quantized:
        return f"is a {'nested' if tensor.is_nested else 'quantized'} tensor"
    if any(map(lacks_storage, _stored_parts(tensor))):
        return "has had its storage freed or shrunk"
    return None


def readable(name: str, tensor: Tensor) -> Tensor:
    """The tensor itself, or a copy with memory and no lazy sign. It may still be sparse.

    Raises a ValueError that starts with `name` if there can be none.
    """
    if _native.is_plain_tensor(tensor):
        return tensor
    tensor = _torch_private.materialized(tensor)
    if reason := why_unreadable(tensor):
        raise ValueError(f"{name} {reason}")
    return tensor.resolve_conj().resolve_neg()
