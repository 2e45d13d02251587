"""Carries the gradients of a table's rows from the backward pass to the optimizer's step."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell import _native
from stepwell._chosen import Chosen
from stepwell._process_groups import has_several_ranks
from stepwell._rows import Records, Rows
from stepwell._table_sets import TableSets
from stepwell.nn import _optimizer_checks
from stepwell.nn._gradient import RowGradient
from stepwell.nn._records import Record, summed

# Beyond this many, the records are summed by id. So a table that no optimizer steps or zeroes holds
# no more than a dense gradient would.
_MOST_RECORDS = 64


class Link:
    """A module's tables, by name, and the gradient that waits for the next step.

    It is an attribute of the module's handle. Pickled modules refer to this class by its path and
    its constructor's arguments. The only table of a module has the name "", and may be passed by
    itself.
    """

    def __init__(
        self, tables: dict[str, Rows] | Rows, local: bool, lr_scales: Sequence[float] = ()
    ) -> None:
        self._lr_scales = lr_scales
        self.pending: list[Record] | None = None
        self._stand_in: RowGradient | None = None  # Made only if someone asks for it.
        self._lacks_rows = False  # Whether a recorded pass in eval() had ids without a row.
        self.take_tables(tables if isinstance(tables, dict) else {"": tables})
        self.local = local
        self.chosen: dict[str, Chosen] = {}  # By table. A copy has no constructor, and so none.
        self.steps_begun = 0
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # Of ours.
        # The process whose rows these are, as far as a handle in shared memory is concerned.
        self.process: int | None = os.getpid()
        self._lock = threading.Lock()

    def take_tables(self, tables: dict[str, Rows]) -> None:
        """They may be the same objects with other rows. The gradient stays, as it goes by id."""
        self.table_sets = TableSets(list(tables.values()), self._lr_scales)
        self.tables = tables
        self._has_stepped = False
        if self._stand_in is not None:
            self._stand_in.table_sets = self.table_sets

    def __reduce__(self) -> tuple[Any, ...]:
        """The gradient is left out, as a parameter's is."""
        return Link, (self.tables, self.local, self._lr_scales)

    def __setstate__(self, state: object) -> None:
        """Earlier releases pickled more."""

    def gradient(self, handle: Tensor) -> RowGradient | None:
        """The handle's `.grad`."""
        if self.pending is None and self.table_sets.all[0]._awaits_step:
            self.pending = []
        if self.pending is not None and self._stand_in is None:
            self._stand_in = RowGradient.of(self.table_sets, self.pending, handle.device)
        return self._stand_in

    def set_gradient(self, gradient: RowGradient | None) -> None:
        self._stand_in, self.pending = gradient, None if gradient is None else gradient.records

    def check_ranks(self) -> None:
        """Raises if every rank is about to train a separate table by mistake."""
        if not (self.local or self.table_sets.are_shared) and has_several_ranks():
            raise RuntimeError(
                "each rank would train a table of its own, and they would drift apart; call "
                "stepwell.distributed.shard(model), or pass local=True if that is what you want"
            )

    def _check_process(self, handle: Tensor) -> None:
        if handle.is_cpu and handle.is_shared() and not (self.local or self.table_sets.are_shared):
            raise RuntimeError(
                "this process shares the model's parameters with another, but would train its own "
                "copy of the table's rows; use a stepwell.distributed.ParameterServer to share "
                "them, or pass local=True"
            )

    def record(
        self, handle: Tensor, pass_: _native.ForwardPass, may_lack_rows: bool, grad: Tensor
    ) -> None:
        """Keeps the gradient of one forward pass's output: float32 on the CPU."""
        if self.process != os.getpid():
            self._check_process(handle)
        if not self.local and any(table._has_other_workers for table in self.table_sets.remote):
            _optimizer_checks.count_shared_pass()
        record = Record(pass_, grad, torch.is_grad_enabled())
        with self._lock:
            if self.pending is None:
                self.pending = []
            if not self.pending:
                self._lacks_rows = False
            elif len(self.pending) >= _MOST_RECORDS:
                self.pending[:] = [summed(self.pending, list(self.tables.values()))]
            self.pending.append(record)
            self._lacks_rows |= not may_lack_rows and pass_.has_keys_without_rows()

    def records(self) -> Records:
        """The gradients for a step that is about to begin. An error continues "the table ..."."""
        if not self.pending:
            return []
        self.check_ranks()  # A forward pass in eval() has not.
        if self._lacks_rows:
            raise ValueError(
                "has gradients from eval() for ids that have no row, and only training mode adds "
                "ids; call train() on the table's module, or freeze it with requires_grad_(False)"
            )
        if not self._has_stepped:
            for name, chosen in self.chosen.items():
                chosen.check(self.tables[name], f"{name!r} " if name else "")
            for table in self.tables.values():
                table._trained_through = weakref.ref(self.table_sets)
            self._has_stepped = True
        self.steps_begun += 1
        return [*map(Record.read, self.pending)]
