"""The workers' frozen copies: when they are renewed, and what each has missed since."""

import functools
import math
from time import perf_counter
from typing import Any, NamedTuple

from vecenv._core.messages import CODE_AT, Command, command, frame, result_of
from vecenv._core.pickling import dumps
from vecenv._core.records import EnvRecord, Frozen
from vecenv._engine.pool.requests import Request, Requests

SHORTEST_INTERVAL = 0.75
_INTERVAL_PER_FORK = 100
"""A large worker takes longer to fork, and so does it less often."""
_MOST_WEIGHT_BYTES = 64 << 20
_NOT_REPEATED = (Command.FREEZE, Command.CATCH_UP, Command.GET_STATE, Command.TRY, Command.CHECK)


class _Weights(NamedTuple):
    """The weights that a rollout found in shared memory.

    They are kept here, since later ones overwrite them.
    """

    number: int
    pickled: bytes


class FrozenCopies:
    def __init__(self, requests: Requests, wanted: bool, has_threads: bool) -> None:
        self._requests, self._transport = requests, requests.transport
        self._never = "it runs threads" * has_threads
        if self._transport.in_process:
            self._never = "it is your own process"
        self._wanted = wanted and not self._never
        self._latest: dict[int, Frozen] = {}
        self._accepted: list[Any] = []
        """What `Requests.accepted` gains, and `_Weights`, since the oldest copy was made."""
        self._missed_from: dict[int, int] = {}
        """For each worker that has a copy, the first of them that came after it."""
        self._weights, self._weight_bytes = _Weights(0, b""), 0
        self.due_at = 0.0
        if self._wanted:
            requests.accepted = self._accepted

    def renew_if_due(self) -> None:
        if not self._wanted:
            self._missed_from, self._requests.accepted = {}, None
            self._accepted.clear()
            self.due_at = math.inf
        elif (now := perf_counter()) >= self.due_at:
            seconds = max((frozen.seconds for frozen in self._latest.values()), default=0)
            self.due_at = now + max(SHORTEST_INTERVAL, _INTERVAL_PER_FORK * seconds)
            self._weight_bytes = 0
            self._requests.submit(map(self._freeze, range(len(self._transport.shares))))

    def renew(self, worker: int) -> None:
        if self._wanted and self.due_at:  # Not before the first, which follows a reset.
            self._requests.submit([self._freeze(worker)])

    def forget(self) -> None:
        """The envs are about to move in a way that the copies cannot follow."""
        self._missed_from.clear()
        self._accepted.clear()
        self.due_at = 0.0

    def note_rebuilt(self, worker: int) -> None:
        self._missed_from.pop(worker, None)

    def stop(self) -> None:
        self._wanted, self.due_at = False, 0.0

    def note_weights(self, number: int, pickled: bytes) -> None:
        if number != self._weights.number:
            self._weights = _Weights(number, pickled)
            self._weight_bytes += len(pickled)
        if self._weight_bytes > _MOST_WEIGHT_BYTES:
            self.due_at = 0.0
        if self._missed_from:
            self._accepted.append(self._weights)

    def wake_or_why_not(self, worker: int) -> str:
        """Put the worker's copy in its place. If that cannot be done, the result says why."""
        frozen = self._latest.get(worker)
        if self._never:
            return self._never
        if frozen and not frozen.pid:
            return frozen.obstacle
        if not (frozen and frozen.pid) or worker not in self._missed_from:
            return "it had no frozen copy yet"
        if not self._transport.wake_copy(worker, frozen.pid):
            return "its frozen copy is lost, one of its files has changed, or memory ran out"
        self._requests.withdraw(worker)
        return ""

    def catch_up(self, worker: int, records: list[EnvRecord]) -> bytes:
        """The command that brings a woken copy to where `records` say its envs are."""
        commands, number = [], None
        for entry in self._accepted[self._missed_from[worker] :]:
            if isinstance(entry, bytes | list):
                commands.append(entry[worker] if isinstance(entry, list) else entry)
            elif not isinstance(entry, _Weights):
                workers, messages = entry
                if worker in workers and messages[0][CODE_AT] not in _NOT_REPEATED:
                    commands.append(messages[worker - workers.start])
            elif entry.number != number:
                number = entry.number
                commands.append(frame(Command.WEIGHTS, dumps((entry.pickled,))))
        return command(Command.CATCH_UP, commands, records)

    def _freeze(self, worker: int) -> Request:
        message = command(Command.FREEZE, worker in self._missed_from)
        on_frozen = functools.partial(self._on_frozen, worker)
        return Request.to(worker, message, on_frozen, expendable=True)

    def _on_frozen(self, worker: int, replies: list[bytes]) -> None:
        self._latest[worker] = frozen = result_of(replies[0])
        self._missed_from.pop(worker, None)
        if frozen.pid:
            self._missed_from[worker] = len(self._accepted)
        if needless := min(self._missed_from.values(), default=len(self._accepted)):
            del self._accepted[:needless]
            self._missed_from = {w: first - needless for w, first in self._missed_from.items()}
