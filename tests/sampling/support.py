"""Policies and envs that the sampling tests share."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.envs import Counter
from vecenv import VecEnv
from vecenv.sampling import PolicyOutput

every_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)

NESTED = spaces.Dict(
    position=spaces.Box(-1, 1, (2,)),
    parts=spaces.Tuple([spaces.Discrete(5), spaces.Text(4), spaces.MultiBinary(2)]),
)


def inline(factories, mode=AutoresetMode.NEXT_STEP, **keywords):
    return VecEnv(factories, autoreset_mode=mode, num_workers=0, **keywords)


def sync(factories, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv(factories, autoreset_mode=mode)


def short_cartpole():
    """With `lean`, some episodes terminate and some are truncated."""
    return gymnasium.make("CartPole-v1", max_episode_steps=40)


def counters(*lengths, **options):
    return [functools.partial(Counter, length, **options) for length in lengths]


def lean(observations):
    return (observations[:, 2] > 0).astype(int)


def zeros(observations):
    return np.zeros(len(observations), int)


class ShortOrLong(Counter):
    """Each episode lasts 2 or 50 steps, as its seed decides."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed, options=options)
        self.length = int(self.np_random.choice([2, 50]))
        return result


class Recalling:
    """Reports how many steps of each env's episode it has seen."""

    def __init__(self, num_envs):
        self.seen = np.zeros(num_envs, int)

    def act(self, observations, env_ids, episode_starts):
        self.seen[env_ids] = np.where(episode_starts, 0, self.seen[env_ids] + 1)
        return PolicyOutput(zeros(observations), {"seen": self.seen[env_ids]})


def row(batch, index):
    if isinstance(batch, dict):
        return {key: row(part, index) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(row(part, index) for part in batch)
    return batch[index]


class Counting:
    """Recurrent. Its state is the steps of the episode so far, and the sum of what it saw."""

    def initial_state(self, rows):
        return {"steps": np.zeros(rows, int), "sums": (np.ones((rows, 2), np.float32),)}

    def __call__(self, observations, state):
        sums = state["sums"][0] + observations[:, :2]
        output = PolicyOutput((sums[:, 1] > 1).astype(int), {"steps": state["steps"].copy()})
        state["steps"] += 1  # It may edit what it is given.
        return output, {"steps": state["steps"], "sums": (sums,)}


FIELDS = "observations next_observations actions rewards terminated truncated valid extras states"


def contents(rollout):
    """Everything that a rollout holds, the states that `bootstrap` gets included."""
    asked = []

    def bootstrap(observations, *state):
        asked.append((observations, state))
        goes_on = ~(rollout.terminated | rollout.truncated)
        goes_on[-1] = False
        count = (rollout.valid & ~rollout.terminated & ~goes_on).sum()
        return np.zeros((count, *rollout.rewards.shape[2:]))

    rollout.returns(bootstrap=bootstrap)
    fields = {name: getattr(rollout, name) for name in [*FIELDS.split(), "episode_starts"]}
    return fields | {"bootstrap": asked}
