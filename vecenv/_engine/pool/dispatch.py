"""Sending commands, and matching each reply to the command that it answers."""

import collections
import time
from collections.abc import Callable
from typing import Any

from vecenv._base.errors import VecEnvError
from vecenv._engine.crew.base import Crew, Event, Fault
from vecenv._engine.protocol.messages import CODE_AT

Handler = Callable[[bytes, Any], None]
Request = tuple[bytes, Handler, Any]
"""A command, the function that takes its reply, and that function's second argument."""
Round = tuple[list[bytes], Callable[[list[bytes], Any], None], Handler, Any]
"""A STEP for each worker, a function for all their replies at once, another for a single one, and
the context, which the second gets paired with the worker."""


def _raise(worker: int, fault: Fault) -> None:
    raise fault.error


def ignore(reply: bytes, context: Any) -> None:
    """The handler of a reply that says nothing."""


class Dispatcher:
    """A command is kept until its reply is handled, so that it can be sent to a new worker."""

    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self.on_fault: Callable[[int, Fault], None] = _raise
        self.pending = [collections.deque[Request]() for _ in crew.shares]
        self._owed = 0
        self._last = 0
        self._round: Round | None = None

    def submit(self, worker: int, request: Request) -> None:
        self.pending[worker].append(request)
        self._owed += 1
        self._last = worker
        self.crew.send(worker, request[0])

    def submit_round(self, steps: Round) -> None:
        """Like a `submit` to each worker, but with none of its bookkeeping if all goes well."""
        if not self._owed and self.crew.post_round(steps[0]):
            self._round = steps
            return
        self._itemise(steps)
        for worker, message in enumerate(steps[0]):
            self.crew.send(worker, message)
        self.crew.push(together=True)

    def withdraw(self, worker: int) -> list[Request]:
        """Stop expecting anything from a worker, and return what it still owed."""
        self._round = None
        requests = list(self.pending[worker])
        self.pending[worker].clear()
        self._owed = sum(map(len, self.pending))
        return requests

    def gather(self, timeout: float | None = None, until: Callable[[], bool] | None = None) -> bool:
        """Handle replies until none is owed, or `until()` holds. False if time runs out first."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if steps := self._round:
            self._round = None
            if replies := self.crew.wait_for_round(timeout):
                steps[1](replies, steps[3])
                return True
            self._itemise(steps)
        seconds = None
        while self._owed and not (until and until()):
            if deadline is not None:
                seconds = max(deadline - time.monotonic(), 0.0)
            last = self._last if until is None and self.pending[self._last] else None
            events = self.crew.wait(seconds, last)
            self._handle(events)
            if seconds == 0 and not events:
                return False
        return True

    def _itemise(self, steps: Round) -> None:
        messages, _, handler, context = steps
        for worker, message in enumerate(messages):
            self.pending[worker].append((message, handler, (worker, context)))
        self._owed += len(messages)
        self._last = len(messages) - 1

    def _handle(self, events: list[Event]) -> None:
        for worker, reply in events:
            if isinstance(reply, Fault):
                self.on_fault(worker, reply)
                continue
            message, handler, context = self.pending[worker].popleft()
            self._owed -= 1
            if reply[CODE_AT] != message[CODE_AT]:
                raise VecEnvError(f"Worker {worker} answered out of turn.")
            handler(reply, context)
