"""Filling a Rollout, in lock step or with one half of the envs in flight."""

from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.sampling import _columns as columns
from vecenv.sampling._options import with_mask
from vecenv.sampling._policy import Actor
from vecenv.sampling._rollout import Rollout
from vecenv.sampling._times import SamplerTimes
from vecenv.sampling._vector_envs import autoreset_mode_of

Rows = slice | np.ndarray

_ALL = np.s_[:]
# Workers hold contiguous ranges of envs, so each of these halves keeps every worker busy.
_HALVES = (np.s_[0::2], np.s_[1::2])


@dataclass
class Position:
    """Where the envs stand between two rollouts."""

    observations: Any
    episode_starts: np.ndarray
    filler_next: np.ndarray


class _Track:
    """(steps, envs, ...) arrays, allocated once their first rows show the shapes and dtypes."""

    def __init__(self, steps: int, num_envs: int) -> None:
        self._shape = (steps, num_envs)
        self.arrays: Any = None

    def write(self, t: int, rows: Rows, values: Any) -> None:
        if self.arrays is None:
            self.arrays = columns.map_columns(
                lambda leaf: np.empty(self._shape + leaf.shape[1:], leaf.dtype), values
            )
        if type(values) is np.ndarray and values.dtype is self.arrays.dtype:
            self.arrays[t][rows] = values
        else:
            self.arrays = _store(self.arrays, t, rows, values)


def _store(arrays: Any, t: int, rows: Rows, values: Any) -> Any:
    """Write columns into `arrays`, and return these, widened if need be."""
    if isinstance(values, dict):
        return {key: _store(arrays[key], t, rows, part) for key, part in values.items()}
    if isinstance(values, tuple):
        return tuple(_store(own, t, rows, part) for own, part in zip(arrays, values, strict=True))
    if arrays.dtype != values.dtype:
        # A policy that began with whole numbers must not have its later fractions cut off.
        with np.errstate(invalid="ignore"):
            arrays = arrays.astype(np.result_type(arrays, values), copy=False)
    arrays[t][rows] = values
    return arrays


