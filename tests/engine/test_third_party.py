"""Snapshots of envs from other packages. `make third-party` installs those that `dev` cannot."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from tests.matrix import cases
from vecenv import VecEnv
from vecenv.multiagent import MultiAgentVecEnv


def push_t():
    return gymnasium.make("gym_pusht:gym_pusht/PushT-v0", max_episode_steps=40)


def meta_world():
    return gymnasium.make(
        "metaworld:Meta-World/MT1", env_name="push-v3", seed=1, max_episode_steps=40
    )


def battle():
    from magent2.environments import battle_v4

    return battle_v4.parallel_env(map_size=12, max_cycles=40)


def hold_em():
    from pettingzoo.classic import texas_holdem_no_limit_v6

    return texas_holdem_no_limit_v6.env()


def play(envs, steps):
    """Both envs get the same actions. Each row of the result is one env's."""
    space, rows = envs.single_action_space, []
    for t in range(steps):
        space.seed(t)
        action, seen = space.sample(), next(iterate(envs.observation_space, envs.observations))
        for agent, own in seen["agents"].items() if isinstance(seen, dict) else ():
            if isinstance(own, dict):
                action[agent] = space[agent].sample(own["action_mask"].astype(np.int8))
        observations, rewards = envs.step(
            concatenate(space, [action] * 2, create_empty_array(space, 2))
        )[:2]
        flat = [
            gymnasium.spaces.flatten(envs.single_observation_space, row)
            for row in iterate(envs.observation_space, observations)
        ]
        rows.append(np.column_stack([flat, rewards]))
    return np.stack(rows, 1)


@cases(
    "package,factory,before",
    [("rlcard", hold_em, 5)],
    [
        (package, factory, before)
        for package, factory in [
            ("gym_pusht", push_t),
            ("metaworld", meta_world),
            ("magent2", battle),
        ]
        for before in (0, 5, 50)
    ],
)
def test_both_envs_play_on_as_the_source_did(package, factory, before):
    pytest.importorskip(package)
    has_agents = factory in (battle, hold_em)
    with (MultiAgentVecEnv if has_agents else VecEnv)(
        [factory] * 2, journal=True, num_workers=1
    ) as made:
        envs = made.joint if has_agents else made
        envs.reset(seed=0)
        envs.restore(
            envs.snapshot([0])[0]
        )  # Or a move that is legal in one may not be in the other.
        if before:
            play(envs, before)
        [root] = envs.snapshot([0])
        expected = play(envs, 60)[0]
        envs.reset(seed=5)
        envs.restore(root)
        for played in play(envs, 60):
            # The last bit of PushT's reward depends on the addresses of its shapes.
            np.testing.assert_allclose(played, expected, rtol=1e-12 * (factory is push_t))
