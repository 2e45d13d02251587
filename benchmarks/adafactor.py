"""Our Adafactor beside the faster of PyTorch's and Transformers', on weights of the same type."""

import ctypes
import importlib.util
from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks import memory
from benchmarks.peers import fastest
from stepwell import optim
from stepwell._bench import make_parameters
from stepwell._timing import Step, compare


class Case(NamedTuple):
    label: str
    dtype: torch.dtype
    master_weights: bool = True

    @property
    def title(self) -> str:
        return f"Adafactor, gpt2, {self.label}"


CASES = (
    Case("fp32", torch.float32),
    Case("bf16, no master", torch.bfloat16, master_weights=False),
    Case("bf16, master", torch.bfloat16),
)
HEADER = (
    "| Workload | Ours, ms | Peer | Peer, ms | Peer's time / ours | Other MiB |\n"
    "|---|--:|---|--:|--:|--:|"
)


def _peers(dtype: torch.dtype) -> dict[Step, str]:
    params = make_parameters("gpt2", dtype)
    peers: dict[Step, str] = {
        torch.optim.Adafactor(params).step: "PyTorch",
        torch.optim.Adafactor(params, foreach=True).step: "PyTorch foreach",
    }
    if importlib.util.find_spec("transformers"):
        import transformers

        peers[transformers.Adafactor(params).step] = "Transformers"
    return peers


def run_case(case: Case, seconds: float, *, torch_only: bool) -> Iterator[str]:
    params = make_parameters("gpt2", case.dtype)
    optimizer = optim.Adafactor(params, master_weights=case.master_weights)
    ctypes.CDLL(None).malloc_trim(0)  # Or the step would reuse what earlier cases have freed.
    _, growth = memory.cost_of(optimizer.step)
    state = sum(t.nbytes for tensors in optimizer.state.values() for t in tensors.values())
    peers = _peers(case.dtype)
    peer = fastest(list(peers))
    result = compare(optimizer.step, peer, seconds)
    yield (
        f"| {case.title} | {result.ours:.3g} | {peers[peer]} | {result.other:.4g} | {result} "
        f"| {max(growth - state, 0) / 2**20:.0f} |"
    )
