"""Tables that are spread by key over the ranks of a process group, and trained in step."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable
from types import EllipsisType
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray

from stepwell import _native, _torch_private
from stepwell._rows import Floats, Keys, Rows
from stepwell._signals import interruptibly
from stepwell._table_arguments import (
    as_floats,
    as_keys,
    in_key_order,
    native_changes,
    native_options,
    row_type_or_saved,
    type_name,
)
from stepwell.distributed._collectives import on_all_ranks
from stepwell.distributed._sharded_set import ShardedSet
from stepwell.nn._module import TableModule
from stepwell.rules import Rule
from stepwell.table import ExportType, Path, Table

_Group = dist.ProcessGroup
_Result = TypeVar("_Result")

# By group name. All ranks make their tables in one order, so a count names the same table on each.
_tables_made = collections.Counter[str]()


def _own_shard(group: _Group) -> _native.Shard:
    return _native.Shard(group.rank(), group.size())


def _or_world(group: _Group | None) -> _Group:
    if (group := group or dist.group.WORLD) is None:
        raise RuntimeError("call torch.distributed.init_process_group() first")
    return group


def _interruptibly(group: _Group, operation: Callable[[], _Result]) -> _Result:
    """Runs a long operation of all ranks, which Ctrl-C on any of them stops on all."""
    return interruptibly(operation, functools.partial(on_all_ranks, group, "a signal handler"))


class ShardedTable(Rows):
    """A module's table after `shard()`. Each rank holds the rows of the keys that hash to it.

    Every rank must make each call, in the same order and from one thread; only `local_keys`, `dim`
    and `rule` are for one rank alone. A call that fails on one rank raises on all, and changes
    nothing.
    """

    _is_shared = True
    _set_class = ShardedSet
    _group: _Group
    _name: str  # The same on all ranks.
    _alone: ShardedSet  # For lookup().

    def __init__(self) -> None:
        raise TypeError("a ShardedTable comes from shard() or ShardedTable.load()")

    @classmethod
    def _wrap(cls, native: _native.Table, group: _Group) -> ShardedTable:
        table = cls.__new__(cls)
        _tables_made[group.group_name] += 1
        table._native, table._group = native, group
        table._shard = group.rank(), group.size()
        table._name = f"sharded table {_tables_made[group.group_name]}"
        table._alone = ShardedSet([weakref.proxy(table)])
        return table

    def _on_all_ranks(self, method: str, work: Callable[[], _Result]) -> list[_Result]:
        return on_all_ranks(self._group, f"{method}() of {self._name}", work)

    def _deserialize(self, serialized: Any) -> _native.Table:
        shard, dtype = _own_shard(self._group), self._native.options().dtype
        return interruptibly(lambda: _native.deserialize_shard(serialized, shard, None, dtype))

    def _checking_arguments(self) -> contextlib.AbstractContextManager[None]:
        return self._alone._checking_arguments()

    def _embed(self, pass_: _native.ForwardPass, counts: bool, out: Floats) -> None:
        self._alone._embed(pass_, counts, out)

    def _own_positions(self, keys: Keys) -> Keys:
        """The positions in `keys.ravel()` of the keys that belong to this rank."""
        positions, sizes = _native.split_keys(keys, self._group.size())
        return np.split(positions, np.cumsum(sizes))[self._group.rank()]

    def _agree_on_keys(self, method: str, prepare: Callable[[], Keys]) -> None:
        """Runs `prepare` on all ranks, and refuses the keys that it returns if any would be lost.

        A rank acts only on its own keys, so each key must be passed on the rank that has it.
        """

        def summarize() -> tuple[int, bool]:
            keys = np.unique(prepare())
            return zlib.crc32(keys.data), len(self._own_positions(keys)) == len(keys)

        checksums, only_own = zip(*self._on_all_ranks(method, summarize), strict=True)
        if len(set(checksums)) > 1 and not all(only_own):
            raise ValueError(f"ShardedTable.{method}: every rank must pass the same keys")

    def assign(self, keys: ArrayLike, rows: ArrayLike) -> None:
        """As `Table.assign`, with the same arguments on every rank."""
        changes: list[_native.PreparedChange] = []

        def prepare() -> Keys:
            ids = as_keys(keys)
            values = as_floats("rows", rows, (*ids.shape, self.dim)).reshape(-1, self.dim)
            own = self._own_positions(ids)
            changes.append(_native.prepare_assign(self._native, ids.ravel()[own], values[own]))
            return ids

        self._agree_on_keys("assign", prepare)
        changes[0].apply()

    def erase(self, keys: ArrayLike) -> int:
        """As `Table.erase`, with the same keys on every rank."""
        self._agree_on_keys("erase", lambda: as_keys(keys))
        return sum(self._on_all_ranks("erase", lambda: self._native.erase(as_keys(keys))))

    def evict(self, unseen: int) -> int:
        """As `Table.evict`, with the same argument on every rank."""
        each = self._on_all_ranks("evict", lambda: self._age_limit(unseen))
        if len(set(each)) > 1:
            raise ValueError(f"ShardedTable.evict: every rank must pass the same age, got {each}")
        return sum(self._on_all_ranks("evict", lambda: self._native.evict(each[0])))

    def configure(
        self,
        *,
        max_rows: int | EllipsisType | None = ...,
        min_count: int | EllipsisType = ...,
        admit_probability: float | EllipsisType = ...,
    ) -> None:
        """As `Table.configure`, with the same arguments on every rank.

        `max_rows` is for the whole table, and each rank holds to an equal share of it.
        """
        changes: list[_native.PreparedChange] = []

        def prepare() -> tuple[object, ...]:
            new = native_changes(max_rows, min_count, admit_probability)
            changes.append(_native.prepare_configure(self._native, new))
            return new.max_rows, new.min_count, new.admit_probability

        if len(set(self._on_all_ranks("configure", prepare))) > 1:
            raise ValueError("ShardedTable.configure: every rank must pass the same settings")
        changes[0].apply()

    def reset_state(self, rule: Rule | None = None) -> None:
        """As `Table.reset_state`, with the same argument on every rank."""
        changes: list[_native.PreparedChange] = []

        def prepare() -> object:
            changes.append(_native.prepare_reset(self._native, options := native_options(rule)))
            return repr(options.rule)

        if len(set(self._on_all_ranks("reset_state", prepare))) > 1:
            raise ValueError("ShardedTable.reset_state: every rank must pass the same rule")
        changes[0].apply()

    def stats(self) -> dict[str, int]:
        """`Table.stats`, summed over the ranks."""
        each = self._on_all_ranks("stats", Table._wrap(self._native).stats)
        return {name: sum(stats[name] for stats in each) for name in each[0]}

    def contains(self, keys: ArrayLike) -> NDArray[np.bool_]:
        """As `Table.contains`. Each rank may ask for different keys."""
        return self._query("contains", keys)

    def counts(self, keys: ArrayLike) -> NDArray[np.int64]:
        """As `Table.counts`. Each rank may ask for different keys."""
        return self._query("counts", keys)

    def _query(self, method: str, keys: ArrayLike) -> NDArray[Any]:
        answer, rank = getattr(Table._wrap(self._native), method), self._group.rank()
        asked = self._on_all_ranks(method, lambda: as_keys(keys))
        by_shard = self._on_all_ranks(
            method, lambda: [answer(each.flat[self._own_positions(each)]) for each in asked]
        )
        return in_key_order(asked[rank], [by_rank[rank] for by_rank in by_shard])

    def local_keys(self) -> Keys:
        """The keys that have a row on this rank, ascending."""
        return Table._wrap(self._native).keys()

    def save(self, path: Path, *, delta: bool = False) -> None:
        """As `Table.save`. All ranks write their parts at once, into a folder that they share."""
        _interruptibly(self._group, lambda: self._save(path, delta))

    def _save(self, path: Path, delta: bool) -> None:
        rank, native = self._group.rank(), self._native
        writers: list[_native.CheckpointWriter] = []  # Only rank 0 has one.
        with contextlib.ExitStack() as cleanup:

            def lock_folder() -> list[tuple[int, int | None]]:
                if rank == 0:
                    writers.append(_native.CheckpointWriter(path, bool(delta), states))
                    cleanup.callback(writers[0].close)
                return [writer.plan() for writer in writers]

            states = self._on_all_ranks("save", lambda: _native.save_state(native))
            (plan,) = self._on_all_ranks("save", lock_folder)[0]
            reports = self._on_all_ranks("save", lambda: _native.write_shard(native, path, *plan))
            committed = self._on_all_ranks("save", lambda: [w.commit(reports) for w in writers])
        _native.confirm_save(native, reports[rank], committed[0][0])

    def export(self, path: Path, dtype: ExportType | None = None, *, delta: bool = False) -> None:
        """As `Table.export`. All ranks write their rows at once, into a folder that they share."""
        _interruptibly(self._group, lambda: self._export(path, dtype, delta))

    def _export(self, path: Path, dtype: ExportType | None, delta: bool) -> None:
        writers: list[_native.ExportWriter] = []  # Only rank 0 has one.
        with contextlib.ExitStack() as cleanup:

            def lock_folder() -> None:
                if self._group.rank() == 0:
                    writers.append(_native.ExportWriter(path))
                    cleanup.callback(writers[0].close)

            def write_own() -> str:
                return _native.export_shard(self._native, path, type_name(dtype), bool(delta))

            self._on_all_ranks("export", lock_folder)
            reports = self._on_all_ranks("export", write_own)
            self._on_all_ranks("export", lambda: writers[0].commit(reports) if writers else None)

    @classmethod
    def load(
        cls, path: Path, *, process_group: _Group | None = None, dtype: str | None = None
    ) -> ShardedTable:
        """Reads a checkpoint that any number of ranks has saved. Every rank calls it.

        On another number of ranks than saved it, each rank reads the whole checkpoint. `dtype` is
        as for `Table.load`.
        """
        group = _or_world(process_group)
        loaded: list[_native.Table] = []

        def load_own() -> int | None:
            loaded.clear()  # Of an attempt that a signal has stopped.
            loaded.append(_native.load_shard(path, _own_shard(group), row_type_or_saved(dtype)))
            return _native.save_state(loaded[0])[0]

        checksums = _interruptibly(group, lambda: on_all_ranks(group, "load()", load_own))
        if len(set(checksums)) > 1:
            raise ValueError(f"{path}: the ranks have read different checkpoints")
        return cls._wrap(loaded[0], group)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded table cannot be copied or pickled; use its save()")


def _describe(table: Table) -> dict[str, Any]:
    """What must be equal on all ranks before a table is sharded."""
    keys = table.keys()
    checksum = zlib.crc32(table.lookup(keys).data, zlib.crc32(keys.data)) if len(keys) else 0
    return {"dim": table.dim, "rows": len(keys), "checksum": checksum} | table._settings()


def _refuse_differences(each: list[dict[tuple[str, str], dict[str, Any]]]) -> None:
    """Takes each rank's descriptions, by module and table. Only their seeds may differ."""
    unseeded = [{name: s | {"seed": None} for name, s in settings.items()} for settings in each]
    for rank, settings in enumerate(unseeded):
        if settings != unseeded[0]:
            place = next(p for p in (*settings, *each[0]) if settings.get(p) != unseeded[0].get(p))
            raise ValueError(
                "shard: all ranks must start with the same tables, in the same order and with the "
                f"same rows, but for {'.'.join(filter(None, place))!r} rank 0 has "
                f"{each[0].get(place)}, and rank {rank} {each[rank].get(place)}"
            )


