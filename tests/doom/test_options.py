import zlib

import cv2
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from tests.doom.support import ATTACK, IDLE, LEFT, RIGHT, episode, raw_game, write_config
from tests.support import assert_same
from vecenv.doom import DoomEnv

pytestmark = pytest.mark.usefixtures("preloaded_workers")


def frames(env, steps=4):
    return [result[0] for result in episode(env, seed=0, steps=steps, action=LEFT)]


@pytest.fixture(scope="module")
def screens():
    """Whole screens, by whether they are in colour, channels last."""
    by_color = {}
    for color in (False, True):
        with DoomEnv(size=None, color=color, channels_first=False) as env:
            by_color[color] = frames(env)
    return by_color


@pytest.mark.parametrize(("color", "channels_first"), [(False, False), (True, True)])
def test_crop_resize_normalize_and_stack(doom, screens, color, channels_first):
    options = {"crop": (30, 10, 5, 15), "size": (20, 45), "normalize": True, "frame_stack": 3}
    env = doom(color=color, channels_first=channels_first, **options)
    small = [
        np.atleast_3d(cv2.resize(screen[30:110, 5:145], (45, 20), interpolation=cv2.INTER_AREA))
        for screen in screens[color]
    ]
    frames(env)  # None of these may stay in the stack.
    for step, observation in enumerate(frames(env)):
        stack = np.concatenate([small[max(step - age, 0)] for age in (2, 1, 0)], axis=2)
        expected = stack.astype(np.float32) / 255
        assert_same(observation, expected.transpose(2, 0, 1) if channels_first else expected)
        assert observation in env.observation_space


def test_editing_an_observation_or_a_picture_changes_no_other(doom, screens):
    env = doom(size=None, color=True, channels_first=False)
    env.reset(seed=0)[0][:] = 0
    env.render()[:] = 0
    assert_same(env.render(), screens[True][0])


def test_render_gives_the_whole_screen(doom):
    env = doom(resolution="320x240", crop=(100, 0, 0, 20), size=None)
    observation, _ = env.reset(seed=0)
    assert env.render().shape == (240, 320, 3)
    assert_same(env.render()[100:, :300, 1], observation[0])
    assert doom(render_mode=None).render() is None


@pytest.mark.parametrize("scenario", ["deadly_corridor", "cig"])
def test_a_large_picture_shows_the_episode_that_the_agent_plays(doom, scenario):
    options = {"frame_skip": 4, "skill": 2, "actions": ["MOVE_FORWARD", ["ATTACK", "JUMP"]]}
    env = doom(scenario, render_resolution="320x240", **options)
    large = doom(scenario, resolution="320x240", color=True, **options)
    assert_same(episode(env, seed=1, steps=40), episode(doom(scenario, **options), 1, steps=40))
    episode(large, seed=1, steps=40)
    assert_same(env.render(), large.render())


def test_a_large_picture_that_cannot_follow_is_the_agents_own(doom):
    env = doom(render_resolution="320x240")
    env.reset(seed=0)
    env.game.make_action([1, 0, 0], 10)
    with pytest.warns(UserWarning, match="cannot follow"):
        env.step(IDLE)
    assert env.render().shape == (240, 320, 3) and np.ptp(env.render(), axis=2).max() == 0


def test_buffers(doom):
    buffers = ["depth", "labels", "automap", "gamevariables"]
    env = doom(buffers=buffers, variables=["health"], color=True, normalize=True, frame_stack=2)
    check_env(env, skip_render_check=True)
    observation, _ = env.reset(seed=0)
    assert {name: (part.shape, part.dtype.name) for name, part in observation.items()} == {
        "screen": ((6, 84, 84), "float32"),
        "automap": ((6, 84, 84), "float32"),
        "depth": ((2, 84, 84), "float32"),
        "labels": ((2, 84, 84), "uint8"),
        "gamevariables": ((2,), "float32"),
    }
    assert observation["gamevariables"].tolist() == [50, 100]
    assert env.get_game_variables() == {"AMMO2": 50, "HEALTH": 100}
    assert observation["depth"].std() > 0 and observation["automap"].std() > 0
    full_size = doom(buffers=["labels"], size=None).reset(seed=0)[0]["labels"]
    assert_same(np.unique(observation["labels"]), np.unique(full_size))


