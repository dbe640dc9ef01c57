"""The options that the trainer's recipe takes: `dense_horizon` and `actions="aim"`."""

from pathlib import Path

import numpy as np
import pytest

from tests.doom.support import write_config
from vecenv.doom import CLASSES, DoomEnv, common_options


def rows_of_the_monster(config, **options):
    with DoomEnv(config, size=(24, 128), buffers=["classes"], **options) as env:
        classes = env.reset(seed=0)[0]["classes"][0]
    return np.flatnonzero((classes == CLASSES.index("Monster")).any(1))


def test_far_things_get_more_rows_wherever_the_horizon_lies():
    plain, with_bar = write_config(Path("a.cfg")), write_config(Path("b.cfg"), "render_hud = true")
    dense = rows_of_the_monster(plain, dense_horizon=True)
    assert len(dense) >= 2 * len(rows_of_the_monster(plain)) > 0
    beside_bar = rows_of_the_monster(with_bar, dense_horizon=True)
    assert abs(len(beside_bar) - len(dense)) <= 1 and abs(beside_bar[0] - dense[0]) <= 1


@pytest.mark.parametrize("resize", ["area", "fast"])
def test_a_dense_horizon_stays_within_the_crop(resize):
    options = {"dense_horizon": True, "resize": resize, "color": True, "channels_first": False}
    with DoomEnv("basic", crop=(100, 19, 8, 4), size=(3, 148), **options) as env:
        assert np.array_equal(env.reset(seed=0)[0], [env.render()[100, 8:-4]] * 3)


def degrees_turned(scenario, **options):
    """In a step of each of the last group's actions."""
    options |= {"actions": "aim", "frame_skip": 4, "variables": ["ANGLE"]}
    with DoomEnv(scenario, **options) as env:
        *others, count = env.action_space.nvec
        turns = []
        for action in range(count):
            env.reset(seed=0)
            before = env.get_game_variables()["ANGLE"]
            env.step([0] * len(others) + [action])
            turns.append(round((before - env.get_game_variables()["ANGLE"] + 180) % 360 - 180, 1))
    return turns


def test_aiming_never_turns_faster_than_the_scenario_allows():
    assert degrees_turned("defend_the_center") == [0, -1.8, -7, 1.8, 7, 0]
    with_delta = common_options(["cig", "defend_the_center"])
    assert degrees_turned("defend_the_center", **with_delta) == [0, -1.8, -7, 0, 1.8, 7, 0, 0]
    assert not any(degrees_turned("take_cover", **with_delta))
    delta_only = write_config(Path("a.cfg"), "available_buttons = { TURN_LEFT_RIGHT_DELTA }")
    assert degrees_turned(delta_only) == [0, -1.8, -8, -28, 1.8, 8, 28]


@pytest.mark.parametrize(("extra", "looks"), [("", False), ("game_args += +sv_noautoaim 1", True)])
def test_aiming_looks_up_and_down_only_where_doom_does_not_aim(extra, looks):
    buttons = "available_buttons = { LOOK_UP_DOWN_DELTA ATTACK }"
    config = write_config(Path("a.cfg"), f"{buttons}\n{extra}")
    with DoomEnv(config, actions="aim", frame_skip=8, variables=["PITCH"]) as env:
        env.reset(seed=0)
        env.step([1, 1])
        variables = env.get_game_variables()
    assert bool(variables["PITCH"]) == looks and variables["AMMO2"] == 49
