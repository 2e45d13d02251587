"""Sorts a module's tables into sets, so that a pass makes one call for each kind of table."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stepwell._native import ForwardPass, embed_at
from stepwell._rows import LocalSet, Records, Rows, TableSet, native_of


class TableSets:
    """The table sets of a fixed list of tables. Usually there is just one."""

    def __init__(self, tables: Sequence[Rows], lr_scales: Sequence[float] = ()) -> None:
        kinds: dict[Any, list[int]] = {}
        for index, table in enumerate(tables):
            kinds.setdefault(type(table)._set_class or index, []).append(index)

        def turn(kind: Any) -> tuple[bool, bool]:
            """Local tables come last, so that they stay unchanged if another process fails."""
            table_set = tables[kind] if isinstance(kind, int) else kind
            return not table_set._is_read_first, kind is LocalSet

        order = sorted(kinds, key=turn)
        self._members = [kinds[kind] for kind in order]
        self.all: list[TableSet] = [
            tables[kind] if isinstance(kind, int) else kind([tables[i] for i in kinds[kind]])
            for kind in order
        ]
        scales = [[lr_scales[i] if lr_scales else 1.0 for i in own] for own in self._members]
        self._trains = [*map(any, scales)]
        if self.all[0]._is_read_first:
            self.all[0]._lr_scales = scales[0]
        for table, scale in zip(tables, lr_scales, strict=False):
            if scale == 0:
                table._frozen_by = weakref.ref(self)
        self.checking_arguments = self.all[0]._checking_arguments

        self._local = tables if order == [LocalSet] else None
        self.dims = [table.dim for table in tables]
        self.table_ids = frozenset(map(id, tables))
        self.are_shared = all(table._is_shared for table in tables)
        self.are_read_only = all(table._is_read_only for table in tables)
        self.remote = [table for table in tables if table._is_shared]

    def embed(self, pass_: ForwardPass, counts: bool, out: Tensor) -> None:
        """As `TableSet._embed`, into a new float32 tensor. Each set writes its own columns."""
        if self._local:  # Making an array of `out` would take a tenth of a small pass.
            embed_at([*map(native_of, self._local)], pass_, counts, out.data_ptr())
            return
        for table_set, members, trains in zip(self.all, self._members, self._trains, strict=True):
            own = pass_.select(members) if len(self.all) > 1 else pass_
            table_set._embed(own, counts and trains, out.numpy())

    def divide(self, records: Records) -> list[tuple[TableSet, Records]]:
        """Each table set, with the records as they concern its tables."""
        if self._trains == [True]:
            return [(self.all[0], records)]
        return [
            (each, [(pass_.select(members), grad) for pass_, grad in records if trains])
            for each, members, trains in zip(self.all, self._members, self._trains, strict=True)
        ]
