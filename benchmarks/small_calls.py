"""The fixed cost of a table module: calls with few ids, beside PyTorch's sparse embedding."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import table
from stepwell import nn, optim
from stepwell._timing import Step, compare

_ROWS, _DIM = 100_000, 16


class Case(NamedTuple):
    work: str
    ids: int

    @property
    def title(self) -> str:
        return f"small calls, {self.work}, batch {self.ids}"


CASES = [
    Case(*each) for each in itertools.product(("SGD", "eval", "no_grad", "frozen"), (1, 32, 512))
]
HEADER = "| Workload | Ours, µs | PyTorch, µs | PyTorch's time / ours |\n|---|--:|--:|--:|"


def _call(case: Case, module: torch.nn.Module, sgd: torch.optim.Optimizer, ids: Tensor) -> Step:
    if case.work == "SGD":
        return table.training_step(module, sgd, ids, torch.randn(case.ids, _DIM))
    turns, frozen = itertools.cycle(ids), module.eval()
    return lambda: frozen(next(turns))


def run_case(case: Case, seconds: float, *, torch_only: bool) -> Iterator[str]:
    keys, rows = table.random_keys(_ROWS), table.draw_rows(_ROWS, "uniform", case.ids)
    ours, theirs = nn.Embedding(_DIM), torch.nn.Embedding(_ROWS, _DIM, sparse=True)
    ours.table.assign(keys, theirs.weight)
    sgd = optim.SGD(ours.parameters())
    with torch.set_grad_enabled(case.work in ("SGD", "eval")):
        result = compare(
            _call(case, nn.freeze(ours) if case.work == "frozen" else ours, sgd, keys[rows]),
            _call(case, theirs, torch.optim.SGD(theirs.parameters()), rows),
            seconds,
        )
    yield f"| {case.title} | {1e3 * result.ours:.3g} | {1e3 * result.other:.3g} | {result} |"
