"""Stable-Baselines3 on a row for each agent."""

from functools import partial

import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

from tests.multiagent.envs import Arena, PlainLoop
from vecenv.multiagent import MultiAgentVecEnv
from vecenv.multiagent.sb3 import SB3AgentRows, SkipAbsentAgents


@pytest.fixture
def rows():
    with MultiAgentVecEnv([Arena] * 2, num_workers=0, autoreset_mode="SameStep") as envs:
        yield SB3AgentRows(envs)


def test_rows_equal_a_plain_loop(rows):
    loops = [PlainLoop(Arena()) for _ in range(2)]
    for seed, loop in enumerate(loops, 8):
        loop.reset(seed)
    rows.seed(8)
    rows.reset()
    endings = set()
    for _ in range(40):
        observations, rewards, dones, infos = rows.step(np.array([0, 1, 2] * 2))
        for env_id, loop in enumerate(loops):
            playing = list(loop.env.agents)
            last, earned, terminated, truncated, told = loop.step(
                dict(zip(Arena.possible_agents, range(3), strict=True))
            )
            shown = last if loop.env.agents else loop.reset()[0]
            for row, agent in enumerate(Arena.possible_agents, env_id * 3):
                acted, info = agent in playing, infos[row]
                assert info["acted"] == acted
                assert rewards[row] == (earned[agent] if acted else 0)
                assert dones[row] == (acted and (terminated[agent] or truncated[agent]))
                assert info["TimeLimit.truncated"] == (acted and truncated[agent])
                assert info.get("t") == told.get(agent, {}).get("t")
                np.testing.assert_array_equal(observations[row], shown.get(agent, 0))
                if dones[row]:
                    np.testing.assert_array_equal(info["terminal_observation"], last[agent])
                    endings.add((info["TimeLimit.truncated"], shown is last))
    assert len(endings) == 3


def test_attributes_and_pictures(rows):
    rows.set_attr("length", 9, indices=[3, 4])
    assert rows.get_attr("length") == [7, 7, 7, 9, 9, 9]
    assert rows.has_attr("state")
    assert not rows.has_attr("nothing")
    rows.set_options({"goal": 1})
    rows.reset()
    assert rows.get_attr("options", -1) == [{"goal": 1}]
    rolls = rows.env_method("roll", indices=[0, 1, 5])
    assert rolls[0] == rolls[1] != rolls[2]
    assert rows.render().shape == (8, 6, 3)


def test_ppo_learns_only_from_real_steps(rows):
    model = PPO("MlpPolicy", VecMonitor(rows), n_steps=32, n_epochs=4, learning_rate=0.01, seed=0)
    model.learn(32 * 6 * 8, callback=SkipAbsentAgents())
    (batch,) = model.rollout_buffer.get()
    assert (batch.observations[:, 1] > 0).all()  # A blank is all zeros.
    assert (model.predict(batch.observations.numpy(), deterministic=True)[0] == 2).all()
    returns, _ = evaluate_policy(model, VecMonitor(rows), 12, return_episode_rewards=True)
    assert min(returns) >= 3


def test_maskable_ppo_obeys_masks_in_infos():
    factory = partial(Arena, joins_at=0, risk=0)
    with MultiAgentVecEnv([factory], num_workers=0, autoreset_mode="SameStep") as envs:
        model = MaskablePPO("MlpPolicy", SB3AgentRows(envs), n_steps=64, n_epochs=1, seed=0)
        model.learn(1, callback=SkipAbsentAgents())
    (batch,) = model.rollout_buffer.get()
    assert (batch.actions[:, 0] != batch.observations[:, 0] % 3).all()


def test_what_cannot_work_is_refused(rows):
    with pytest.raises(TypeError, match="on-policy"):
        DQN("MlpPolicy", rows, buffer_size=10).learn(1, callback=SkipAbsentAgents())
    with (
        MultiAgentVecEnv([Arena], num_workers=0) as envs,
        pytest.raises(ValueError, match='autoreset_mode="SameStep"'),
    ):
        SB3AgentRows(envs)
