"""What every adapter of the pool offers, whichever interface it has besides."""

import contextlib
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from gymnasium.error import AlreadyPendingCallError

from vecenv._engine.pool.episodes import EpisodeStats
from vecenv._engine.pool.pool import AfterReset, Pool, Result
from vecenv._engine.pool.profile import Profile
from vecenv._engine.pool.recovery import Snapshot
from vecenv._engine.pool.state import ROLLOUT
from vecenv._engine.worker import calls
from vecenv._media.tiling import tile_images
from vecenv._media.window import Window
from vecenv._vector.arguments import checked_env_ids
from vecenv._vector.wrappers import VectorWrappers

EnvIds = int | Iterable[int] | None
Snapshots = Snapshot | Sequence[Snapshot]


class PoolAdapter:
    _window: Window | None = None
    _warned_of_rendering = False

    def _own(self, pool: Pool) -> None:
        self._pool, self._wrappers = pool, VectorWrappers()
        weakref.finalize(self, _close_unless_running, pool)

    def _share_pool_of(self, owner: "PoolAdapter") -> None:
        """Be a second view of the owner's envs, which live for as long as the owner does."""
        self._pool = owner._pool

    def _release(self, timeout: float) -> None:
        state = self._pool.state
        # A training loop that samples while it learns always ends with a rollout under way.
        if not state.running and (pending := state.pending()) and state.phase is not ROLLOUT:
            warnings.warn(f"close() discards the results of a pending {pending}.", stacklevel=4)
        self._pool.close(timeout)
        if self._window:
            self._window.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()  # type: ignore[attr-defined]

    def __del__(self) -> None:
        """Older Gymnasium would close here, even after a failed start. `_own` sees to it."""

    def __reduce__(self) -> Any:
        raise TypeError(
            f"A {type(self).__name__} owns processes, so it cannot be pickled or copied. Pass its "
            "factories instead, or use snapshot and restore."
        )

    @property
    def frame_skip(self) -> int:
        """How many frames one step lasts."""
        return self._pool.settings.frame_skip

    @property
    def num_workers(self) -> int:
        """How many worker processes there are."""
        return len(self.worker_pids)

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """The workers' process ids, in the order of their envs."""
        return self._pool.transport.pids()

    @property
    def restart_count(self) -> int:
        """How many of `max_restarts` have been used."""
        return self._pool.recovery.restart_count

    def why_no_replay(self) -> str:
        """Why a heal or a checkpoint would not play actions again, or "" if it would."""
        return self._pool.why_no_replay()

    def log(self) -> EpisodeStats:
        """The episodes that have finished since the last call."""
        return self._pool.log.take()

    def profile(self, *, wrappers: bool = False) -> Profile:
        """Where the time went since the last call. Print it for a table.

        Args:
            wrappers: Whether to time each wrapper from now on. The next call then says how the
                envs' steps divide among them.
        """
        return self._pool.profile(bool(wrappers))

    def save_state(self, path: Any, verify: bool = False) -> None:
        """Write a checkpoint, even in the middle of episodes. Needs `journal=True`.

        With `verify`, spare workers load it first. If they cannot, this raises and writes nothing.
        """
        self._pool.save_state(path, verify)

    def snapshot(self, env_ids: EnvIds = None) -> list[Snapshot]:
        """One for each of these envs, by default all, to `restore` later. Needs `journal=True`."""
        return self._pool.snapshot(self._ids(env_ids))

    def render_tiled(self, env_ids: EnvIds = None) -> np.ndarray | None:
        """One RGB picture of these envs, or None (with one warning) if they cannot render."""
        mode = self._pool.description.render_mode
        if mode in ("rgb_array", "rgb_array_list"):
            frames = self._pool.call(self._ids(env_ids), calls.render)
            frames = [f[-1] if isinstance(f, list) and f else f for f in frames]
            if all(isinstance(frame, np.ndarray) for frame in frames):
                return tile_images(frames)
        if not self._warned_of_rendering:
            self._warned_of_rendering = True
            warnings.warn(
                f"These envs give no pictures (their render_mode is {mode!r}). "
                'They need render_mode="rgb_array", and a render() that returns an array.',
                stacklevel=2,
            )
        return None

    def show(self) -> None:
        """Draw `render_tiled()` in a window."""
        picture = self.render_tiled()
        if picture is not None:
            self._window = self._window or Window()
            self._window.show(picture)

    def _restore(
        self, snapshots: Snapshots, env_ids: EnvIds, seed: int | None, assemble: AfterReset[Result]
    ) -> Result:
        self._wrappers.check(self)
        return self._pool.restore(snapshots, self._ids(env_ids), seed, assemble)

    def _lasting_settings(self) -> list[tuple[Any, dict[str, Any]]]:
        """For each env, the options of `reset_task` and the latest value of each `set_attr`."""
        return self._pool.recovery.lasting_settings()

    def _ids(self, env_ids: EnvIds) -> list[int]:
        return checked_env_ids(env_ids, self._pool.num_envs)


def pool_of(envs: object) -> Pool | None:
    """For the samplers. None unless `envs` is one of vecenv's own, with no wrapper around it."""
    return envs._pool if isinstance(envs, PoolAdapter) else None


def _close_unless_running(pool: Pool) -> None:
    # At exit a daemon thread may still be in a call. The workers then die with this process.
    with contextlib.suppress(AlreadyPendingCallError):
        pool.close()
