"""The hand-off: poll and yield the core for a moment, then block."""

from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

from vecenv._base.system import yield_core

Found = TypeVar("Found")

_SHORTEST_SPIN = 0.001
_LONGEST_SPIN = 0.005
_LONGEST_REST = 256


class Waiter:
    """Spins before a blocking wait, for as long as that pays.

    Waking a blocked process costs tens of microseconds, as much as a whole step of cheap envs.
    But spinning wastes CPU time when answers are slow, and yielding to a busy stranger gives away
    a whole time slice. Both show as a spin that overruns, and each overrun in a row doubles the
    number of waits that block at once. Those give nothing away, so they show how long answers
    really take, and the next spins may last three times as long.
    """

    def __init__(self, spin: bool) -> None:
        self._rest = 0.0 if spin else float("inf")
        self._next_rest = 1.0
        self._limit = _SHORTEST_SPIN
        self._blocked_at = 0.0

    def spin(self, attempt: Callable[[], Found]) -> Found | None:
        """Repeat a call that never blocks until it finds something. If it does not, block."""
        if self._rest >= 1.0:
            self._rest -= 1.0
            self._blocked_at = perf_counter()
            return None
        give_up = perf_counter() + self._limit
        while True:
            yield_core()
            found = attempt()
            if perf_counter() > give_up:
                self._rest = self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
                return found
            if found:
                if self._next_rest > 0.41:
                    self._next_rest = self._next_rest * 0.75 + 0.1
                return found

    def note_woken(self) -> None:
        if self._blocked_at:
            seconds, self._blocked_at = perf_counter() - self._blocked_at, 0.0
            wanted = min(3 * seconds, _LONGEST_SPIN) if seconds < _LONGEST_SPIN else 0.0
            self._limit += (max(wanted, _SHORTEST_SPIN) - self._limit) / 8
