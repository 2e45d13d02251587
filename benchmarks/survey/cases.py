"""What a case of the survey is, and how a sample of them is drawn."""

import itertools
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from stepwell._timing import Comparison, Step


class Contest(NamedTuple):
    """One of our calls, and what it is timed against. Of each kind, only the fastest counts."""

    ours: Step
    peers: Mapping[str, Step]  # What a user would otherwise call.
    limits: Mapping[str, Step] = {}  # The same work with nothing in its way.


class Case(NamedTuple):
    """`build` takes a source of random numbers, and then all facets but the first."""

    build: Callable[..., Contest]
    facets: tuple[str, ...]  # The interface, and then such as the rule and the layout.

    @property
    def title(self) -> str:
        return ", ".join(self.facets)


class Row(NamedTuple):
    title: str
    against: str
    is_peer: bool
    result: Comparison


def product(
    build: Callable[..., Contest],
    interface: str,
    *facets: Iterable[str],
    exists: Callable[..., bool] = lambda *_: True,
) -> list[Case]:
    combinations = itertools.product(*facets)
    return [Case(build, (interface, *each)) for each in combinations if exists(*each)]


def matching(cases: Sequence[Case], words: Sequence[str]) -> list[Case]:
    """The cases whose titles have each word or phrase, and none of those that start with ~."""
    for word in words:
        pattern = re.compile(rf"(?<!\w){re.escape(word.removeprefix('~'))}(?!\w)", re.IGNORECASE)
        facets = sorted({facet for case in cases for facet in case.facets})
        cases = [case for case in cases if bool(pattern.search(case.title)) != word.startswith("~")]
        if not cases:
            raise ValueError(f"no case has the words {list(words)}; for {word!r}, try {facets}")
    return list(cases)


def sample(cases: Sequence[Case], chance: random.Random) -> list[Case]:
    """Few cases, in random order, that within each interface have every pair of facets.

    There are too many to time them all, and a slow path seldom takes more than two conditions.
    """
    shuffled = chance.sample(cases, len(cases))
    pairs = [
        {(case.facets[0], *pair) for pair in itertools.combinations(case.facets, 2)}
        for case in shuffled
    ]
    chosen, seen = [], set[tuple[str, ...]]()
    for wanted in range(max(map(len, pairs)), 0, -1):  # First those that bring the most.
        for case, own in zip(shuffled, pairs, strict=True):
            if len(own - seen) >= wanted:
                chosen.append(case)
                seen |= own
    return chance.sample(chosen, len(chosen))
