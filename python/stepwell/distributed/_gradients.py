"""Sends each key's gradient, divided by the number of ranks, to the rank that has its row.

All tables of a step share the messages. After the header, the usual step takes one, in
`send_without_keys`. Any other falls back on `send_with_keys`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from stepwell import _native
from stepwell._rows import Floats, Records
from stepwell.distributed._collectives import all_to_all, fail_call, open_call, raise_on_all_ranks
from stepwell.distributed._forward import Pull, starts_of


class Outgoing(NamedTuple):
    """The gradients of one table set on this rank."""

    name: str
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
    try:
        if failure:
            raise failure
        usual = [_like_the_rows(part, group.size()) for part in parts]
    except Exception as error:
        fail_call(group, error)
    arrays = [array for array in usual if array is not None]
    call = f"a step of {', '.join(part.name for part in parts)}"
    headers = open_call(group, call, [(len(arrays) == len(parts), 0, 0, 0)] * group.size())
    if all(header[0] for header in headers):
        return send_without_keys(group, [part.last_pull for part in parts], arrays)
    return send_with_keys(group, parts)


def _like_the_rows(part: Outgoing, ranks: int) -> Floats | None:
    """The gradient, laid out like the rows that came, if it is that of the one pull and finite."""
    if not (pull := part.last_pull) or part.pulls != 1 or len(part.records) != 1:
        return None if part.records or part.pulls else np.empty(0, np.float32)
    (pass_, grad), array = part.records[0], np.empty(sum(pull.request.float_counts), np.float32)
    is_usual = pass_.is_same_pass(pull.asked)
    return array if is_usual and pull.request.write_gradients(grad, 1 / ranks, array) else None


def send_without_keys(
    group: dist.ProcessGroup, pulls: Sequence[Pull | None], arrays: Sequence[Floats]
) -> list[Incoming]:
    """Both ends still know the keys of each table set's pull, so only the gradients travel."""
    nothing = ([0] * group.size(),) * 2
    counts = [(pull.request.float_counts, pull.incoming) if pull else nothing for pull in pulls]
    sizes, incoming = np.array(counts).transpose(1, 2, 0)
    totals = sizes.sum(axis=1).tolist(), incoming.sum(axis=1).tolist()
    grads = _split_by_array(all_to_all(group, _join_by_rank(arrays, sizes), *totals), incoming)
    return [Incoming([(p.answered, g)] if p else []) for p, g in zip(pulls, grads, strict=True)]


def _pack(part: Outgoing, ranks: int) -> list[tuple[Any, ...]]:
    """For each table: its keys and their sums rank by rank, their numbers, and those dropped."""
    if part.records:
        return list(_native.pack_gradients(part.records, ranks, 1 / ranks))
    no_keys = np.empty(0, np.int64)
    return [(no_keys, np.empty((0, dim), np.float32), [0] * ranks, 0) for dim in part.dims]


def send_with_keys(group: dist.ProcessGroup, parts: Sequence[Outgoing]) -> list[Incoming]:
    """Three messages, for any step: sizes, keys, and each key's sum over all backward passes."""
    ranks, dims = group.size(), np.array([dim for part in parts for dim in part.dims])
    failure = None
    try:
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
