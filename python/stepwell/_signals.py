"""What a signal does to a long job, such as saving a table, and to one that must not be torn."""

import signal
import threading
from collections.abc import Callable
from typing import TypeVar

from stepwell import _native

_Result = TypeVar("_Result")

# Besides SIGINT, the signals that ask a program to stop, to checkpoint or to time out. Handlers of
# all others run inside the progress callback if there is one, and else after the job.
_TO_STOP = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (*_TO_STOP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)

# Limits: a signal stops a job that has done no more than this share of its work.
_ALWAYS, _FIRST_HALF, _NEVER = 1.0, 0.5, -1.0

# So that a signal which keeps coming, with a handler that returns, cannot starve the job.
_MAX_RESTARTS = 3


def _signals_to_hold(restarts: int, only_sigint_stops: bool) -> list[tuple[int, float]]:
    """Each signal that has a Python handler, with its limit."""
    if threading.current_thread() is not threading.main_thread():
        return []
    may_restart = restarts < _MAX_RESTARTS
    surely_raises = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    # Past half way, the job goes on: finishing takes less time than a restart would waste.
    others = _FIRST_HALF if may_restart and not only_sigint_stops else _NEVER
    limits = [(signal.SIGINT, _ALWAYS if may_restart or surely_raises else _NEVER)]
    limits += [(number, others) for number in _OTHER_SIGNALS]
    return [(int(number), limit) for number, limit in limits if callable(signal.getsignal(number))]


def interruptibly(
    job: Callable[[], _Result], on_all_ranks: Callable[[Callable[[], None]], object] | None = None
) -> _Result:
    """Runs `job` with signal handlers held back. A signal can stop its native saves and loads.

    A signal that stops the job makes it clean up and unlock. Its handler then runs, and may use
    any table. If the handler raises, so does this; if it returns, the job starts again.

    A signal that comes too late to stop the job is left pending. CPython 3.11 and later run its
    handler at the next function call or loop iteration, and not on a plain return. So where this
    call is the last statement of a `save` method, the method returns normally first, if
    it was called plainly: without `*args`, `functools.partial` or a debugger.

    For a job that all ranks run together, `on_all_ranks(work)` must run `work` on each, and raise
    on all if it raises on one. Only SIGINT stops such a job.
    """
    restarts = 0
    while True:
        held = _native.HeldSignals(_signals_to_hold(restarts, on_all_ranks is not None))
        try:
            try:
                return job()
            except _native.Interrupted:
                restarts += 1
            if on_all_ranks:
                on_all_ranks(held.run_handlers)
            else:
                held.run_handlers()
        finally:
            held.released = True  # An assignment, since a call would run the handlers right here.


def uninterrupted(job: Callable[[], _Result]) -> _Result:
    """Runs `job` to its end, and only then the handlers of the signals that have come meanwhile."""
    held = _native.HeldSignals([(number, _NEVER) for number, _ in _signals_to_hold(0, True)])
    try:
        return job()
    finally:
        held.released = True
