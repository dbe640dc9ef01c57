"""The one record of what the workers have been asked, and have not answered."""

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from vecenv._core.errors import VecEnvError
from vecenv._core.messages import CODE_AT, STEP_CODE, TAG, Command, result_of
from vecenv._engine.transport.base import Fault, Transport

OnAnswered = Callable[[Any], None]
"""Takes the replies to a request once all have come, in the order of its workers. Those that are
`PLAIN_STEP_REPLY` may be left out.
"""

_THROTTLED = (
    Command.RESET,
    Command.STEP,
    Command.ROLLOUT,
    Command.RESTORE,
    Command.CATCH_UP,
)


def _ignore(replies: list[bytes]) -> None:
    """The callback of a request whose sender reads the reply itself."""


@dataclass(slots=True, eq=False)
class Request:
    """A command for each of `workers`. Only a lock-step step or rollout has more than one."""

    workers: range
    messages: list[bytes]
    on_answered: OnAnswered = _ignore
    internal: bool = False
    """Whether it sets a new worker up, so that no caller waits for it."""
    expendable: bool = False
    """Whether its reply can be dropped without the journal losing track of an env."""
    replies: dict[int, bytes] = field(default_factory=dict)

    @staticmethod
    def to(
        worker: int, message: bytes, on_answered: OnAnswered = _ignore, **flags: Any
    ) -> "Request":
        return Request(range(worker, worker + 1), [message], on_answered, **flags)

    @property
    def command(self) -> int:
        return self.messages[0][CODE_AT]

    @property
    def result(self) -> Any:
        return result_of(self.replies[self.workers[0]])


def _raise(worker: int, fault: Fault) -> None:
    raise fault.error


class Requests:
    """A request is kept until it is answered, so that it can be sent again to a new worker.

    With a `limit`, commands that run envs are held back while that many workers are busy.
    """

    def __init__(self, transport: Transport, limit: int | None = None) -> None:
        self.transport = transport
        self.on_fault: Callable[[int, Fault], None] = _raise
        self.in_sync = True
        """False once an exception may have lost a command or a reply. Recovery resyncs them."""
        self.accepted: list[Any] | None = None
        """If it is a list, it gains a request's workers and commands once its replies count. A
        step from the board adds its command, or a list with each worker's.
        """
        self.waited = 0.0
        """The seconds that the latest `wait` spent on the workers, and not on their replies."""
        self._workers = range(len(transport.shares))
        self._limit = limit if limit and limit < len(transport.shares) else 0
        self.queues = [collections.deque[Request]() for _ in transport.shares]
        self.board = None if self._limit else transport.board
        """It takes a command for all workers, but only while all `queues` are empty."""
        self._held: dict[int, list[bytes]] = {}

    def lose_track(self) -> None:
        self.in_sync = False

    def pending(self, worker: int) -> list[Request]:
        return list(self.queues[worker])

    def awaited(self) -> list[int]:
        """The workers that have been sent a command, and owe its reply."""
        return [
            worker
            for worker, queue in enumerate(self.queues)
            if len(queue) > len(self._held.get(worker, ())) and worker not in queue[0].replies
        ]

    def submit(
        self, requests: Iterable[Request], together: bool = False, only: int | None = None
    ) -> None:
        """Send these requests to their workers, or once more to `only` one of them."""
        in_sync, self.in_sync = self.in_sync, False
        for request in requests:
            for worker in request.workers if only is None else (only,):
                message = request.messages[worker - request.workers.start]
                request.replies.pop(worker, None)
                self.queues[worker].append(request)
                if self._limit and (worker in self._held or message[CODE_AT] in _THROTTLED):
                    self._held.setdefault(worker, []).append(message)
                else:
                    self.transport.send(worker, message)
        self._push(together and not self._limit)
        self.in_sync = in_sync

    def for_all(
        self, command: bytes, per_worker: list[bytes] | None, on_answered: OnAnswered
    ) -> Request:
        return Request(self._workers, per_worker or [command] * len(self._workers), on_answered)

    def expect(self, request: Request) -> None:
        """Wait for the replies to a request that is on the board."""
        for queue in self.queues:
            queue.append(request)

    def withdraw(self, worker: int) -> None:
        """Stop expecting anything from a worker."""
        self.queues[worker].clear()
        self._held.pop(worker, None)

    def wait(self, timeout: float | None = None, until: Callable[[], Any] | None = None) -> bool:
        """Take replies until none is owed, or `until()` holds. False if time runs out first."""
        if not self.in_sync:
            raise VecEnvError("An earlier wait was interrupted, and its results are lost.")
        transport, seconds = self.transport, None
        self.waited, deadline = 0.0, None if timeout is None else perf_counter() + timeout
        while any(self.queues) and not (until and until()):
            began = perf_counter()
            if deadline is not None:
                seconds = max(deadline - began, 0.0)
            transport.wait(seconds, self.awaited, not (until or self._limit))
            self.in_sync = False
            received = transport.receive(self.awaited)
            self.waited += perf_counter() - began
            for worker, own in received.items():
                for reply in own:
                    if isinstance(reply, bytes):
                        self._note_reply(worker, reply)
                    else:
                        self.on_fault(worker, reply)
            if self._held:
                self._push(together=False)
            self.in_sync = True
            if seconds == 0 and not received:
                return False
        return True

    def _note_reply(self, worker: int, reply: bytes) -> None:
        queue = self.queues[worker]
        request = queue[0]
        if reply[CODE_AT] == STEP_CODE and reply[TAG] != request.messages[0][TAG]:
            # An env that steps alone may overtake others.
            request = next((r for r in queue if r.messages[0][TAG] == reply[TAG]), request)
        if reply[CODE_AT] != request.messages[0][CODE_AT]:
            raise VecEnvError(f"Worker {worker} answered out of order.")
        request.replies[worker] = reply
        if len(request.replies) == len(request.messages):
            request.on_answered([*map(request.replies.__getitem__, request.workers)])
            for each in request.workers:
                self.queues[each].remove(request)
            if self.accepted is not None:
                self.accepted.append((request.workers, request.messages))

    def _push(self, together: bool) -> None:
        if self._held:
            for worker in list(self._held)[: max(self._limit - len(self.awaited()), 0)]:
                for message in self._held.pop(worker):
                    self.transport.send(worker, message)
        self.transport.push(together)
