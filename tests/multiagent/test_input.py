"""Wrong envs and wrong arguments get errors that name the fix."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from mpe2 import simple_spread_v4

from tests.multiagent.envs import Arena, Mixed
from vecenv.multiagent import MultiAgentVecEnv


def changed(base=Arena, **attributes):
    return type("Changed", (base,), attributes)


@pytest.mark.parametrize(
    ("factories", "keywords", "message"),
    [
        ([simple_spread_v4.env], {"frame_skip": 2}, r"cannot skip.*parallel_env\(\)"),
        ([partial(gymnasium.make, "CartPole-v1")], {}, "Use vecenv.VecEnv"),
        ([lambda: None], {}, "Return the env"),
        ([Arena()], {}, "Pass a function"),
        ([changed(possible_agents=[])], {}, "no possible_agents"),
        ([changed(possible_agents=["alive"])], {}, "Rename the agent"),
        ([changed(possible_agents=[1, "1"])], {}, "Rename the agent"),
        ([Mixed, changed(Mixed, possible_agents=["talker", "walker"])], {}, "same order"),
        ([Arena, Mixed], {}, "Env 1 has the action space"),
        ([Mixed], {"with_state": True}, "needs a state_space"),
        ([Arena], {"frameskip": 2}, "frameskip"),
    ],
)
def test_envs_that_cannot_be_batched(factories, keywords, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        MultiAgentVecEnv(factories, num_workers=0, **keywords)


def test_one_env_from_two_factories():
    with pytest.raises(ValueError, match="same env object"):
        MultiAgentVecEnv([lambda: _SHARED] * 2, context="fork", num_workers=1)


_SHARED = Arena()


def returning(index, value):
    def step(self, actions):
        results = list(Arena.step(self, actions))
        results[index] = value
        return results

    return changed(step=step)


def with_a_stranger(self, actions):
    results = Arena.step(self, actions)
    self.agents.append("stranger")
    return results


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (returning(0, {}), "7 is in `agents`, but only"),
        (returning(0, {7: [1], ("red", 1): [1]}), r"\['agents'\]\[7\] has shape \(1,\)"),
        (returning(1, {7: np.ones(2)}), "reward of 7 must be one number"),
        (returning(4, {"alive": 1}), "Rename it"),
        (changed(step=lambda self, actions: ({}, {}, {}, {})), "five dicts"),
        (changed(step=with_a_stranger), "'stranger' is in `agents`, but not in possible_agents"),
    ],
)
def test_envs_that_break_the_contract(factory, message):
    with MultiAgentVecEnv([Arena, partial(factory, risk=0)], num_workers=0) as envs:
        envs.reset()
        with pytest.raises((TypeError, ValueError), match=message) as caught:
            envs.step(envs.sample_actions())
        assert "Raised in env 1." in caught.value.__notes__


def test_refused_actions_change_nothing():
    with MultiAgentVecEnv([Arena] * 2, num_workers=0) as envs:
        envs.reset(seed=0)
        good = envs.sample_actions()
        for bad, message in [
            ([good, good], "must be a dict"),
            ({7: [0, 0]}, "needs one for each"),
            (good | {"ghost": [0, 0]}, "ghost"),
            (good | {7: [0]}, r"actions\[7\] must hold 2"),
            (good | {7: [0.5, 0]}, "whole numbers"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                envs.step(bad)
        with pytest.raises(KeyError, match="The agents are"):
            envs.action_space("ghost")
        assert envs.step(good)[4][7]["t"].tolist() == [1, 1]
