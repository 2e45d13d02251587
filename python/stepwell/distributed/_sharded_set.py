"""The sharded tables of one module, which share the messages of each forward pass and step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch.distributed as dist

from stepwell import _native
from stepwell._rows import Floats, Records, TableSet
from stepwell.distributed import _gradients
from stepwell.distributed._collectives import exclusively, fail_call, on_all_ranks
from stepwell.distributed._forward import Forward, Pull


class _Member(Protocol):
    """What a table set needs of a `ShardedTable`."""

    _native: _native.Table
    _group: dist.ProcessGroup
    _name: str


class ShardedSet(TableSet):
    """Remembers the pulls since the last step, whose keys the step need not send again."""

    _is_read_first = True  # Its first message tells the other ranks of a bad input.

    def __init__(self, tables: Sequence[_Member]) -> None:
        self._tables, self._group = tables, tables[0]._group
        if any(table._group is not self._group for table in tables):
            raise ValueError("the sharded tables of one module must all have one process group")
        self._dims = [table._native.dim() for table in tables]
        self._name = ", ".join(table._name for table in tables)
        self._forward = Forward(self._group, self._name)
        self._pulls = 0
        self._last_pull: Pull | None = None
        self._incoming: _gradients.Incoming | None = None  # From _exchange(), for the step.
        self._dropped: Sequence[int] = ()  # They count only if the step is not refused.

    def _natives(self) -> list[_native.Table]:
        return [table._native for table in self._tables]

    @contextlib.contextmanager
    def _checking_arguments(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            exclusively(self._group, functools.partial(fail_call, self._group, error))

    def _embed(self, pass_: _native.ForwardPass, counts: bool, out: Floats) -> None:
        if counts:
            self._last_pull = None  # It would keep its rows from eviction.
        run = functools.partial(self._forward.run, self._natives(), pass_, counts, out)
        pull = exclusively(self._group, run)
        if counts:
            self._pulls += 1
            self._last_pull, self._awaits_step = pull, True

    def _holds_on_all_ranks(self, condition: bool) -> bool:
        return all(on_all_ranks(self._group, "GradScaler's check", lambda: condition))

    @staticmethod
    def _exchange(
        work: Sequence[tuple[ShardedSet, Records]], failure: Exception | None = None
    ) -> None:
        """Sends the gradients of all sharded tables of a step to their shards.

        A rank that could not collect its gradients passes its error as `failure`, and this then
        raises on all ranks.
        """
        arrived: list[tuple[ShardedSet, _gradients.Incoming]] = []
        for group in dict.fromkeys(table_set._group for table_set, _ in work):
            own = [(table_set, records) for table_set, records in work if table_set._group is group]
            sent = [
                _gradients.Outgoing(t._name, t._dims, t._lr_scales, each, t._pulls, t._last_pull)
                for t, each in own
            ]
            try:
                send = functools.partial(_gradients.exchange, group, sent, failure)
                incoming = exclusively(group, send)
            except Exception as error:  # The ranks of the remaining groups must hear of it too.
                failure = error
                continue
            arrived += zip((table_set for table_set, _ in own), incoming, strict=True)
        if failure:
            raise failure
        for table_set, gradients in arrived:
            table_set._incoming, table_set._pulls, table_set._last_pull = gradients, 0, None
            table_set._awaits_step = False

    def _executor(self, records: Records) -> _native.TableUpdate | None:
        incoming, self._incoming = self._incoming, None
        if incoming is None:
            return None
        self._dropped = incoming.dropped
        return super()._executor(incoming.records)

    def _after_step(self) -> None:
        for table, dropped in zip(self._tables, self._dropped, strict=False):
            _native.count_dropped(table._native, dropped)