class RolloutCollector:
    """Collects one rollout, starting from `position`."""

    def __init__(
        self, envs: Any, actor: Actor, times: SamplerTimes, position: Position, steps: int
    ) -> None:
        self._envs = envs
        self._actor = actor
        self._times = times
        self._steps = steps
        mode = autoreset_mode_of(envs)
        self._has_fillers = mode is AutoresetMode.NEXT_STEP
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._manual_resets = mode is AutoresetMode.DISABLED
        self._space = envs.single_observation_space
        self._observes_array = columns.is_array(self._space)
        self._env_ids = np.arange(envs.num_envs)

        shape = (steps, envs.num_envs)
        self._actions = _Track(*shape)
        self._extras = _Track(*shape)
        self._rewards = _Track(*shape)
        self._terminated = np.empty(shape, bool)
        self._truncated = np.empty(shape, bool)
        self._finals = np.empty(0 if self._has_fillers else shape, object)
        self._timeline = _Track(steps + 1, envs.num_envs)
        self._timeline.write(0, _ALL, position.observations)
        # An episode starts one step after an end, or two with a filler between. So ends, fillers
        # and starts are the same array, shifted.
        lag = 1 + self._has_fillers
        self._starts = np.empty((steps + lag, envs.num_envs), bool)
        self._starts[:lag] = (position.episode_starts, position.filler_next)[:lag]
        self._ended = self._starts[lag:]

    def run_in_lock_step(self, bar: Any) -> None:
        observations = self._stored_observations(0, _ALL)
        for t in range(self._steps):
            actions = self._decide(t, _ALL, observations)
            began = perf_counter()
            observations, rewards, terminated, truncated, infos = self._envs.step(actions)
            self._times.env += perf_counter() - began
            self._record(t, _ALL, observations, rewards, terminated, truncated, infos)
            if self._manual_resets and self._reset_ended(t, _ALL):
                observations = self._stored_observations(t + 1, _ALL)
            if bar is not None:
                bar.update(len(self._env_ids))

    def run_overlapped(self, bar: Any) -> None:
        turns = [(t, half) for t in range(self._steps) for half in _HALVES]
        envs = self._envs
        try:
            # The policy decides each turn while the one before it is in flight.
            for flying, coming in zip([None, *turns], [*turns, None], strict=True):
                if coming:
                    actions = self._decide(*coming, self._stored_observations(*coming))
                began = perf_counter()
                if flying:
                    *results, env_ids = envs.recv()
                if coming:
                    envs.send(actions, self._env_ids[coming[1]])
                self._times.env += perf_counter() - began
                if flying:
                    self._record(flying[0], env_ids, *results)
                    if self._manual_resets:
                        self._reset_ended(*flying)
                    if bar is not None:
                        bar.update(len(env_ids))
        except Exception:
            # Leave nothing in flight. If the engine is what failed, its first error says more.
            with suppress(Exception):
                envs.recv()
            raise

    def finish(self) -> tuple[Rollout, Position]:
        steps = self._steps
        final_rows = np.full(self._ended.shape, -1, np.int32)
        if self._has_fillers:
            filler, finals = self._starts[1:], []
        else:
            filler, finals = np.zeros_like(self._starts), self._finals[self._ended].tolist()
            final_rows[self._ended] = np.arange(len(finals))
        rollout = Rollout(
            actions=self._actions.arrays,
            rewards=self._rewards.arrays,
            terminated=self._terminated,
            truncated=self._truncated,
            valid=~filler[:steps],
            episode_starts=self._starts[:steps],
            extras=self._extras.arrays,
            _timeline=self._timeline.arrays,
            _finals=columns.stack(self._space, finals),
            _final_rows=final_rows,
        )
        last = columns.copy(columns.take(self._timeline.arrays, steps))
        return rollout, Position(last, self._starts[steps].copy(), filler[steps].copy())

    def _stored_observations(self, t: int, rows: slice) -> Any:
        # A copy, because a policy may edit what it is given.
        if self._observes_array:
            return self._timeline.arrays[t, rows].copy()
        return columns.to_batch(columns.copy(columns.take(self._timeline.arrays, (t, rows))))

    def _decide(self, t: int, rows: slice, observations: Any) -> Any:
        began = perf_counter()
        actions, extras = self._actor(observations, self._env_ids[rows], self._starts[t, rows])
        self._times.policy += perf_counter() - began
        self._actions.write(t, rows, actions)
        known = self._extras.arrays
        if known is not None and extras.keys() != known.keys():
            raise ValueError(
                f"The policy returned the extras {list(known)} and then {list(extras)}. "
                "Return the same ones at every step."
            )
        if extras or known is None:
            self._extras.write(t, rows, extras)
        return columns.to_batch(actions)

    def _record(
        self,
        t: int,
        rows: Rows,
        observations: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        infos: Any,
    ) -> None:
        self._timeline.write(t + 1, rows, columns.to_columns(self._space, observations))
        self._rewards.write(t, rows, np.asarray(rewards))
        self._terminated[t][rows] = terminated
        self._truncated[t][rows] = truncated
        # Not `logical_or`: its AVX-512 slows some Intel cores by a fifth, a worker's among them.
        self._ended[t][rows] = ended = np.where(terminated, True, truncated)
        if self._same_step and np.count_nonzero(ended):
            self._finals[t][rows] = _final_observations(infos)

    def _reset_ended(self, t: int, rows: slice) -> bool:
        """Do what an autoreset would have done, and say whether there was anything to do."""
        env_ids = self._env_ids[rows][self._ended[t, rows]]
        if not len(env_ids):
            return False
        finals = columns.take(self._timeline.arrays, (t + 1, env_ids))
        for row, env_id in enumerate(env_ids):
            self._finals[t, env_id] = columns.take(finals, row)
        began = perf_counter()
        observations, _ = self._envs.reset(options=with_mask(self._envs, None, env_ids))
        self._times.env += perf_counter() - began
        fresh = columns.take(columns.to_columns(self._space, observations), env_ids)
        self._timeline.write(t + 1, env_ids, fresh)
        return True


def _final_observations(infos: Any) -> np.ndarray:
    if isinstance(infos, list):
        return columns.object_column([info.get("final_obs") for info in infos])
    if "final_obs" not in infos:
        raise ValueError(
            "An episode ended under same-step autoreset, but the infos hold no 'final_obs'. "
            "Keep that key in your vector wrappers, or correct metadata['autoreset_mode']."
        )
    finals = infos["final_obs"]
    # A batched simulation may give one array of numbers in place of an object for each env.
    return finals if finals.dtype == object else columns.object_column(finals.copy())
