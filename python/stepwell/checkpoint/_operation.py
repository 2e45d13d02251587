"""A save or a load by all ranks, or by one process: its stages, signals and progress."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from stepwell import _native
from stepwell._process_groups import is_running
from stepwell._signals import interruptibly
from stepwell.distributed._collectives import on_all_ranks
from stepwell.table import Progress

_Result = TypeVar("_Result")


class Operation:
    def __init__(self, call: str, progress: Progress | None) -> None:
        self._call, self._progress = call, progress
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_running() else (0, 1)
        self._done, self._total = 0, 0

    def run(self, stages: Callable[[], _Result]) -> _Result:
        """Holds signals back, so that they stop the operation only where it reports progress."""
        agree = self.on_each_rank if self.size > 1 else None
        return interruptibly(stages, agree)

    def on_each_rank(self, work: Callable[[], _Result]) -> list[_Result]:
        """Returns every rank's result. If `work` raises on one, this raises on all."""
        if self.size == 1:
            return [work()]
        assert dist.group.WORLD is not None
        return on_all_ranks(dist.group.WORLD, self._call, work)

    def on_first_rank(self, work: Callable[[], _Result]) -> _Result:
        return self.on_each_rank(lambda: [work()] if self.rank == 0 else [])[0][0]

    def expect(self, total: int) -> None:
        """Starts the count of this rank's work, which is about the bytes that it moves."""
        self._done, self._total = 0, total

    def report(self, share: float) -> None:
        """It raises if the user's callback does, or a signal stops the operation."""
        if self._progress:
            self._progress(share)
        _native.HeldSignals.check(share)

    def stage(self, amount: int) -> Progress:
        """The progress callback for a native call that counts as `amount`."""
        done, total = self._done, max(self._total, 1)
        self._done += amount
        return lambda share: self.report(min((done + share * amount) / total, 1.0))
