"""`python -m benchmarks.survey [WORDS] [--seed N] [--seconds S]`, which prints Markdown tables."""

import argparse
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import stepwell
from benchmarks.survey.cases import Row
from benchmarks.survey.worker import measure

_INSTRUCTION_SETS = {"avx512": ["avx512", "avx2"]}  # By the best one. Others are timed alone.


def _survey(words: Sequence[str], seed: int, seconds: float) -> list[Row]:
    """Both libraries choose their instruction set at import, so each set gets a process."""
    best = str(stepwell.info()["instruction_set"])
    known = _INSTRUCTION_SETS.get(best, [best])
    chosen = [name for name in known if name in words] or known
    others = [word for word in words if word not in known]
    rows = []
    for name in chosen:
        limits = {} if name == best else {"STEPWELL_ISA": name, "ATEN_CPU_CAPABILITY": name}
        context = multiprocessing.get_context("spawn")
        with mock.patch.dict(os.environ, limits), ProcessPoolExecutor(1, context) as process:
            rows += process.submit(measure, others, seed, seconds / len(chosen)).result()
    return rows


def _print(rows: list[Row], against: str, worst: int | None) -> None:
    if not rows:
        return
    slower = sum(round(row.result.ratio, 2) < 1 for row in rows)
    print(f"\nSlower than the {against.lower()}: {slower} of {len(rows)}.\n")
    print(f"| Case | Ours, µs | {against} | Its time / ours |\n|---|--:|---|--:|")
    for row in sorted(rows, key=lambda row: row.result.ratio)[:worst]:
        print(f"| {row.title} | {1e3 * row.result.ours:.1f} | {row.against} | {row.result} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("words", nargs="*", help="cases with all these words, and none of ~these")
    parser.add_argument("--seed", type=int, default=0, help="draws the sample and its shapes")
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="the time for measuring"
    )
    parser.add_argument("--worst", type=int, metavar="N", help="print only N rows of each table")
    given = parser.parse_args()
    try:
        rows = _survey(given.words, given.seed, given.seconds)
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")
    print(f"Stepwell {stepwell.info()}, seed {given.seed}")
    _print([row for row in rows if row.is_peer], "Peer", given.worst)
    _print([row for row in rows if not row.is_peer], "Limit", given.worst)


if __name__ == "__main__":
    main()
