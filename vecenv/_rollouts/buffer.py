"""A rollout while it is being filled: its arrays, and a worker's command and reply for it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vecenv._core.columns import PipedRows, Region
from vecenv._core.pickling import PackedError
from vecenv._core.records import EpisodeStart
from vecenv._core.trees import Tree, copy_columns, map_leaves, put, take, to_batch
from vecenv._rollouts.policy import Decision, unequal_extra
from vecenv._rollouts.rollout import Rollout

# The arrays of a rollout while it is being filled.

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

    def __init__(self, steps: int, num_envs: int) -> None:
        self._shape = (steps, num_envs)
        self.arrays: Any = None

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


class Decisions:
    """What a policy returned at each step."""

    def __init__(self, steps: int, num_envs: int) -> None:
        self._tracks = [_Track(steps, num_envs) for _ in Decision._fields]
        self._actions, self._extras, self._states, self._next_states = self._tracks

    def write(self, t: int, rows: Rows, decision: Decision) -> None:
        actions, extras, state, next_state = decision
        self._actions.write(t, rows, actions)
        known = self._extras.arrays
        if extras or known != {}:
            if known is not None and extras.keys() != known.keys():
                raise ValueError(
                    f"The policy returned the extras {list(known)} and then {list(extras)}. "
                    "Return the same ones at every step."
                )
            for name, earlier in (known or {}).items():
                if extras[name].shape[1:] != earlier.shape[2:]:
                    raise unequal_extra(name, earlier.shape[2:], extras[name].shape[1:])
            self._extras.write(t, rows, extras)
        if state is not None:
            self._states.write(t, rows, state)
            self._next_states.write(t, rows, next_state)

    def stacked(self) -> Decision:
        return Decision(*[track.arrays for track in self._tracks])


class Boundaries:
    """Where a rollout's episodes end and start. With `fillers`, a reset takes a step of its own."""

    def __init__(self, episode_starts: Any, filler_next: Any, steps: int, fillers: bool) -> None:
        shape = (steps, num_envs := len(episode_starts))
        self._fillers = fillers
        self._terminated, self._truncated = np.zeros(shape, bool), np.zeros(shape, bool)
        self.finals = np.empty(0 if fillers else shape, object)
        """The last observation of each episode that a reset has overwritten."""
        # An episode starts one step after an end, or two with a filler between. So ends, fillers
        # and starts are the same array, shifted.
        lag = 1 + fillers
        self.starts = np.zeros((steps + lag, num_envs), bool)
        self.starts[:lag] = (episode_starts, filler_next)[:lag]
        self.ended = self.starts[lag:]
        self.is_filler = self.starts[1:] if fillers else np.zeros(self.starts.shape, bool)

    def write_ends(self, t: Any, rows: Any, terminated: Any, truncated: Any) -> np.ndarray:
        """Needed only where an episode ended. Return which of `rows` did."""
        self._terminated[t, rows] = terminated
        self._truncated[t, rows] = truncated
        # Not `logical_or`: its AVX-512 slows some Intel cores by a fifth, a worker's among them.
        self.ended[t, rows] = ended = np.where(terminated, True, truncated)
        return ended

    def rollout(
        self, tree: Tree, timeline: Any, rewards: np.ndarray, decisions: Decision, version: int = 0
    ) -> Rollout:
        final_rows = np.full(self.ended.shape, -1, np.int32)
        finals = [] if self._fillers else self.finals[self.ended].tolist()
        if finals:
            final_rows[self.ended] = np.arange(len(finals))
        return Rollout(
            actions=decisions.actions,
            rewards=rewards,
            terminated=self._terminated,
            truncated=self._truncated,
            valid=~self.is_filler[: len(rewards)],
            episode_starts=self.starts[: len(rewards)],
            extras=decisions.extras,
            _timeline=timeline,
            _finals=tree.stack(finals),
            _final_rows=final_rows,
            states=decisions.state,
            version=version,
            _next_states=decisions.next_state,
        )