@pytest.mark.parametrize("screen_format", ["CRCGCB", "BGR24", "ABGR32"])
def test_a_started_game_keeps_its_screen_format(doom, screens, screen_format):
    game = raw_game(started=True, screen_format=screen_format)
    env = doom(game, size=None, color=True, channels_first=False)
    assert_same(env.reset(seed=0)[0], screens[True][0])
    assert game.get_screen_format().name == screen_format


def test_a_started_game_cannot_change_its_screen():
    game = raw_game(started=True)
    with pytest.raises(ValueError, match="resolution cannot change"):
        DoomEnv(game, resolution="320x240")
    with pytest.raises(ValueError, match="does not render the depth buffer"):
        DoomEnv(game, buffers=["depth"])
    game.close()


@pytest.mark.parametrize(
    ("actions", "space", "pressed"),
    [
        ("combinations", spaces.Discrete(8), {IDLE: "000", ATTACK: "001", RIGHT: "010", 6: "110"}),
        ("single", spaces.Discrete(4), {0: "000", 1: "100", 3: "001"}),
        ("multibinary", spaces.MultiBinary(3), {(1, 0, 1): "101", (False, True, False): "010"}),
        ([["attack", "MOVE_LEFT"], [], [0, 1, 0]], spaces.Discrete(3), {0: "101", 2: "010"}),
        (["ATTACK", {"MOVE_LEFT": 1}, ["JUMP"]], spaces.Discrete(3), {1: "1000", 2: "0001"}),
        ("groups", spaces.MultiDiscrete([3, 2]), {(0, 0): "000", (2, 1): "011", (1, 0): "100"}),
        (
            {"fire": [["ATTACK", "USE"]], "turn": [{"TURN_LEFT_RIGHT_DELTA": 5}, "ATTACK"]},
            spaces.MultiDiscrete([2, 3]),
            {(0, 1): "00005", (1, 2): "00110"},
        ),
    ],
)
def test_actions_press_these_buttons(doom, actions, space, pressed):
    game = raw_game()
    env = doom(game, actions=actions)
    assert env.action_space == space
    env.reset(seed=0)
    for action, bits in pressed.items():
        env.step(action)
        assert game.get_last_action() == list(map(float, bits))
    for wrong in (-1, 8, 0.5, [1, 3], [-1, 0], [2, 0, 0], None):
        with pytest.raises(ValueError, match="Doom action"):
            env.step(wrong)
    assert env.step(next(iter(pressed)))[1] == -1


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
def test_delta_buttons_take_floats(doom):
    env = doom("deathmatch", actions="multibinary", variables=["ANGLE"])
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    turn = {"binary": np.zeros(17, np.int8), "continuous": np.array([0, 10, 0], np.float32)}
    for _ in range(25):  # At first, the player cannot move.
        before = env.get_game_variables()["ANGLE"]
        env.step(turn)
    assert (before - env.get_game_variables()["ANGLE"]) % 360 == pytest.approx(10, abs=0.1)


def test_a_delta_buttons_limit_bounds_its_actions(doom, tmp_path):
    settings = "available_buttons = { TURN_LEFT_RIGHT_DELTA }\n"
    config = write_config(
        tmp_path / "my.cfg", f"{settings}button_max_value = TURN_LEFT_RIGHT_DELTA 5"
    )
    assert doom(config, actions="multibinary").action_space["continuous"] == spaces.Box(-5, 5, (1,))
    env, turns = doom(config), []
    env.reset(seed=0)
    for choice in range(5):
        env.step([choice])
        turns += env.game.get_last_action()
    assert turns == [0, -5, -1, 1, 5]


def test_many_buttons_are_grouped_unless_told_otherwise(doom):
    # Attack, speed, strafe, three opposing pairs, the weapons, and three deltas.
    assert doom("deathmatch").action_space.nvec.tolist() == [2, 2, 2, 3, 3, 3, 9, 5, 5, 5]


