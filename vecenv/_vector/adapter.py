"""What every adapter of the pool offers, whichever interface it has besides."""

import contextlib
import functools
import gc
import numbers
import sys
import traceback
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from gymnasium.error import AlreadyPendingCallError
from gymnasium.vector import VectorEnv, VectorWrapper

from vecenv._core.errors import VecEnvError
from vecenv._engine.pool.episodes import EpisodeStats
from vecenv._engine.pool.pool import AfterReset, Result
from vecenv._engine.pool.profile import Profile
from vecenv._engine.pool.state import ROLLOUT
from vecenv._engine.worker import calls
from vecenv._media.tiling import tile_images
from vecenv._media.window import Window
from vecenv._recovery.pool import RecoveringPool
from vecenv._recovery.snapshots import Snapshot

EnvIds = int | Iterable[int] | None
Snapshots = Snapshot | Sequence[Snapshot]


class PoolAdapter:
    _window: Window | None = None
    _warned_of_rendering = False

    def _own(self, pool: RecoveringPool) -> None:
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
        return self._pool.restarts.count

    def why_no_replay(self) -> str:
        """Say why a heal or a checkpoint would not play actions again, or "" if it would."""
        return self._pool.why_no_replay()

    def log(self) -> EpisodeStats:
        """Return the statistics of the episodes that have finished since the last call."""
        return self._pool.log.take()

    def profile(self, *, wrappers: bool = False) -> Profile:
        """Where the time went since the last call. Print it for a table.

        Args:
            wrappers: Whether to time each wrapper from now on. The next call then says how the
                envs' steps divide among them.
        """
        return self._pool.profile(bool(wrappers))

    def save_state(self, path: Any, verify: bool = False) -> None:
        """Write a checkpoint, even in the middle of episodes. The envs need `journal=True`.

        Args:
            path: The file. An earlier one is replaced only when the new one is whole.
            verify: Have a second set of workers load the file first.

        Raises:
            TypeError: An option or attribute cannot be stored. No file is written.
            VecEnvError: An episode cannot be replayed, or `verify` has failed. No file is written.
        """
        self._pool.save_state(path, verify)

    def snapshot(self, env_ids: EnvIds = None) -> list[Snapshot]:
        """Take snapshots to `restore` later. The envs need `journal=True`, and do not change.

        Args:
            env_ids: By default, all envs.

        Returns:
            One snapshot for each of those envs.
        """
        return self._pool.snapshot(self._ids(env_ids))

    def get_game_variables(self, env_id: int) -> dict[str, Any]:
        """Return the game variables of the Doom env `env_id`, by name.

        For a match, the result has such a dict for each agent.
        """
        caller = functools.partial(calls.call_attribute, "get_game_variables", (), {})
        return dict(self._pool.call(self._ids([env_id]), caller)[0])

    def render_tiled(self, env_ids: EnvIds = None) -> np.ndarray | None:
        """Render the envs `env_ids`, by default all, side by side.

        Returns:
            One RGB picture. It is None, with one warning, if the envs cannot render.
        """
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
        """Show `render_tiled()` in a window. Call it after each step.

        Raises:
            RuntimeError: There is no display, or OpenCV has no windows.
        """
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
        return self._pool.journal.lasting_settings()

    def _ids(self, env_ids: EnvIds) -> list[int]:
        return checked_env_ids(env_ids, self._pool.num_envs)


def pool_of(envs: object) -> RecoveringPool | None:
    """The pool behind `envs`, for the samplers.

    It is None for a foreign vector env, or under a wrapper.
    """
    return envs._pool if isinstance(envs, PoolAdapter) else None


def _close_unless_running(pool: RecoveringPool) -> None:
    # At exit a daemon thread may still be in a call. The workers then die with this process.
    with contextlib.suppress(AlreadyPendingCallError):
        pool.close()


# Checking the arguments that pick envs.


def checked_env_ids(env_ids: Any, count: int) -> list[int]:
    """None means all envs, and negative ids count from the end."""
    if env_ids is None:
        return list(range(count))
    if type(env_ids) is np.ndarray and env_ids.ndim == 1 and env_ids.dtype.kind == "i":
        ids: list[int] = env_ids.tolist()  # What `recv` returned, on its way to `send`.
        if ids and min(ids) >= 0 and max(ids) < count:
            return ids
    listed = env_ids.tolist() if hasattr(env_ids, "tolist") else env_ids
    listed = list(listed) if hasattr(listed, "__iter__") else [listed]
    for env_id in listed:
        if type(env_id) is not int and (type(env_id) is bool or not _is_whole(env_id)):
            raise TypeError(
                f"An env id must be a whole number, not {env_id!r}. "
                "To turn a mask into ids, use np.flatnonzero(mask)."
            )
        if not -count <= env_id < count:
            raise IndexError(f"There is no env {env_id}: ids run from 0 to {count - 1}.")
    return [int(env_id) % count for env_id in listed]


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral)


