"""`ParameterServer`: a table that Ray actors serve to any number of workers, with no lockstep."""

from __future__ import annotations

import contextlib
import os
import uuid
import warnings
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from numpy.typing import ArrayLike, NDArray

from stepwell import _native
from stepwell._rows import LIMITS, Keys
from stepwell._signals import interruptibly
from stepwell._table_arguments import (
    Duplicates,
    Options,
    as_floats,
    as_keys,
    in_key_order,
    native_options,
    type_name,
    whole,
)
from stepwell.distributed._actors import Ledger, Saved, Shard
from stepwell.distributed._channel import Channel, Message
from stepwell.distributed._client import ServerClient, push_message
from stepwell.distributed._protocol import Callers
from stepwell.rules import Rule
from stepwell.table import ExportType, Path, Table

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ParameterServer(ServerClient):
    """A `Table` whose rows are spread over Ray actors. Pass it to tasks and actors to share them.

    Each call sends one message to every shard, and any thread may make it. A copy always sees its
    own earlier pushes. The actors end when no copy is left, or with the process that made them.

    Args:
        dim: The length of a row.
        shards: The number of actors.
        rule: How `push` updates rows. An optimizer brings its own.
        max_in_flight: How many pushes may be unanswered before the next one waits.
        actor_options: Ray's options for each actor, such as `num_cpus`.
        **options: `Table`'s other options.
    """

    def __init__(
        self,
        dim: int,
        *,
        shards: int,
        rule: Rule | None = None,
        max_in_flight: int = 4,
        actor_options: dict[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        dim, shards = whole("dim", dim), whole("shards", shards)
        settings = native_options(rule, **options)
        self._native = _native.make_shard(dim, settings, _native.Shard(shards - 1, shards))
        self._start(Table._wrap(_native.Table(dim, settings)), shards, max_in_flight, actor_options)

    @classmethod
    def load(
        cls,
        path: Path,
        *,
        shards: int,
        max_in_flight: int = 4,
        actor_options: dict[str, Any] | None = None,
    ) -> ParameterServer:
        """Starts a server from any table's checkpoint, however many shards saved it."""
        server, folder = cls.__new__(cls), os.path.abspath(path)
        server._start(folder, whole("shards", shards), max_in_flight, actor_options)
        server._native = server._current_twin()._native
        checksums = [checksum for checksum, _ in server._channel.ask("save_state")]
        if len(set(checksums)) > 1:
            raise ValueError(f"{path}: the shards have read different checkpoints")
        ray.get(server._ledger.record_save.remote([Saved(folder, c, Callers()) for c in checksums]))
        return server

    def _start(
        self, source: str | Table, shards: int, max_in_flight: int, options: dict[str, Any] | None
    ) -> None:
        if not ray.is_initialized():
            raise RuntimeError("ParameterServer: call ray.init() first")
        if min(shards, whole("max_in_flight", max_in_flight)) < 1:
            raise ValueError("ParameterServer: shards and max_in_flight must be at least 1")
        remote: Any = ray.remote
        node = ray.get_runtime_context().get_node_id()
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        # Shards find the ledger by name: a handle among their arguments would make a restart
        # depend on Ray's object store.
        name = f"stepwell-{uuid.uuid4().hex}"
        ledger_class = remote(num_cpus=0, scheduling_strategy=here)(Ledger)
        ledger = ledger_class.options(name=name).remote(shards)
        defaults = {"max_restarts": -1, "max_task_retries": -1, "scheduling_strategy": "SPREAD"}
        actor = remote(**defaults | (options or {}))(Shard)
        actors = [actor.remote(name, index, shards, source) for index in range(shards)]
        self._connect(ledger, Channel(actors), max_in_flight)
        self._channel.ask("read", "dim")  # Raises what kept a shard from starting.

    def push(self, keys: ArrayLike, grads: ArrayLike, *, duplicates: Duplicates = "sum") -> None:
        """As `Table.push`, but returns without waiting. A later call raises a shard's error."""
        keys = as_keys(keys)
        grads = as_floats("grads", grads, (*keys.shape, self.dim))
        self._twin_with_rule().push(keys, grads, duplicates=duplicates)
        if duplicates == "sum":
            records = [(_native.pass_for([keys], [(self.dim, "", 1)]), grads)]
            message = push_message(_native.pack_gradients(records, self._shards, 1.0)[0], None)
        else:
            pieces = self._by_shard(keys, grads)
            message = Message("push", [(*piece, duplicates, 0, None) for piece in pieces])
        with self._channel.lock:
            self._make_room()
            self._channel.post(message)

    def flush(self) -> None:
        """Waits until the shards have applied this copy's pushes. Call it before a worker ends."""
        self._settled().wait()

    def assign(self, keys: ArrayLike, rows: ArrayLike) -> None:
        """As `Table.assign`."""
        keys = as_keys(keys)
        rows = as_floats("rows", rows, (*keys.shape, self.dim))
        if not np.isfinite(rows).all():
            raise ValueError("ParameterServer.assign: rows must be finite")
        pass_ = _native.pass_for([keys], [(self.dim, "", 1)])
        needed = _native.Request(pass_, self._shards).key_counts
        self._settled().ask_each("assign", [(*own, needed) for own in self._by_shard(keys, rows)])

    def erase(self, keys: ArrayLike) -> int:
        """As `Table.erase`."""
        return sum(self._settled().ask_each("erase", self._by_shard(as_keys(keys))))

    def evict(self, unseen: int) -> int:
        """As `Table.evict`."""
        return sum(self._settled().ask("evict", self._age_limit(unseen)))

    def configure(
        self,
        *,
        max_rows: int | EllipsisType | None = ...,
        min_count: int | EllipsisType = ...,
        admit_probability: float | EllipsisType = ...,
    ) -> None:
        """As `Table.configure`, for all workers. A shard that restarts keeps the new settings."""
        given = zip(LIMITS, (min_count, admit_probability, max_rows), strict=True)
        limits: dict[str, Any] = {name: value for name, value in given if value is not ...}
        shard = _native.Shard(0, self._shards)  # An empty shard refuses what the real ones would.
        Table._wrap(_native.make_shard(self.dim, self._native.options(), shard)).configure(**limits)
        self.flush()
        ray.get(self._ledger.record_limits.remote(limits))
        self._channel.ask("configure", limits)
        Table._wrap(self._native).configure(**limits)

    @property
    def lr(self) -> float:
        """The learning rate of `push`. Setting it changes the rate for all workers."""
        lr: float = self._settled().ask("read", "lr")[0]
        return lr

    @lr.setter
    def lr(self, value: float) -> None:
        self.flush()
        self._twin_with_rule().lr = value
        rule = self._native.options().rule
        ray.get(self._ledger.record_rule.remote(rule))
        self._channel.ask("set_rule", rule)

    def keys(self) -> Keys:
        """The keys that have a row on any shard, ascending."""
        return np.sort(np.concatenate(self._settled().ask("read", "keys")))

    def contains(self, keys: ArrayLike) -> NDArray[np.bool_]:
        """As `Table.contains`."""
        return self._query("contains", as_keys(keys))

    def counts(self, keys: ArrayLike) -> NDArray[np.int64]:
        """As `Table.counts`."""
        return self._query("counts", as_keys(keys))

    def _query(self, method: str, keys: Keys) -> NDArray[Any]:
        questions = [(method, own) for (own,) in self._by_shard(keys)]
        return in_key_order(keys, self._settled().ask_each("read", questions))

    def __len__(self) -> int:
        return self.stats()["rows"]

    def stats(self) -> dict[str, int]:
        """`Table.stats` summed over the shards, their `restarts`, and this copy's `lost_pushes`."""
        channel = self._settled()
        each = channel.ask("read", "stats")
        totals = {name: sum(stats[name] for stats in each) for name in each[0]}
        restarts, lost = sum(channel.restarts), channel.lost_pushes.total()
        return totals | {"restarts": restarts, "lost_pushes": lost}

    def save(self, path: Path, *, delta: bool = False) -> None:
        """As `Table.save`, into a folder that every shard can reach.

        The shards write at the same time, each from one moment of its own, while workers go on.
        """
        interruptibly(lambda: self._save(os.path.abspath(path), bool(delta)))

    def _save(self, folder: str, delta: bool) -> None:
        channel = self._settled()
        writer = _native.CheckpointWriter(folder, delta, channel.ask("save_state"))
        with contextlib.closing(writer):
            # No retry: a shard that restarts now waits for the folder's lock, which we hold.
            try:
                written = channel.ask("write", folder, *writer.plan(), retry=False)
            except ray.exceptions.RayActorError as error:  # Callers may catch its type.
                error.error_msg = (
                    f"{folder} was not saved, because a shard died or could not be reached. Any "
                    "checkpoint that was there is intact. Call save() again: it waits for the "
                    f"shard, which restarts from the last save if it died. The cause: {error}"
                )
                raise
            checksum = writer.commit([report for report, _ in written])
            # The checkpoint counts from here on, so what follows must not raise.
            saved = [Saved(folder, checksum, callers) for _, callers in written]
            try:
                ray.get(self._ledger.record_save.remote(saved))
            except ray.exceptions.RayError as error:
                warnings.warn(
                    f"{folder} is saved, but a shard that dies will not restart from it; start a "
                    f"new server with ParameterServer.load(). The cause: {error}",
                    RuntimeWarning,
                    stacklevel=1,
                )
        with contextlib.suppress(Exception):  # It stays queued, and the next call completes it.
            channel.ask_each("confirm", [(*each, checksum) for each in written])

    def export(self, path: Path, dtype: ExportType | None = None, *, delta: bool = False) -> None:
        """As `Table.export`, into a folder that every shard can reach.

        Each shard writes its rows from one moment of its own, and answers no worker meanwhile.
        """
        folder, name = os.path.abspath(path), type_name(dtype)

        def write() -> None:
            channel = self._settled()
            with contextlib.closing(_native.ExportWriter(folder)) as writer:
                # No retry, as in a save: the checkpoint may be in the folder that we have locked.
                writer.commit(channel.ask("export", folder, name, bool(delta), retry=False))

        interruptibly(write)
