"""How checkpoint libraries meet a table module's entry in `state_dict()`, one uint8 tensor.

`stepwell.checkpoint` streams the rows by itself, and has the entry left empty.

`torch.distributed.checkpoint` fills tensors in place, and takes those with one key on several ranks
to be equal. Neither suits a table, and the library has no hook for a plain tensor. So entries are
marked, and its default planners get steps that act on marked tensors only:

    a plain table      is loaded into an entry that is first given the saved size
    a sharded table    has an empty entry, and each shard is saved under a key of its own
    a local table      is refused, if several ranks have one

`async_save` plans on a copy of the entries, perhaps in another process, so it refuses the last two.

The library loads dense weights into the model itself, so programs may skip `load_state_dict`. A
module therefore takes its rows as soon as they have been read.
"""

from __future__ import annotations

import collections
import functools
import importlib
import re
import sys
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from stepwell import _native
from stepwell._rows import Rows
from stepwell._signals import interruptibly
from stepwell._switch import Switch
from stepwell._table_arguments import row_type
from stepwell._wrapping import run_before
from stepwell.nn._handle import has_several_ranks
from stepwell.table import Table

if TYPE_CHECKING:
    from stepwell.nn._module import TableModule

# Set to "local" or "sharded" on such entries. Unlike the maps below, it survives deepcopy().
_KIND = "_stepwell_table_kind"
_modules: Any = WeakTensorKeyDictionary()  # By entry: a weak reference to its module.
_shards_read: Any = WeakTensorKeyDictionary()  # By entry and table name: the serialized shards.
_kinds: weakref.WeakKeyDictionary[TableModule, str] = weakref.WeakKeyDictionary()  # Of _KIND.

# By load planner and key: an entry that needs this key, and all the keys that it still waits for.
_waiting: weakref.WeakKeyDictionary[Any, dict[str, tuple[Tensor, set[str]]]]
_waiting = weakref.WeakKeyDictionary()

_SHARD_KEY = re.compile(r"(.*)/shard-(\d+)-of-(\d+)", re.DOTALL)

# Has table modules give an empty entry, and ignore the one that they are given.
rows_left_out = Switch("rows_left_out")


def marked(entry: Tensor, module: TableModule) -> Tensor:
    """Returns `entry`, after noting that it is this module's."""
    _modules[entry] = weakref.ref(module)
    if any(rows._shard for rows in module._named_tables().values()):
        setattr(entry, _KIND, "sharded")
    elif module.local and len(entry) and has_several_ranks():
        setattr(entry, _KIND, "local")
    if hasattr(entry, _KIND):
        _kinds[module] = getattr(entry, _KIND)
    # Importing the library takes seconds, which is worth it only where a save could lose rows.
    if "torch.distributed.checkpoint" in sys.modules or hasattr(entry, _KIND):
        _extend_library()
    return entry


def tables_from_shards(entry: Tensor, tables: dict[str, Rows]) -> dict[str, Rows]:
    """New rows for `tables`, from the shards that PyTorch's library read with `entry`."""
    loaded: dict[str, Rows] = {}
    for name, shards in _shards_read.get(entry, {}).items():
        if name in tables:
            arrays, own = [each.numpy() for each in shards], tables[name]._shard or (0, 1)
            dtype = row_type(tables[name].dtype)
            job = functools.partial(_native.deserialize_shards, arrays, _native.Shard(*own), dtype)
            loaded[name] = Table._wrap(interruptibly(job))
    return loaded


def _tables_of(entry: Any) -> dict[str, Rows]:
    """Empty, unless it is the very tensor that a module's `state_dict()` gave."""
    module = _modules[entry]() if isinstance(entry, Tensor) and entry in _modules else None
    return {} if module is None else module._named_tables()


def _kind_at(state: Mapping[Any, Any], key: Any) -> str | None:
    """The _KIND of a state's value, or None.

    A clone of an entry has lost its mark. It is known by its key and the handle beside it, and is
    taken to be of the kind that a module in this process has.
    """
    value = state.get(key)
    if not isinstance(value, Tensor):
        return None
    if hasattr(value, _KIND) or value in _modules:
        return getattr(value, _KIND, None)
    prefix = str(key).removesuffix("_extra_state")
    if prefix == key or value.dtype != torch.uint8 or f"{prefix}handle" not in state:
        return None
    kind = "local" if value.numel() else "sharded"
    return kind if kind in _kinds.values() else None


