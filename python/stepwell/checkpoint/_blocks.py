"""A rank's block of a tensor, whatever its device and layout, as the bytes that C++ handles."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell import _native, _torch_private
from stepwell._tensors import is_dtensor, local, readable
from stepwell.optim._checkpoint import Deferred

_BUFFER_BYTES = 2**20

# The offset and the shape of a rank's elements.
Block = tuple[tuple[int, ...], tuple[int, ...]]
Bytes = NDArray[np.uint8]


def name_of_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _block_of(tensor: Tensor) -> Block:
    if not is_dtensor(tensor) or local(tensor).numel() == 0:
        return (0,) * local(tensor).dim(), tuple(local(tensor).shape)
    return _torch_private.offset_of_local_part(tensor), tuple(local(tensor).shape)


def _bytes_of(contiguous: Tensor) -> Bytes:
    # Not view(-1), which may keep the odd stride of a dimension of size 1.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8).numpy()


def _slices(tensor: Tensor) -> Iterator[Tensor]:
    """Views that fit the buffer, in row-major order."""
    if tensor.nbytes <= _BUFFER_BYTES:
        yield tensor
    elif len(tensor) == 1:
        yield from _slices(tensor[0])
    else:
        for part in tensor.split(max(1, _BUFFER_BYTES * len(tensor) // tensor.nbytes)):
            yield from _slices(part)


def _chunks(tensor: Tensor) -> Iterator[Bytes]:
    """Its bytes in row-major order. One that is strided or on a GPU goes through a buffer."""
    if tensor.is_cpu and tensor.is_contiguous() and _native.is_plain_tensor(tensor):
        yield _bytes_of(tensor)
        return
    size = min(tensor.numel(), _BUFFER_BYTES // tensor.element_size())
    buffer = torch.empty(size, dtype=tensor.dtype, device="cpu")
    for part in _slices(tensor):
        yield _bytes_of(buffer[: part.numel()].view(part.shape).copy_(readable("a tensor", part)))


def add_tensor(contents: _native.CheckpointContents, label: str, tensor: Deferred) -> None:
    """The tensor is made when it is written. It has the shape and the ranks of its `like`."""
    like, dtype = tensor.like, tensor.dtype
    name = f"checkpoint.save: {label}"
    if torch.nn.parameter.is_lazy(like):
        raise ValueError(f"{name} has no values until its lazy module has been called")
    if any(placement.is_partial() for placement in getattr(like, "placements", ())):
        raise ValueError(f"{name} is a DTensor that is still to be reduced; redistribute it first")
    if readable(name, local(like)).layout != torch.strided:
        raise ValueError(f"{name} must be dense or in sparse COO form, got {like.layout}")
    mesh = getattr(like, "device_mesh", None)
    ranks = [] if mesh is None else mesh.mesh.flatten().tolist()
    form = name_of_dtype(dtype), dtype.itemsize, like.shape, _block_of(like)
    contents.add_tensor(label, *form, ranks, lambda: _chunks(local(tensor.make()).detach()))


def read_tensor(
    read: Callable[[Block, Bytes], None], shape: list[int], dtype: torch.dtype, like: Tensor | None
) -> Tensor:
    """A new tensor. If `like` has its shape, it is laid out and spread over the ranks like that."""
    empty = functools.partial(torch.empty, dtype=dtype, device="cpu")
    if like is None or list(like.shape) != shape or like.layout != torch.strided:
        result = empty(shape)
    else:
        result = torch.empty_like(like, dtype=dtype, device=None if is_dtensor(like) else "cpu")
    own = local(result)
    buffer = own if own.is_cpu and own.is_contiguous() else empty(own.shape)
    read(_block_of(result), _bytes_of(buffer))
    if buffer is not own:
        own.copy_(buffer)
    return result
