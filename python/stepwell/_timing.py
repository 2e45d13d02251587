"""Timing on a noisy machine: contenders take turns, so that noise falls on all alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

Step = Callable[[], object]

_WARM_UP_ROUNDS = 2
_MIN_ROUNDS = 7


def alternate(steps: Sequence[Step], seconds: float) -> list[list[float]]:
    """Calls the steps in turn for `seconds`, and returns each one's times, a time per round."""
    for _ in range(_WARM_UP_ROUNDS):
        for step in steps:
            step()
    times: list[list[float]] = [[] for _ in steps]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            own.append(time.perf_counter() - start)
    return times


class Comparison(NamedTuple):
    """Median times in ms, and the quartiles of the other's time over ours in the same round."""

    ours: float
    other: float
    low: float
    ratio: float
    high: float

    def __str__(self) -> str:
        return f"{self.ratio:.2f} ({self.low:.2f} to {self.high:.2f})"


def compare(ours: Step, other: Step, seconds: float) -> Comparison:
    return comparison_of(*alternate([ours, other], seconds))


def comparison_of(our_times: Sequence[float], other_times: Sequence[float]) -> Comparison:
    ratios = [theirs / own for own, theirs in zip(our_times, other_times, strict=True)]
    low, ratio, high = statistics.quantiles(ratios, n=4)
    ours, other = (1e3 * statistics.median(times) for times in (our_times, other_times))
    return Comparison(ours, other, low, ratio, high)
