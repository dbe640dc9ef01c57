"""The actor behind RayVecEnv: it passes messages to and from one node's workers."""

import dataclasses
import functools
from typing import NamedTuple

from vecenv._data.failures import PackedError, pack_error
from vecenv._engine.pool.requests import Request, Requests
from vecenv._engine.transport.base import Fault
from vecenv._engine.transport.subprocess.launch import Launcher
from vecenv._engine.transport.subprocess.transport import SubprocessTransport
from vecenv.cluster._nodes import NodeActor

LONGEST_HOLD_SECONDS = 0.5
_EAGER_HOLD_SECONDS = 0.002


class Relayed(NamedTuple):
    """A command or a reply between the driver and a worker, which is numbered within its node."""

    worker: int
    generation: int
    message: bytes | Fault | None
    """In place of a command, None starts the worker."""
    error: PackedError | None = None
    """A fault's, since Ray would not keep it whole."""


class Exchanged(NamedTuple):
    replies: list[Relayed]
    logs: list[bytes]


class Relay(NodeActor):
    """Ray runs an actor's calls one by one, so a call that waits holds up the next one."""

    def prepare(self, shares: list[range], pin: bool | None, worker_timeout: float | None) -> None:
        self.forget_thread_count()
        self._logs: list[bytes] = []
        self._transport = SubprocessTransport(
            shares,
            Launcher(None),
            shared_memory=False,
            pin=pin,
            worker_timeout=worker_timeout,
            on_log=self._logs.append,
        )
        self._requests = Requests(self._transport)
        self._requests.on_fault = self._on_fault
        self._generations: dict[int, int] = {}
        """Of the workers that take commands."""

    def exchange(self, commands: list[Relayed], together: bool) -> Exchanged:
        """Pass `commands` on. Return the first replies, or if `together` all that are owed."""
        self._replies: list[Relayed] = []
        self._together = together
        for worker, generation, message, _ in commands:
            if not isinstance(message, bytes):
                self._begin(worker, generation)
                self._transport.start(worker, ())
            elif worker in self._generations:
                on_answered = functools.partial(self._on_answered, worker)
                self._requests.submit([Request.to(worker, message, on_answered)])
        seconds = LONGEST_HOLD_SECONDS if together else _EAGER_HOLD_SECONDS
        self._requests.wait(seconds, until=lambda: self._replies and not self._together)
        logs, self._logs[:] = self._logs.copy(), []
        return Exchanged(self._replies, logs)

    def flush(self, worker: int, generation: int, patient: bool) -> bool:
        self._begin(worker, generation)
        return self._transport.flush(worker, patient)

    def cancel_rollouts(self, cancelled: bool) -> None:
        self._transport.cancel_rollouts(cancelled)

    def wake_copy(self, worker: int, generation: int, pid: int) -> bool:
        self._begin(worker, generation)
        return self._transport.wake_copy(worker, pid)

    def pids(self) -> tuple[int, ...]:
        return self._transport.pids()

    def close(self, timeout: float) -> list[bytes]:
        """Return the workers' last log records."""
        self._transport.close(timeout)
        return self._logs

    def _begin(self, worker: int, generation: int) -> None:
        self._generations[worker] = generation
        self._requests.withdraw(worker)

    def _on_answered(self, worker: int, replies: list[bytes]) -> None:
        self._replies.append(Relayed(worker, self._generations[worker], replies[0]))

    def _on_fault(self, worker: int, fault: Fault) -> None:
        self._requests.withdraw(worker)
        self._together = False
        trace = str(fault.error.__cause__ or "").strip()
        error = pack_error(fault.error)._replace(trace=trace)
        bare = dataclasses.replace(fault, error=Exception())
        self._replies.append(Relayed(worker, self._generations.pop(worker), bare, error))