def shard(
    model: torch.nn.Module, *, process_group: _Group | None = None
) -> set[torch.nn.Parameter]:
    """Spreads the model's tables over the ranks by key, each under the first rank's seed.

    Call it on every rank, before wrapping the model. It has DDP ignore the tables' handles, and
    returns them for FSDP2's `ignored_params`. Tables that are `local` or remote stay as they are.
    """
    group = _or_world(process_group)
    modules = {name: m for name, m in model.named_modules() if isinstance(m, TableModule)}
    plain = {
        (path, name): table
        for path, module in modules.items()
        for name, table in module._named_tables().items()
        if isinstance(table, Table) and not module.local
    }

    def describe_all() -> dict[tuple[str, str], dict[str, Any]]:
        """Ranks match tables by their positions, so those must agree too, and what is shared."""
        positions = {table: i for i, table in enumerate(dict.fromkeys(plain.values()))}
        return {
            (path, name): _describe(table)
            | {"position": positions[table], "features": modules[path]._features_of(name)}
            for (path, name), table in plain.items()
        }

    each = on_all_ranks(group, "shard()", describe_all)
    _refuse_differences(each)

    shards: dict[Table, _native.Table] = {}  # By table, since two modules may have the same.

    def take_own_keys() -> None:
        for place, table in plain.items():
            if table not in shards:
                shards[table] = _native.deserialize_shard(
                    table._native.serialize(), _own_shard(group), each[0][place]["seed"]
                )

    _interruptibly(group, lambda: on_all_ranks(group, "shard()", take_own_keys))
    sharded = {table: ShardedTable._wrap(native, group) for table, native in shards.items()}
    for path, module in modules.items():
        if own := {name: sharded[t] for (parent, name), t in plain.items() if parent == path}:
            module._assign_tables(own)

    handles = {module.handle for module in modules.values()}
    names = [name for name, p in model.named_parameters(remove_duplicate=False) if p in handles]
    _torch_private.hide_from_ddp(model, names)
    return handles
