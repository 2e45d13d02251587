"""Writes a rank's tensors to a safetensors file through a small buffer, and reads any part back."""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell import _torch_private
from stepwell._tensors import is_dtensor, local, readable
from stepwell.checkpoint import _folder
from stepwell.checkpoint._manifest import Piece, SavedTensor, Span, refuse_as_damaged
from stepwell.checkpoint._values import DTYPES, name_of_dtype
from stepwell.optim._checkpoint import Widened

# Safetensors' names for PyTorch's types. It gets a tensor of any other type as bytes.
_STORED_AS = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
}


class Block(NamedTuple):
    """Which elements of a tensor one rank has."""

    dtype: str
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def _box_of(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offset and the shape of this rank's elements."""
    if not is_dtensor(tensor) or local(tensor).numel() == 0:
        return (0,) * local(tensor).dim(), tuple(local(tensor).shape)
    return _torch_private.offset_of_local_part(tensor), tuple(local(tensor).shape)


def block_of(label: str, value: Tensor | Widened) -> Block:
    """Raises if the tensor cannot be written."""
    tensor = value.like if isinstance(value, Widened) else value
    name = f"checkpoint.save: {label}"
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} has no values until its lazy module has been called")
    if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
        raise ValueError(f"{name} is a DTensor that is still to be reduced; redistribute it first")
    if readable(name, local(tensor)).layout != torch.strided:
        raise ValueError(f"{name} must be dense or in sparse COO form, got {tensor.layout}")
    return Block(name_of_dtype(value.dtype), tuple(tensor.shape), *_box_of(tensor))


def _bytes_of(contiguous: Tensor) -> memoryview:
    # Not view(-1), which may keep the odd stride of a dimension of size 1.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8).numpy().data


def _chunks(tensor: Tensor) -> Iterator[memoryview]:
    """Its bytes in row-major order. One that is strided or on a GPU is copied a chunk at a time."""
    if tensor.nbytes <= _folder.BUFFER_BYTES:
        yield _bytes_of(readable("a tensor", tensor).cpu().contiguous())
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        rows = max(1, _folder.BUFFER_BYTES * len(tensor) // tensor.nbytes)
        for first in range(0, len(tensor), rows):
            yield from _chunks(tensor[first : first + rows])


def checksum(value: Tensor | Widened, sink: Callable[[memoryview], object]) -> int:
    """The CRC-32 of this rank's elements, which also go to `sink`."""
    crc32 = 0
    for chunk in _chunks(local(value.make() if isinstance(value, Widened) else value).detach()):
        crc32 = zlib.crc32(chunk, crc32)
        sink(chunk)
    return crc32


def _header(blocks: Mapping[str, Block]) -> bytes:
    entries, start = {}, 0
    for label, block in blocks.items():
        as_bytes = () if block.dtype in _STORED_AS else (DTYPES[block.dtype].itemsize,)
        entries[label] = {
            "dtype": _STORED_AS.get(block.dtype, "U8"),
            "shape": block.shape + as_bytes,
            "data_offsets": (start, start + block.bytes),
        }
        start += block.bytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class Written(NamedTuple):
    header: Span
    pieces: dict[str, Piece]  # By label.


def write(
    path: Path,
    blocks: Mapping[str, Block],
    tensors: Mapping[str, Tensor | Widened],
    advance: Callable[[int], None],
) -> Written:
    """Writes those of `tensors` that have a block. The widest types come first, so all align."""
    blocks = dict(sorted(blocks.items(), key=lambda item: -DTYPES[item[1].dtype].itemsize))
    header, pieces = _header(blocks), {}
    with _folder.new_file(path) as file:
        start = file.write(header)
        for label, block in blocks.items():
            crc32 = checksum(tensors[label], lambda chunk: advance(file.write(chunk)))
            box = list(block.offset), list(block.shape)
            pieces[label] = Piece(path.name, start, block.bytes, crc32, *box)
            start += block.bytes
    return Written(Span(path.name, 0, len(header), zlib.crc32(header)), pieces)


def _common_elements(
    box: tuple[tuple[int, ...], tuple[int, ...]], piece: Piece
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """As an index into the box, and one into the piece. None if there are none."""
    in_box, in_piece = [], []
    for at, size, piece_at, piece_size in zip(*box, piece.offset, piece.shape, strict=True):
        first, end = max(at, piece_at), min(at + size, piece_at + piece_size)
        if first >= end:
            return None
        in_box.append(slice(first - at, end - at))
        in_piece.append(slice(first - piece_at, end - piece_at))
    return tuple(in_box), tuple(in_piece)


def _empty(shape: list[int], dtype: torch.dtype, like: Tensor | None) -> Tensor:
    if like is None or list(like.shape) != shape or like.layout != torch.strided:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.empty_like(like, dtype=dtype, device=None if is_dtensor(like) else "cpu")


def read(
    reader: _folder.Reader, saved: SavedTensor, like: Tensor | None, advance: Callable[[int], None]
) -> Tensor:
    """A new tensor. If `like` has its shape, it is laid out and spread over the ranks like that."""
    dtype = DTYPES.get(saved.dtype)
    if dtype is None or any(p.bytes != math.prod(p.shape) * dtype.itemsize for p in saved.pieces):
        refuse_as_damaged(reader.path, f"a tensor cannot have the type {saved.dtype!r}")
    result = _empty(saved.shape, dtype, like)
    own, box = local(result), _box_of(result)
    for piece in saved.pieces:
        if (common := _common_elements(box, piece)) is None:
            continue
        target = own[common[0]]
        if target.is_cpu and target.is_contiguous() and list(target.shape) == piece.shape:
            reader.read(piece, _bytes_of(target), advance)
        else:
            buffer = _empty(piece.shape, dtype, None)
            reader.read(piece, _bytes_of(buffer), advance)
            target.copy_(buffer[common[1]])
    return result