def _refuse(key: str, cause: str) -> NoReturn:
    raise ValueError(
        f"torch.distributed.checkpoint cannot save the rows of {key}: {cause}; use "
        "stepwell.checkpoint.save"
    )


def _add_own_shards(planner: Any) -> None:
    added = {}
    for key, entry in planner.state_dict.items():
        if _kind_at(planner.state_dict, key) != "sharded":
            continue
        if not (tables := _tables_of(entry)):
            _refuse(key, "they are sharded, and it got a copy of the entry in state_dict()")
        for name, rows in tables.items():
            if rows._shard is None:
                _refuse(key, "only some of its tables are sharded")
            index, count = rows._shard
            added[f"{key}/{name}/shard-{index}-of-{count}"] = torch.from_numpy(rows._serialize())
    if added:
        planner.state_dict = planner.state_dict | added
        planner.mappings |= {key: (key,) for key in added}


def _refuse_rows_that_would_be_lost(planner: Any, plans: list[Any]) -> None:
    writers = collections.Counter(item.index.fqn for plan in plans for item in plan.items)
    for key in (key for key, count in writers.items() if count > 1):
        if _kind_at(planner.state_dict, key) == "local":
            _refuse(key, "with local=True each rank has its own, and it would keep only one's")
        if shard := _SHARD_KEY.fullmatch(key):
            _refuse(
                shard[1], "several groups of ranks have their own, and it would keep only one's"
            )


def _refuse_staging(stager: Any, state: Any, prefix: str = "") -> None:
    if isinstance(state, list | tuple):
        state = dict(enumerate(state))
    for name, value in state.items() if isinstance(state, Mapping) else ():
        if kind := _kind_at(state, name):
            cause = f"they are {kind}, so each rank has its own, which async_save would lose"
            _refuse(f"{prefix}{name}", cause)
        _refuse_staging(stager, value, f"{prefix}{name}.")


def _make_room_for_rows(planner: Any) -> None:
    saved = planner.metadata.state_dict_metadata
    shards_of: dict[str, dict[tuple[int, int], str]] = collections.defaultdict(dict)
    for shard in filter(None, map(_SHARD_KEY.fullmatch, saved)):
        shards_of[shard[1]][int(shard[2]), int(shard[3])] = shard[0]
    for key, entry in list(planner.state_dict.items()):
        tables = _tables_of(entry)
        if not tables or not hasattr(saved.get(key), "size"):
            continue
        if saved[key].size != entry.shape:
            entry.data = entry.new_empty(saved[key].size)
        unread = {key} if len(entry) else set()
        _shards_read[entry] = {}
        for name, rows in tables.items():
            if not (shards := shards_of.get(f"{key}/{name}")):
                continue
            if rows._is_shared and not rows._shard:
                raise ValueError(f"{key}: a {type(rows).__name__} cannot take the saved rows")
            needed = [rows._shard] if rows._shard in shards else sorted(shards)
            room = {shards[each]: entry.new_empty(saved[shards[each]].size) for each in needed}
            _shards_read[entry][name] = list(room.values())
            planner.state_dict |= room
            unread |= room.keys()
        _waiting.setdefault(planner, {}).update(dict.fromkeys(unread, (entry, unread)))


def _take_rows_once_read(planner: Any, read_item: Any) -> None:
    key = read_item.dest_index.fqn
    if key in _waiting.get(planner, ()):
        entry, unread = _waiting[planner].pop(key)
        unread.remove(key)
        if not unread and (module := _modules[entry]()) is not None:
            module.set_extra_state(entry)


@functools.cache
def _extend_library() -> None:
    library = importlib.import_module("torch.distributed.checkpoint")
    run_before(library.DefaultSavePlanner, "create_local_plan", _add_own_shards)
    run_before(library.DefaultSavePlanner, "create_global_plan", _refuse_rows_that_would_be_lost)
    run_before(library.DefaultLoadPlanner, "create_local_plan", _make_room_for_rows)
    run_before(library.DefaultLoadPlanner, "commit_tensor", _take_rows_once_read)
    for name in ("BlockingAsyncStager", "DefaultStager"):
        if stager := getattr(library.staging, name, None):  # Older releases have only the first.
            run_before(stager, "stage", _refuse_staging)
