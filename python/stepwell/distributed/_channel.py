"""The caller's end of the protocol in _protocol.py: its queue of messages to a server's shards."""

import collections
import contextlib
import dataclasses
import itertools
import threading
import uuid
import warnings
from collections.abc import Sequence
from typing import Any

import ray

from stepwell import _native
from stepwell.distributed._protocol import READS, Reply

# One tuple of arguments for each shard.
Arguments = Sequence[tuple[Any, ...]]


def _result_of(future: Any) -> Any:
    """`ray.get`, which a signal can stop even while a save holds the signal handlers back."""
    while True:
        try:
            return ray.get(future, timeout=0.1)
        except ray.exceptions.GetTimeoutError:
            _native.HeldSignals.check(0)


@dataclasses.dataclass(eq=False)
class Message:
    """A call of one method on every shard, and how far it has come."""

    method: str
    arguments: Arguments
    retry: bool = True  # Whether Ray may wait for a dead shard to restart, and deliver it again.
    number: int = -1
    sent: dict[int, Any] = dataclasses.field(default_factory=dict)  # Ray's futures, by shard.
    results: dict[int, Any] = dataclasses.field(default_factory=dict)
    refusal: Exception | None = None


class Channel:
    """Keeps each message until every shard has answered it. Any thread may call any method.

    If a call is interrupted or a shard is unreachable, the next call carries on where it stopped.
    A message that a shard refuses is dropped, and its error raised.
    """

    def __init__(self, actors: Sequence[Any], restarts: Sequence[int] = ()) -> None:
        self.actors = actors
        self.restarts = list(restarts) or [0] * len(actors)
        self.lost_pushes = collections.Counter[int]()  # By shard.
        self.has_other_pushers = False
        self.lock = threading.RLock()
        self._name = uuid.uuid4().hex
        self._numbers = itertools.count()
        self._in_flight = collections.deque[Message]()
        self._pushes = [0] * len(actors)  # How many of ours each shard held at its last reply.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new caller."""
        return Channel, (self.actors, self.restarts)

    def post(self, message: Message) -> None:
        """Queues a message, unless that was done before, and sends it without waiting."""
        with self.lock:
            is_answered = len(message.results) == len(self.actors)
            if not is_answered and message not in self._in_flight:
                message.number = next(self._numbers)
                self._in_flight.append(message)
            with contextlib.suppress(Exception):  # It is queued, so wait() retries, and raises.
                self._send()

    def wait(self, in_flight: int = 0) -> None:
        """Waits until at most `in_flight` messages are unanswered, and raises their errors."""
        with self.lock:
            while len(self._in_flight) > in_flight:
                message = self._in_flight[0]
                for shard in range(len(self.actors)):
                    while shard not in message.results:
                        self._receive(message, shard)
                self._forget(message)
                if message.refusal is not None:
                    raise message.refusal

    def ask_each(self, method: str, arguments: Arguments, retry: bool = True) -> list[Any]:
        """Returns each shard's result, which reflects all of this caller's earlier messages."""
        message = Message(method, arguments, retry)
        with self.lock:
            # Reading rows saves a round trip. Anything else is stopped by an earlier push's error.
            if method not in ("lookup", "pull", "fetch"):
                self.wait()
            try:
                self.post(message)
                self.wait()
            finally:
                if method in READS or method == "pull":  # A write stays, to reach every shard.
                    self._forget(message)
        return [message.results[shard] for shard in range(len(self.actors))]

    def ask(self, method: str, *arguments: Any, retry: bool = True) -> list[Any]:
        """`ask_each` with the same arguments for every shard."""
        return self.ask_each(method, [arguments] * len(self.actors), retry)

    def _forget(self, message: Message) -> None:
        if message in self._in_flight:
            self._in_flight.remove(message)

    def _send(self) -> None:
        """Sends whatever is not on its way, oldest first."""
        queue = list(self._in_flight)
        for message in queue:
            for shard, actor in enumerate(self.actors):
                if shard not in message.sent:
                    header = self._name, message.number, queue[0].number
                    call = actor.call if message.retry else actor.call.options(max_task_retries=0)
                    arguments = message.arguments[shard]
                    message.sent[shard] = call.remote(header, message.method, *arguments)

    def _receive(self, message: Message, shard: int) -> None:
        """Stores one shard's result, or marks the message to be sent to that shard again."""
        if shard not in message.sent:
            self._send()
        try:
            reply: Reply | None = _result_of(message.sent[shard])
        except Exception as error:
            if not isinstance(error, ray.exceptions.RayTaskError):
                for each in self._in_flight:  # Others may have failed for the same reason.
                    each.sent = {s: f for s, f in each.sent.items() if s in each.results}
                raise
            message.refusal, message.results[shard] = message.refusal or error, None
            return
        if reply is None:
            message.sent.pop(shard, None)
        else:
            message.results[shard] = reply.result
            self.has_other_pushers |= reply.was_overtaken
            self._report_restart(shard, reply, message.method == "push")

    def _report_restart(self, shard: int, reply: Reply, was_push: bool) -> None:
        lost = max(self._pushes[shard] + was_push - reply.pushes, 0)
        self._pushes[shard] = reply.pushes
        if reply.restarts > self.restarts[shard]:
            self.restarts[shard] = reply.restarts
            self.lost_pushes[shard] += lost
            warnings.warn(
                f"shard {shard} has restarted from {reply.reloaded} and lost {lost} pushes of this "
                f"process (restart {reply.restarts}). Only geo workers send their changes again",
                RuntimeWarning,
                stacklevel=1,
            )
