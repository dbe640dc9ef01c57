"""Sending commands, and matching each reply to the command that it answers."""

import collections
import time
from collections.abc import Callable
from typing import Any

from vecenv._base.errors import VecEnvError
from vecenv._engine.crew.base import Crew, Fault
from vecenv._engine.protocol.messages import CODE_AT

Handler = Callable[[bytes, Any], None]
Request = tuple[bytes, Handler, Any]
"""A command, the function that takes its reply, and that function's second argument."""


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

    def submit(self, worker: int, request: Request) -> None:
        self.pending[worker].append(request)
        self._owed += 1
        self._last = worker
        self.crew.send(worker, request[0])

    def withdraw(self, worker: int) -> list[Request]:
        """Stop expecting anything from a worker, and return what it still owed."""
        requests = list(self.pending[worker])
        self.pending[worker].clear()
        self._owed = sum(map(len, self.pending))
        return requests

    def gather(self, timeout: float | None = None, until: Callable[[], bool] | None = None) -> bool:
        """Handle replies until none is owed, or `until()` holds. False if time runs out first."""
        deadline = None if timeout is None else time.monotonic() + timeout
        pending, seconds = self.pending, None
        while self._owed and not (until and until()):
            if deadline is not None:
                seconds = max(deadline - time.monotonic(), 0.0)
            last = self._last if until is None and pending[self._last] else None
            events = self.crew.wait(seconds, last)
            for worker, reply in events:
                if isinstance(reply, Fault):
                    self.on_fault(worker, reply)
                    continue
                message, handler, context = pending[worker].popleft()
                self._owed -= 1
                if reply[CODE_AT] != message[CODE_AT]:
                    raise VecEnvError(f"Worker {worker} answered out of turn.")
                handler(reply, context)
            if seconds == 0 and not events:
                return False
        return True
