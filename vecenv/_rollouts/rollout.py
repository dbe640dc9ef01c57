"""A fixed number of steps from every env, and the learning targets that follow from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from vecenv._core.checks import check_fraction, whole_number
from vecenv._core.trees import as_array, interleave, map_leaves, put, take, to_batch

Bootstrap = Callable[..., Any] | np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Rollout:
    """A fixed number of steps from every env, as arrays of shape (steps, envs, ...).

    Samplers make rollouts, and never change them afterwards.

    Attributes:
        actions: What the policy chose for `observations`.
        rewards: What each step paid.
        terminated: Whether the step ended its episode.
        truncated: Whether the episode was cut off after the step.
        valid: False where a step is no transition, as when it only reset its env.
        episode_starts: True where `observations` holds an episode's first.
        extras: What the policy returned beside its actions, such as values.
        states: A recurrent policy's state before each step, or None.
        version: Which weights played, as `WorkerSampler.set_weights` counts them.
    """

    actions: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    episode_starts: np.ndarray
    extras: dict[str, np.ndarray]
    # One row more than steps, so row t + 1 is step t's next observation. Where a reset overwrote
    # that, `_final_rows` points into `_finals`; elsewhere it holds -1.
    _timeline: Any
    _finals: Any
    _final_rows: np.ndarray
    states: Any = None
    version: int = 0
    # What the policy returned. It differs from the next row of `states` where an episode starts.
    _next_states: Any = None
    # Of joint envs whose agents take turns: what `by_agent` needs to complete each move.
    _turns: Any = None
    # Of such an agent: whether an episode goes on after steps that are not valid.
    _waits: bool = False

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        steps, envs = self.valid.shape
        return f"Rollout(steps={steps}, envs={envs}, transitions={self.valid.sum()})"

    @property
    def observations(self) -> Any:
        """What the policy saw at each step."""
        return take(self._timeline, np.s_[:-1])

    @property
    def next_observations(self) -> Any:
        """What each step led to: at an episode's end, its last observation. Built on each use."""
        return self._next_observations(*np.indices(self.valid.shape))

    def with_observations(self, pick: Callable[[Any], Any]) -> "Rollout":
        """The same rollout, observing only what `pick` takes out of nested observations."""
        return replace(self, _timeline=pick(self._timeline), _finals=pick(self._finals))

    def returns(
        self, gamma: float = 0.99, bootstrap: Bootstrap | None = None, *, rewards: Any = None
    ) -> np.ndarray:
        """Compute the discounted return from each step to its episode's end.

        Args:
            gamma: The discount.
            bootstrap: As for `advantages`. Without it, nothing follows a truncation or the rollout.
            rewards: To use in place of the envs' own.

        Returns:
            An array of shape (steps, envs), which is 0 where a step is not `valid`.
        """
        if rewards is not None:
            return self._with_rewards(rewards).returns(gamma, bootstrap)
        zeros = np.zeros(self.rewards.shape)
        return self.advantages(zeros, zeros if bootstrap is None else bootstrap, gamma, 1.0)

    def advantages(
        self,
        values: Any,
        bootstrap: Bootstrap,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        *,
        rewards: Any = None,
    ) -> np.ndarray:
        """Compute generalised advantage estimates. Add `values` for the critic's targets.

        Args:
            values: The critic's estimates for `observations`.
            bootstrap: The critic, as a function of a batch of observations. It is called at most
                once, on the last observations of truncated episodes and of the rollout. For a
                recurrent policy it also gets their states. An array of values for
                `next_observations` serves too.
            gamma: The discount.
            gae_lambda: From 0, for one-step errors, to 1, for whole returns.
            rewards: To use in place of the envs' own, such as those plus an intrinsic reward.

        Returns:
            A float64 array of shape (steps, envs), which is 0 where a step is not `valid`.
        """
        if rewards is not None:
            return self._with_rewards(rewards).advantages(values, bootstrap, gamma, gae_lambda)
        check_fraction("gamma", gamma)
        check_fraction("gae_lambda", gae_lambda)
        values = self._per_step("values", values)
        following = self._following_steps()
        goes_on = following < len(self)
        cut_short = self.valid & ~self.terminated & ~goes_on

        next_values = np.zeros(self.rewards.shape)
        next_values[goes_on] = values[following[goes_on], np.nonzero(goes_on)[1]]
        if cut_short.any():
            next_values[cut_short] = self._bootstrap_values(bootstrap, cut_short)
        advantages = self.rewards + gamma * next_values - values
        advantages[~self.valid] = 0
        for t in reversed(range(len(self) - 1)):
            envs = np.flatnonzero(goes_on[t])
            advantages[t, envs] += gamma * gae_lambda * advantages[following[t, envs], envs]
        return advantages

    def minibatches(
        self, size: int | None = None, rng: np.random.Generator | int | None = None, **arrays: Any
    ) -> Iterator["Minibatch"]:
        """Go through every valid transition once, shuffled, in batches of nearly equal size.

        Args:
            size: The most rows in a batch. By default there is one batch.
            rng: A seed or a NumPy generator, for the shuffle.
            arrays: More arrays of shape (steps, envs, ...). They are cut alike, and join each
                batch's `extras`.
        """
        extras = self._extras_with(arrays)
        parts = _shuffled(np.flatnonzero(self.valid), size, rng)
        return (self._minibatch(part, extras) for part in parts)

    def sequences(
        self,
        length: int,
        size: int | None = None,
        rng: np.random.Generator | int | None = None,
        **arrays: Any,
    ) -> Iterator["SequenceBatch"]:
        """Go through every valid transition once, in shuffled chunks of consecutive steps.

        Args:
            length: The steps in a chunk.
            size: The most chunks in a batch. By default there is one batch.
            rng: A seed or a NumPy generator, for the shuffle.
            arrays: As for `minibatches`.
        """
        whole_number("length", length, 1)
        extras = self._extras_with(arrays)
        # A network's state must not pass through the steps at which its agent waits.
        order = np.argsort(~self.valid & self._waits, axis=0, kind="stable")
        valid = np.take_along_axis(self.valid, order, 0)
        has_steps = np.logical_or.reduceat(valid, np.arange(0, len(self), length))
        parts = _shuffled(np.flatnonzero(has_steps), size, rng)
        return (self._sequence_batch(part, length, order, extras) for part in parts)

    def _with_rewards(self, rewards: Any) -> "Rollout":
        rewards = as_array(rewards)
        if rewards.shape == (*self.valid.shape, 1) != self.rewards.shape:
            rewards = rewards[..., 0]
        if rewards.shape not in (self.valid.shape, self.rewards.shape):
            raise ValueError(
                f"rewards has shape {rewards.shape}. Give one for each of the rollout's "
                f"(steps, envs), {self.valid.shape}."
            )
        return replace(self, rewards=rewards)

    def _following_steps(self) -> np.ndarray:
        """For each transition, the step at which its episode goes on, or the rollout's length if it
        does not.
        """
        steps, envs = np.indices(self.valid.shape)
        following = np.asarray(steps + 1)
        goes_on = self.valid & ~(self.terminated | self.truncated)
        if self._waits:
            valid_steps = np.where(self.valid, steps, len(self))
            following[:-1] = np.minimum.accumulate(valid_steps[:0:-1])[::-1]
            goes_on &= ~self.episode_starts[following.clip(max=len(self) - 1), envs]
        return np.where(goes_on, following, len(self))

    def _extras_with(self, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
        arrays = {name: as_array(array) for name, array in arrays.items()}
        for name, array in arrays.items():
            if array.shape[:2] != self.valid.shape:
                raise ValueError(
                    f"{name} has shape {array.shape}. It must start with the rollout's "
                    f"(steps, envs), {self.valid.shape}."
                )
        return self.extras | arrays

    def _sequence_batch(
        self, chunks: np.ndarray, length: int, order: np.ndarray, extras: Any
    ) -> "SequenceBatch":
        numbers, env_ids = np.divmod(chunks, self.valid.shape[1])
        positions = numbers * length + np.arange(length)[:, None]
        inside, steps = positions < len(self), order[positions.clip(max=len(self) - 1), env_ids]
        index = steps, np.tile(env_ids, (length, 1))
        return SequenceBatch(
            **self._rows(index, extras),
            state=None if self.states is None else take(self.states, (steps[0], env_ids)),
            episode_starts=self.episode_starts[index] & inside,
            valid=self.valid[index] & inside,
            _rollout=self,
        )

    def _minibatch(self, flat_index: np.ndarray, extras: dict[str, np.ndarray]) -> "Minibatch":
        index = np.divmod(flat_index, self.valid.shape[1])
        return Minibatch(**self._rows(index, extras), _rollout=self)

    def _rows(self, index: tuple[np.ndarray, np.ndarray], extras: Any) -> dict[str, Any]:
        return {
            "observations": take(self._timeline, index),
            "actions": take(self.actions, index),
            "rewards": self.rewards[index],
            "terminated": self.terminated[index],
            "truncated": self.truncated[index],
            "extras": take(extras, index),
            "steps": index[0],
            "env_ids": index[1],
        }

    def _next_observations(self, steps: np.ndarray, env_ids: np.ndarray) -> Any:
        observations = take(self._timeline, (steps + 1, env_ids))
        rows = self._final_rows[steps, env_ids]
        if (overwritten := rows >= 0).any():
            put(observations, overwritten, take(self._finals, rows[overwritten]))
        return observations

    def _bootstrap_values(self, bootstrap: Bootstrap, needed: np.ndarray) -> np.ndarray:
        if not callable(bootstrap):
            return self._per_step("bootstrap", bootstrap)[needed]
        state = [] if self._next_states is None else [take(self._next_states, needed)]
        values = as_array(bootstrap(to_batch(self._next_observations(*np.nonzero(needed))), *state))
        shape = (int(needed.sum()), *self.rewards.shape[2:])
        if values.shape not in (shape, (*shape, 1)):
            raise ValueError(
                f"bootstrap was given {shape[0]} observations and returned shape {values.shape}. "
                f"Return one value for each, with shape {shape}."
            )
        return values.reshape(shape)

    def _per_step(self, name: str, values: Any) -> np.ndarray:
        values, shape = as_array(values), self.rewards.shape
        if values.shape not in (shape, (*shape, 1)):
            raise ValueError(
                f"{name} has shape {values.shape}. Give one value for each reward, {shape}."
            )
        return values.reshape(shape)


def _shuffled(items: np.ndarray, size: int | None, rng: Any) -> list[np.ndarray]:
    if size is not None:
        whole_number("size", size, 1)
    order = np.random.default_rng(rng).permutation(items)
    # Equal parts, because fillers would otherwise leave a last batch of a row or two.
    return np.array_split(order, -(-len(order) // (size or len(order)))) if len(order) else []


@dataclass(frozen=True, eq=False, repr=False)
class _Transitions:
    """What `Rollout._rows` cuts out."""

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    extras: dict[str, np.ndarray]
    steps: np.ndarray
    env_ids: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Minibatch(_Transitions):
    """Transitions of a rollout, one in each row.

    `observations`, `actions`, `rewards`, `terminated`, `truncated` and `extras` are as in
    `Rollout`. Row i comes from step `steps[i]` of the env `env_ids[i]`.
    """

    _rollout: Rollout

    def __len__(self) -> int:
        return len(self.rewards)

    @cached_property
    def next_observations(self) -> Any:
        """What each step led to. At an episode's end, that is its last observation."""
        return self._rollout._next_observations(self.steps, self.env_ids)


@dataclass(frozen=True, eq=False, repr=False)
class SequenceBatch(_Transitions):
    """Chunks of a rollout, as arrays of shape (length, chunks, ...).

    `observations`, `actions`, `rewards`, `terminated`, `truncated`, `extras`, `steps` and `env_ids`
    are as in `Minibatch`.

    Attributes:
        state: The policy's state before each chunk's first step, with one row for each chunk.
        episode_starts: Where to restart that state within a chunk.
        valid: False where a step is no transition, and on padding past the rollout's end.
    """

    state: Any
    episode_starts: np.ndarray
    valid: np.ndarray
    _rollout: Any = None

    def __len__(self) -> int:
        return self.valid.shape[1]

    def as_minibatch(self) -> Minibatch:
        """The valid steps as rows, in the order that indexing with `valid` gives."""
        rows = {
            each.name: take(getattr(self, each.name), self.valid) for each in fields(_Transitions)
        }
        return Minibatch(**rows, _rollout=self._rollout)


# Rollouts made of other rollouts.

_BY_STEP = (
    *("actions", "rewards", "terminated", "truncated", "valid", "episode_starts", "extras"),
    *("_timeline", "_final_rows", "states", "_next_states"),
)
"""The fields whose second axis is the env."""


def last_state(rollout: Rollout) -> Any:
    """A copy of the state with which a recurrent policy goes on."""
    states = rollout._next_states
    return None if states is None else map_leaves(lambda leaf: leaf[-1].copy(), states)


def rollout_of_envs(rollout: Rollout, env_ids: range) -> Rollout:
    index = np.s_[:, env_ids.start : env_ids.stop]
    return replace(rollout, **_each_field([rollout], lambda parts: take(parts[0], index)))


def interleave_rollouts(parts: Sequence[Rollout]) -> Rollout:
    """Join k rollouts whose episodes end together. Column `env * k + i` is from the i-th."""
    merged = _each_field(parts, lambda columns: interleave(columns, axis=1))
    rows = merged["_final_rows"]
    within = np.arange(rows.shape[1]) % len(parts)
    merged["_final_rows"] = np.where(rows >= 0, rows * len(parts) + within, -1)
    return replace(parts[0], _finals=interleave([part._finals for part in parts]), **merged)


def _each_field(parts: Sequence[Rollout], merge: Callable[[list[Any]], Any]) -> dict[str, Any]:
    names = [name for name in _BY_STEP if getattr(parts[0], name) is not None]
    return {name: merge([getattr(part, name) for part in parts]) for name in names}