class RolloutBuffer:
    """A whole rollout in this process. It takes each step's `rows` in any order."""

    def __init__(self, tree: Tree, position: Position, steps: int, fillers: bool) -> None:
        self.steps = steps
        self._tree = tree
        self._first_state = position.state
        num_envs = len(position.episode_starts)
        self.decisions = Decisions(steps, num_envs)
        self.boundaries = Boundaries(position.episode_starts, position.filler_next, steps, fillers)
        self._rewards, self._timeline = _Track(steps, num_envs), _Track(steps + 1, num_envs)
        self._timeline.write(0, ALL, position.observations)

    def observations(self, t: int, rows: slice) -> Any:
        """A batch for the policy, which may edit it."""
        return to_batch(copy_columns(take(self._timeline.arrays, (t, rows))))

    def write_step(self, t: int, rows: Rows, batch: Any, rewards: Any) -> None:
        self._timeline.write(t + 1, rows, self._tree.columns(batch))
        self._rewards.write(t, rows, np.asarray(rewards))

    def write_reset(self, t: int, env_ids: np.ndarray, batch: Any) -> None:
        """Note that these envs were reset explicitly after step `t`.

        `batch` has a row for every env.
        """
        finals = take(self._timeline.arrays, (t + 1, env_ids))
        for row, env_id in enumerate(env_ids):
            self.boundaries.finals[t, env_id] = take(finals, row)
        self._timeline.write(t + 1, env_ids, take(self._tree.columns(batch), env_ids))

    def position(self, steps_taken: np.ndarray) -> Position:
        index = steps_taken, np.arange(len(steps_taken))
        state, next_states = self._first_state, self.decisions.stacked().next_state
        if next_states is not None:
            moved = np.flatnonzero(steps_taken)
            state = copy_columns(state)
            put(state, moved, take(next_states, (steps_taken[moved] - 1, moved)))
        starts, fillers = self.boundaries.starts[index], self.boundaries.is_filler[index]
        return Position(take(self._timeline.arrays, index), starts, fillers, state)

    def rollout(self) -> Rollout:
        arrays = self._timeline.arrays, self._rewards.arrays, self.decisions.stacked()
        return self.boundaries.rollout(self._tree, *arrays)


# The command for a rollout in a worker, and its reply.


class Truncation(NamedTuple):
    """This step of this env keeps crashing, so it truncates the episode instead."""

    step: int
    env_id: int


class RolloutOrder(NamedTuple):
    """The command for a rollout.

    With the policy and the envs' journal, it is all that a new worker needs to repeat it.
    """

    steps: int
    entropy: tuple[int, ...]
    """For the policy's generators."""
    state: Any
    """A recurrent policy's, or None for its initial one."""
    weights_entropy: tuple[int, ...]
    """For whatever the policy draws while it takes its weights."""
    restored: tuple[int, ...] = ()
    """The envs that the user has reset, stepped or restored since the last rollout."""
    keeps_memory: bool = False
    """Whether earlier rollouts have changed the policy's attributes, so a new copy lacks that."""
    truncations: tuple[Truncation, ...] = ()
    for_journal: bool = False
    weights_number: int = 0
    """It rises whenever the weights change."""
    weights: Region | None = None
    timeline: Region | None = None
    """Without shared memory, weights come by WEIGHTS, and observations go in the reply."""


class OpenEpisodes(NamedTuple):
    """Where a worker's envs stand after a rollout, for the journal.

    Lists have an entry for each env.
    """

    actions: list[np.ndarray]
    """Time-major, with a column for each leaf."""
    steps: list[int]
    """How many of the last rows of `actions` came after the latest restore point."""
    lengths: list[int]
    total_rewards: list[Any]
    finished: list[bool]


class EndedEpisodes(NamedTuple):
    ends: bytes
    """An `END` for each."""
    steps: list[int]
    loose: dict[tuple[int, int, int], Any]
    """Their extras and last observations, by step and by the keys of a `Report`'s."""


class RolloutTimes(NamedTuple):
    policy: float
    env: float
    total: float


class RolloutPart(NamedTuple):
    """One worker's reply. If the policy failed, it still tells how far the envs came."""

    decisions: Decision | None
    """Time-major."""
    error: PackedError | None
    piped: dict[int, np.ndarray]
    """The columns of `TimelineLayout` that shared memory does not hold."""
    began_episode: list[bool]
    began_with_filler: list[bool]
    ended: EndedEpisodes
    starts: list[EpisodeStart]
    """The latest of each env, and its latest restore point."""
    open_episodes: OpenEpisodes | None
    latest: PipedRows
    cut_short: list[int]
    """The envs whose episode a restart has truncated."""
    unreplayable: list[int]
    """Those of them whose last action would crash a replay."""
    changed_attributes: set[str]
    """Those of the policy that this rollout changed. They are looked for only with a journal."""
    times: RolloutTimes
