"""Weights with gradients, in shapes that are drawn from a seed, and in every layout."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.limit import Traffic
from stepwell import _native
from stepwell._timing import Step

Shape = tuple[int, ...]


def _mlp(chance: random.Random) -> list[Shape]:
    widths = [chance.randint(64, 768) for _ in range(chance.randint(4, 6))]
    return [s for a, b in itertools.pairwise(widths) for s in ((b, a), (b,))]


def _lora(chance: random.Random) -> list[Shape]:
    rank, width = chance.choice((4, 8, 16)), 64 * chance.randint(8, 16)
    return [(rank, width), (width, rank)] * 100


def _small(chance: random.Random, count: int) -> list[Shape]:
    return [(chance.randint(4, 64), chance.randint(4, 64)) for _ in range(count)]


def _large(chance: random.Random) -> list[Shape]:
    """One has rows of a power of two, which all fall into the same sets of the cache."""
    return [(chance.randint(1500, 2500), width) for width in (2048, chance.randint(1500, 2500))]


WORKLOADS: dict[str, Callable[[random.Random], list[Shape]]] = {
    "one small tensor": lambda chance: _small(chance, 1),
    "MLP": _mlp,
    "LoRA": _lora,
    "many groups": lambda chance: _small(chance, chance.randint(200, 300)),
    "large": _large,
}
EMBEDDING = "1M rows"  # A workload for sparse gradients alone.
_ROWS_PER_ENTRY = 50  # Of a sparse gradient.


def shapes_of(workload: str, chance: random.Random) -> list[Shape]:
    if workload == EMBEDDING:
        return [(1_000_000, chance.choice((8, 16, 24)))]
    return WORKLOADS[workload](chance)


class Precision(NamedTuple):
    dtype: torch.dtype
    master_weights: bool = True
    state_dtype: torch.dtype | None = None

    @property
    def has_master(self) -> bool:
        return self.master_weights and self.dtype.itemsize == 2

    @property
    def options(self) -> dict[str, Any]:
        return {"master_weights": self.master_weights, "state_dtype": self.state_dtype}


_WEIGHTS = {
    "fp32": (torch.float32, True),
    "bf16 with master": (torch.bfloat16, True),
    "bf16 without master": (torch.bfloat16, False),
    "fp16 with master": (torch.float16, True),
    "fp16 without master": (torch.float16, False),
}
_STATES = {"": None, " and bf16 state": torch.bfloat16, " and 8-bit state": torch.int8}
PRECISIONS = {
    weight + state: Precision(*rest, dtype)
    for weight, rest in _WEIGHTS.items()
    for state, dtype in _STATES.items()
} | {"fp64": Precision(torch.float64), "complex": Precision(torch.complex64)}

CONTIGUOUS = "contiguous"
SPARSE = ("sparse gradient", "lazy sparse gradient")
LAYOUTS = (CONTIGUOUS, "channels_last", "transposed gradient", "gaps", "fp32 gradient", *SPARSE)


@functools.cache
def _noise() -> Tensor:
    return torch.empty(25_000_000).uniform_(-0.01, 0.01)


def _filled(tensor: Tensor) -> Tensor:
    """Copying is many times quicker than drawing."""
    return tensor.copy_(_noise()[: tensor.numel()].view(tensor.shape))


def _parameter(shape: Shape, dtype: torch.dtype, layout: str) -> Tensor:
    weight = torch.empty(shape, dtype=dtype)
    if layout == "channels_last" and weight.dim() == 4:
        weight = torch.empty_like(weight, memory_format=torch.channels_last)
    if layout == "gaps":  # Such as a part of a fused projection.
        weight = torch.empty((*shape[:-1], 2 * shape[-1]), dtype=dtype)[..., : shape[-1]]
    param = torch.nn.Parameter(_filled(weight))
    if layout in SPARSE and len(shape) == 2:
        count = math.ceil(shape[0] / _ROWS_PER_ENTRY)
        rows = torch.randint(shape[0], (1, count), generator=torch.Generator().manual_seed(count))
        values = _filled(torch.empty((count, shape[1]), dtype=dtype))
        param.grad = torch.sparse_coo_tensor(rows, values, shape)
    elif layout == "transposed gradient" and len(shape) == 2:
        param.grad = _filled(torch.empty(shape[::-1], dtype=dtype)).T
    elif layout == "fp32 gradient":
        param.grad_dtype = torch.float32
        param.grad = _filled(torch.empty(shape))
    else:
        param.grad = _filled(torch.empty_like(weight))
    return param


def parameters(shapes: list[Shape], dtype: torch.dtype, layout: str = CONTIGUOUS) -> list[Tensor]:
    return [_parameter(shape, dtype, layout) for shape in shapes]


def as_convolutions(shapes: list[Shape]) -> list[Shape]:
    """Kernels of 3 by 3, with about as many elements as the matrices."""
    return [(s[0] // 3 + 1, s[1] // 3 + 1, 3, 3) if len(s) == 2 else s for s in shapes]


def grouped(params: list[Tensor], workload: str) -> list[dict[str, Any]]:
    if workload == "many groups":
        return [{"params": [p], "lr": 1e-3 * 0.99**i} for i, p in enumerate(params)]
    return [{"params": params}]


def memory_traffic(optimizer: torch.optim.Optimizer) -> dict[str, Step]:
    """Loops that touch the contiguous memory of the optimizer's step, and compute nothing."""
    optimizer.step()
    streams = [
        [p.grad, p, *(t for t in optimizer.state[p].values() if t.shape == p.shape)]
        for group in optimizer.param_groups
        for p in group["params"]
    ]
    traffic = Traffic(streams, writes=True)

    def run(threads: int, ways: int, owner: object = streams) -> None:
        traffic.run(threads, 512, ways)

    shapes = [(1, 1), *((_native.num_threads(), ways) for ways in (1, 4))]
    return {f"memory, {t} x {w} streams": functools.partial(run, t, w) for t, w in shapes}
