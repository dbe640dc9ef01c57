"""Playing a rollout on a vector env, in lock step or with one half of the envs in flight."""

from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._base.errors import LogWriteError, ignoring
from vecenv._data.trees import Tree, copy_columns, object_column, to_batch
from vecenv._rollouts.buffer import ALL, Position, RolloutBuffer, Rows
from vecenv._rollouts.policy import Actor
from vecenv.sampling._options import with_mask
from vecenv.sampling._times import SamplerTimes
from vecenv.sampling._vector_envs import autoreset_mode_of

# Workers hold contiguous ranges of envs, so each of these halves keeps every worker busy.
_HALVES = (np.s_[0::2], np.s_[1::2])


class RolloutCollector:
    """Fills one `buffer`, starting from `position`."""

    def __init__(
        self, envs: Any, actor: Actor, times: SamplerTimes, position: Position, steps: int
    ) -> None:
        self._envs = envs
        self._actor = actor
        self._times = times
        mode = autoreset_mode_of(envs)
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._manual_resets = mode is AutoresetMode.DISABLED
        self._env_ids = np.arange(envs.num_envs)
        tree = Tree(envs.single_observation_space)
        if actor.memory:
            actor.memory.columns = position.state
            position = replace(position, state=copy_columns(actor.memory.current()))
        self.buffer = RolloutBuffer(tree, position, steps, mode is AutoresetMode.NEXT_STEP)
        self._steps_taken = np.zeros(envs.num_envs, int)

    def position(self) -> Position:
        """Where the envs stand after the rollout, or after a `LogWriteError`."""
        return self.buffer.position(self._steps_taken)

    def run_in_lock_step(self, bar: Any) -> None:
        observations, t = self.buffer.observations(0, ALL), 0
        try:
            while t < self.buffer.steps:
                actions = self._decide(t, ALL, observations)
                began = perf_counter()
                observations, *outcome = self._envs.step(actions)
                self._times.env += perf_counter() - began
                if self._record(t, ALL, bar, observations, *outcome):
                    observations = self.buffer.observations(t + 1, ALL)
                t += 1
        finally:
            self._steps_taken[:] = t

    def run_overlapped(self, bar: Any) -> None:
        halves = [(t, half) for t in range(self.buffer.steps) for half in _HALVES]
        envs, refusal = self._envs, None
        try:
            # The policy decides for each half while the one before it is in flight.
            for flying, coming in zip([None, *halves], [*halves, None], strict=True):
                if coming:
                    actions = self._decide(*coming, self.buffer.observations(*coming))
                began = perf_counter()
                if flying:
                    *results, env_ids = envs.recv()
                try:
                    if coming:
                        envs.send(actions, self._env_ids[coming[1]])
                except LogWriteError as error:
                    refusal = error
                self._times.env += perf_counter() - began
                if flying:
                    self._record(flying[0], env_ids, bar, *results)
                    self._steps_taken[flying[1]] += 1
                if refusal:
                    raise refusal
        except Exception:
            # Leave nothing in flight. If the engine is what failed, its first error says more.
            with ignoring(Exception):
                envs.recv()
            raise

    def _decide(self, t: int, rows: slice, observations: Any) -> Any:
        began = perf_counter()
        decision = self._actor.decide(
            observations, self._env_ids[rows], self.buffer.boundaries.starts[t, rows]
        )
        self._times.policy += perf_counter() - began
        self.buffer.decisions.write(t, rows, decision)
        return to_batch(decision.actions)

    def _record(self, t: int, rows: Rows, bar: Any, *results: Any) -> bool:
        """Store the five values of a step. True if ended envs were then reset by hand."""
        observations, rewards, terminated, truncated, infos = results
        self.buffer.write_step(t, rows, observations, rewards)
        if bar is not None:
            bar.update(len(rewards))
        if not (np.count_nonzero(terminated) or np.count_nonzero(truncated)):
            return False
        ended = self.buffer.boundaries.write_ends(t, rows, terminated, truncated)
        if self._same_step:
            self.buffer.boundaries.finals[t][rows] = _final_observations(infos)
        if not self._manual_resets:
            return False
        env_ids = self._env_ids[rows][ended.astype(bool)]
        began = perf_counter()
        observations, _ = self._envs.reset(options=with_mask(self._envs, None, env_ids))
        self._times.env += perf_counter() - began
        self.buffer.write_reset(t, env_ids, observations)
        return True


def _final_observations(infos: Any) -> np.ndarray:
    if isinstance(infos, list):
        return object_column([info.get("final_obs") for info in infos])
    if "final_obs" not in infos:
        raise ValueError(
            "An episode ended under same-step autoreset, but the infos hold no 'final_obs'. "
            "Keep that key in your vector wrappers, or correct metadata['autoreset_mode']."
        )
    finals = infos["final_obs"]
    # A batched simulation may give one array of numbers in place of an object for each env.
    return finals if finals.dtype == object else object_column(finals.copy())
