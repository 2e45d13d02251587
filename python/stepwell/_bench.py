"""`python -m stepwell bench`: our AdamW beside PyTorch's, as a Markdown table.

The other benchmarks are in the repository's benchmarks/ folder, and build on these workloads.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import stepwell
from stepwell import optim
from stepwell._timing import Step, compare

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
SHAPES["convolutions"] = [(512, 512, 3, 3)] * 50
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


class Unavailable(ValueError):
    """A peer cannot be timed at its best here. The message says why."""


def require_vectors(uses_them: bool, library: str, sign: str) -> None:
    """A ratio against a library's scalar fallback says nothing about the library."""
    if not uses_them and re.search(r"\bavx2\b", Path("/proc/cpuinfo").read_text()):
        raise Unavailable(f"{library} is on its scalar fallback: {sign}")


def check_pytorch() -> None:
    capability = torch.backends.cpu.get_cpu_capability()
    sign = f"its CPU capability is {capability}; is ATEN_CPU_CAPABILITY set?"
    require_vectors(capability.startswith("AVX"), "PyTorch", sign)


def fused_adamw(workload: str) -> Step:
    return torch.optim.AdamW(make_parameters(workload, torch.float32), fused=True).step


def _clip_and_step(params: list[Tensor]) -> Step:
    optimizer = torch.optim.AdamW(params, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return step


def clip_and_fused_adamw(workload: str) -> Step:
    return _clip_and_step(make_parameters(workload, torch.float32))


def step_through_masters(workload: str) -> Step:
    """bf16 training with fp32 master weights, as it is written in plain PyTorch."""
    params = make_parameters(workload, torch.bfloat16)
    masters = make_parameters(workload, torch.float32)
    grads, master_grads = gradients(params), gradients(masters)
    clip_and_step = _clip_and_step(masters)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(master_grads, grads)
        clip_and_step()
        torch._foreach_copy_(params, masters)

    return step


class _Row(NamedTuple):
    workload: str
    label: str
    peer: Callable[[str], Step]
    options: dict[str, Any]  # Of our optimizer.
    dtype: torch.dtype = torch.float32


_CLIP = {"max_grad_norm": 1.0}
_ROWS = (
    *(_Row(workload, "AdamW", fused_adamw, {}) for workload in ("gpt2", "mid", "tiny")),
    _Row("gpt2", "clipping", clip_and_fused_adamw, _CLIP),
    _Row("gpt2", "bf16, master, clipping", step_through_masters, _CLIP, torch.bfloat16),
)


def choose(titles: Sequence[str], words: Sequence[str], advice: str = "") -> list[str]:
    """The titles that contain all of `words`. Raises if there are none."""
    chosen = [title for title in titles if all(word.lower() in title.lower() for word in words)]
    if not chosen:
        raise ValueError("\n".join(["no row has these words; there are:", *titles]) + advice)
    return chosen


def begin() -> None:
    torch.manual_seed(0)
    print(f"Stepwell {stepwell.info()}, PyTorch {torch.__version__}")


def run(words: Sequence[str], seconds: float) -> None:
    """Measures and prints the rows whose titles contain all of `words`."""
    rows = {f"{row.workload}, {row.label}": row for row in _ROWS}
    chosen = choose(list(rows), words, "\nFor more, run `python -m benchmarks` in a checkout.")
    check_pytorch()
    begin()
    print("\n| Workload | Ours, ms | PyTorch, ms | PyTorch's time / ours |\n|---|--:|--:|--:|")
    for title in chosen:
        workload, _, peer, options, dtype = rows[title]
        ours = optim.AdamW(make_parameters(workload, dtype), **options)
        result = compare(ours.step, peer(workload), seconds)
        print(f"| {title} | {result.ours:.3g} | {result.other:.4g} | {result} |", flush=True)
