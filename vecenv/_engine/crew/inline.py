"""One worker in the caller's own process, for debuggers."""

import collections
import os
from collections.abc import Sequence
from typing import Any

from vecenv._base import system
from vecenv._base.errors import WorkerCrash
from vecenv._engine.crew.base import Crew, Event, Fault, raised
from vecenv._engine.protocol.status import BEAT, RUNNING, status_of
from vecenv._engine.worker.server import Server


class InlineCrew(Crew):
    inherits_factories = True

    def __init__(self, num_envs: int, shared_memory: bool) -> None:
        self.shares = [range(num_envs)]
        self.memory_fd = system.nameless_file() if shared_memory else None
        self._commands: collections.deque[bytes] = collections.deque()
        self._server: Server | None = None

    def start(self, worker: int, factories: Sequence[Any]) -> None:
        if self._server:
            self._server.close(patience=1)
        self._commands.clear()
        status = status_of(bytearray(16))
        self._server = Server(status, self.memory_fd, factories, own_process=False)

    def send(self, worker: int, message: bytes) -> None:
        self._commands.append(message)

    def wait(self, seconds: float | None, last: int | None = None) -> list[Event]:
        server = self._server
        assert server is not None
        try:
            return [(0, server.answer(self._commands.popleft()))]
        except Exception as error:
            return [(0, raised(error, server.explain(error), server.status[BEAT]))]
        except SystemExit as request:
            env_id = server.status[RUNNING]
            crash = WorkerCrash(f"Env {env_id} called sys.exit({request.code!r}).", self.shares[0])
            crash.__cause__ = request
            return [(0, Fault(crash, env_id, server.status[BEAT], "exit", fatal=True))]

    def flush(self, worker: int) -> bool:
        assert self._server is not None
        self._commands.clear()
        self._server.recover()
        return self._server.attached

    def close(self, timeout: float) -> None:
        if self._server:
            self._server.close(patience=max(timeout / 10, 0.1))
            self._server = None
        if self.memory_fd is not None:
            os.close(self.memory_fd)
            self.memory_fd = None

    def pids(self) -> tuple[int, ...]:
        return ()
