"""Filling a Rollout, in lock step or with one half of the envs in flight."""

from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.sampling import _columns as columns
from vecenv.sampling._checks import autoreset_mode_of
from vecenv.sampling._policy import Actor
from vecenv.sampling._rollout import Rollout
from vecenv.sampling._times import SamplerTimes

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

    def write(self, t: int, rows: slice, values: Any) -> None:
        if self.arrays is None:
            self.arrays = columns.map_columns(
                lambda leaf: np.empty(self._shape + leaf.shape[1:], leaf.dtype), values
            )
        if type(values) is np.ndarray:
            self.arrays = _store(self.arrays, values, t, rows)
        elif values:
            self.arrays = columns.map_columns(
                lambda array, leaf: _store(array, leaf, t, rows), self.arrays, values
            )


def _store(array: np.ndarray, values: np.ndarray, t: int, rows: slice) -> np.ndarray:
    if array.dtype != values.dtype:
        # A policy that began with whole numbers must not have its later fractions cut off.
        with np.errstate(invalid="ignore"):
            array = array.astype(np.result_type(array, values), copy=False)
    array[t, rows] = values
    return array


class RolloutCollector:
    """Collects one rollout, starting from `position`."""

    def __init__(
        self, envs: Any, actor: Actor, times: SamplerTimes, position: Position, steps: int
    ) -> None:
        self._envs = envs
        self._actor = actor
        self._times = times
        self._steps = steps
        self._mode = autoreset_mode_of(envs)
        self._space = envs.single_observation_space
        self._env_ids = np.arange(envs.num_envs)

        shape = (steps, envs.num_envs)
        self._actions = _Track(*shape)
        self._extras = _Track(*shape)
        self._rewards = _Track(*shape)
        self._terminated = np.empty(shape, bool)
        self._truncated = np.empty(shape, bool)
        self._finals: list[Any] = []
        self._final_rows = np.full(shape, -1, np.int32)
        # These have a last row for where the next rollout starts.
        self._timeline = _Track(steps + 1, envs.num_envs)
        self._starts = np.empty((steps + 1, envs.num_envs), bool)
        self._filler = np.zeros((steps + 1, envs.num_envs), bool)
        self._timeline.write(0, _ALL, position.observations)
        self._starts[0] = position.episode_starts
        self._filler[0] = position.filler_next

    def run_in_lock_step(self, bar: Any) -> None:
        observations = self._stored_observations(0, _ALL)
        for t in range(self._steps):
            actions = self._decide(t, _ALL, observations)
            began = perf_counter()
            results = self._envs.step(actions)
            self._times.env += perf_counter() - began
            observations = self._record(t, _ALL, *results)
            if bar is not None:
                bar.update(len(self._env_ids))

    def run_overlapped(self, bar: Any) -> None:
        observations = [self._stored_observations(0, rows) for rows in _HALVES]
        turns = 2 * self._steps
        self._send(self._decide(0, _HALVES[0], observations[0]), _HALVES[0])
        try:
            for turn in range(turns):
                t, flying = divmod(turn, 2)
                next_t, waiting = divmod(turn + 1, 2)
                if turn + 1 < turns:
                    actions = self._decide(next_t, _HALVES[waiting], observations[waiting])
                results = self._receive()
                if turn + 1 < turns:
                    self._send(actions, _HALVES[waiting])
                observations[flying] = self._record(t, _HALVES[flying], *results)
                if bar is not None:
                    bar.update(len(results[1]))
        except Exception:
            # Leave nothing in flight. If the engine is what failed, its first error says more.
            with suppress(Exception):
                self._envs.recv()
            raise

    def finish(self) -> tuple[Rollout, Position]:
        rollout = Rollout(
            actions=self._actions.arrays,
            rewards=self._rewards.arrays,
            terminated=self._terminated,
            truncated=self._truncated,
            valid=~self._filler[:-1],
            episode_starts=self._starts[:-1],
            extras=self._extras.arrays,
            _timeline=self._timeline.arrays,
            _finals=columns.stack(self._space, self._finals),
            _final_rows=self._final_rows,
        )
        last = columns.copy(columns.take(self._timeline.arrays, -1))
        return rollout, Position(last, self._starts[-1].copy(), self._filler[-1].copy())

    def _stored_observations(self, t: int, rows: slice) -> Any:
        # A copy, because a policy may edit what it is given.
        return columns.to_batch(columns.copy(columns.take(self._timeline.arrays, (t, rows))))

    def _decide(self, t: int, rows: slice, observations: Any) -> Any:
        began = perf_counter()
        actions, extras = self._actor(observations, self._env_ids[rows], self._starts[t, rows])
        self._times.policy += perf_counter() - began
        if self._extras.arrays is not None and extras.keys() != self._extras.arrays.keys():
            raise ValueError(
                f"The policy returned the extras {list(self._extras.arrays)} and then "
                f"{list(extras)}. Return the same ones at every step."
            )
        self._actions.write(t, rows, actions)
        self._extras.write(t, rows, extras)
        return columns.to_batch(actions)

    def _send(self, actions: Any, rows: slice) -> None:
        began = perf_counter()
        self._envs.send(actions, self._env_ids[rows])
        self._times.env += perf_counter() - began

    def _receive(self) -> tuple[Any, ...]:
        """The rows in flight, in the order of their envs."""
        began = perf_counter()
        observations, rewards, terminated, truncated, infos, env_ids = self._envs.recv()
        self._times.env += perf_counter() - began
        if (np.diff(env_ids) > 0).all():
            return observations, rewards, terminated, truncated, infos
        order = np.argsort(env_ids)
        observations = columns.take(columns.to_columns(self._space, observations), order)
        infos = {"final_obs": infos["final_obs"][order]} if "final_obs" in infos else {}
        flags = terminated[order], truncated[order]
        return columns.to_batch(observations), rewards[order], *flags, infos

    def _record(
        self,
        t: int,
        rows: slice,
        observations: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        infos: dict[str, Any],
    ) -> Any:
        """Store a step's results, and return the observations that the policy is to see next."""
        self._timeline.write(t + 1, rows, columns.to_columns(self._space, observations))
        self._rewards.write(t, rows, columns.as_array(rewards))
        self._terminated[t, rows] = terminated
        self._truncated[t, rows] = truncated
        ended = np.logical_or(terminated, truncated)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._filler[t + 1, rows] = ended
            self._starts[t + 1, rows] = self._filler[t, rows]
            return observations

        self._starts[t + 1, rows] = ended
        ended_rows = ended.nonzero()[0]
        if not len(ended_rows):
            return observations
        env_ids = self._env_ids[rows][ended_rows]
        self._final_rows[t, env_ids] = len(self._finals) + np.arange(len(env_ids))
        if self._mode is AutoresetMode.SAME_STEP:
            self._finals.extend(infos["final_obs"][ended_rows])
            return observations
        self._reset_ended(t, env_ids)
        return self._stored_observations(t + 1, rows)

    def _reset_ended(self, t: int, env_ids: np.ndarray) -> None:
        finals = columns.take(self._timeline.arrays, (t + 1, env_ids))
        self._finals.extend(columns.take(finals, row) for row in range(len(env_ids)))
        mask = np.zeros(len(self._env_ids), bool)
        mask[env_ids] = True
        began = perf_counter()
        observations, _ = self._envs.reset(options={"reset_mask": mask})
        self._times.env += perf_counter() - began
        fresh = columns.take(columns.to_columns(self._space, observations), env_ids)
        columns.put(self._timeline.arrays, (t + 1, env_ids), fresh)
