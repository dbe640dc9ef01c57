import cv2
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from tests.doom.support import ATTACK, IDLE, LEFT, RIGHT, episode, raw_game
from tests.support import assert_same
from vecenv.doom import DoomEnv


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
    with pytest.raises(ValueError, match="does not draw the depth buffer"):
        DoomEnv(game, buffers=["depth"])
    game.close()


@pytest.mark.parametrize(
    ("actions", "space", "pressed"),
    [
        ("combinations", spaces.Discrete(8), {IDLE: "000", ATTACK: "001", RIGHT: "010", 6: "110"}),
        ("single", spaces.Discrete(4), {0: "000", 1: "100", 3: "001"}),
        ("multibinary", spaces.MultiBinary(3), {(1, 0, 1): "101", (False, True, False): "010"}),
        ([["attack", "MOVE_LEFT"], [], [0, 1, 0]], spaces.Discrete(3), {0: "101", 2: "010"}),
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
    for wrong in (-1, 8, 0.5, [1, 0], [2, 0, 0], None):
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
        ({"actions": [["JUMP"]]}, "MOVE_LEFT, MOVE_RIGHT, ATTACK"),
        ({"actions": [[1, 0]]}, "each of this game's 3 buttons"),
        ({"scenario": "deathmatch"}, "Choose actions='single', actions='multibinary'"),
        ({"render_mode": "human"}, "VecEnv.show"),
    ],
)
def test_mistakes_name_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        DoomEnv(**options)
