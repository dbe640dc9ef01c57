"""Noticing that a snapshot has moved envs behind the back of whoever steps them."""

from gymnasium.vector import VectorEnv

from vecenv._engine.pool.recovery import Restoration
from vecenv._vector.adapter import pool_of


class Restores:
    """Other vector envs than vecenv's never have any."""

    def __init__(self, envs: VectorEnv) -> None:
        pool = pool_of(envs.unwrapped)
        self._recovery = pool.recovery if pool else None
        self._latest = pool.recovery.snapshots.restorations if pool else {}
        self._seen: dict[int, Restoration] = dict(self._latest)

    def have_news(self) -> bool:
        return self._latest != self._seen

    def news(self) -> dict[int, bool]:
        """Those since the last call, each with whether it stands at an episode's start."""
        seen, self._seen = self._seen, dict(self._latest)
        return {i: each.at_start for i, each in self._latest.items() if each != seen.get(i)}

    def awaits_autoreset(self, env_id: int) -> bool:
        return self._recovery is not None and env_id in self._recovery.finished
