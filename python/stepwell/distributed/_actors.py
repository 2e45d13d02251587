"""The Ray actors of a parameter server: one for each shard, and a ledger that outlives them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import ray

from stepwell import _native
from stepwell._rows import Floats, Keys
from stepwell._table_arguments import may_refuse_keys
from stepwell.distributed._changes import ChangeLog
from stepwell.distributed._protocol import READS, Caller, Callers, Header, Reply
from stepwell.table import Table

# A rule as the library reports it, by name and values. Passed on in this form, it meets the same
# checks as in a local table's step.
NativeRule = tuple[str, dict[str, Any]]


class Cursor(NamedTuple):
    """A shard as a geo worker last saw it."""

    restarts: int = -1
    removals: int = 0
    position: int = 0  # In its ChangeLog.
    rounds: int = 0  # How many of the worker's rounds of changes it had.


class Fetched(NamedTuple):
    keys: Keys
    rows: Floats
    cursor: Cursor
    is_whole: bool  # Whether these are all its rows, and not only those that have changed.
    saved: int  # The worker's rounds in the checkpoint that the shard would restart from.
    written: int  # The same for the latest save, which may be unfinished.


class Saved(NamedTuple):
    """A shard's last checkpoint, and the messages that it already contains."""

    path: str
    checksum: int
    callers: Callers


# What a shard needs to restart: a checkpoint, and the rule and limits that were changed by hand.
Restart = tuple[Saved | None, NativeRule | None, dict[str, Any]]


class Ledger:
    """Remembers for the shards what they cannot: that they have run before, and how to resume."""

    def __init__(self, shards: int) -> None:
        self._starts = [0] * shards
        self._saved: list[Saved | None] = [None] * shards
        self._rule: NativeRule | None = None
        self._limits: dict[str, Any] = {}

    def count_start(self, index: int) -> int:
        """Returns how many times the shard has started before."""
        self._starts[index] += 1
        return self._starts[index] - 1

    def restart(self, index: int) -> Restart:
        return self._saved[index], self._rule, self._limits

    def record_save(self, saved: list[Saved | None]) -> None:
        self._saved = saved

    def record_rule(self, rule: NativeRule) -> None:
        self._rule = rule

    def record_limits(self, limits: dict[str, Any]) -> None:
        self._limits |= limits


def require_every_key(options: _native.TableOptions) -> None:
    """Raises if a server with these options cannot serve geo workers."""
    if may_refuse_keys(options):
        raise ValueError(
            "GeoTable: the server must keep every key, with no min_count, admit_probability "
            "or max_rows, as the copies could not agree on which have a row"
        )


