"""The hand-off: poll and yield the core for a moment, then block."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from vecenv._base.system import yield_core

_SPIN_SECONDS = 0.001
_LONGEST_REST = 256


class Waiter:
    """Waits on a `select.poll`, spinning for as long as that pays.

    Waking a blocked process costs tens of microseconds, as much as a whole step of cheap envs.
    But spinning wastes CPU time when answers are slow, and yielding to a busy stranger gives away
    a whole time slice. Both show as a spin that overruns, and each overrun in a row doubles the
    number of waits that block at once.
    """

    def __init__(self, spin: bool) -> None:
        self._rest = 0.0 if spin else float("inf")
        self._next_rest = 1.0

    def wait(self, poll: Callable[[Any], list[Any]], milliseconds: float | None) -> list[Any]:
        if self._rest >= 1:
            self._rest -= 1
            return poll(milliseconds)
        give_up = perf_counter() + _SPIN_SECONDS
        while True:
            yield_core()
            ready = poll(0)
            if perf_counter() > give_up:
                self._rest = self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
                return ready or poll(milliseconds)
            if ready:
                self._next_rest = self._next_rest * 0.75 + 0.1
                return ready
