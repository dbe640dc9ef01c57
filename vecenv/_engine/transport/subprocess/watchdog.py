"""Finding what the pipes do not show: hangs, and deaths while a child holds a pipe open."""

import time

from vecenv._engine.transport.base import AwakeClock, Fault
from vecenv._engine.transport.subprocess.process import WorkerProcess
from vecenv._engine.worker.status import LOADING_POLICY, NO_ENV

_LOADING_SECONDS = 30


class Watchdog:
    def __init__(self, worker_timeout: float | None, interval: float) -> None:
        self._timeout = worker_timeout
        self._clock = AwakeClock(worker_timeout or 0, interval)
        self._slowest_start = 0.0
        self._progress: dict[int, tuple[object, float]] = {}
        """Where each busy worker was last seen, and since when."""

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
        if self._timeout is None or not (process.built or process.replaces):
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
        now = self._clock.read()
        earlier, since = self._progress.get(process.number, (None, now))
        if earlier != place:
            self._progress[process.number] = place, now
        elif now - since > allowed:
            return process.overran(limit)
        return None
