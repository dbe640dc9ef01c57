"""Each worker's copy of a policy draws differently, and the same in every run."""

import functools
import pickle
import random

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3

from tests.envs import Counter, cartpole
from tests.interruptions import kill
from tests.support import assert_same
from vecenv import VecEnv
from vecenv.multiagent import MultiAgentVecEnv, TeamPolicy
from vecenv.sampling import PolicyOutput, WorkerSampler

pytestmark = pytest.mark.usefixtures("preloaded_workers")

RNG = np.random.default_rng(0)


def from_the_module():
    return RNG.random()


def through_a_helper():
    return from_the_module()


class Unpickled:
    def __reduce__(self):
        return Unpickled, (), True

    def __setstate__(self, state):
        self.rng = np.random.default_rng(0)


class Explorer:
    """It records one draw from each kind of generator, in each kind of place."""

    of_class = spaces.Dict(a=spaces.Box(0, 1, ()), seed=0)

    def __init__(self):
        enclosed, space = np.random.default_rng(0), spaces.Tuple([spaces.Box(0, 1, ())] * 2)
        self.nested = {"deep": [np.random.RandomState(np.random.PCG64(0))]}
        self.unpickled, self.noise, self.space = Unpickled(), 0.0, space
        self.draws = {
            "closure": lambda: enclosed.random(),
            "method": random.Random(0).random,
            "partial": functools.partial(np.random.RandomState(0).normal, 0),
            "fresh": np.random.default_rng().random,
            "module": through_a_helper,
        }

    def set_weights(self, weights):
        self.noise, self.of_weights = self.nested["deep"][0].rand(), weights

    def __call__(self, observations):
        draws = {name: draw() for name, draw in self.draws.items()}
        draws["nested"], draws["noise"] = self.nested["deep"][0].rand(), self.noise
        draws["space"], draws["class"] = self.space.sample()[1], self.of_class.sample()["a"]
        draws["unpickled"], draws["weights"] = self.unpickled.rng.random(), self.of_weights.random()
        extras = {name: np.full(len(observations), draw) for name, draw in draws.items()}
        return PolicyOutput(np.full(len(observations), int(draws["closure"] < 0.5)), extras)


def sampler_of(envs, policy=None, seed=0):
    sampler = WorkerSampler(envs, policy or Explorer(), seed=seed)
    sampler.set_weights(np.random.default_rng(0))
    return sampler


def draws(sampler):
    return dict(sampler.steps(5).extras)


def test_no_two_workers_rollouts_seeds_or_generators_draw_alike():
    with VecEnv([cartpole] * 2, num_workers=2) as envs:
        sampler = sampler_of(envs)
        rollouts = [draws(sampler), draws(sampler), draws(sampler_of(envs, seed=1))]
    noise = np.array([rollout.pop("noise")[0] for rollout in rollouts])
    assert len(set(noise.flat)) == 4  # It is drawn once for each version of the weights.
    every = np.array([[*rollout.values()] for rollout in rollouts])
    assert len(set(every.flat)) == every.size == 3 * 10 * 5 * 2


def test_a_run_repeats_heals_and_resumes(tmp_path):
    with VecEnv([cartpole] * 2, num_workers=2, max_restarts=1) as envs:
        sampler = sampler_of(envs)
        expected = [draws(sampler) for _ in range(3)]
        sampler = sampler_of(envs)
        assert_same(draws(sampler), expected[0])
        kill(envs, 0)
        assert_same(draws(sampler), expected[1])
        envs.save_state(tmp_path / "envs")
        state = sampler.state_dict()
    used = Explorer()
    used.space.sample()
    with VecEnv([cartpole] * 2, num_workers=2, journal=True) as envs:
        sampler = WorkerSampler(envs, used)
        sampler.resume(envs.load_state(tmp_path / "envs")[0], state | {"version": 0})
        sampler.set_weights(np.random.default_rng(0))
        assert_same(draws(sampler), expected[2])


def test_in_this_process_the_users_generators_are_left_alone():
    policy = Explorer()
    generators = RNG, policy.nested, policy.of_class, policy.space
    before = pickle.dumps(generators)
    with VecEnv([Counter], num_workers=0) as envs:
        draws(sampler_of(envs, policy))
    assert pickle.dumps(generators) == before


def test_a_torch_generator():
    import torch

    generator = torch.Generator().manual_seed(0)

    def policy(observations):
        return PolicyOutput([0], {"draw": torch.rand(1, generator=generator)})

    def first_draw(index):
        with VecEnv([Counter], num_workers=0, env_index_offset=index) as envs:
            return WorkerSampler(envs, policy, seed=0).steps(1).extras["draw"].item()

    assert first_draw(0) == first_draw(0) != first_draw(1)


def test_a_team_that_takes_turns_explores_differently_and_resumes(tmp_path):
    """A new worker tries the policy of a waiting agent, which must not use up its draws."""

    def begin(envs):
        def explorer(rng):
            return lambda seen: PolicyOutput(
                seen["action_mask"].argmax(1), {"draw": rng.random(len(seen["action_mask"]))}
            )

        policies = {agent: explorer(np.random.default_rng(0)) for agent in envs.possible_agents}
        return WorkerSampler(envs.joint, TeamPolicy(envs, policies), seed=0)

    with MultiAgentVecEnv([tictactoe_v3.env] * 2, num_workers=2, journal=True) as envs:
        sampler = begin(envs)
        sampler.steps(2)
        envs.save_state(tmp_path / "envs")
        state, expected = sampler.state_dict(), sampler.steps(4).extras
        sampler = begin(envs)
        sampler.resume(envs.joint.load_state(tmp_path / "envs")[0], state)
        assert_same(sampler.steps(4).extras, expected)
    drawn = [draw for extra in expected.values() for draw in extra.flat if draw]
    assert len(set(drawn)) == len(drawn) >= 8
