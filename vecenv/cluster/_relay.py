"""The actor behind RayVecEnv: it passes messages to and from one node's workers."""

import dataclasses
import time
from typing import Any

from vecenv._engine.crew.base import Fault
from vecenv._engine.crew.processes import ProcessCrew
from vecenv._engine.protocol.failures import pack_error
from vecenv.cluster._nodes import Resident

Order = tuple[int, int, bytes | None]
"""A worker of this node, its generation, and a command, or None to start the worker."""
Answer = tuple[int, int, Any]
"""A worker, its generation, and a reply, or the pair of a `Fault` and its packed error."""

LONGEST_HOLD_SECONDS = 0.5
_EAGER_HOLD_SECONDS = 0.002


class Relay(Resident):
    """Ray runs an actor's calls one by one, so a call that waits holds up the next one's orders."""

    def prepare(self, shares: list[range], pin: bool | None, worker_timeout: float | None) -> None:
        self.forget_thread_count()
        self._crew = ProcessCrew(
            shares, shared_memory=False, context=None, pin=pin, worker_timeout=worker_timeout
        )
        self._generations = [0] * len(shares)
        self._owed = [0] * len(shares)
        self._faulted: set[int] = set()

    def exchange(self, orders: list[Order], together: bool) -> list[Answer]:
        """Carry out `orders`. Return the first replies, or if `together` all that are owed."""
        for worker, generation, message in orders:
            if message is None:
                self._begin(worker, generation)
                self._crew.start(worker, ())
            elif worker not in self._faulted:
                self._owed[worker] += 1
                self._crew.send(worker, message)
        deadline = time.monotonic() + (LONGEST_HOLD_SECONDS if together else _EAGER_HOLD_SECONDS)
        answers: list[Answer] = []
        while any(self._owed) and (seconds := deadline - time.monotonic()) > 0:
            for worker, reply in self._crew.wait(seconds):
                payload: Any = reply
                self._owed[worker] -= 1
                if isinstance(reply, Fault):
                    self._faulted.add(worker)
                    self._owed[worker], together = 0, False
                    payload = dataclasses.replace(reply, error=Exception()), _repacked(reply.error)
                answers.append((worker, self._generations[worker], payload))
            if answers and not together:
                break
        return answers

    def flush(self, worker: int, generation: int) -> bool:
        self._begin(worker, generation)
        return self._crew.flush(worker)

    def pids(self) -> tuple[int, ...]:
        return self._crew.pids()

    def close(self, timeout: float) -> None:
        self._crew.close(timeout)

    def _begin(self, worker: int, generation: int) -> None:
        self._generations[worker], self._owed[worker] = generation, 0
        self._faulted.discard(worker)


def _repacked(error: BaseException) -> Any:
    trace = str(error.__cause__).strip() if error.__cause__ else ""
    return pack_error(error)._replace(trace=trace)
