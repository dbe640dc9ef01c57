"""Noticing that envs have been reset, stepped or restored behind the back of whoever steps them."""

from gymnasium.vector import VectorEnv

from vecenv._vector.adapter import pool_of


class EnvWatcher:
    """It sees through vector wrappers and views. Other vector envs than vecenv's never move."""

    def __init__(self, envs: VectorEnv) -> None:
        self.pool = pool_of(getattr(envs.unwrapped, "_viewed_envs", envs.unwrapped))
        self.mark_seen()

    def mark_seen(self) -> None:
        """The moves so far were the caller's own, or it has followed them."""
        self._seen = self._move_counts()

    def moved(self) -> list[int]:
        """The envs that have moved since `mark_seen`."""
        counts = self._move_counts()
        return [env_id for env_id, seen in enumerate(self._seen) if counts[env_id] != seen]

    def _move_counts(self) -> list[int]:
        return self.pool.state.move_counts() if self.pool else []
