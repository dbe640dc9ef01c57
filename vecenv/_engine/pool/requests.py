"""The one record of what the workers have been asked, and have not answered."""

import collections
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from vecenv._base.errors import VecEnvError
from vecenv._data.messages import ALONE_HEADER_BYTES, CODE_AT, Command, result_of
from vecenv._engine.transport.base import Fault, Transport

OnAnswered = Callable[[list[bytes]], None]
"""Takes the replies to a request once all have come, in the order of its workers."""

_THROTTLED = (
    Command.RESET,
    Command.STEP,
    Command.STEP_NESTED,
    Command.STEP_ALONE,
    Command.ROLLOUT,
    Command.RESTORE,
    Command.CATCH_UP,
)
_STEP_ALONE, _TAG = int(Command.STEP_ALONE), slice(CODE_AT, ALONE_HEADER_BYTES)


def _ignore(replies: list[bytes]) -> None:
    """For a reply that whoever asked reads for themselves."""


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
        """False once an exception may have lost a command or a reply. See `Recovery.resync`."""
        self.on_accepted: Callable[[range, list[bytes]], None] | None = None
        """Is told of these workers' commands, once their replies count."""
        self._limit = limit if limit and limit < len(transport.shares) else 0
        self._queues = [collections.deque[Request]() for _ in transport.shares]
        self._held: dict[int, list[bytes]] = {}
        self._broadcast: tuple[list[bytes], OnAnswered] | None = None
        """It becomes a request in the queues only if its replies do not all come at once."""

    def lose_track(self) -> None:
        self.in_sync = False

    def pending(self, worker: int) -> list[Request]:
        return list(self._queues[worker])

    def awaited(self) -> list[int]:
        """The workers that have been sent a command, and owe its reply."""
        return [
            worker
            for worker, queue in enumerate(self._queues)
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
                self._queues[worker].append(request)
                if self._limit and (worker in self._held or message[CODE_AT] in _THROTTLED):
                    self._held.setdefault(worker, []).append(message)
                else:
                    self.transport.send(worker, message)
        self._push(together and not self._limit)
        self.in_sync = in_sync

    def broadcast(
        self, steps: list[bytes], on_answered: OnAnswered, first: Iterable[Request] = ()
    ) -> None:
        """`submit` a command for every worker, in a way that lets the transport take a shortcut."""
        if first or self._limit or any(self._queues):
            request = Request(range(len(steps)), steps, on_answered)
            return self.submit([*first, request], together=True)
        self._broadcast = steps, on_answered
        self.transport.broadcast(steps)

    def exchange(self, steps: list[bytes], on_answered: OnAnswered) -> None:
        """`broadcast` and `wait`, in as few calls as can be, which cheap envs feel."""
        if self._limit or self.on_accepted or any(self._queues):
            self.broadcast(steps, on_answered)
        elif replies := self.transport.exchange(steps):
            return on_answered(replies)
        else:
            self._expect(steps, on_answered)
        self.wait()

    def withdraw(self, worker: int) -> None:
        """Stop expecting anything from a worker."""
        self._broadcast = None
        self._queues[worker].clear()
        self._held.pop(worker, None)

    def wait(self, timeout: float | None = None, until: Callable[[], Any] | None = None) -> bool:
        """Take replies until none is owed, or `until()` holds. False if time runs out first."""
        if not self.in_sync:
            raise VecEnvError("An earlier wait was interrupted, and its results are lost.")
        if self._broadcast:
            (steps, on_answered), self._broadcast = self._broadcast, None
            if timeout is None and (all_replies := self.transport.gather()):
                on_answered(all_replies)
                if self.on_accepted:
                    self.on_accepted(range(len(steps)), steps)
                return True
            self._expect(steps, on_answered)
        deadline = None if timeout is None else time.monotonic() + timeout
        transport, queues, awaited, seconds = self.transport, self._queues, self.awaited, None
        while any(queues) and not (until and until()):
            if deadline is not None:
                seconds = max(deadline - time.monotonic(), 0.0)
            transport.wait(seconds, awaited, not (until or self._limit))
            self.in_sync = False
            received = transport.receive(awaited)
            for worker, replies in received.items():
                for reply in replies:
                    if not isinstance(reply, bytes):
                        self.on_fault(worker, reply)
                        continue
                    request = queues[worker][0]
                    if reply[CODE_AT] == _STEP_ALONE:
                        tag = reply[_TAG]
                        request = next(r for r in queues[worker] if r.messages[0][_TAG] == tag)
                    if reply[CODE_AT] != request.messages[0][CODE_AT]:
                        raise VecEnvError(f"Worker {worker} answered out of order.")
                    request.replies[worker] = reply
                    if len(request.replies) == len(request.messages):
                        self._accept(request)
            if self._held:
                self._push(together=False)
            self.in_sync = True
            if seconds == 0 and not received:
                return False
        return True

    def _expect(self, steps: list[bytes], on_answered: OnAnswered) -> None:
        request = Request(range(len(steps)), steps, on_answered)
        for queue in self._queues:
            queue.append(request)

    def _accept(self, request: Request) -> None:
        request.on_answered([*map(request.replies.__getitem__, request.workers)])
        for worker in request.replies:
            self._queues[worker].remove(request)
        if self.on_accepted:
            self.on_accepted(request.workers, request.messages)

    def _push(self, together: bool) -> None:
        if self._held:
            for worker in list(self._held)[: max(self._limit - len(self.awaited()), 0)]:
                for message in self._held.pop(worker):
                    self.transport.send(worker, message)
        self.transport.push(together)