class Shard:
    """Holds the rows of the keys that hash to it. A message named x runs the method `_x`."""

    _rows: _native.Table

    def __init__(self, ledger: str, index: int, count: int, source: str | Table) -> None:
        """`source` is the checkpoint to start from, or an empty table with the settings."""
        self._callers = Callers()
        self._log: ChangeLog | None = None  # Kept from the first geo worker on.
        self._restarts = self._removals = 0
        self._last_pusher: str | None = None
        self._saved = Callers()  # As they are in the checkpoint.
        self._written = Callers() if isinstance(source, str) else None  # And in the latest save.
        self._reloaded: str | None = None
        self._failure: Exception | None = None  # Why it has no rows; every call raises this.
        shard = _native.Shard(index, count)
        try:
            keeper: Any = ray.get_actor(ledger)
            restarts: Any = ray.get(keeper.count_start.remote(index))
            self._restarts = restarts
            if restarts:
                self._reload(shard, lambda: ray.get(keeper.restart.remote(index)))
            elif isinstance(source, str):
                self._rows = _native.load_shard(source, shard)
            else:
                self._rows = _native.make_shard(source.dim, source._native.options(), shard)
        except Exception as error:
            lost = RuntimeError(f"shard {index} has restarted, and its rows are lost: {error}")
            has_restarted = ray.get_runtime_context().was_current_actor_reconstructed
            self._failure = lost if has_restarted else error

    def _reload(self, shard: _native.Shard, ask_ledger: Callable[[], Restart]) -> None:
        saved, _, _ = ask_ledger()
        while saved is not None:
            path = saved.path
            self._rows = _native.load_shard(path, shard)
            # A save may have finished while we waited for the folder's lock.
            saved, rule, limits = ask_ledger()
            if saved and saved.path == path:
                if _native.save_state(self._rows)[0] != saved.checksum:
                    raise ValueError(f"{path} is no longer the checkpoint that the server saved")
                self._saved = self._written = saved.callers
                self._callers, self._reloaded = saved.callers.copy(), path
                self._set_rule(rule)
                if limits:
                    self._configure(limits)
                return
        raise ValueError("the server was never saved")

    def call(self, header: Header, method: str, *arguments: Any) -> Reply | None:
        """Runs a message by the rules of _protocol.py. Returns None if it has come too early."""
        if self._failure:
            raise self._failure
        name, number, oldest = header
        caller = self._callers.get(name, Caller())
        expected = max(caller.next_number, oldest)
        if number > expected:
            return None
        was_overtaken = caller.pushes > 0 and self._last_pusher not in (name, None)
        result: Any
        if method in READS:
            result = getattr(self, f"_{method}")(*arguments)
        elif number < expected:  # Rows are too large to keep, so they are read again.
            result = self._lookup(arguments[0]) if method == "pull" else caller.erased
        else:
            result = getattr(self, f"_{method}")(*arguments)
            erased = result if method in ("erase", "evict") else 0
            self._removals += erased > 0
            self._last_pusher = name if method == "push" else self._last_pusher
            caller = Caller(number + 1, caller.pushes + (method == "push"), erased)
            self._callers.remember(name, caller)
        return Reply(result, self._restarts, caller.pushes, was_overtaken, self._reloaded)

    @property
    def _table(self) -> Table:
        return Table._wrap(self._rows)

    def _read(self, name: str, *arguments: Any) -> Any:
        """One of `Table`'s properties, or of its methods that change nothing."""
        member = getattr(self._table, name)
        return member(*arguments) if callable(member) else member

    def _twin(self) -> Table:
        return Table._wrap(_native.Table(self._rows.dim(), self._rows.options()))

    def _lookup(self, request: Any, counts: bool = False) -> Floats:
        pass_ = _native.read_requests(request, [self._rows.dim()])
        rows = np.empty(pass_.output_size, np.float32)
        _native.answer([self._rows], pass_, counts, rows)
        return rows

    def _check_room(self, needed: list[int]) -> None:
        """Takes a call's distinct keys on each shard, so that all shards refuse it or none does."""
        most, shards = self._rows.options().max_rows, len(needed)
        if most and any(size > (most + index) // shards for index, size in enumerate(needed)):
            raise ValueError(
                f"ParameterServer: this call has {needed} distinct keys for the shards, but each "
                f"has only its share of max_rows={most}; raise that, or split the call"
            )

    def _pull(self, request: Any, needed: list[int]) -> Floats:
        self._check_room(needed)
        return self._lookup(request, counts=True)

    def _push(
        self, keys: Keys, grads: Floats, duplicates: str, dropped: int, rule: NativeRule | None
    ) -> None:
        self._set_rule(rule)
        self._log_write(keys)
        self._rows.push(keys, grads, _native.Duplicates[duplicates])
        _native.count_dropped(self._rows, dropped)

    def _assign(self, keys: Keys, rows: Floats, needed: list[int]) -> None:
        self._check_room(needed)
        self._log_write(keys)
        self._rows.assign(keys, rows)

    def _erase(self, keys: Keys) -> int:
        return self._table.erase(keys)

    def _evict(self, unseen: int) -> int:
        return self._table.evict(unseen)

    def _set_rule(self, rule: NativeRule | None) -> None:
        if rule is not None:
            _native.set_rule(self._rows, *rule)

    def _configure(self, limits: dict[str, Any]) -> None:
        self._table.configure(**limits)

    def _export(self, path: str, dtype: str | None, delta: bool) -> str:
        return _native.export_shard(self._rows, path, dtype, delta)

    # Geo mode.

    def _log_write(self, keys: Keys) -> None:
        """Comes before the write, so that nothing can fail after it."""
        if self._log is not None:
            self._log.append(keys)

    def _rounds_of(self, worker: str, known: Cursor) -> int:
        """A worker that `_callers` has forgotten is believed, unless the shard has restarted."""
        believed = Caller(known.rounds if known.restarts == self._restarts else 0)
        return self._callers.get(worker, believed).next_number

    def _add(self, worker: str, known: Cursor, rounds: range, keys: Keys, sums: Floats) -> None:
        """Adds the changes of these rounds if they are the next, so a worker may repeat any."""
        if self._rounds_of(worker, known) == rounds.start:
            require_every_key(self._rows.options())
            self._table.pull(keys)  # Creates the missing rows, as the workers did.
            self._push(keys, sums, "sum", 0, None)
            self._callers.remember(worker, Caller(rounds.stop))

    def _fetch(self, worker: str, known: Cursor) -> Fetched:
        self._log = self._log or ChangeLog(self._rows)
        saved = written = rounds = self._rounds_of(worker, known)
        if self._written is not None:  # Without a save there is no restart, and nothing to keep.
            saved, written = (c.get(worker, Caller())[0] for c in (self._saved, self._written))
        now = Cursor(self._restarts, self._removals, self._log.position, rounds)
        is_whole = (known.restarts, known.removals) != (now.restarts, now.removals)
        keys = self._table.keys() if is_whole else self._log.since(known.position)
        return Fetched(keys, self._table.lookup(keys), now, is_whole, saved, written)

    # The three phases of ParameterServer.save().

    def _save_state(self) -> Any:
        return _native.save_state(self._rows)

    def _write(self, path: str, *plan: Any) -> tuple[str, Callers]:
        """With the callers, so that after a restart no message in the checkpoint runs again."""
        self._written = self._callers.copy()
        return _native.write_shard(self._rows, path, *plan), self._written

    def _confirm(self, report: str, callers: Callers, checksum: int) -> None:
        self._saved = callers
        _native.confirm_save(self._rows, report, checksum)
