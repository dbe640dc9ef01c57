"""What happens after a fault: wake a frozen copy, rebuild and replay, or raise."""

import collections
import functools
import logging
from dataclasses import dataclass, field
from typing import Any

from vecenv._core.errors import explain_by_env, name_envs
from vecenv._core.messages import Command, alone_in, command, frame, result_of
from vecenv._core.pickling import dumps
from vecenv._engine.pool.builder import Builder
from vecenv._engine.pool.requests import Request, Requests
from vecenv._engine.pool.state import PoolState
from vecenv._engine.transport.base import Fault
from vecenv._engine.worker.status import NO_ENV
from vecenv._recovery.frozen_copies import FrozenCopies
from vecenv._recovery.journal import Journal
from vecenv._recovery.rewinder import doubts_in, lost_in
from vecenv._rollouts.buffer import Truncation

# Counting restarts, and the warning that tells how each one went.

logger = logging.getLogger("vecenv")


@dataclass
class _Restart:
    number: int
    fault: Fault
    workers: list[int] = field(default_factory=list)
    """More than one if their node was lost."""
    lost: dict[int, str] = field(default_factory=dict)
    doubts: dict[int, str] = field(default_factory=dict)


class Restarts:
    def __init__(self, most: int, shares: list[range]) -> None:
        self.most, self.count = most, 0
        self._shares = shares
        self._under_way: dict[int, _Restart] = {}

    @property
    def spent(self) -> bool:
        return self.count >= self.most

    def begin(self, worker: int, fault: Fault, counted: bool) -> None:
        self.count += counted
        shared = (r for r in self._under_way.values() if r.fault.error is fault.error)
        restart = self._under_way[worker] = next(shared, _Restart(self.count, fault))
        restart.workers.append(worker)

    def note_cut_short(self, worker: int) -> None:
        if restart := self._finish(worker, {}, {}):
            self._report(restart, "failed again before it was back")

    def note_back(
        self, worker: int, why_rebuilt: str, lost: dict[int, str], doubts: dict[int, str]
    ) -> None:
        if restart := self._finish(worker, lost, doubts):
            way = "is back from its frozen copy"
            if why_rebuilt:
                replayed = any(env_id not in lost for env_id in self._shares[worker])
                way = f"was rebuilt{' and replayed' * replayed}, as {why_rebuilt}"
            result = "may not be exact" if restart.doubts else "is exact"
            if lost := restart.lost:
                result = f"is not exact. Truncated, with info['restarted']: {explain_by_env(lost)}"
            if restart.doubts:
                result += f". In {explain_by_env(restart.doubts)}"
            self._report(restart, f"{way}. The result {result}")

    def _finish(self, worker: int, lost: dict[int, str], doubts: dict[int, str]) -> _Restart | None:
        """The worker's restart, if no other worker is still in it."""
        if restart := self._under_way.pop(worker, None):
            restart.lost |= lost
            restart.doubts |= doubts
        return None if any(restart is other for other in self._under_way.values()) else restart

    def _report(self, restart: _Restart, outcome: str) -> None:
        fault, workers = restart.fault, restart.workers
        who = f"Worker {workers[0]}" if len(workers) == 1 else "A node"
        envs = name_envs([env_id for worker in workers for env_id in self._shares[worker]])
        cause = str(fault.error).partition("\n")[0]
        if not fault.fatal:
            cause = f"{type(fault.error).__name__} in env {fault.position.env_id}: {fault.error}"
        logger.warning(
            "%s (%s) %s. That was restart %d of %d, after %s",
            *(who, envs, outcome, restart.number, self.most, cause),
        )


# Healing.

_PLAYING = (Command.STEP, Command.ROLLOUT, Command.RESTORE)
_BUILD_ATTEMPTS = 3
_CATCH_UP_ATTEMPTS = 2
_KEEPS_CRASHING = "it crashed at the same step again, and now begins anew"


@dataclass
class _Trouble:
    """A caller's request that met faults in one worker, and what has been tried against them."""

    request: Request | None
    counts: collections.Counter[Any] = field(default_factory=collections.Counter)
    from_copy: bool = False
    """Whether the present worker came from a frozen copy."""
    against_copies: str = ""
    truncated: dict[int, str] = field(default_factory=dict)

    def recurs(self, fault: Fault, code: int | None) -> bool:
        """Count the fault, and say whether it has now happened too often."""
        env_id, progress, step = fault.position
        moment = progress if code == Command.RESTORE else step if code == Command.ROLLOUT else 0
        key = code if code == Command.CATCH_UP else (code, env_id, fault.cause, moment)
        self.counts[key] += 1
        if code == Command.CATCH_UP:
            return self.counts[key] >= _CATCH_UP_ATTEMPTS
        if fault.fatal and env_id == NO_ENV:
            return False  # No env did this.
        return self.counts[key] > (_BUILD_ATTEMPTS if code == Command.BUILD else 1)


