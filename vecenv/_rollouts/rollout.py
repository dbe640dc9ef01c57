"""A fixed number of steps from every env, and the learning targets that follow from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from vecenv._base.checks import check_count, check_fraction
from vecenv._data.trees import as_array, interleave, put, take, to_batch

Bootstrap = Callable[[Any], Any] | np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Rollout:
    """Arrays of shape (steps, envs, ...), as `Sampler.steps` returns them."""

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

    def returns(self, gamma: float = 0.99, bootstrap: Bootstrap | None = None) -> np.ndarray:
        """The discounted return from each step to its episode's end, and 0 on fillers.

        `bootstrap` values what follows a truncation or the rollout's end, as in `advantages`.
        Without it, nothing follows.
        """
        zeros = np.zeros(self.rewards.shape)
        return self.advantages(zeros, zeros if bootstrap is None else bootstrap, gamma, 1.0)

    def advantages(
        self, values: Any, bootstrap: Bootstrap, gamma: float = 0.99, gae_lambda: float = 0.95
    ) -> np.ndarray:
        """Generalised advantage estimates, and 0 on fillers. Add `values` for the critic's targets.

        `values` are the critic's estimates for `observations`. `bootstrap` is the critic as a
        function of a batch of observations. It is called at most once, on those that `values`
        does not cover: the last of each truncated episode, and of the rollout. An array of values
        for `next_observations` also serves.
        """
        check_fraction("gamma", gamma)
        check_fraction("gae_lambda", gae_lambda)
        values = self._per_step("values", values)
        goes_on = self.valid & ~(self.terminated | self.truncated)
        goes_on[-1] = False
        cut_short = self.valid & ~self.terminated & ~goes_on

        next_values = np.zeros(self.rewards.shape)
        next_values[goes_on] = values[1:][goes_on[:-1]]
        if cut_short.any():
            next_values[cut_short] = self._bootstrap_values(bootstrap, cut_short)
        advantages = self.rewards + gamma * next_values - values
        advantages[~self.valid] = 0
        for t in reversed(range(len(self) - 1)):
            advantages[t, goes_on[t]] += gamma * gae_lambda * advantages[t + 1, goes_on[t]]
        return advantages

    def minibatches(
        self, size: int | None = None, rng: np.random.Generator | int | None = None, **arrays: Any
    ) -> Iterator["Minibatch"]:
        """Every valid transition once, shuffled, in near-equal batches of at most `size`.

        Keyword `arrays` of shape (steps, envs, ...) are cut alike, and join each batch's `extras`.
        """
        if size is not None:
            check_count("size", size)
        arrays = {name: as_array(array) for name, array in arrays.items()}
        for name, array in arrays.items():
            if array.shape[:2] != self.valid.shape:
                raise ValueError(
                    f"{name} has shape {array.shape}. It must start with the rollout's "
                    f"(steps, envs), {self.valid.shape}."
                )
        order = np.random.default_rng(rng).permutation(np.flatnonzero(self.valid))
        if not len(order):
            return iter(())
        # Equal parts, because fillers would otherwise leave a last batch of a row or two.
        parts = np.array_split(order, 1 if size is None else -(-len(order) // size))
        return (self._minibatch(part, self.extras | arrays) for part in parts)

    def _minibatch(self, flat_index: np.ndarray, extras: dict[str, np.ndarray]) -> "Minibatch":
        index = np.divmod(flat_index, self.valid.shape[1])
        return Minibatch(
            observations=take(self._timeline, index),
            actions=take(self.actions, index),
            rewards=self.rewards[index],
            terminated=self.terminated[index],
            truncated=self.truncated[index],
            extras=take(extras, index),
            steps=index[0],
            env_ids=index[1],
            _rollout=self,
        )

    def _next_observations(self, steps: np.ndarray, env_ids: np.ndarray) -> Any:
        observations = take(self._timeline, (steps + 1, env_ids))
        rows = self._final_rows[steps, env_ids]
        if (overwritten := rows >= 0).any():
            put(observations, overwritten, take(self._finals, rows[overwritten]))
        return observations

    def _bootstrap_values(self, bootstrap: Bootstrap, needed: np.ndarray) -> np.ndarray:
        if not callable(bootstrap):
            return self._per_step("bootstrap", bootstrap)[needed]
        values = as_array(bootstrap(to_batch(self._next_observations(*np.nonzero(needed)))))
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


@dataclass(frozen=True, eq=False, repr=False)
class Minibatch:
    """Transitions of a rollout, one per row. Row i is `(steps[i], env_ids[i])` there."""

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    extras: dict[str, np.ndarray]
    steps: np.ndarray
    env_ids: np.ndarray
    _rollout: Rollout

    def __len__(self) -> int:
        return len(self.rewards)

    @cached_property
    def next_observations(self) -> Any:
        return self._rollout._next_observations(self.steps, self.env_ids)


def with_observations(rollout: Rollout, pick: Callable[[Any], Any], **changes: Any) -> Rollout:
    """A rollout that observes the part of each nested observation which `pick` returns."""
    return replace(
        rollout, _timeline=pick(rollout._timeline), _finals=pick(rollout._finals), **changes
    )


def interleave_rollouts(parts: Sequence[Rollout]) -> Rollout:
    """With k parts whose episodes end together, column `env * k + i` is the i-th one's."""
    merged = {
        field.name: interleave(
            [getattr(part, field.name) for part in parts], axis=int(field.name != "_finals")
        )
        for field in fields(Rollout)
    }
    rows = merged["_final_rows"]
    within = np.arange(rows.shape[1]) % len(parts)
    merged["_final_rows"] = np.where(rows >= 0, rows * len(parts) + within, -1)
    return Rollout(**merged)