def options_by_env(options: Any, count: int) -> dict[int, Any]:
    """The options of each env that is to be reset. The caller's objects stay as they are."""
    if not isinstance(options, list | tuple):
        if not isinstance(options, dict | None):
            raise TypeError(
                f"options must be a dict, or a list with one for each env, not {options!r}."
            )
        options = [options] * count
    if len(options) != count:
        raise ValueError(
            f"A list of options needs one for each of {count} envs, not {len(options)}."
        )
    masks = [own["reset_mask"] for own in options if isinstance(own, dict) and "reset_mask" in own]
    if not masks:
        return dict(enumerate(options))
    _check_mask(masks[0], count)
    if any(mask is not masks[0] and not np.array_equal(mask, masks[0]) for mask in masks):
        raise ValueError("The options hold different reset_masks. Give them all the same one.")
    return {
        env_id: options[env_id] and {k: v for k, v in options[env_id].items() if k != "reset_mask"}
        for env_id in np.flatnonzero(masks[0]).tolist()
    }


def _check_mask(mask: Any, count: int) -> None:
    if not isinstance(mask, np.ndarray):
        raise TypeError(
            f"options['reset_mask'] must be a NumPy array, not a {type(mask).__name__}."
        )
    if mask.shape != (count,):
        raise ValueError(f"options['reset_mask'] must have shape ({count},), not {mask.shape}.")
    if mask.dtype != np.bool_:
        raise TypeError(f"options['reset_mask'] must have dtype bool, not {mask.dtype}.")
    if not mask.any():
        raise ValueError("options['reset_mask'] selects no env. Skip the reset if none has ended.")


# Noticing that envs have been reset, stepped or restored behind the back of whoever steps them.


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


# Knowing of the vector wrappers around envs, whose own state a restore would not bring back.

_SB3 = "stable_baselines3.common.vec_env.base_vec_env"
_TRANSPARENT = frozenset(
    {"ClipAction", "RescaleAction", "TransformAction", "ClipReward", "TransformReward"}
    | {"DictInfoToList", "HumanRendering", "NumpyToTorch", "TorchVecEnv", "VideoRecorder"}
    | {"VecCheckNan", "VecVideoRecorder"}
)
"""They keep nothing from step to step that results depend on, and observe what the envs do."""
_THEIR_PACKAGES = ("gymnasium.", "stable_baselines3.", "vecenv.")


class VectorWrappers:
    """A wrapper does not announce itself. So all objects are searched before the first restore,
    and later wrappers are met among the callers of `reset`.
    """

    def __init__(self) -> None:
        self._known = weakref.WeakValueDictionary[int, Any]()
        self._has_searched = False

    def note_callers(self) -> None:
        if self._has_searched:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            resets = (frame for frame in frames if frame.f_code.co_name == "reset")
            self._note([frame.f_locals.get("self") for frame in resets])

    def check(self, envs: Any) -> None:
        """Raise unless a restore of `envs` would be whole."""
        if not self._has_searched:
            self._note(gc.get_objects())
            self._has_searched = True
        if self._names_around(envs):
            gc.collect()  # One that nobody holds any more does not count.
        if names := self._names_around(envs):
            raise VecEnvError(
                f"These envs are inside the vector wrapper {', '.join(names)}, which a restore "
                "would go past: its state would stay, and it would not see the observations. Wrap "
                "each env instead, as with make(..., wrappers=[...]). Nothing was changed."
            )

    def _note(self, objects: Iterable[Any]) -> None:
        bases = VectorWrapper, getattr(sys.modules.get(_SB3), "VecEnvWrapper", VectorWrapper)
        # Not `issubclass`, with which SB3's abstract class would hash and cache every type.
        is_gymnasiums, is_sb3s = (functools.partial(type.__subclasscheck__, x) for x in bases)
        wrappers = (each for each in objects if is_gymnasiums(type(each)) or is_sb3s(type(each)))
        self._known.update({id(each): each for each in wrappers})

    def _names_around(self, envs: Any) -> list[str]:
        kinds = {type(each) for each in self._known.values() if _wraps(each, envs)}
        return sorted(
            kind.__name__
            for kind in kinds
            if not (kind.__name__ in _TRANSPARENT and kind.__module__.startswith(_THEIR_PACKAGES))
        )


def _wraps(wrapper: Any, envs: Any) -> bool:
    while wrapper is not None and wrapper is not envs:
        attributes = getattr(wrapper, "__dict__", {})
        wrapper = attributes.get("venv", attributes.get("env"))
    return wrapper is envs
