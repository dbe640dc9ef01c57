"""Counting restarts, and the warning that tells how each one went."""

import logging
from typing import NamedTuple

from vecenv._base.errors import explain_by_env, name_envs
from vecenv._engine.transport.base import Fault

logger = logging.getLogger("vecenv")


class _Restart(NamedTuple):
    number: int
    cause: str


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
        cause = str(fault.error).partition("\n")[0]
        if not fault.fatal:
            cause = f"{type(fault.error).__name__} in env {fault.position.env_id}: {fault.error}"
        self._under_way[worker] = _Restart(self.count, cause)

    def note_cut_short(self, worker: int) -> None:
        self._report(worker, "failed again before it was back")

    def note_back(self, worker: int, why_rebuilt: str, lost: dict[int, str]) -> None:
        way = "is back from its frozen copy"
        if why_rebuilt:
            way = f"was rebuilt and replayed, as {why_rebuilt}"
        result = "exact"
        if lost:
            result = f"not exact. Truncated, with info['restarted']: {explain_by_env(lost)}"
        self._report(worker, f"{way}. The result is {result}")

    def _report(self, worker: int, outcome: str) -> None:
        if restart := self._under_way.pop(worker, None):
            logger.warning(
                "Worker %d (%s) %s. That was restart %d of %d, after %s",
                *(worker, name_envs(self._shares[worker]), outcome),
                *(restart.number, self.most, restart.cause),
            )
