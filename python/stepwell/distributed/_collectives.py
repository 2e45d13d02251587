"""The collective calls of sharded tables, on NumPy arrays, and raising an error on all ranks.

Every call of a sharded table opens with the same small message, the header. It names the call and
says whether the sender has failed. Ranks that are in different calls, or of which one has bad
arguments, therefore find out at once, and do not wait for each other's messages.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from stepwell import _native
from stepwell._process_groups import device_of

_Result = TypeVar("_Result")

# A header has the call's code, or _FAILED, and four numbers that the call may use.
_FAILED = -1
_NO_NUMBERS = (0, 0, 0, 0)

# By group name: whether this rank is between two messages that belong together.
_is_busy: dict[str, bool] = {}


class OutOfStepError(RuntimeError):
    """The ranks are in different calls."""


# These stand for another rank's error.
# Each is a RuntimeError, and also of the original's kind, so that one `except` serves all ranks.


class RemoteValueError(ValueError, RuntimeError):
    pass


class RemoteTypeError(TypeError, RuntimeError):
    pass


class RemoteOSError(OSError, RuntimeError):
    pass


class RemoteMemoryError(MemoryError, RuntimeError):
    pass


_KINDS = (RemoteValueError, RemoteTypeError, RemoteOSError, RemoteMemoryError)


def _describe(error: BaseException) -> tuple[type[Exception], str, int | None]:
    """Its kind, text and errno. These can always be pickled, which the error itself may not be."""
    kind = next((kind for kind in _KINDS if isinstance(error, kind.__bases__[0])), RuntimeError)
    errno = error.errno if isinstance(error, OSError) else None
    return kind, str(error) or type(error).__name__, errno


def all_to_all(
    group: dist.ProcessGroup,
    items: NDArray[Any],
    sizes: list[int] | None = None,
    incoming: list[int] | None = None,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """Sends `sizes[r]` items to rank r, and receives `incoming[r]`. By default, one each way."""
    if out is None:
        count = len(items) if incoming is None else sum(incoming)
        out = np.empty((count, *items.shape[1:]), items.dtype)
    device, target = device_of(group), torch.from_numpy(out)
    received = target if device.type == "cpu" else torch.empty_like(target, device=device)
    dist.all_to_all_single(received, torch.from_numpy(items).to(device), incoming, sizes, group)
    if received is not target:
        target.copy_(received)
    return out


def exclusively(group: dist.ProcessGroup, exchange: Callable[[], _Result]) -> _Result:
    """Runs `exchange`, and keeps a signal handler from sending its own messages in between."""
    name = group.group_name
    if _is_busy.get(name):
        raise RuntimeError(
            "a sharded table is busy exchanging messages in a call that this one has interrupted; "
            "in a signal handler, set a flag, and use the table between two steps on all ranks"
        )
    try:
        _is_busy[name] = True
        return exchange()
    finally:
        _is_busy[name] = False


def _gather(group: dist.ProcessGroup, own: Any) -> list[Any]:
    each: list[Any] = [None] * group.size()
    dist.all_gather_object(each, own, group)
    return each


def raise_on_all_ranks(group: dist.ProcessGroup, error: BaseException | None) -> NoReturn:
    """All ranks call this once they know that some rank has failed, each with its own error."""
    if isinstance(error, _native.Interrupted):  # A real error elsewhere takes precedence.
        error = None
    failures = _gather(group, None if error is None else _describe(error))
    if error is not None:
        raise error
    for rank, failure in enumerate(failures):
        if failure:
            kind, text, errno = failure
            remote = kind(f"rank {rank} failed: {text}")
            if isinstance(remote, OSError):
                remote.errno = errno
            raise remote
    raise _native.Interrupted


def open_call(
    group: dist.ProcessGroup, call: str, numbers: Sequence[tuple[int, ...]] | None = None
) -> list[list[int]]:
    """Exchanges headers. Sends `numbers[r]` to rank r, and returns the numbers from each rank."""
    code = zlib.crc32(call.encode())
    headers = [(code, *own) for own in numbers or [_NO_NUMBERS] * group.size()]
    received = all_to_all(group, np.array(headers, np.int64)).tolist()
    codes = {header[0] for header in received}
    if _FAILED in codes:
        raise_on_all_ranks(group, None)
    if len(codes) > 1:
        raise OutOfStepError(
            "all ranks must call a model's sharded tables in the same order, and all in training "
            "mode or all in eval(); a rank with no ids passes an empty batch. This rank is in "
            f"{call}, and another is not"
        )
    return [header[1:] for header in received]


def fail_call(group: dist.ProcessGroup, error: BaseException) -> NoReturn:
    """Takes the place of `open_call` on a rank that cannot make the call, and raises on all."""
    all_to_all(group, np.array([(_FAILED, *_NO_NUMBERS)] * group.size(), np.int64))
    raise_on_all_ranks(group, error)


def on_all_ranks(group: dist.ProcessGroup, call: str, work: Callable[[], _Result]) -> list[_Result]:
    """Runs `work`, and returns every rank's result. If it raises on one, this raises on all."""
    exclusively(group, lambda: None)  # Refuses a busy group before the work has changed anything.
    try:
        result = work()
    except OutOfStepError:  # From a call inside `work`, and already raised on all ranks.
        raise
    except BaseException as error:
        failure = error
        exclusively(group, lambda: fail_call(group, failure))

    def share() -> list[_Result]:
        open_call(group, call)
        return _gather(group, result)

    return exclusively(group, share)
