"""The hand-off: poll and yield the core for a moment, then block."""

from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

from vecenv._base.system import yield_core

Found = TypeVar("Found")

_SHORTEST_SPIN = 0.001
_LONGEST_SPIN = 0.005
_LONGEST_REST = 256
_CALM = 0.41


class Waiter:
    """Says how long to spin before a blocking wait, for as long as that pays.

    Waking a blocked process costs tens of microseconds, as much as a whole step of cheap envs.
    But spinning wastes CPU time when answers are slow, and yielding to a busy stranger gives away
    a whole time slice. Both show as a spin that overruns, and each overrun in a row doubles the
    number of waits that block at once. Those give nothing away, so they show how long answers
    really take, and the next spins may last three times as long.
    """

    def __init__(self, spin: bool) -> None:
        self.seconds = _SHORTEST_SPIN * spin
        """For the next wait. After it call `note`, unless it was shorter and this is not wary."""
        self.is_wary = True
        self._rest = 0.0 if spin else float("inf")
        self._next_rest = 1.0
        self._limit = _SHORTEST_SPIN

    def wait(self, attempt: Callable[[], Found], block: Callable[[], Found]) -> Found:
        """Repeat a call that never blocks until it finds something. If it does not, `block`."""
        began, found = perf_counter(), None
        while not found and perf_counter() - began < self.seconds:
            yield_core()
            found = attempt()
        found = found or block()
        self.note(perf_counter() - began)
        return found

    def note(self, waited: float) -> None:
        if not self.seconds:
            self._rest -= 1.0
            wanted = min(3 * waited, _LONGEST_SPIN) if waited < _LONGEST_SPIN else 0.0
            self._limit += (max(wanted, _SHORTEST_SPIN) - self._limit) / 8
        elif waited >= self.seconds:
            self._rest = self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
        else:
            self._next_rest = self._next_rest * 0.75 + 0.1
        self.seconds = 0.0 if self._rest >= 1.0 else self._limit
        self.is_wary = self._next_rest > _CALM
