"""One worker in the caller's own process, for debuggers."""

import collections
import contextlib
import io
from collections.abc import Iterable, Sequence
from typing import Any

from vecenv._base import system
from vecenv._base.errors import WorkerCrash, reraise_interrupt
from vecenv._engine.transport.base import Awaited, Fault, Replies, Transport
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.generators import globals_kept
from vecenv._engine.worker.server import Server
from vecenv._engine.worker.status import CANCELLED, STACK_AT, position_in, status_of


class InProcessTransport(Transport):
    inherits_factories = in_process = True

    def __init__(
        self, num_envs: int, shared_memory: bool, in_use: Iterable[ManagedEnv] = ()
    ) -> None:
        self.shares = [range(num_envs)]
        self._memory = io.FileIO(system.nameless_file()) if shared_memory else None
        self.memory_fd = self._memory.fileno() if self._memory else None
        self._in_use = in_use
        self._at_close = contextlib.ExitStack()
        self._commands: collections.deque[bytes] = collections.deque()
        self._server = self._new_server(())

    def start(self, worker: int, factories: Sequence[Any]) -> None:
        self._server.close(patience=1)
        self._commands.clear()
        self._server = self._new_server(factories)

    def send(self, worker: int, message: bytes) -> None:
        self._commands.append(message)

    def receive(self, awaited: Awaited) -> Replies:
        server = self._server
        try:
            return {0: [server.answer(self._commands.popleft())]}
        except (Exception, SystemExit) as error:
            reraise_interrupt(error)
            position = position_in(server.status)
            if not isinstance(error, SystemExit):
                server.explain(error)
                return {0: [Fault.raised(error, position)]}
            message = f"Env {position.env_id} called sys.exit({error.code!r})."
            crash = WorkerCrash(message, self.shares[0])
            crash.__cause__ = error
            return {0: [Fault(crash, position, "exit", fatal=True)]}

    def cancel_rollouts(self, cancelled: bool) -> None:
        self._server.status[CANCELLED] = cancelled

    def flush(self, worker: int, patient: bool) -> bool:
        self._commands.clear()
        self.cancel_rollouts(False)
        self._server.recover()
        return self._server.attached and not self._server.closed

    def spare(self) -> Transport:
        spare = InProcessTransport(len(self.shares[0]), False, self._server.envs.values())
        spare._at_close.enter_context(globals_kept())
        return spare

    def close(self, timeout: float) -> None:
        self._server.close(patience=max(timeout / 10, 0.1))
        self._server = self._new_server(())  # The old one maps the memory.
        self._at_close.close()
        if self._memory:
            self._memory.close()

    def pids(self) -> tuple[int, ...]:
        return ()

    def _new_server(self, factories: Sequence[Any]) -> Server:
        return Server(status_of(bytearray(STACK_AT)), self.memory_fd, factories, None, self._in_use)
