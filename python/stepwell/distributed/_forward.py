"""The forward pass of any number of sharded tables, in three messages: headers, keys and rows.

It succeeds on all ranks, or raises on all and changes no shard. A rank that fails before the first
message says so in its header, and one that fails as a shard says so in place of its rows. A shard
makes its pull only after it has received every other shard's rows.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from stepwell import _native
from stepwell._rows import Floats
from stepwell.distributed._collectives import all_to_all, fail_call, open_call, raise_on_all_ranks

# The bits that start a failed shard's answer to each rank: a NaN that no arithmetic produces.
_SHARD_FAILED = 0x7FD0FA11

_MIN_BUFFER_SIZE = 2**14


class Pull(NamedTuple):
    """A forward pass as this rank saw it: once as the asker, and once as a shard."""

    asked: _native.ForwardPass
    request: _native.Request
    answered: _native.ForwardPass
    incoming: list[int]  # The floats of its answer to each rank.


def _buffers(words: int, floats: int) -> tuple[NDArray[np.int32], Floats]:
    """Room for the requests that a shard receives, and for the answers that it sends back."""
    return np.empty(words, np.int32), np.empty(floats, np.float32)


def starts_of(sizes: list[int]) -> list[int]:
    """Where each rank's part of a message starts. Its first float is free for the transport."""
    return [0, *itertools.accumulate(sizes[:-1])]


class Forward:
    """Runs the forward passes of one set of sharded tables."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self._group, self._name = group, name
        self._last_bound = 0  # On the words and the floats that any shard handled in the last pass.

    def run(
        self, shards: list[_native.Table], pass_: _native.ForwardPass, counts: bool, out: Floats
    ) -> Pull:
        """Writes the pooled rows to `out`: by a pull if `counts`, and else by a lookup."""
        group, ranks = self._group, self._group.size()
        try:
            request = _native.Request(pass_, ranks)
            own_words, own_floats = request.word_counts, request.float_counts
            returned = np.empty(sum(own_floats), np.float32)
            # All that the messages need is allocated before the header, which can report a failure.
            # What arrives is a guess, but memory that stays untouched costs nothing.
            largest = max(*own_words, *own_floats)
            room = 2 * max(ranks * largest, self._last_bound, _MIN_BUFFER_SIZE)
            requests, rows = _buffers(room, room)
        except Exception as error:
            fail_call(group, error)

        call = f"{'a pull' if counts else 'a lookup'} of {self._name}"
        numbers = [(*sizes, largest, room) for sizes in zip(own_words, own_floats, strict=True)]
        headers = open_call(group, call, numbers)
        words, floats, bounds, rooms = map(list, zip(*headers, strict=True))
        self._last_bound = sum(bounds)
        if self._last_bound > min(rooms):
            # This pass may outgrow some rank's guess. That takes one more message.
            try:
                requests, rows = _buffers(sum(words), sum(floats))
            except MemoryError as error:
                fail_call(group, error)
            open_call(group, f"a forward pass of {self._name}")

        requests = all_to_all(group, request.words, own_words, words, requests[: sum(words)])
        rows, failure, pull = rows[: sum(floats)], None, None
        try:
            answered = _native.read_requests(requests, [shard.dim() for shard in shards], pass_)
            if counts:
                pull = _native.prepare_answer(shards, answered, rows)
            else:
                _native.answer(shards, answered, False, rows)
        except Exception as error:
            failure = error
            rows.view(np.uint32)[starts_of(floats)] = _SHARD_FAILED

        all_to_all(group, rows, floats, own_floats, returned)
        bits = returned.view(np.uint32)
        if any(bits.item(start) == _SHARD_FAILED for start in starts_of(own_floats)):
            raise_on_all_ranks(group, failure)
        if pull:
            pull.apply()
            pass_.hold_rows_of([answered])
        request.finish(returned, out)
        return Pull(pass_, request, answered, floats)
