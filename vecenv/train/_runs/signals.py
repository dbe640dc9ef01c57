"""Ctrl-C and SIGTERM: a run gets a moment to save, and then they take their usual course."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from vecenv.train._runs.report import say

_SECONDS_TO_SAVE = 15.0
_STOPPING = (signal.SIGINT, signal.SIGTERM)


class _Overdue(BaseException):
    """No `Exception`, so that nothing takes it for a fault of an env."""


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """The list gets each signal's number. A second Ctrl-C, or the deadline, interrupts at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    overdue, main = threading.Event(), threading.get_ident()

    def interrupt() -> None:
        overdue.set()
        signal.pthread_kill(main, received[0])

    def note(number: int, frame: Any) -> None:
        if overdue.is_set() or (number == signal.SIGINT and number in received):
            raise _Overdue
        received.append(number)
        if len(received) == 1:
            deadline.start()

    deadline = threading.Timer(_SECONDS_TO_SAVE, interrupt)
    # One that is ignored stays so, and one that was set outside Python cannot be put back.
    heard = [n for n in _STOPPING if signal.getsignal(n) not in (signal.SIG_IGN, None)]
    earlier = {number: signal.signal(number, note) for number in heard}
    try:
        try:
            yield received
        finally:
            deadline.cancel()
    except _Overdue:
        say("Stopped without a new save. The same command resumes from the last one, if any.")
        raise KeyboardInterrupt from None
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
