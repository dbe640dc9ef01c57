"""Finding what the pipes do not show: hangs, and deaths while a child holds a pipe open."""

import logging
import time

from vecenv._engine.transport.base import AwakeClock, Fault
from vecenv._engine.transport.subprocess.process import WorkerProcess
from vecenv._engine.worker.status import LOADING_POLICY, NO_ENV

logger = logging.getLogger("vecenv")

_LOADING_SECONDS = 30
_STALL_SECONDS = 20.0


class Watchdog:
    def __init__(self, worker_timeout: float | None, interval: float) -> None:
        self._timeout = worker_timeout
        self._clock = AwakeClock(worker_timeout or _STALL_SECONDS, interval)
        self._slowest_start = 0.0
        self._progress: dict[int, tuple[object, float]] = {}
        """Where each busy worker was last seen, and since when."""
        self._stalled: set[int] = set()

    def note_built(self, process: WorkerProcess) -> None:
        process.built = True
        if not process.replaces:
            self._slowest_start = max(time.monotonic() - process.launched_at, self._slowest_start)

    def check(self, process: WorkerProcess, busy: bool) -> Fault | None:
        """`busy`: whether the worker owes a reply. If it is dead or stuck, it is ended."""
        # Bytes that wait for the parent are progress, unless they are the logs of a stuck env.
        if not busy or (process.poll_replies(0) and process.position().env_id == NO_ENV):
            self._progress.pop(process.number, None)
            return None
        if process.exited():  # Its last replies come first.
            return None if process.poll_replies(0) else process.crashed()
        if self._timeout is None:
            self._report_a_stall(process)
            return None
        if not (process.built or process.replaces):
            return None
        if process.position().env_id == LOADING_POLICY:  # That may import torch.
            allowed = self._timeout + _LOADING_SECONDS
            limit = f"the {allowed:.0f} s allowed for loading the policy"
            place: object = (process.pid, process.position())
        elif process.built:
            allowed, limit = self._timeout, f"worker_timeout={self._timeout:g} s"
            place = (process.pid, process.position(), len(process.outbox))
        else:  # Start-up has no limit, but a rebuild that hangs must not hang the caller.
            allowed = self._timeout + 5 + 5 * self._slowest_start
            limit, place = f"the {allowed:.0f} s allowed for a rebuild", process.pid
        return process.overran(limit) if self._seconds_at(process, place) > allowed else None

    def _report_a_stall(self, process: WorkerProcess) -> None:
        """Once for each env, since its steps may simply be slow."""
        position = process.position()
        env_id, seconds = position.env_id, self._seconds_at(process, (process.pid, position))
        if (
            seconds > _STALL_SECONDS
            and process.built
            and env_id >= 0
            and env_id not in self._stalled
        ):
            self._stalled.add(env_id)
            logger.warning(
                "Env %d (in the process %d) has been in one call for %.0f s, and is still waited "
                "for. To end such a call, set worker_timeout.",
                *(env_id, process.pid, seconds),
            )

    def _seconds_at(self, process: WorkerProcess, place: object) -> float:
        now = self._clock.read()
        earlier, since = self._progress.get(process.number, (None, now))
        if earlier != place:
            self._progress[process.number], since = (place, now), now
        return now - since
