"""`GeoTable`: each worker trains a whole copy of a table, and now and then shares its changes."""

import dataclasses
import itertools
import uuid
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from stepwell import _native, rules
from stepwell._rows import Floats, Keys, Records, TrainableRows
from stepwell._table_arguments import Duplicates, as_keys, whole
from stepwell.distributed._actors import Cursor, Fetched, require_every_key
from stepwell.distributed._channel import Message
from stepwell.distributed._server import ParameterServer
from stepwell.rules import Rule
from stepwell.table import Table


@dataclasses.dataclass
class _Round:
    """The updates between two syncs. Each field is filled once, so a sync can resume anywhere."""

    number: int
    updates: list[Keys] = dataclasses.field(default_factory=list)  # The keys of each.
    differences: list[Any] = dataclasses.field(default_factory=list)  # Empty, or one result.


class GeoTable(TrainableRows):
    """One worker's copy of a server's table, which it trains without waiting for anyone.

    After every `every` pushes or optimizer steps, it sends its changes, divided by `workers`, and
    takes in those of the others. If that fails, the next `pull`, `push` or step raises the error,
    and the next good sync catches up. It is for one thread at a time.

    It holds each row twice. Once the server has a checkpoint, it also keeps the sum of its changes
    since then, and sends that again to a shard that restarts. After such a restart, or an `erase`
    or `evict` on the server, a sync fetches all of the shard's rows.

    Args:
        server: Its rule must be `Sum` and its dtype float32, and it must admit and keep every key.
        rule: How this copy trains. Its optimizer state is not shared.
        workers: How many copies train at once.
        every: The number of updates between syncs.
    """

    _is_shared = True

    def __init__(self, server: ParameterServer, *, rule: Rule, workers: int, every: int) -> None:
        base = server._current_twin()
        if base.rule != rules.Sum():
            raise ValueError(f"GeoTable: the server's rule must be Sum, got {base.rule}")
        if base.dtype != "float32":
            raise ValueError(
                "GeoTable: the server's dtype must be float32, since rounding would blur the "
                f"differences that workers exchange; got {base.dtype}"
            )
        require_every_key(base._native.options())
        if min(whole("workers", workers), whole("every", every)) < 1:
            raise ValueError("GeoTable: workers and every must be at least 1")
        self._server, self._workers, self._every = server, workers, every
        settings: dict[str, Any] = base._settings() | {"rule": rule}
        self._native = Table(server.dim, **settings)._native
        self._base = base._native  # The server's rows as we last knew them, plus what we sent.
        self._name = uuid.uuid4().hex
        self._cursors = [Cursor()] * server._shards
        self._round = _Round(0)
        # The changes that no checkpoint of the server has, by their rounds and in that order.
        self._unsaved: dict[range, tuple[Keys, Floats]] = {}
        self._step: tuple[_native.TableUpdate, Keys] | None = None  # Until we know if it was taken.
        self._failure: Exception | None = None  # Of the last automatic sync, until it is raised.
        self.sync()

    def push(self, keys: ArrayLike, grads: ArrayLike, *, duplicates: Duplicates = "sum") -> None:
        """As `Table.push`, on this copy. It syncs if that is due."""
        keys = as_keys(keys)
        self._raise_failure()
        self._settle_step()
        self._note_update(keys.flatten())  # First, so that an interrupt cannot hide the update.
        try:
            Table._wrap(self._native).push(keys, grads, duplicates=duplicates)
        except Exception:
            self._round.updates.pop()
            raise
        self._sync_if_due()

    def sync(self) -> None:
        """Sends this copy's changes and fetches the others'. Call it before the worker ends.

        If it raises or is interrupted, nothing is lost, and a later call completes it.
        """
        self._failure = None
        self._settle_step()
        self._close_round()
        self._server.flush()
        fetched = self._exchange(min(cursor.rounds for cursor in self._cursors))
        while (arrived := min(each.cursor.rounds for each in fetched)) < self._round.number:
            if all(rounds.start != arrived for rounds in self._unsaved):
                raise RuntimeError(
                    "GeoTable: a shard has lost changes that this copy no longer has; make a new "
                    "GeoTable to go on from the server's rows"
                )
            fetched = self._exchange(arrived)
        for shard, each in enumerate(fetched):  # A repeat of this changes nothing.
            if each.is_whole:
                (known,) = self._server._by_shard(Table._wrap(self._base).keys())[shard]
                gone = np.setdiff1d(known, each.keys, assume_unique=True)
                # With no Python code between the two, where Ctrl-C could strike.
                list(map(_native.Table.erase, (self._native, self._base), (gone, gone)))
            _native.adopt_shared(self._native, self._base, each.keys, each.rows)
            self._cursors[shard] = each.cursor
        self._compact(min(each.saved for each in fetched), max(each.written for each in fetched))

    def _exchange(self, first_round: int) -> list[Fetched]:
        channel, headers = self._server._channel, [(self._name, each) for each in self._cursors]
        with channel.lock:
            for rounds, changes in self._unsaved.items():
                if rounds.start >= first_round:
                    pieces = zip(headers, self._server._by_shard(*changes), strict=True)
                    channel.post(Message("add", [(*head, rounds, *own) for head, own in pieces]))
            return channel.ask_each("fetch", headers)

    def _compact(self, saved: int, written: int) -> None:
        """Drops the rounds before `saved`. No checkpoint ends within those from `written` on, so
        they are summed by key whenever they have doubled in size."""
        kept = {rounds: each for rounds, each in self._unsaved.items() if rounds.stop > saved}
        late = [rounds for rounds in kept if rounds.start >= written]
        if len(late) > 1 and sum(len(kept[each][0]) + 1 for each in late[1:]) > len(
            kept[late[0]][0]
        ):
            shape = [(self.dim, "", 1.0)]
            records = [(_native.pass_for([k], shape), rows) for k, rows in map(kept.pop, late)]
            keys, sums, *_ = _native.pack_gradients(records, 1, 1.0)[0]
            exist = Table._wrap(self._base).contains(keys)
            kept[range(late[0].start, late[-1].stop)] = keys[exist], sums[exist]
        self._unsaved = kept

    @property
    def _has_other_workers(self) -> bool:
        return self._workers > 1

    def __reduce__(self) -> NoReturn:
        raise TypeError("a GeoTable belongs to one worker; pass the server, and make one there")

    def _embed(self, pass_: _native.ForwardPass, counts: bool, out: Floats) -> None:
        if counts:
            self._raise_failure()
        super()._embed(pass_, counts, out)

    def _executor(self, records: Records) -> _native.TableUpdate | None:
        self._raise_failure()
        self._settle_step()
        executor = super()._executor(records)
        if executor is not None:
            self._step = executor, np.concatenate([t.keys_with_rows() for t, _ in records])
        return executor

    def _after_step(self) -> None:
        self._sync_if_due()
        if self._step and not self._step[0].applied:
            self._step = None

    def _settle_step(self) -> None:
        """Notes the keys of the optimizer's last step, if it was taken."""
        if self._step and self._step[0].applied:
            self._note_update(self._step[1])
            self._step = None

    def _note_update(self, keys: Keys) -> None:
        if self._round.differences:  # A sync was interrupted after it had closed this round.
            self._close_round()
        self._round.updates.append(keys)

    def _close_round(self) -> None:
        current = self._round
        if not current.updates:
            return
        if not current.differences:
            # take_differences() moves the base, so its result must not be lost. extend() calls it
            # and stores the result with no Python code in between, where Ctrl-C could strike.
            arguments = self._native, self._base, np.concatenate(current.updates), self._workers
            current.differences.extend(itertools.starmap(_native.take_differences, [arguments]))
        self._unsaved[range(current.number, current.number + 1)] = current.differences[0][:2]
        self._round = _Round(current.number + 1)

    def _sync_if_due(self) -> None:
        """Follows an update, so it must not raise. It keeps an error for the next call."""
        try:
            self._settle_step()
            if len(self._round.updates) >= self._every:
                self.sync()
        except Exception as error:
            self._failure = error

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
