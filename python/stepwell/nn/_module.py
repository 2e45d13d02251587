"""What all table modules share: owning tables, saving and copying them, and reading rows."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import Self

from stepwell import _native, _torch_private
from stepwell._process_groups import has_several_ranks
from stepwell._rows import Rows
from stepwell._signals import interruptibly
from stepwell._table_arguments import ModuleOptions, may_refuse_keys, row_type
from stepwell._tensors import LINK, plain
from stepwell.nn import _inputs, _settings, _state_dicts
from stepwell.nn._autograd import Batch, ReadRows
from stepwell.nn._handle import Detached, Handle, Saved, adopt, as_plain_parameter
from stepwell.nn._inputs import dense
from stepwell.nn._link import Link
from stepwell.table import Table

Bytes = NDArray[np.uint8]

_FLOATS = torch.empty(0, dtype=torch.float32, device="cpu")


def new_table(dim: int, options: ModuleOptions) -> Table:
    """A module's table. Unless it is given a seed, it draws one from PyTorch's generator."""
    if "rule" in options:
        raise TypeError("a module's table takes its rule from the optimizer")
    if "dtype" in options:
        raise TypeError("pass row_dtype for the type of the rows, and call .to() for the output's")
    settings: dict[str, Any] = dict(options)
    settings["dtype"] = row_type(settings.pop("row_dtype", "float32"), "row_dtype").name
    if "seed" not in settings:
        settings["seed"] = int(torch.randint(2**62, (), device="cpu"))
    return Table(dim, **settings)


def _from_shards(like: Rows, shards: list[Tensor]) -> Rows:
    if like._is_shared and not like._shard:
        raise ValueError(f"a {type(like).__name__} cannot take the saved rows")
    arrays, own = [each.numpy() for each in shards], _native.Shard(*(like._shard or (0, 1)))
    dtype = row_type(like.dtype)
    return Table._wrap(interruptibly(lambda: _native.deserialize_shards(arrays, own, dtype)))


class TableModule(torch.nn.Module):
    """A module whose weights are the rows of one or more tables.

    Its only parameter, `handle`, is a placeholder by which an optimizer finds the tables.
    """

    def __init__(
        self, tables: dict[str, Rows], local: bool, lr_scales: Sequence[float] = ()
    ) -> None:
        super().__init__()
        self.handle = torch.nn.Parameter(torch.full((1,), -0.0))  # As saved files have it.
        self._link = Link(tables, local, lr_scales)
        adopt(self.handle, self._link)

    def _features_of(self, name: str) -> dict[str, int]:
        """The features that read this table, each with its place among the module's."""
        return {}

    def _join_saved(self, saved: dict[str, Bytes]) -> Bytes:
        """Makes the entry in `state_dict()` from the serialized tables, which may be none."""
        raise NotImplementedError

    def _split_saved(self, entry: Bytes, *, any_tables: bool = False) -> dict[str, Bytes]:
        """Undoes `_join_saved`. It refuses another order of features, and other tables."""
        raise NotImplementedError

    @property
    def local(self) -> bool:
        """Whether each rank or worker is meant to train weights of its own."""
        return self._link.local

    def _named_tables(self) -> dict[str, Rows]:
        """The tables, in a dict that must not be changed. A module's only table has the name ""."""
        return self._link.tables

    def _assign_tables(self, tables: Mapping[str, Rows]) -> None:
        """Puts these tables in the place of those with the same names."""
        held = self._link.tables
        for name, table in tables.items():
            if not isinstance(table, Rows) or table.dim != held[name].dim:
                where = f" for {name!r}" if name else ""
                raise ValueError(
                    f"expected a stepwell.Table of dim {held[name].dim}{where}, got {table!r}"
                )
        merged = {**held, **tables}
        if len(set(map(id, merged.values()))) < len(held):
            raise ValueError("one table cannot have two names; share it with Feature(table=...)")
        for name in tables.keys() & self._link.chosen:
            self._link.chosen[name].note_replacement(held[name], tables[name])
        self._link.take_tables(merged)

    def _take_loaded(self, natives: dict[str, _native.Table]) -> None:
        """Gives the tables with these names other rows. The `Table` objects stay the same."""
        for name, native in natives.items():
            if chosen := self._link.chosen.get(name):
                chosen.note_replacement(self._link.tables[name], Table._wrap(native))
            self._link.tables[name]._native = native
        self._link.take_tables(self._link.tables)

    def get_extra_state(self) -> Any:
        """Copies the rows, their optimizer state and the settings into one uint8 tensor."""
        tables = self._named_tables()
        if _state_dicts.rows_left_out.is_on():
            return torch.from_numpy(self._join_saved({}))
        if shared := [t for t in tables.values() if t._is_shared and not t._is_read_only]:
            return _state_dicts.RowsElsewhere(self, type(shared[0]).__name__)
        saved = {name: table._serialize() for name, table in tables.items() if not table._is_shared}
        entry = torch.from_numpy(self._join_saved(saved))
        if self.local and saved and has_several_ranks():
            entry = entry.as_subclass(_state_dicts.RowsOfOneRank)
        return _state_dicts.marked(entry, self)

    def set_extra_state(self, state: Any) -> None:
        """Replaces the tables' contents and settings with what `get_extra_state` returned."""
        if not (isinstance(state, _state_dicts.RowsElsewhere) and state.module is self):
            self._load_tables(state, {})

    def _load_tables(self, state: Any, shards: Mapping[str, list[Tensor]]) -> None:
        """`shards` has, by table, the serialized shards that were saved beside the entry."""
        if isinstance(state, _state_dicts.RowsElsewhere):
            state = torch.empty(0, dtype=torch.uint8, device="cpu")
        if not isinstance(state, Tensor) or state.dtype != torch.uint8:
            raise ValueError("a table's state must be the uint8 tensor that state_dict() gave")
        if _state_dicts.rows_left_out.is_on():
            return
        entry = dense("a table's state", state).cpu().contiguous().numpy()
        saved = self._split_saved(entry) if len(entry) > 0 else {}
        loaded = {name: _from_shards(self._link.tables[name], shards[name]) for name in shards}
        for name, table in self._link.tables.items():
            if name in saved:
                loaded[name] = Table._wrap(table._deserialize(saved[name]))
            if name in loaded:
                if loaded[name].dim != table.dim:
                    raise ValueError(
                        f"the saved {_settings.table_named(name)} has dim {loaded[name].dim}, and "
                        f"this one {table.dim}"
                    )
            elif not table._is_read_only:
                place = f"module.tables[{name!r}]" if name else "module.table"
                raise ValueError(
                    f"this state has no rows, as its {_settings.table_named(name)} was sharded or "
                    f"remote, or a Snapshot. To serve, first set {place} to a Snapshot. If "
                    "torch.distributed.checkpoint saved it, give its load() "
                    "planner=stepwell.checkpoint.LoadPlanner(). Otherwise remove its two keys, "
                    f"load with strict=False, and set {place} to a table from load()"
                )
        self._take_loaded({name: table._native for name, table in loaded.items()})

    # PyTorch copies, converts and loads the handle as it would any parameter.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if plain(self.handle).is_shared() and type(self.handle) is not Handle:
            self._link.process = None  # Another process has sent it.
        adopt(self.handle, self._link)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with as_plain_parameter(self, self._link):
            if not self.handle.is_shared():
                self._link.process = os.getpid()
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            seal = _state_dicts.seal_of(destination.get(f"{prefix}_extra_state"))
            saved = torch.full_like(plain(self.handle), seal) if seal else plain(self.handle)
            destination[f"{prefix}handle"] = saved.as_subclass(Saved)

    def _check_keys(self, keys: Mapping[str, Any], prefix: str) -> None:
        """A state that is meant to bring rows must not leave them, even with `strict=False`."""
        if f"{prefix}_extra_state" in keys or _state_dicts.rows_left_out.is_on():
            return
        if f"{prefix}weight" in keys and not hasattr(self, "weight"):
            raise RuntimeError(
                f"load_state_dict: a table has no {prefix}weight. Take it out of the state, pass "
                "it to module.table.assign(ids, rows), and load the rest with strict=False"
            )
        if f"{prefix}handle" in keys and not self._link.table_sets.are_shared:
            raise RuntimeError(
                f"load_state_dict: the state has {prefix}handle, but not {prefix}_extra_state, "
                "which holds the rows. Save both, or remove both to leave the table as it is"
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        self._check_keys(state_dict, prefix)
        if isinstance(given := state_dict.get(f"{prefix}handle"), Tensor):
            _state_dicts.check_seal(plain(given), state_dict.get(f"{prefix}_extra_state"), prefix)
            # This dict is load_state_dict's own.
            state_dict[f"{prefix}handle"] = torch.full_like(plain(given), -0.0)
        with as_plain_parameter(self, self._link):
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def _other_handle(self) -> Tensor:
        """For a module whose `handle` is not the usual one: what to use, if it is harmless."""
        handle, link = self.handle, self._link
        if getattr(handle, LINK, link) is not link:
            raise RuntimeError(
                "two table modules share one handle, as after tying them or a functional_call with "
                "another's parameters; call one module twice instead"
            )
        if type(handle) is torch.nn.Parameter and not _torch_private.is_managed_by_fsdp(self):
            adopt(handle, link)
            link.set_gradient(None)  # That was the last handle's.
        elif not isinstance(handle, Detached):
            raise RuntimeError(
                "a table's handle was replaced by another tensor, as by functional_call, "
                "DataParallel or FSDP, but its rows cannot be. Assign to module.table to read "
                "others. Under FSDP, pass what stepwell.distributed.shard(model) returns as "
                "ignored_params"
            )
        return handle

    def _check_repeating(self, count: bool) -> None:
        """For a forward pass that activation checkpointing repeats during backward."""
        options = (table._native.options() for table in self._link.tables.values())
        if not count or any(map(may_refuse_keys, options)):
            raise RuntimeError(
                "activation checkpointing would read these ids twice and may see other rows; keep "
                "count=False, or a table with min_count, admit_probability or max_rows, outside it"
            )

    def _read_rows(self, read: Callable[..., Batch], *inputs: Any, count: bool = True) -> Tensor:
        """Returns the pooled rows of `read(*inputs)`. With few ids, each line here shows."""
        link = self._link
        handle: Any = self._parameters.get("handle")
        try:
            _inputs.refuse_tracing()
            pass_, shape, place, weights = read(*inputs)
            if type(handle) is not Handle or handle._stepwell_link is not link:
                handle = self._other_handle()
            with _torch_private.without_torch_function():
                trains, dtype = handle.requires_grad, handle.dtype
            training = trains and self.training
            if training:
                link.check_ranks()
                if _torch_private.in_backward():
                    self._check_repeating(count)
            rows = _FLOATS.new_empty(*shape)
        except Exception:
            with link.table_sets.checking_arguments():
                raise
        link.table_sets.embed(pass_, training and count, rows)
        if dtype is not torch.float32 or not place.is_cpu:
            rows = rows.to(place.device, dtype)
        anchor = handle if trains and not link.table_sets.are_read_only else None
        if weights or (anchor is not None and torch.is_grad_enabled()):
            call = link, pass_, training or not count, weights
            rows = ReadRows.apply(anchor, [rows], call, *(weights[0] if weights else ()))
        return rows
