"""What a signal does to a long operation, such as a save, and to one that must not be torn."""

import signal
import threading
from collections.abc import Callable
from typing import TypeVar

from stepwell import _native

_Result = TypeVar("_Result")
_Agree = Callable[[Callable[[], None]], object]

# Besides SIGINT, the signals that ask a program to stop, to checkpoint or to time out. Handlers of
# all others run inside the progress callback if there is one, and else after the operation.
_TO_STOP = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (*_TO_STOP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
_HELD = tuple(map(int, (signal.SIGINT, *_OTHER_SIGNALS)))

# Limits: a signal stops an operation that has done no more than this share of its work.
_ALWAYS, _FIRST_HALF, _NEVER = 1.0, 0.5, -1.0

# So that a signal which keeps coming, with a handler that returns, cannot starve the operation.
_MAX_RESTARTS = 3

# The public function turns each answer into an enum, which takes twenty times as long.
_handler_of = getattr(signal, "_signal", signal).getsignal


def _signals_to_hold(sigint: float, others: float) -> list[tuple[int, float]]:
    """Each signal that has a Python handler, with its limit."""
    held = _HELD if threading.current_thread() is threading.main_thread() else ()
    return [(n, sigint if n == _HELD[0] else others) for n in held if callable(_handler_of(n))]


def interruptibly(operation: Callable[[], _Result], on_all_ranks: _Agree | None = None) -> _Result:
    """Runs `operation` with signal handlers held back. A signal can stop native saves and loads.

    A signal that stops the operation makes it clean up and unlock. Its handler then runs, and may
    use any table. If the handler raises, so does this; if it returns, the operation starts again.

    A signal that comes too late to stop it is left pending. CPython 3.11 and later run the
    handler at the next function call or loop iteration, and not on a plain return. So where this
    call is the last statement of a `save` method, the method returns normally first, if
    it was called plainly: without `*args`, `functools.partial` or a debugger.

    If all ranks run the operation together, `on_all_ranks(work)` must run `work` on each, and raise
    on all if it raises on one. Only SIGINT stops such an operation.
    """
    restarts = 0
    while True:
        may_restart = restarts < _MAX_RESTARTS
        sigint_stops = may_restart or _handler_of(signal.SIGINT) is signal.default_int_handler
        # Past half way it goes on: finishing takes less time than a restart would waste.
        others = _FIRST_HALF if may_restart and on_all_ranks is None else _NEVER
        held = _native.HeldSignals(_signals_to_hold(_ALWAYS if sigint_stops else _NEVER, others))
        try:
            try:
                return operation()
            except _native.Interrupted:
                restarts += 1
            if on_all_ranks:
                on_all_ranks(held.run_handlers)
            else:
                held.run_handlers()
        finally:
            held.released = True  # An assignment, since a call would run the handlers right here.


def uninterrupted(operation: Callable[[], _Result]) -> _Result:
    """Runs `operation` to its end, and only then the handlers of signals that came meanwhile."""
    held = _native.HeldSignals(_signals_to_hold(_NEVER, _NEVER))
    try:
        return operation()
    finally:
        held.released = True
