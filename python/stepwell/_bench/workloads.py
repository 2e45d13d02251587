"""The lists of tensors that the dense benchmarks update."""

import torch
from torch import Tensor

_WIDTH = 768
_GPT2_LAYER = [
    *[(_WIDTH,)] * 2,
    *[(_WIDTH, 3 * _WIDTH), (3 * _WIDTH,), (_WIDTH, _WIDTH), (_WIDTH,)],
    *[(_WIDTH,)] * 2,
    *[(_WIDTH, 4 * _WIDTH), (4 * _WIDTH,), (4 * _WIDTH, _WIDTH), (_WIDTH,)],
]

SHAPES: dict[str, list[tuple[int, ...]]] = {
    "gpt2": [(50257, _WIDTH), (1024, _WIDTH), *_GPT2_LAYER * 12, (_WIDTH,), (_WIDTH,)],
    "mid": [(16384,)] * 300,
    "tiny": [(256,)] * 1000,
}
SHAPES["gpt2 matrices"] = [shape for shape in SHAPES["gpt2"][2:] if shape[1:]]
SHAPES["width 128"] = [tuple(n * 128 // _WIDTH for n in shape) for shape in SHAPES["gpt2 matrices"]]
SHAPES["LoRA"] = [(16, _WIDTH), (_WIDTH, 16)] * 96
SHAPES["10 x gpt2"] = SHAPES["gpt2"] * 10


def make_parameters(workload: str, dtype: torch.dtype) -> list[Tensor]:
    """Random weights with random gradients."""
    params: list[Tensor] = []
    for shape in SHAPES[workload]:
        param = torch.nn.Parameter(torch.empty(shape, dtype=dtype).uniform_(-0.05, 0.05))
        param.grad = torch.empty_like(param).uniform_(-0.01, 0.01)
        params.append(param)
    return params


def gradients(params: list[Tensor]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]
