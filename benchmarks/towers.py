"""A collection's `rows` with its backward pass and step, beside our `Embedding` on the same ids."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks import table
from stepwell import nn, optim
from stepwell._timing import compare

_ROWS, _DIM = 1_000_000, 64


class Case(NamedTuple):
    ids: int

    @property
    def title(self) -> str:
        return f"rows of one of 8 tables, {self.ids} ids"


CASES = [Case(512), Case(4096), Case(65536)]
HEADER = "| Workload | `rows`, ms | `Embedding`, ms | Its time / ours |\n|---|--:|--:|--:|"


def run_case(case: Case, seconds: float, *, torch_only: bool) -> Iterator[str]:
    ids = table.random_keys(_ROWS)[table.draw_rows(_ROWS, "Zipf", case.ids)]
    features = nn.EmbeddingBagCollection(dict.fromkeys("abcdefgh", _DIM))
    embedding, grad = nn.Embedding(_DIM), torch.randn(case.ids, _DIM)
    embedding.table = features.tables["a"]  # So that both find their rows in the same memory.
    ours, theirs = (optim.Adam(each.parameters()) for each in (features, embedding))
    result = compare(
        table.training_step(functools.partial(features.rows, "a"), ours, ids, grad),
        table.training_step(embedding, theirs, ids.roll(len(ids) // 2, 0), grad),
        seconds,
    )
    yield f"| {case.title} | {result.ours:.3g} | {result.other:.3g} | {result} |"
