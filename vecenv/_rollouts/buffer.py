"""The arrays of a rollout while it is being filled."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vecenv._data.records import EpisodeEnd
from vecenv._data.trees import Tree, copy_columns, map_leaves, put, take, to_batch
from vecenv._rollouts.policy import Decision
from vecenv._rollouts.rollout import Rollout

Rows = slice | np.ndarray
ALL = slice(None)


@dataclass
class Position:
    """Where the envs stand between two rollouts."""

    observations: Any
    episode_starts: np.ndarray
    filler_next: np.ndarray
    state: Any = None
    """A recurrent policy's, or None for its initial one."""


class _Track:
    """(steps, envs, ...) arrays, allocated once their first rows show the shapes and dtypes."""

    def __init__(self, steps: int, num_envs: int, arrays: Any = None) -> None:
        self._shape = (steps, num_envs)
        self.arrays = arrays

    def write(self, t: int, rows: Rows, values: Any) -> None:
        arrays = self.arrays
        if type(values) is type(arrays) is np.ndarray and values.dtype is arrays.dtype:
            arrays[t if rows is ALL else (t, rows)] = values
        else:
            self._write_nested(t, rows, values)

    def _write_nested(self, t: int, rows: Rows, values: Any) -> None:
        def store(array: np.ndarray, part: np.ndarray) -> np.ndarray:
            if array.dtype != part.dtype:
                # A policy that began with whole numbers must not have its later fractions cut off.
                with np.errstate(invalid="ignore"):
                    array = array.astype(np.result_type(array, part), copy=False)
            array[t][rows] = part
            return array

        if self.arrays is None:
            self.arrays = map_leaves(lambda x: np.empty(self._shape + x.shape[1:], x.dtype), values)
        self.arrays = map_leaves(store, self.arrays, values)


class RolloutBuffer:
    """Takes each step's `rows` in any order. With `fillers`, a reset takes a step of its own.

    Observations go into `timeline`, if there is one: columns with one row more than `steps`.
    """

    def __init__(
        self, tree: Tree, position: Position, steps: int, fillers: bool, timeline: Any = None
    ) -> None:
        self.steps = steps
        self._tree = tree
        self._fillers = fillers
        self._first_state = position.state
        shape = (steps, num_envs := len(position.episode_starts))
        self._actions, self._extras, self._rewards = _Track(*shape), _Track(*shape), _Track(*shape)
        self._states, self._next_states = _Track(*shape), _Track(*shape)
        self._terminated, self._truncated = np.zeros(shape, bool), np.zeros(shape, bool)
        self.finals = np.empty(0 if fillers else shape, object)
        """The last observation of each episode that a reset has overwritten."""
        self._timeline = _Track(steps + 1, num_envs, timeline)
        self._timeline.write(0, ALL, position.observations)
        # An episode starts one step after an end, or two with a filler between. So ends, fillers
        # and starts are the same array, shifted.
        lag = 1 + fillers
        self.starts = np.zeros((steps + lag, num_envs), bool)
        self.starts[:lag] = (position.episode_starts, position.filler_next)[:lag]
        self.ended = self.starts[lag:]
        self._is_filler = self.starts[1:] if fillers else np.zeros_like(self.starts)

    def observations(self, t: int, rows: slice) -> Any:
        """A batch for the policy, which may edit it."""
        return to_batch(copy_columns(take(self._timeline.arrays, (t, rows))))

    def write_decision(self, t: int, rows: Rows, decision: Decision) -> None:
        actions, extras, state, next_state = decision
        self._actions.write(t, rows, actions)
        known = self._extras.arrays
        if extras or known != {}:
            if known is not None and extras.keys() != known.keys():
                raise ValueError(
                    f"The policy returned the extras {list(known)} and then {list(extras)}. "
                    "Return the same ones at every step."
                )
            self._extras.write(t, rows, extras)
        if state is not None:
            self._states.write(t, rows, state)
            self._next_states.write(t, rows, next_state)

    def write_step(self, t: int, rows: Rows, columns: Any, rewards: np.ndarray) -> None:
        self._timeline.write(t + 1, rows, columns)
        self._rewards.write(t, rows, rewards)

    def write_ends(self, t: int, rows: Rows, terminated: Any, truncated: Any) -> np.ndarray:
        """Needed only where an episode ended. Return which of `rows` did."""
        self._terminated[t][rows] = terminated
        self._truncated[t][rows] = truncated
        # Not `logical_or`: its AVX-512 slows some Intel cores by a fifth, a worker's among them.
        self.ended[t][rows] = ended = np.where(terminated, True, truncated)
        return ended

    def write_end(self, t: int, row: int, end: EpisodeEnd) -> None:
        self._terminated[t, row], self._truncated[t, row] = end.terminated, end.truncated
        self.ended[t, row] = True
        if not self._fillers:
            self.finals[t, row] = end.final_observation

    def write_reset(self, t: int, env_ids: np.ndarray, batch: Any) -> None:
        """These envs were reset by hand after step `t`. `batch` has a row for every env."""
        finals = take(self._timeline.arrays, (t + 1, env_ids))
        for row, env_id in enumerate(env_ids):
            self.finals[t, env_id] = take(finals, row)
        self._timeline.write(t + 1, env_ids, take(self._tree.columns(batch), env_ids))

    def position(self, steps_taken: np.ndarray) -> Position:
        index = steps_taken, np.arange(len(steps_taken))
        state = self._first_state
        if self._next_states.arrays is not None:
            moved = np.flatnonzero(steps_taken)
            state = copy_columns(state)
            put(state, moved, take(self._next_states.arrays, (steps_taken[moved] - 1, moved)))
        return Position(
            take(self._timeline.arrays, index), self.starts[index], self._is_filler[index], state
        )

    def rollout(self) -> Rollout:
        final_rows = np.full(self.ended.shape, -1, np.int32)
        finals = [] if self._fillers else self.finals[self.ended].tolist()
        if finals:
            final_rows[self.ended] = np.arange(len(finals))
        return Rollout(
            actions=self._actions.arrays,
            rewards=self._rewards.arrays,
            terminated=self._terminated,
            truncated=self._truncated,
            valid=~self._is_filler[: self.steps],
            episode_starts=self.starts[: self.steps],
            extras=self._extras.arrays,
            _timeline=self._timeline.arrays,
            _finals=self._tree.stack(finals),
            _final_rows=final_rows,
            states=self._states.arrays,
            _next_states=self._next_states.arrays,
        )
