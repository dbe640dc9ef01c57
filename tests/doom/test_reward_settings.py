"""`reward_scale` and `shaping` come back after a heal, a checkpoint and a restore."""

import itertools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import vizdoom

import vecenv
from tests.doom.match_support import needs_namespaces, play_batches
from tests.doom.support import IDLE, LEFT, write_config
from tests.interruptions import kill
from tests.matrix import cases
from tests.support import assert_same
from vecenv.doom import DoomEnv, DoomMatch
from vecenv.multiagent import MultiAgentVecEnv

pytestmark = pytest.mark.usefixtures("preloaded_workers")

STEPS = 6
"""Of an episode."""
FIRST, LATER = (1, {"POSITION_Y": 1}), (0.5, {"POSITION_Y": 3})


class Curriculum(gymnasium.Wrapper):
    countdown = None

    def edit(self):
        self.unwrapped.reward_scale = 0.5
        self.unwrapped.shaping["POSITION_Y"] = 3

    def step(self, action):
        if self.countdown:
            self.countdown = None
            self.edit()
        return self.env.step(action)


def by_set_attr(envs):
    envs.set_attr("reward_scale", 0.5)
    envs.set_attr("shaping", {"POSITION_Y": 3})


def by_call(envs):
    envs.call("set_wrapper_attr", "reward_scale", 0.5)
    envs.call("set_wrapper_attr", "shaping", {vizdoom.GameVariable.POSITION_Y: 3})


WAYS = {
    "set_attr": by_set_attr,
    "call": by_call,
    "in place": lambda envs: envs.call("edit"),
    "wrapper": lambda envs: envs.set_attr("countdown", 1),
}


def walk(envs, steps):
    return [envs.step([LEFT])[:4] for _ in range(steps)]


def settings(envs):
    return envs.get_attr("reward_scale")[0], envs.get_attr("shaping")[0]


def short_games(folder, **keywords):
    config = write_config(folder / "short.cfg", f"episode_timeout = {4 * STEPS}")
    keywords = {"frame_skip": 4, "journal": True, "num_workers": 0} | keywords
    options = {"shaping": {"POSITION_Y": 1}, "size": (8, 8)}
    return vecenv.make(config, 1, env_kwargs=options, wrappers=[Curriculum], **keywords)


@cases(
    "way,since",
    [("call", STEPS), ("in place", 1)],
    [("call", 1), ("in place", STEPS), *itertools.product(["set_attr", "wrapper"], [1, STEPS])],
)
def test_changed_rewards_come_back(tmp_path, way, since):
    """With `since=1`, the episode in which they were changed is still running."""
    with short_games(tmp_path) as envs:
        envs.reset(seed=0)
        walk(envs, 2)
        [before] = envs.snapshot()
        unchanged = walk(envs, 1)
        envs.restore(before)
        WAYS[way](envs)
        assert walk(envs, since)[0][1] != unchanged[0][1]
        envs.save_state("state")
        [after] = envs.snapshot()
        expected = walk(envs, STEPS)
        expected_return = envs.log().returns[-1]

        envs.restore(before)
        assert_same(walk(envs, 1), unchanged)
        assert settings(envs) == FIRST
        envs.restore(after)
        assert_same(walk(envs, STEPS), expected)

    with short_games(tmp_path, num_workers=1, max_restarts=1) as envs:
        envs.load_state("state")
        results = walk(envs, 1)
        kill(envs, 0)
        assert_same(results + walk(envs, STEPS - 1), expected)
        assert envs.restart_count == 1 and envs.log().returns[-1] == expected_return
        assert settings(envs) == LATER


def test_a_call_that_changes_the_games_own_rewards_is_still_noticed(tmp_path):
    with short_games(tmp_path) as envs:
        envs.reset(seed=0)
        envs._pool.call([0], lambda env: env.unwrapped.game.set_living_reward(5), changes=True)
        walk(envs, 2)
        envs.save_state("state")
    with short_games(tmp_path) as envs, pytest.raises(vecenv.VecEnvError, match="repeat no calls"):
        envs.load_state("state")


@needs_namespaces
def test_a_matchs_changed_rewards_come_back():
    class Match(DoomMatch):
        def edit(self):
            self.reward_scale = 0.5
            self.shaping["POSITION_X"] = 3

    def duel():
        return Match("multi_duel", shaping={"POSITION_X": 1}, frame_skip=4)

    with MultiAgentVecEnv([duel], journal=True, num_workers=0) as envs:
        envs.reset(seed=0)
        play_batches(envs, 3)
        envs.save_state("before")
        unchanged = play_batches(envs, 1, first=3)
        envs.call("edit")
        play_batches(envs, 3, first=4)
        envs.save_state("after")
        expected = play_batches(envs, 3, first=7)
        envs.load_state("before")
        assert_same(play_batches(envs, 1, first=3), unchanged)
        assert settings(envs) == (1, {"POSITION_X": 1})
        envs.load_state("after")
        assert_same(play_batches(envs, 3, first=7), expected)
        assert settings(envs) == (0.5, {"POSITION_X": 3}) and np.any([*expected[0][1].values()])


def test_shaping_is_the_envs_own_and_a_bad_edit_is_refused_before_the_step(doom):
    given = {"POSITION_Y": [1, 1]}
    env = doom(shaping=given)
    env.reset(seed=0)
    env.shaping["POSITION_Y"][0] = 2
    assert given == {"POSITION_Y": [1, 1]}
    for key, message in [("HELTH", "Did you mean 'HEALTH'"), (vizdoom.HEALTH, "by name")]:
        env.shaping[key] = 1
        with pytest.raises(ValueError, match=message):
            env.step(IDLE)
        del env.shaping[key]
    env.step(IDLE)
    assert env._episode_extras()["scenario_return"] == -1


def test_a_released_checkpoint_keeps_what_set_attr_changed():
    """Version 0.1.0 saved it, an episode after `by_set_attr`. Its states hold neither setting."""
    with vecenv.VecEnv([lambda: DoomEnv(size=(8, 8))], journal=True, num_workers=0) as envs:
        envs.load_state(Path(__file__).with_name("rewards-format-3.checkpoint"))
        assert settings(envs) == LATER
