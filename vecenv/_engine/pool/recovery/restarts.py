"""Counting restarts, and the warning that tells how each one went."""

import logging
from dataclasses import dataclass, field

from vecenv._base.errors import explain_by_env, name_envs
from vecenv._engine.transport.base import Fault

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
