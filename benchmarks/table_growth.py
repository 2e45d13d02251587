"""A table's memory, and how its time changes with its size."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import memory, table
from benchmarks.table import BATCH
from stepwell import Table, nn, optim, rules
from stepwell._timing import compare

_DIM = 16
_ROWS = 10_000_000
_SMALLER: dict[str, dict[str, Any]] = {
    "bfloat16 rows": {"row_dtype": "bfloat16"},
    "row-wise moments": {"rowwise": True},
}


def _grow(target: Table) -> Iterator[None]:
    """Trains `target` on new keys until it has seen 10M, and yields after each batch."""
    generator, grads = np.random.default_rng(0), np.ones((BATCH, target.dim), np.float32)
    for _ in range(_ROWS // BATCH + 1):
        keys = generator.integers(2**63, size=BATCH)
        target.pull(keys)
        target.push(keys, grads)
        yield


def _bytes_per_key(min_count: int, payload: int) -> str:
    """Resident bytes per key beyond `payload`, at their worst as the table grows.

    It counts from 2M keys on, where partly used huge pages no longer distort the figure.
    """
    for _ in zip(range(3), _grow(Table(_DIM, rule=rules.Adam())), strict=False):
        pass  # A warm-up, so that a batch's temporary buffers are not counted.
    target, before, worst = (
        Table(_DIM, rule=rules.Adam(), min_count=min_count),
        memory.resident(),
        0.0,
    )
    for batches, _ in enumerate(_grow(target), 1):
        if batches * BATCH >= 2_000_000:
            worst = max(worst, (memory.resident() - before) / (batches * BATCH) - payload)
    return f"{worst:.1f} bytes"


def _peaks(_: float) -> str:
    """Peak memory while a table grows, is saved and is loaded, as multiples of its size."""
    before = memory.resident()
    tables = [Table(_DIM, rule=rules.Adam())]
    peaks = [memory.peak_during(lambda: list(_grow(tables[0])))]
    size = tables[0].stats()["bytes"]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        peaks.append(memory.peak_during(lambda: tables.pop().save(folder)))
        saved = time.perf_counter()
        peaks.append(memory.peak_during(lambda: Table.load(folder)))
        times = f"saved in {saved - start:.1f} s, loaded in {time.perf_counter() - saved:.1f} s"
    ratios = ", ".join(f"{(peak - before) / size:.3f}" for peak in peaks)
    return f"{ratios} times its {size / 2**30:.2f} GiB; {times}"


def _large_against_small(seconds: float) -> str:
    case, grad = table.Case(False, _DIM, "uniform"), torch.randn(BATCH, _DIM)
    small, large = (
        table.our_step(case, rows, table.draw_rows(rows, "uniform"), grad)
        for rows in (table.ROWS, 10 * table.ROWS)
    )
    return str(compare(small, large, seconds))


def _slowest_batch(_: float) -> str:
    """Shows whether training pauses while the table grows: every key of every batch is new."""
    module = nn.Embedding(_DIM)
    batches = table.random_keys(_ROWS // BATCH * BATCH).view(-1, BATCH)
    optimizer = optim.Adam(module.parameters())
    step = table.training_step(module, optimizer, batches, torch.randn(BATCH, _DIM))
    step()  # The first step sets up the module and the optimizer, so it is not timed.
    times = []
    for _batch in batches[1:]:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    return f"{max(times) / median:.2f} times {1e3 * median:.1f} ms"


def _memory_against_adam(options: dict[str, Any], _: float) -> str:
    sizes = []
    for own in (options, {}):
        before, rule = memory.resident(), rules.Adam(rowwise=own.get("rowwise", False))
        target = Table(64, rule=rule, dtype=own.get("row_dtype", "float32"))
        for _batch in zip(range(table.ROWS // BATCH), _grow(target), strict=False):
            pass
        sizes.append((memory.resident() - before) / len(target))
        del target
    return f"{sizes[0] / sizes[1]:.3f} times: {sizes[0]:.0f} bytes per row against {sizes[1]:.0f}"


def _speed_against_adam(options: dict[str, Any], distribution: str, seconds: float) -> str:
    case, grad = table.Case(False, 64, distribution), torch.randn(BATCH, 64)
    batches = table.draw_rows(table.ROWS, distribution)
    small, large = (table.our_step(case, table.ROWS, batches, grad, **own) for own in (options, {}))
    return str(compare(small, large, seconds))


class Case(NamedTuple):
    title: str
    measure: Callable[[float], str]


CASES = [
    Case(
        "table memory per row, beyond weights and moments", lambda _: _bytes_per_key(1, 12 * _DIM)
    ),
    Case("table memory per key that is not admitted", lambda _: _bytes_per_key(2, 0)),
    Case("table memory at its peak while growing to 10M rows, saving, loading", _peaks),
    Case("table size: time per key at 40M rows against 4M", _large_against_small),
    Case("table growth: slowest batch against the median", _slowest_batch),
]
for name, options in _SMALLER.items():
    CASES += [
        Case(
            f"{name} at dim 64: memory against plain Adam's",
            functools.partial(_memory_against_adam, options),
        ),
        *(
            Case(
                f"{name} at dim 64, {distribution}: plain Adam's time / theirs",
                functools.partial(_speed_against_adam, options, distribution),
            )
            for distribution in ("uniform", "Zipf")
        ),
    ]
HEADER = "| Measure, with Adam, at dim 16 by default | Result |\n|---|---|"


def run_case(case: Case, seconds: float, *, torch_only: bool) -> Iterator[str]:
    yield f"| {case.title} | {case.measure(seconds)} |"
