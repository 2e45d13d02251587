"""The part of a `ParameterServer` that modules and optimizers use: forward passes and steps."""

import contextlib
import dataclasses
import threading
from typing import Any, NoReturn

import numpy as np

from stepwell import _native
from stepwell._rows import Floats, Keys, Records, TrainableRows
from stepwell.distributed._actors import NativeRule
from stepwell.distributed._channel import Arguments, Channel, Message
from stepwell.table import Table


def _split(sizes: list[int], *arrays: Any) -> Arguments:
    """Cuts arrays that are sorted by shard into one tuple of pieces for each shard."""
    ends = np.cumsum(sizes[:-1], dtype=np.int64)
    return list(zip(*(np.split(array, ends) for array in arrays), strict=True))


def push_message(packed: tuple[Any, ...], rule: NativeRule | None) -> Message:
    """The message for what `pack_gradients` returned. The first shard counts what was dropped."""
    keys, grads, sizes, dropped = packed
    pieces = enumerate(_split(sizes, keys, grads))
    return Message("push", [(*piece, "sum", 0 if i else dropped, rule) for i, piece in pieces])


@dataclasses.dataclass
class _Step:
    """An optimizer step whose gradients are to be sent if it is taken."""

    executor: _native.RemoteUpdate
    push: Message | None = None


class ServerClient(TrainableRows):
    """One process's access to the shards of a parameter server. A pickled copy is a new caller.

    Here `_native` is the twin: a table with the server's settings and no rows. It refuses bad
    arguments before any shard has changed.
    """

    _is_shared = True

    def _connect(self, ledger: Any, channel: Channel, max_in_flight: int) -> None:
        self._ledger, self._channel, self._max_in_flight = ledger, channel, max_in_flight
        self._steps: dict[int, _Step] = {}  # By thread.

    def __deepcopy__(self, _: object) -> NoReturn:
        raise TypeError("a copy of a ParameterServer would share its live rows; use save()")

    def reset_state(self, rule: object = None) -> NoReturn:
        """Refused, since other workers and a shard's restart would bring the old rule back."""
        raise TypeError(
            "a ParameterServer has no reset_state; save() it, reset and save the Table.load() of "
            "that folder, and start a new server with load()"
        )

    def __getstate__(self) -> tuple[Any, ...]:
        return Table._wrap(self._native), self._ledger, self._channel, self._max_in_flight

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        twin, *connection = state
        self._native = twin._native
        self._connect(*connection)

    @property
    def _has_other_workers(self) -> bool:
        return self._channel.has_other_pushers

    @property
    def _shards(self) -> int:
        return len(self._channel.actors)

    def _settled(self) -> Channel:
        """Queues the gradients of steps that were taken, and returns the channel for more."""
        with self._channel.lock:
            for thread, step in list(self._steps.items()):
                if step.executor.applied:
                    # The rule goes along, so that the shards follow the optimizer's schedule.
                    rule = self._native.options().rule
                    step.push = step.push or push_message(step.executor.packed(), rule)
                    self._channel.post(step.push)
                    self._steps.pop(thread, None)
        return self._channel

    def _make_room(self) -> None:
        """Waits until one more push may be in flight, and raises the errors of earlier ones."""
        self._settled().wait(self._max_in_flight - 1)

    def _current_twin(self) -> Table:
        """An empty table with the shards' settings, which another copy may have changed."""
        twin: Table = self._settled().ask("twin")[0]
        return twin

    def _twin_with_rule(self) -> Table:
        """The twin, with the rule that another copy's optimizer may have given the shards."""
        if self.rule is None and (rule := self._current_twin()._native.options().rule):
            _native.set_rule(self._native, *rule)
        return Table._wrap(self._native)

    def _by_shard(self, keys: Keys, *rows: Floats) -> Arguments:
        """Copies keys, and arrays with a row for each, into one tuple for each shard."""
        positions, sizes = _native.split_keys(keys, self._shards)
        flat: list[Any] = [keys.ravel(), *(each.reshape(-1, self.dim) for each in rows)]
        return _split(sizes, *(array[positions] for array in flat))

    def _embed(self, pass_: _native.ForwardPass, counts: bool, out: Floats) -> None:
        request = _native.Request(pass_, self._shards)
        pieces = _split(request.word_counts, request.words)
        if counts:
            pieces = [(*piece, request.key_counts) for piece in pieces]
        rows = self._settled().ask_each("pull" if counts else "lookup", pieces)
        request.finish(np.concatenate(rows), out)

    def _executor(self, records: Records) -> _native.TableUpdate | None:
        if not records:
            return None
        self._make_room()  # Waits and raises now, while the step can still be refused.
        executor = _native.remote_executor(self._native, records, self._shards)
        self._steps[threading.get_ident()] = _Step(executor)
        return executor

    def _after_step(self) -> None:
        with contextlib.suppress(Exception):  # The next call tries again, and raises.
            self._settled()
            self._steps.pop(threading.get_ident(), None)  # It is still there if it was skipped.
