"""Our step on a GPU, beside PyTorch's fused optimizers and the bandwidth of a plain copy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import peers
from stepwell import optim
from stepwell._bench import gradients, make_parameters
from stepwell._timing import Step, compare

_STEPS_PER_WAIT = 10
_COPIED_BYTES = 2**31
_TABLE_ROWS = 2**21


def _sparse_parameter() -> list[Tensor]:
    """An embedding's weight, with a gradient whose rows follow Zipf's law."""
    param = torch.nn.Parameter(torch.randn(_TABLE_ROWS, 64))
    rows = (_TABLE_ROWS ** torch.rand(1, _TABLE_ROWS // 32)).long() - 1
    values = torch.randn(rows.numel(), 64)
    param.grad = torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=False)
    return [param]


_SPARSE_ADAM = peers.Peer(
    "PyTorch SparseAdam", "torch", lambda _: torch.optim.SparseAdam(_sparse_parameter()).step
)


def _pytorchs(name: str) -> peers.Peer:
    kind = getattr(torch.optim, name)
    return peers.Peer(
        f"PyTorch {name}",
        "torch",
        lambda workload: kind(make_parameters(workload, torch.float32)).step,
    )


class Case(NamedTuple):
    workload: str
    label: str
    options: dict[str, Any]
    peer: peers.Peer = peers.FUSED_ADAMW
    dtype: torch.dtype = torch.float32
    target: float | None = None  # For the peer's time over ours.
    grad_dtype: torch.dtype | None = None
    rule: str = "AdamW"
    channels_last: bool = False

    @property
    def title(self) -> str:
        return f"cuda, {self.workload}, {self.label}"

    def parameters(self) -> list[Tensor]:
        if self.workload == "sparse":
            return _sparse_parameter()
        params = make_parameters(self.workload, self.dtype)
        if self.channels_last:
            holder = torch.nn.ParameterList(params)
            holder.to(memory_format=torch.channels_last)
        for param, grad in zip(params, gradients(params), strict=True) if self.grad_dtype else ():
            param.grad = None
            param.grad_dtype = self.grad_dtype
            param.grad = grad.to(self.grad_dtype)
        return params


_CLIP = {"max_grad_norm": 1.0}
_NO_MASTER = {"master_weights": False}
_8_BIT, _BF16_STATE = {"state_dtype": torch.int8}, {"state_dtype": torch.bfloat16}
_BF16 = torch.bfloat16

# Those with a target come first, as a check may run out of time.
CASES = [
    Case("gpt2", "AdamW", {}, target=1.1),
    Case("gpt2", "clipping", _CLIP, peers.CLIP, target=1.4),
    Case("gpt2", "bf16, master, clipping", _CLIP, peers.MASTERS, _BF16, target=2),
    Case("gpt2", "bf16, no master, 8-bit moments", _NO_MASTER | _8_BIT, dtype=_BF16, target=2),
    Case("tiny", "AdamW", {}, target=5),
    Case("gpt2", "Adafactor", {}, _pytorchs("Adafactor"), target=4, rule="Adafactor"),
    Case("10 x gpt2", "AdamW", {}, target=1.1),
    Case("gpt2 matrices", "Muon", {}, _pytorchs("Muon"), rule="Muon"),
    Case("LoRA", "Muon", {}, _pytorchs("Muon"), rule="Muon"),
    Case("gpt2", "SGD with momentum", {"momentum": 0.9}, peers.FUSED_SGD, rule="SGD"),
    Case("gpt2", "bf16, no master, bf16 moments", _NO_MASTER | _BF16_STATE, dtype=_BF16),
    Case("gpt2", "fp32, 8-bit moments", _8_BIT),
    Case("gpt2", "bf16, master, 8-bit moments", _8_BIT, dtype=_BF16),
    Case("gpt2", "bf16, no master, fp32 moments", _NO_MASTER, dtype=_BF16),
    Case("gpt2", "bf16, master, fp32 gradients", {}, dtype=_BF16, grad_dtype=torch.float32),
    Case("gpt2", "fp16, master, bf16 moments", _BF16_STATE, dtype=torch.float16),
    Case("convolutions", "channels_last, 8-bit moments", _8_BIT, channels_last=True),
    Case("sparse", "lazy AdamW", {"lazy": True}, _SPARSE_ADAM),
]
HEADER = (
    "| Workload | Ours, ms | Peer | Peer, ms | Peer's time / ours | Target "
    "| Share of a copy's bandwidth | Card |\n"
    "|---|--:|---|--:|--:|---|--:|---|"
)


def _in_a_row(step: Step, device: str) -> Step:
    """Runs several steps and then waits, so that the host works ahead of the GPU as in training."""

    def run() -> None:
        for _ in range(_STEPS_PER_WAIT):
            step()
        torch.get_device_module(device).synchronize()

    return run


def row(case: Case, seconds: float, device: str) -> str:
    """Measures one case. The CPU as `device` serves only to try this code out."""
    with torch.device(device):
        params, theirs = case.parameters(), _in_a_row(case.peer.build(case.workload), device)
    optimizer = getattr(optim, case.rule)(params, **case.options)
    ours = _in_a_row(optimizer.step, device)
    result = compare(ours, theirs, seconds)

    share = goal = ""
    if "gpt2" in case.workload and case.rule in ("AdamW", "SGD"):  # One pass, bound by memory.
        source, target = torch.zeros(2, _COPIED_BYTES, dtype=torch.uint8, device=device)
        copy = compare(ours, _in_a_row(lambda: target.copy_(source), device), seconds)
        # A step reads and writes weights and state. It reads gradients once, or twice with a norm.
        state = [t for tensors in optimizer.state.values() for t in tensors.values()]
        reads = 1 + ("max_grad_norm" in case.options)
        moved = sum(t.nbytes for t in 2 * (params + state) + reads * gradients(params))
        share = f"{copy.ratio * moved / (2 * _COPIED_BYTES):.0%}"
    if case.target and device == "cuda":
        goal = f"{case.target}: {'met' if result.ratio >= case.target else 'MISSED'}"
    card = torch.cuda.get_device_name() if device == "cuda" else "none"
    return (
        f"| {case.title} | {result.ours / _STEPS_PER_WAIT:.3g} | {case.peer.name} "
        f"| {result.other / _STEPS_PER_WAIT:.3g} | {result} | {goal} | {share} | {card} |"
    )


def run_case(case: Case, seconds: float, *, torch_only: bool) -> Iterator[str]:
    yield row(case, seconds, "cuda")
