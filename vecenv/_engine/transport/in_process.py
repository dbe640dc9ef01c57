"""One worker in the caller's own process, for debuggers."""

import collections
import contextlib
import io
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from vecenv._core import system
from vecenv._core.errors import WorkerCrash, reraise_interrupt
from vecenv._core.messages import TOGETHER, alone_in
from vecenv._engine.transport.base import Awaited, Fault, Replies, Transport
from vecenv._engine.transport.forks import Forkable, in_throwaway_fork
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.generators import globals_kept
from vecenv._engine.worker.hosts import ProcessHost, ThreadHost
from vecenv._engine.worker.server import Server
from vecenv._engine.worker.status import (
    CANCELLED,
    ROW_BYTES,
    STACK_AT,
    WorkerPosition,
    position_in,
    status_of,
)

_CHECK_SECONDS = 0.05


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
        self._arrival = threading.Event()
        self._server = self._new_server(())

    def start(self, worker: int, factories: Sequence[Any]) -> None:
        self._let_threads_finish()
        self._server.close(patience=1)
        self._commands.clear()
        self._server = self._new_server(factories)

    def send(self, worker: int, message: bytes) -> None:
        self._commands.append(message)

    def push(self, together: bool) -> None:
        """Other commands run in this thread, and so only once the caller waits."""
        while self._commands and alone_in(self._commands[0]) != TOGETHER:
            self._server.answer(self._commands.popleft())

    def wait(self, seconds: float | None, awaited: Awaited, together: bool) -> None:
        if not (self._commands or self._from_threads):
            self._arrival.wait(_CHECK_SECONDS if seconds is None else min(seconds, _CHECK_SECONDS))
        self._arrival.clear()

    def receive(self, awaited: Awaited) -> Replies:
        server, own = self._server, list[bytes | Fault]()
        try:
            if self._commands and (reply := server.answer_caller(self._commands.popleft())):
                own.append(reply)
        except (Exception, SystemExit) as error:
            reraise_interrupt(error)
            own.append(self._fault(server, error, position_in(server.status), None))
        if not self._from_threads:
            return {0: own} if own else {}
        replies = [self._from_threads.popleft() for _ in range(len(self._from_threads))] + own
        faults = [at for at, reply in enumerate(replies) if isinstance(reply, Fault)]
        return {0: replies[: faults[0] + 1] if faults else replies}

    def _fault(
        self, server: Server, error: BaseException, position: WorkerPosition, env_id: int | None
    ) -> Fault:
        if not isinstance(error, SystemExit):
            server.explain(error, env_id)
            return Fault.raised(error, position)
        message = f"Env {position.env_id} called sys.exit({error.code!r})."
        crash = WorkerCrash(message, self.shares[0])
        crash.__cause__ = error
        return Fault(crash, position, "exit", fatal=True)

    def cancel_rollouts(self, cancelled: bool) -> None:
        self._server.status[CANCELLED] = cancelled

    def flush(self, worker: int, patient: bool) -> bool:
        self._commands.clear()
        self.cancel_rollouts(False)
        self._let_threads_finish(also_queued=patient)
        self._server.recover()
        return self._server.attached and not self._server.closed

    def _let_threads_finish(self, also_queued: bool = False) -> None:
        """They cannot be ended, and would write into the batches of whatever comes next."""
        if threads := self._server.threads:
            if not also_queued:
                threads.cancel()
            threads.wait()
            self._from_threads.clear()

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
        # Of its own, since an earlier server's threads may still finish.
        self._from_threads = finished = collections.deque[bytes | Fault]()

        def send(reply: bytes | Fault) -> None:
            finished.append(reply)
            self._arrival.set()

        def fail(env_id: int, error: BaseException) -> None:
            send(self._fault(server, error, WorkerPosition(env_id, 0), env_id))

        host = ThreadHost(lambda count: bytearray(ROW_BYTES * count), send, fail)
        status = status_of(bytearray(STACK_AT))
        process = ProcessHost(
            lambda work, fatal: in_throwaway_fork(Forkable(), status, None, work, fatal),
            lambda _: "it runs in your own process, where what it holds cannot be told from yours",
        )
        server = Server(status, self.memory_fd, factories, None, host, process, self._in_use)
        return server