@pytest.mark.parametrize(
    ("options", "checksum"),
    [
        ({}, 3961046830),
        ({"resolution": "320x240", "color": True}, 3612943131),
        ({"resize": "fast"}, 3495777351),
        ({"resize": "fast", "resolution": "320x240", "crop": (1, 0, 0, 3)}, 3084074334),
    ],
)
def test_pixels_never_change(doom, options, checksum):
    """Checkpoints are verified against them."""
    assert zlib.crc32(np.stack(frames(doom(**options)))) == checksum


@pytest.mark.parametrize(
    ("resolution", "color"), [("160x120", False), ("640x480", False), ("320x240", True)]
)
def test_fast_frames_are_close_to_the_default(doom, resolution, color):
    options = {"resolution": resolution, "color": color, "buffers": ["depth", "automap", "labels"]}
    fast, default = (frames(doom(resize=way, **options))[-1] for way in ("fast", "area"))
    assert_same(fast["labels"], default["labels"])
    for name in default:
        assert abs(fast[name].astype(int) - default[name]).mean() < 3


def test_fast_frames_have_the_engines_grays_and_colours(doom, screens):
    env = doom(resize="fast", size=None, channels_first=False)
    assert_same(frames(env), screens[False])
    assert_same(env.render(), screens[True][-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 84}, r"size is \(height, width\)"),
        ({"size": (0, 84)}, r"size is \(height, width\)"),
        ({"crop": (1, 2)}, "crop is the margins"),
        ({"crop": (30, 108, 0, 0)}, "leaves nothing of a screen 120 high"),
        ({"frame_stack": 0}, "frame_stack is an integer"),
        ({"color": "gray"}, "color is True or False"),
        ({"resolution": "320x241"}, "Did you mean 'RES_320X240'"),
        ({"buffers": ["dept"]}, "Did you mean 'depth'"),
        ({"variables": ["HELTH"]}, "Did you mean 'HEALTH'"),
        ({"shaping": ["HEALTH"]}, "shaping is a dict"),
        ({"shaping": {"HEALTH": float("nan")}}, "finite number"),
        ({"reward_scale": "0.01"}, "finite number"),
        ({"actions": "singel"}, "Did you mean 'single'"),
        ({"actions": []}, "list of button lists"),
        ({"actions": [["JUMPP"]]}, "'JUMPP'. Did you mean 'JUMP'.*choices are ATTACK, USE"),
        ({"actions": {"fire": "ATTACK"}}, r"actions\['fire'\] is a list"),
        ({"actions": {"fire": [{"ATTACK": 0.5}]}}, "ATTACK the value 0.5"),
        ({"actions": [{"TURN_LEFT_RIGHT_DELTA": "5"}]}, "finite number"),
        ({"skill": 6}, "no skill 6. The choices are 1"),
        ({"skill": "3"}, "no skill '3'"),
        ({"map": "MAP02"}, "no map 'MAP02'.*choices are MAP01.$"),
        ({"scenario": "freedoom2", "map": 3}, "no map 3.*choices are MAP01 to MAP32"),
        ({"frame_skip": 0}, "frame_skip must be a whole number"),
        ({"resize": "linear"}, "resize is 'area' or 'fast'"),
        (
            {"log_variables": ["FRAGS"]},
            "log_variables has the unknown name 'FRAGS'.*USER1 to USER60",
        ),
        ({"shaping": {"HEALTH": (1, 2, 3)}}, "one for gains and one for losses"),
        ({"bots": 16}, "bots is a whole number from 0 to 15"),
        ({"bots": 2}, "not a deathmatch map"),
        ({"scenario": "cig", "demo_dir": "demos"}, "without its bots"),
        ({"actions": [[1, 0]]}, "each of this game's 3 buttons"),
        ({"scenario": "deathmatch", "actions": "combinations"}, "Choose actions='groups'"),
        ({"render_mode": "human"}, "VecEnv.show"),
    ],
)
def test_mistakes_name_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        DoomEnv(**options)
