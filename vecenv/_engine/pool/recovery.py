"""What happens after a fault: rebuild and replay, or raise and wait for `reset()`."""

import collections
import logging
from dataclasses import dataclass, field
from typing import Any

from vecenv._base.errors import name_envs
from vecenv._data.messages import Command, command, result_of
from vecenv._engine.pool.builder import Builder
from vecenv._engine.pool.journal import Journal
from vecenv._engine.pool.requests import Request, Requests
from vecenv._engine.pool.rollouts import Rollouts
from vecenv._engine.pool.state import PoolState
from vecenv._engine.transport.base import Fault
from vecenv._engine.worker.status import NO_ENV
from vecenv._rollouts.records import GiveUp

logger = logging.getLogger("vecenv")

_PLAYING = (Command.STEP, Command.STEP_NESTED, Command.ROLLOUT, Command.RESTORE)
_BUILD_ATTEMPTS = 3


@dataclass
class _Trouble:
    """A caller's request that met faults in one worker, and how often it met each."""

    request: Request | None
    counts: collections.Counter[Any] = field(default_factory=collections.Counter)


@dataclass(eq=False)
class Recovery:
    state: PoolState
    requests: Requests
    builder: Builder
    journal: Journal
    rollouts: Rollouts
    max_restarts: int
    restart_count: int = 0

    def __post_init__(self) -> None:
        self.requests.on_fault = self._on_fault
        self._shares = self.requests.transport.shares
        self._troubles: dict[int, _Trouble] = {}
        self._raised: set[int] = set()
        """Workers in which an env raised, and may be beyond a reset."""

    def abort(self) -> None:
        """Give up a call that has moved the envs, and whose results the caller will never get."""
        self.requests.in_sync = False
        self.state.fail()

    def resync(self) -> None:
        """If requests and replies may be out of step, drop both, and replace lost workers."""
        state, requests, workers = self.state, self.requests, range(len(self._shares))
        if requests.in_sync:
            return
        if not all(request.expendable for w in workers for request in requests.pending(w)):
            state.fail()
        lost = []
        for worker in workers:
            half_built = any(request.internal for request in requests.pending(worker))
            if not half_built and requests.transport.flush(worker, patient=not state.failed):
                requests.withdraw(worker)
            else:
                state.fail()
                lost.append(worker)
        if lost:  # The policy may be what failed, as in a full object store.
            self.rollouts.forget_policy()
        for worker in lost:  # Only now, as a later flush can lose a whole node.
            self._rebuild(worker, with_episodes=False)
        requests.in_sync = True

    def note_reset(self) -> None:
        self._raised.clear()

    def _on_fault(self, worker: int, fault: Fault) -> None:
        pending = self.requests.pending(worker)
        callers = [request for request in pending if not request.internal]
        code = pending[0].command if pending else None
        beyond_a_reset = code == Command.RESET and worker in self._raised
        if fault.counted and not beyond_a_reset:
            self._check_worth_healing(worker, fault, code, callers[0] if callers else None)
            self._count_restart(worker, fault)
        self._rebuild(worker, with_episodes=not beyond_a_reset)
        self.requests.submit(callers, only=worker)

    def _rebuild(self, worker: int, with_episodes: bool) -> None:
        """New envs with their tasks and attributes. Without episodes, they need a reset."""
        self._raised.discard(worker)
        self.builder.start(self.requests, worker)
        replay = command(Command.RESTORE, self.journal.export(self._shares[worker], with_episodes))
        self.requests.submit([Request.to(worker, replay, self._on_replayed, internal=True)])

    def _count_restart(self, worker: int, fault: Fault) -> None:
        self.restart_count += 1
        summary = str(fault.error).partition("\n")[0]
        if not fault.fatal:
            summary = f"{type(fault.error).__name__} in env {fault.position.env_id}: {fault.error}"
        logger.warning(
            "Rebuilding worker %d and replaying %s (restart %d of %d) after %s",
            worker,
            name_envs(self._shares[worker]),
            self.restart_count,
            self.max_restarts,
            summary,
        )

    def _check_worth_healing(
        self, worker: int, fault: Fault, code: int | None, request: Request | None
    ) -> None:
        trouble = self._troubles.get(worker)
        if not trouble or trouble.request is not request:
            trouble = self._troubles[worker] = _Trouble(request)
        env_id, beat, step = fault.position
        moment = beat if code == Command.RESTORE else step if code == Command.ROLLOUT else 0
        key = (code, env_id, fault.cause, moment)
        trouble.counts[key] += 1
        recurred = trouble.counts[key] > (_BUILD_ATTEMPTS if code == Command.BUILD else 1)
        if fault.fatal and env_id == NO_ENV:
            recurred = False  # No env did this.
        in_an_episode = fault.fatal and code in _PLAYING and env_id >= 0

        if self.restart_count >= self.max_restarts:
            note = f"All max_restarts={self.max_restarts} rebuilds are spent."
        elif not recurred or (in_an_episode and self._give_up(worker, fault, code, request)):
            return
        else:
            note = "It happened again after the env was rebuilt and replayed."
        if self.max_restarts:
            fault.error.add_note(note)
        if not fault.fatal:
            self._raised.add(worker)
        raise fault.error

    def _give_up(
        self, worker: int, fault: Fault, code: int | None, request: Request | None
    ) -> bool:
        """Truncate the episode that keeps crashing. False if that has been tried."""
        env_id, _, step = fault.position
        if code == Command.ROLLOUT and request:
            return self.rollouts.give_up(request, worker, GiveUp(step, env_id))
        return self.journal.give_up(env_id)

    def _on_replayed(self, replies: list[bytes]) -> None:
        lost = [env_id for env_id, info in result_of(replies[0]).items() if info is None]
        for env_id in lost:
            self.journal.give_up(env_id)
        if lost:
            logger.info("Could not reproduce %s, so the episode is truncated.", name_envs(lost))
