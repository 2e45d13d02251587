"""Sends each key's gradient, divided by the number of ranks, to the rank that has its row.

All tables of a step share the messages. The usual step takes one, `send_without_keys`, and any
other falls back on `send_with_keys`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from stepwell import _native
from stepwell._rows import Floats, Records
from stepwell.distributed._collectives import all_to_all, raise_on_all_ranks
from stepwell.distributed._forward import Pull, starts_of


class Outgoing(NamedTuple):
    """The gradients of one table set on this rank."""

    dims: list[int]
    lr_scales: Sequence[float]
    records: Records
    pulls: int  # Since the last step. All ranks have the same number.
    last_pull: Pull | None


class Incoming(NamedTuple):
    """All ranks' gradients for this rank's shards of one table set."""

    records: Records
    dropped: Sequence[int] = ()  # By table: what this rank did not send, as the keys had no row.


def _join_by_rank(arrays: Sequence[NDArray[Any]], sizes: NDArray[np.int64]) -> NDArray[Any]:
    """Makes one message of arrays that each have `sizes[rank, array]` items for each rank."""
    if len(arrays) == 1:
        return arrays[0].ravel()
    pieces = [np.split(a, ends[:-1]) for a, ends in zip(arrays, sizes.cumsum(0).T, strict=True)]
    return np.concatenate([piece.ravel() for row in zip(*pieces, strict=True) for piece in row])


def _split_by_array(message: NDArray[Any], sizes: NDArray[np.int64]) -> list[NDArray[Any]]:
    """Undoes `_join_by_rank`, into flat arrays. `sizes` counts numbers here, and not rows."""
    count = sizes.shape[1]
    if count == 1:
        return [message]
    pieces = np.split(message, sizes.cumsum()[:-1])
    return [np.concatenate(pieces[first::count]) for first in range(count)]


def exchange(
    group: dist.ProcessGroup, parts: Sequence[Outgoing], failure: Exception | None
) -> list[Incoming]:
    """Returns what has arrived for each table set.

    If any rank passes a `failure`, or cannot sum its gradients, this raises on all ranks.
    """
    arrived = send_without_keys(group, parts, failure is None)
    return send_with_keys(group, parts, failure) if arrived is None else arrived


def send_without_keys(
    group: dist.ProcessGroup, parts: Sequence[Outgoing], usual: bool
) -> list[Incoming] | None:
    """One message, for a step in which each table set's gradient is that of its one pull.

    Both ends still know that pull's keys, so only the gradients travel, laid out like the rows that
    came. The first float for each rank says whether the sender's step is of this kind, with finite
    sums. Unless all say so, every rank returns None.
    """
    if any(part.pulls > 1 for part in parts):
        return None
    arrays: list[Floats] = []
    ranks, counts = group.size(), []
    for *_, records, _, pull in parts:
        counts.append((pull.request.float_counts, pull.incoming) if pull else ([1] * ranks,) * 2)
        arrays.append(np.empty(sum(counts[-1][0]), np.float32))
        usual &= len(records) == (1 if pull else 0)
        if usual and pull:
            pass_, grad = records[0]
            try:
                usual = pass_.is_same_pass(pull.asked) and pull.request.write_gradients(
                    grad, 1 / ranks, arrays[-1]
                )
            except (ValueError, MemoryError):  # The fallback meets it again, and reports it.
                usual = False
    if not usual:
        for array in arrays:
            array.fill(0)
    arrays[0][starts_of(counts[0][0])] = usual

    sizes, incoming = np.array(counts).transpose(1, 2, 0)
    totals = sizes.sum(axis=1).tolist(), incoming.sum(axis=1).tolist()
    grads = _split_by_array(all_to_all(group, _join_by_rank(arrays, sizes), *totals), incoming)
    if not grads[0][starts_of(counts[0][1])].all():
        return None
    pulls = (part.last_pull for part in parts)
    return [Incoming([(p.answered, g)] if p else []) for p, g in zip(pulls, grads, strict=True)]


def _pack(part: Outgoing, ranks: int) -> list[tuple[Any, ...]]:
    """For each table: its keys and their sums rank by rank, their numbers, and those dropped."""
    if part.records:
        return list(_native.pack_gradients(part.records, ranks, 1 / ranks))
    no_keys = np.empty(0, np.int64)
    return [(no_keys, np.empty((0, dim), np.float32), [0] * ranks, 0) for dim in part.dims]


def send_with_keys(
    group: dist.ProcessGroup, parts: Sequence[Outgoing], failure: Exception | None
) -> list[Incoming]:
    """Three messages, for any step: sizes, keys, and each key's sum over all backward passes."""
    ranks, dims = group.size(), np.array([dim for part in parts for dim in part.dims])
    try:
        if failure:
            raise failure
        packed = [table for part in parts for table in _pack(part, ranks)]
        keys, grads, counts, dropped = zip(*packed, strict=True)
        sizes = np.ascontiguousarray(np.array(counts, np.int64).T)
        messages = _join_by_rank(keys, sizes), _join_by_rank(grads, sizes)
    except Exception as error:
        failure, sizes = error, np.full((ranks, len(dims)), -1, np.int64)
    incoming = all_to_all(group, sizes)
    if (incoming < 0).any():
        raise_on_all_ranks(group, failure)

    arrived = []
    for message, widths in zip(messages, (np.ones_like(dims), dims), strict=True):
        totals = (sizes @ widths).tolist(), (incoming @ widths).tolist()
        arrived.append(_split_by_array(all_to_all(group, message, *totals), incoming * widths))
    own_keys, own_grads = arrived
    result = []
    for part, first in zip(parts, starts_of([len(part.dims) for part in parts]), strict=True):
        tables = slice(first, first + len(part.dims))
        shapes = [(dim, "", scale) for dim, scale in zip(part.dims, part.lr_scales, strict=True)]
        pass_ = _native.pass_for(own_keys[tables], shapes)
        result.append(Incoming([(pass_, np.concatenate(own_grads[tables]))], dropped[tables]))
    return result