@dataclass(eq=False)
class Healer:
    state: PoolState
    requests: Requests
    builder: Builder
    journal: Journal
    copies: FrozenCopies
    restarts: Restarts

    def __post_init__(self) -> None:
        self.requests.on_fault = self._on_fault
        self._shares = self.requests.transport.shares
        self._troubles: dict[int, _Trouble] = {}
        self._raised: set[int] = set()
        """Workers in which an env raised, and may be beyond a reset."""
        self.policy_memory = collections.defaultdict[range, set[str]](set)
        """For each worker's envs, the attributes that its policy has changed while it played."""

    def resync(self) -> None:
        state, requests, workers = self.state, self.requests, range(len(self._shares))
        if requests.in_sync:
            return
        if not all(request.expendable for w in workers for request in requests.pending(w)):
            state.fail()
        self.copies.forget()
        lost = []
        for worker in workers:
            self.restarts.note_cut_short(worker)
            half_built = any(request.internal for request in requests.pending(worker))
            if not half_built and requests.transport.flush(worker, patient=not state.failed):
                requests.withdraw(worker)
            else:
                state.fail()
                lost.append(worker)
        if lost:  # The policy may be what failed, as in a full object store.
            self.builder.forget_policy()
        for worker in lost:  # Only now, as a later flush can lose a whole node.
            self._replace(worker)
        requests.in_sync = True

    def note_reset(self) -> None:
        self._raised.clear()

    def _on_fault(self, worker: int, fault: Fault) -> None:
        pending = [r for r in self.requests.pending(worker) if r.command != Command.FREEZE]
        callers = [request for request in pending if not request.internal]
        code = pending[0].command if pending else None
        if code == Command.RESET and worker in self._raised:
            self._replace(worker)
        else:
            trouble, request = self._troubles.get(worker), _to_blame(callers, fault)
            if not trouble or trouble.request is not request:
                trouble = self._troubles[worker] = _Trouble(request)
            self._decide(worker, fault, code, trouble)
            self._heal(worker, trouble)
        resets = any(request.command == Command.RESET for request in callers)
        if not resets:
            self.copies.renew(worker)
        self.requests.submit(callers, only=worker)
        if resets:  # A copy from before it would repeat it, which may be slow or random.
            self.copies.renew(worker)

    def _decide(self, worker: int, fault: Fault, code: int | None, trouble: _Trouble) -> None:
        """Raise the fault, unless there is something left to try.

        A copy holds whatever led to the fault, such as a leak. So a rebuild follows it as a part
        of the same restart, and only then is an episode truncated.
        """
        recurred = fault.counted and trouble.recurs(fault, code)
        if code == Command.CATCH_UP:
            trouble.against_copies = "its frozen copy failed too" if recurred else ""
            return
        self.restarts.note_cut_short(worker)
        counted = fault.counted and not (recurred and trouble.from_copy)
        if recurred:
            trouble.against_copies = "the fault came again"
        if counted and self.restarts.spent:
            self._raise(worker, fault, f"All max_restarts={self.restarts.most} restarts are spent.")
        if counted and recurred and not self._truncate(worker, fault, code, trouble):
            self._raise(worker, fault, "It happened again after the env was rebuilt and replayed.")
        self.restarts.begin(worker, fault, counted)
        if self.restarts.spent:
            self.copies.stop()

    def _raise(self, worker: int, fault: Fault, note: str) -> None:
        if self.restarts.most:
            fault.error.add_note(note)
        if not fault.fatal:
            self._raised.add(worker)
        raise fault.error

    def _truncate(self, worker: int, fault: Fault, code: int | None, trouble: _Trouble) -> bool:
        """Truncate the episode that keeps crashing. False if there is none, or that was tried."""
        env_id, _, step = fault.position
        if not (fault.fatal and code in _PLAYING and env_id >= 0):
            return False
        if code == Command.ROLLOUT and trouble.request:
            trouble.truncated[env_id] = "it crashed at the same step again"
            return _amend(trouble.request, worker, Truncation(step, env_id))
        return self.journal.drop_episode(env_id, _KEEPS_CRASHING, with_state=True)

    def _heal(self, worker: int, trouble: _Trouble) -> None:
        why_rebuilt = trouble.against_copies or self.copies.wake_or_why_not(worker)
        trouble.from_copy = not why_rebuilt
        self._raised.discard(worker)
        records = self.journal.export(self._shares[worker])
        if why_rebuilt:
            self._rebuild(worker)
            message = command(Command.RESTORE, records)
        else:
            message = self.copies.catch_up(worker, records)
        on_back = functools.partial(self._on_back, worker, trouble, why_rebuilt)
        self.requests.submit([Request.to(worker, message, on_back, internal=True)])

    def _on_back(
        self, worker: int, trouble: _Trouble, why_rebuilt: str, replies: list[bytes]
    ) -> None:
        outcomes = result_of(replies[0])
        lost = lost_in(outcomes)
        for env_id, why in lost.items():
            self.journal.drop_episode(env_id, why)
        doubts, share = doubts_in(outcomes), self._shares[worker]
        if why_rebuilt and (names := self.policy_memory.pop(share, None)):
            forgotten = f"the policy has lost what it kept in {', '.join(sorted(names))}"
            for env_id in share:
                doubts[env_id] = "; ".join(filter(None, [doubts.get(env_id), forgotten]))
        self.restarts.note_back(worker, why_rebuilt, trouble.truncated | lost, doubts)
        if trouble.request is None:
            self._troubles.pop(worker, None)

    def _replace(self, worker: int) -> None:
        """New envs with their tasks and attributes, which need a reset."""
        self._raised.discard(worker)
        self._rebuild(worker)
        records = self.journal.export(self._shares[worker], with_episodes=False)
        self.requests.submit([Request.to(worker, command(Command.RESTORE, records), internal=True)])

    def _rebuild(self, worker: int) -> None:
        self.copies.note_rebuilt(worker)
        self.builder.start(self.requests, worker)


def _to_blame(callers: list[Request], fault: Fault) -> Request | None:
    """The first, unless the env that failed was stepping on its own."""
    own = (r for r in callers if 0 <= alone_in(r.messages[0]) == fault.position.env_id)
    return next(own, callers[0] if callers else None)


def _amend(rollout: Request, worker: int, truncation: Truncation) -> bool:
    """Add to a worker's order before it is sent again. False if it says so already."""
    (order,) = result_of(rollout.messages[worker])
    if truncation in order.truncations:
        return False
    amended = order._replace(truncations=(*order.truncations, truncation))
    rollout.messages[worker] = frame(Command.ROLLOUT, dumps((amended,)))
    return True
