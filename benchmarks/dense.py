"""Our dense step beside its peers and the limit, as a Markdown table."""

import importlib.util
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

import stepwell
from benchmarks import memory, peers
from benchmarks.limit import Traffic
from benchmarks.peers import fastest
from stepwell import optim
from stepwell._bench import gradients, make_parameters
from stepwell._timing import Comparison, Step, compare
from stepwell.optim._base import Optimizer


class Case(NamedTuple):
    workload: str
    label: str
    peers: Sequence[peers.Peer]  # One that is written in PyTorch comes first.
    options: dict[str, Any]  # Of our optimizer.
    dtype: torch.dtype = torch.float32
    kind: Callable[..., Optimizer] = optim.AdamW

    @property
    def title(self) -> str:
        return f"{self.workload}, {self.label}"

    def our_optimizer(self, params: list[Tensor]) -> Optimizer:
        optimizer = self.kind(params, **self.options)
        if isinstance(optimizer, optim.AdamWScheduleFree):
            optimizer.train()
        return optimizer


_ADAMW_PEERS = (peers.FUSED_ADAMW, peers.DEEPSPEED, peers.PADDLE_ADAM)
_CLIP = {"max_grad_norm": 1.0}

CASES = (
    Case("gpt2", "AdamW", _ADAMW_PEERS, {}),
    Case(
        "gpt2",
        "SGD with momentum",
        (peers.FUSED_SGD, peers.PADDLE_MOMENTUM),
        {"momentum": 0.9},
        kind=optim.SGD,
    ),
    Case("gpt2", "RMSprop", (peers.RMSPROP,), {}, kind=optim.RMSprop),
    Case("gpt2", "schedule-free", (peers.SCHEDULE_FREE,), {}, kind=optim.AdamWScheduleFree),
    Case("gpt2", "EMA", (peers.FUSED_ADAMW_AND_EMA,), {"ema_decay": 0.999}),
    Case("gpt2", "fp32, 8-bit moments", _ADAMW_PEERS[:2], {"state_dtype": torch.int8}),
    Case("mid", "AdamW", _ADAMW_PEERS, {}),
    Case("tiny", "AdamW", _ADAMW_PEERS, {}),
    Case("gpt2", "clipping", (peers.CLIP,), _CLIP),
    Case(
        "gpt2",
        "loss scale, clipping",
        (peers.UNSCALE_CLIP,),
        _CLIP | {"loss_scale": optim.DynamicLossScale()},
    ),
    Case("gpt2", "bf16, master, clipping", (peers.MASTERS,), _CLIP, torch.bfloat16),
    Case(
        "gpt2",
        "bf16, no master, bf16 moments",
        (peers.FUSED_ADAMW,),
        {"master_weights": False, "state_dtype": torch.bfloat16},
        torch.bfloat16,
    ),
    Case(
        "gpt2",
        "bf16, no master, 8-bit moments",
        (peers.FUSED_ADAMW,),
        {"master_weights": False, "state_dtype": torch.int8},
        torch.bfloat16,
    ),
)
HEADER = (
    "| Workload | Ours, ms | Peer | Peer, ms | Peer's time / ours | Peer's time / floor "
    "| Share of the limit | Bytes per parameter | Other MiB |\n"
    "|---|--:|---|--:|--:|--:|--:|--:|--:|"
)


def _fastest_traffic(streams: list[list[Tensor]], *, writes: bool) -> Step:
    """The fastest of several loops that touch this memory and compute nothing."""
    traffic = Traffic(streams, writes=writes)
    threads = cast(int, stepwell.info()["threads"])
    shapes = [(lookahead, ways) for lookahead in (0, 256, 512, 1024, 2048) for ways in (1, 2, 4)]
    return fastest([partial(traffic.run, threads, *shape) for shape in shapes])


def _limit_of(params: list[Tensor], optimizer: torch.optim.Optimizer, *, clips: bool) -> Step:
    """The memory traffic of the optimizer's step, on the same tensors, with no arithmetic.

    The scales of 8-bit moments, 1% of the bytes, are left out.
    """
    grads = gradients(params)
    streams = [
        [grad, param, *(t for t in optimizer.state[param].values() if t.shape == param.shape)]
        for param, grad in zip(params, grads, strict=True)
    ]
    passes = [_fastest_traffic(streams, writes=True)]
    if clips:  # The norm reads the gradients once more.
        passes.insert(0, _fastest_traffic([[grad] for grad in grads], writes=False))
    return lambda: [run() for run in passes]


def _floor_of(params: list[Tensor]) -> Step:
    """The public PyTorch calls that any optimizer must make, with no update between them."""
    read_grad = operator.attrgetter("grad")

    def step() -> None:
        list(map(read_grad, params))
        torch.autograd.graph.increment_version(params)

    return step


def _cells(peer: peers.Peer, result: Comparison) -> str:
    return f"{result.ours:.3g} | {peer.name} | {result.other:.4g} | {result}"


def run_case(case: Case, seconds: float, *, torch_only: bool) -> Iterator[str]:
    """Yields the row against PyTorch, and then a row for each other peer."""
    if importlib.util.find_spec(case.peers[0].package) is None:
        print(f"{case.title} is left out: it needs {case.peers[0].package}", file=sys.stderr)
        return
    params = make_parameters(case.workload, case.dtype)
    optimizer = case.our_optimizer(params)
    optimizer.scale(torch.ones(()))  # A step with a loss scale expects that a loss was scaled.
    before = memory.resident()
    growth = memory.peak_during(optimizer.step) - before
    state = sum(t.nbytes for tensors in optimizer.state.values() for t in tensors.values())
    held = (state + 2 * sum(p.nbytes for p in params)) / sum(p.numel() for p in params)

    pytorch, *others = case.peers
    result = pytorch.compare_with(optimizer.step, case.workload, seconds)
    floor = ""
    if case.workload == "tiny":  # Elsewhere memory bounds the step, and Python's calls do not.
        floor = str(pytorch.compare_with(_floor_of(params), case.workload, seconds))
    traffic = _limit_of(params, optimizer, clips="max_grad_norm" in case.options)
    limit = compare(optimizer.step, traffic, seconds)
    yield (
        f"| {case.title} | {_cells(pytorch, result)} | {floor} "
        f"| {limit.ratio:.0%} ({limit.low:.0%} to {limit.high:.0%}) "
        f"| {held:.2f} | {max(growth - state, 0) / 2**20:.0f} |"
    )

    for peer in () if torch_only else others:
        try:
            result = peer.compare_with(optimizer.step, case.workload, seconds)
        except Exception as error:  # A peer that cannot run here must not end the benchmark.
            print(f"{peer.name} is left out: {error!r}", file=sys.stderr)
        else:
            yield f"| | {_cells(peer, result)} | | | | |"
