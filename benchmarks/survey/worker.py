"""Times a sample of the cases, on this process's instruction set."""

import contextlib
import importlib
import math
import random
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence

import stepwell
from benchmarks.survey.cases import Case, Row, matching, sample
from stepwell._timing import Step, compare

_KINDS = ("steps", "interfaces", "calls", "tables")  # They import PyTorch, which takes seconds.
_SECONDS_PER_ROW = 0.03


def all_cases() -> list[Case]:
    modules = (importlib.import_module(f"benchmarks.survey.{kind}") for kind in _KINDS)
    return [case for module in modules for case in module.CASES]


def _fastest(steps: Mapping[str, Step]) -> str | None:
    """None if none of them takes this case, as most of PyTorch's refuse a sparse gradient."""
    times = {}
    for name, step in steps.items():
        runs: list[float] = []
        with contextlib.suppress(RuntimeError):
            step()
            while len(runs) < 20 and sum(runs) < _SECONDS_PER_ROW / 5:
                start = time.perf_counter()
                step()
                runs.append(time.perf_counter() - start)
            times[name] = min(runs)
    return min(times, key=times.__getitem__, default=None)


def rows_of(case: Case, seed: int) -> Iterator[Row]:
    """A case's shapes depend on the seed and its title alone, so it can be run again by itself."""
    contest = case.build(random.Random(f"{seed} {case.title}"), *case.facets[1:])
    title = f"{case.title}, {stepwell.info()['instruction_set']}"
    for steps in (contest.peers, contest.limits):
        if name := _fastest(steps):
            result = compare(contest.ours, steps[name], _SECONDS_PER_ROW)
            yield Row(title, name, steps is contest.peers, result)


def measure(words: Sequence[str], seed: int, seconds: float = math.inf) -> list[Row]:
    """Times one case at least. Each instruction set draws another sample."""
    from stepwell._bench import Unavailable, check_pytorch

    check_pytorch()
    warnings.simplefilter("ignore")
    isa = stepwell.info()["instruction_set"]
    chance = random.Random(f"{seed} {isa}")
    cases, rows, reasons = sample(matching(all_cases(), words), chance), list[Row](), set()
    deadline = time.perf_counter() + seconds
    for done, case in enumerate(cases):
        if rows and time.perf_counter() > deadline:
            reasons.add(f"{len(cases) - done} of {len(cases)} cases, for lack of time")
            break
        try:
            rows += rows_of(case, seed)
        except Unavailable as error:
            reasons.add(str(error))
    for reason in sorted(reasons):
        print(f"Left out with {isa}: {reason}", file=sys.stderr)
    return rows
