"""Deathmatches against bots."""

import numpy as np
import pytest

import vecenv
from tests.doom.support import SCENARIOS, episode, play, write_config
from tests.interruptions import kill
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("preloaded_workers")

OWN_FEET = [[], ["ATTACK", {"LOOK_UP_DOWN_DELTA": -10}]]


def arena(folder, settings):
    text = f"doom_scenario_path = {SCENARIOS}/cig.wad\navailable_buttons = {{ ATTACK }}\n{settings}"
    (folder / "arena.cfg").write_text(text)
    return folder / "arena.cfg"


def test_a_match_repeats_from_its_seed_and_survives_a_kill():
    options = {"bots": 5, "variables": ["PLAYER_COUNT"]}
    with vecenv.make("doom/cig", 1, env_kwargs=options, frame_skip=8, max_restarts=1) as envs:
        expected = play(envs, 100, seed=0) + play(envs, 100)
        assert envs.get_game_variables(0) == {"PLAYER_COUNT": 6}
        assert (play(envs, 5, seed=1)[-1][0] != expected[5][0]).any()
        results = play(envs, 100, seed=0)
        kill(envs, 0)
        assert_same(results + play(envs, 100), expected)
        assert envs.restart_count == 1


def test_death_respawns_and_frags_are_paid_and_logged(tmp_path):
    options = {
        "bots": 1,
        "actions": OWN_FEET,
        "shaping": {"HEALTH": (1000, 0)},
    }
    config = arena(tmp_path, "episode_timeout = 700")
    with vecenv.make(config, 1, env_kwargs=options, frame_skip=4) as envs:
        steps = play(envs, 175, seed=0)[1:]
        stats = envs.log()
    assert not any(step[2] for step in steps) and np.flatnonzero([s[3] for s in steps]) == [174]
    assert stats.extras["deaths"] >= 2
    assert stats.returns == stats.extras["scenario_return"] == stats.extras["frags"] <= -2


def test_bots_come_from_the_working_directory_as_in_vizdoom(doom, tmp_path):
    for file, name in [("bots.cfg", "Local"), ("other.cfg", "Other")]:
        (tmp_path / file).write_text(f"{{\nname {name}\n}}\n")
    for settings, name in [("", "Local"), ("game_args = +viz_bots_path other.cfg", "Other")]:
        env = doom(arena(tmp_path, settings), bots=1, frame_skip=20)
        episode(env, seed=0, steps=1)
        assert env.game.get_server_state().players_names[1] == name


def test_a_scenario_that_pays_keeps_its_own_reward(doom, tmp_path):
    config = arena(tmp_path, "episode_timeout = 400\nliving_reward = 1")
    env = doom(config, bots=1, actions=OWN_FEET, frame_skip=4)
    assert sum(step[1] for step in episode(env, seed=0)[1:]) == 400
    assert env._episode_extras()["frags"] < 0


@pytest.mark.parametrize("bots", [None, 2])
def test_a_time_limit_truncates(doom, tmp_path, bots):
    env = doom(arena(tmp_path, "game_args = +timelimit 0.02 -deathmatch"), bots=bots)
    for _ in range(2):
        *_, last = results = episode(env, seed=0, action=0)
        assert last[2:4] == (False, True) and len(results) == 42


def test_no_bots_is_no_match(doom, tmp_path):
    assert episode(doom(write_config(tmp_path / "my.cfg"), bots=0), seed=0, steps=1)[1][1] == -1
