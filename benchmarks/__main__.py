"""Times Stepwell beside its peers and the limit.

Each kind of benchmark is a module with `CASES`, the `HEADER` of its Markdown table, and
`run_case`, which measures one case and yields its rows.
"""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import (
    adafactor,
    chart,
    checkpoints,
    dense,
    dense_checkpoints,
    features,
    gpu,
    hashing,
    llama,
    muon,
    paddle_step,
    serving,
    sharded,
    small_calls,
    table,
    table_growth,
    towers,
)
from stepwell import _bench


def run(words: Sequence[str], seconds: float, *, torch_only: bool, picture: Path | None) -> None:
    """Measures and prints the cases whose titles contain all of `words`."""
    kinds = [
        dense,
        muon,
        adafactor,
        llama,
        features,
        table,
        table_growth,
        hashing,
        checkpoints,
        serving,
    ]
    kinds += [dense_checkpoints, sharded, paddle_step, small_calls, towers]
    if torch.cuda.is_available():
        kinds.append(gpu)
    chosen = _bench.choose([case.title for kind in kinds for case in kind.CASES], words)
    if picture and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--chart needs matplotlib, which is not installed")

    printed: list[str] = []

    def report(text: str) -> None:
        print(text, flush=True)
        printed.append(text)

    _bench.begin()
    for kind in kinds:
        if cases := [case for case in kind.CASES if case.title in chosen]:
            report(f"\n{kind.HEADER}")
            for case in cases:
                for row in kind.run_case(case, seconds, torch_only=torch_only):
                    report(row)
    if picture:
        chart.draw("\n".join(printed), picture)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("words", nargs="*", help="run only the rows that have all of these words")
    parser.add_argument("--seconds", type=float, default=3, help="time for each comparison")
    parser.add_argument("--torch-only", action="store_true", help="leave out the other peers")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw a chart of the ratios")
    given = parser.parse_args()
    try:
        run(given.words, given.seconds, torch_only=given.torch_only, picture=given.chart)
    except (ValueError, OSError, MemoryError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
