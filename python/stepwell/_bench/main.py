"""Runs the benchmarks that `python -m stepwell bench` asks for.

Each kind of benchmark is a module with `CASES`, the `HEADER` of its Markdown table, and
`run_case`, which measures one case and yields its rows.
"""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch

import stepwell
from stepwell._bench import (
    chart,
    checkpoints,
    dense,
    features,
    gpu,
    hashing,
    llama,
    muon,
    serving,
    sharded,
    table,
    table_growth,
)


def run(words: Sequence[str], seconds: float, *, torch_only: bool, picture: Path | None) -> None:
    """Measures and prints the cases whose titles contain all of `words`."""
    kinds = [dense, muon, llama, features, table, table_growth, hashing, checkpoints, serving]
    kinds.append(sharded)
    if torch.cuda.is_available():
        kinds.append(gpu)
    titles = [case.title for kind in kinds for case in kind.CASES]
    chosen = [title for title in titles if all(word.lower() in title.lower() for word in words)]
    if not chosen:
        raise ValueError("no row has these words; there are:\n" + "\n".join(titles))

    if picture and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--chart needs matplotlib, which is not installed")

    printed: list[str] = []

    def report(text: str) -> None:
        print(text, flush=True)
        printed.append(text)

    torch.manual_seed(0)
    print(f"Stepwell {stepwell.info()}, PyTorch {torch.__version__}")
    for kind in kinds:
        if cases := [case for case in kind.CASES if case.title in chosen]:
            report(f"\n{kind.HEADER}")
            for case in cases:
                for row in kind.run_case(case, seconds, torch_only=torch_only):
                    report(row)
    if picture:
        chart.draw("\n".join(printed), picture)
