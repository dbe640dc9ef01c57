"""`max_concurrency`: letting only some of a crew's workers run at a time."""

import collections
from collections.abc import Sequence
from typing import Any

from vecenv._engine.crew.base import Crew, Event
from vecenv._engine.protocol.messages import CODE_AT, Command

_LIMITED = (Command.RESET, Command.STEP, Command.STEP_NESTED, Command.RESTORE)


class ThrottledCrew(Crew):
    def __init__(self, crew: Crew, limit: int) -> None:
        self.shares = crew.shares
        self.memory_fd = crew.memory_fd
        self.inherits_factories = crew.inherits_factories
        self._crew = crew
        self._limit = limit
        self._owed: collections.Counter[int] = collections.Counter()
        self._held: dict[int, list[bytes]] = {}

    def start(self, worker: int, factories: Sequence[Any]) -> None:
        self._forget(worker)
        self._crew.start(worker, factories)

    def send(self, worker: int, message: bytes) -> None:
        if worker in self._held or message[CODE_AT] in _LIMITED:
            self._held.setdefault(worker, []).append(message)
            self._release()
        else:
            self._pass_on(worker, message)

    def push(self, together: bool) -> None:
        self._crew.push(together=False)

    def wait(self, seconds: float | None, last: int | None = None) -> list[Event]:
        self._release()
        events = self._crew.wait(seconds)
        self._owed -= collections.Counter(worker for worker, _ in events)
        return events

    def flush(self, worker: int) -> bool:
        self._forget(worker)
        return self._crew.flush(worker)

    def close(self, timeout: float) -> None:
        self._crew.close(timeout)

    def pids(self) -> tuple[int, ...]:
        return self._crew.pids()

    def _release(self) -> None:
        for worker in list(self._held):
            if len(self._owed) >= self._limit:
                return
            for message in self._held.pop(worker):
                self._pass_on(worker, message)

    def _pass_on(self, worker: int, message: bytes) -> None:
        self._owed[worker] += 1
        self._crew.send(worker, message)

    def _forget(self, worker: int) -> None:
        self._owed.pop(worker, None)
        self._held.pop(worker, None)
