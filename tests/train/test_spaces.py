"""How observations are read and actions are played, in new runs and in those of format 1."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space

from vecenv.torch import to_torch
from vecenv.train import load_policy
from vecenv.train._networks.agent import ActionDistribution
from vecenv.train._networks.encoders import Encoder
from vecenv.train._setup.machine import borrowed_torch, seed_generators
from vecenv.train._setup.spaces import inputs_of, outputs_of, space_from_json, space_to_json

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def seeded():
    with borrowed_torch():
        seed_generators(0)
        yield


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def readings(space, **read_as):
    return [str(leaf).partition(" is read as ")[2] for leaf in inputs_of(space, read_as)]


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (pixels(210, 160, 3), "an image of 210x160 with 3 channels, divided by 255"),
        (pixels(3, 210, 160), "an image of 210x160 with 3 channels, divided by 255"),
        (pixels(84, 84, 12), "an image of 84x84 with 12 channels, divided by 255"),
        (pixels(12, 84, 84), "an image of 84x84 with 12 channels, divided by 255"),
        (pixels(60, 80, 16), "an image of 60x80 with 16 channels, divided by 255"),
        (pixels(4, 84, 84, 3), "an image of 84x84 with 12 channels, divided by 255"),
        (pixels(4, 3, 60, 80), "an image of 60x80 with 12 channels, divided by 255"),
        (pixels(42, 56), "an image of 42x56 with 1 channel, divided by 255"),
        (Box(0, 255, (3, 64, 64)), "an image of 64x64 with 3 channels, divided by 255"),
        (Box(0, 1, (64, 64, 3)), "an image of 64x64 with 3 channels"),
        (Box(-1, 1, (3, 64, 64)), "an image of 64x64 with 3 channels"),
        (spaces.MultiBinary((19, 19, 17)), "an image of 19x19 with 17 channels"),
        (Box(-np.inf, np.inf, (50, 40)), "a vector of 2000 numbers"),
        (Box(0, 1, (20, 16)), "a vector of 320 numbers"),
        (Box(-5, 5, (4, 20, 16)), "a vector of 1280 numbers"),
        (Box(0, np.tile(np.float32([1, 255]), (40, 20))), "a vector of 1600 numbers"),
        (pixels(4, 128), "a vector of 512 numbers"),
        (Box(-32768, 32767, (1260, 2), np.int16), "sound, by its loudness in bands"),
        (spaces.MultiDiscrete([3, 4], start=[5, -1]), "one-hot, 7 wide"),
    ],
    ids=lambda each: str(getattr(each, "shape", "")),
)
def test_how_a_space_is_read(space, expected):
    assert readings(space) == [expected]


def reaching_the_cnn(space, observation):
    encoder = Encoder(*inputs_of(space, {}), channels=1)
    encoder.cnn = torch.nn.Identity()
    return encoder(torch.tensor(observation[None]))[0].numpy()


@pytest.mark.parametrize(("high", "dtype"), [(255, np.uint8), (255, np.float32), (1, np.float64)])
def test_the_brightest_pixel_reaches_the_cnn_as_one(high, dtype):
    space = Box(0, high, (16, 16, 3), dtype)
    assert np.unique(reaching_the_cnn(space, space.high)) == pytest.approx([1])


def test_each_colour_of_each_stacked_frame_is_a_channel():
    frames = np.random.default_rng(0).integers(256, size=(2, 14, 20, 3), dtype=np.uint8)
    planes = [frame[..., colour] / 255 for frame in frames for colour in range(3)]
    np.testing.assert_allclose(reaching_the_cnn(pixels(*frames.shape), frames), planes, 1e-6)


@pytest.mark.parametrize(
    ("space", "reading", "expected"),
    [
        (pixels(16, 16, 3), "vector", "a vector of 768 numbers"),
        (Box(-np.inf, np.inf, (7, 9, 3)), "image", "an image of 7x9 with 3 channels"),
        (Box(0, 1, (16, 16, 20)), "channels_first", "an image of 16x20 with 16 channels"),
        (Box(0, 1, (6, 7, 20)), "channels_last", "an image of 6x7 with 20 channels"),
    ],
)
def test_read_as_overrules(space, reading, expected):
    assert readings(space, observation=reading) == [expected]
    nested = spaces.Dict(a=Box(0, 1, (2,)), b=spaces.Tuple([space]))
    for name in ("b.0", "observation.b.0"):
        assert readings(nested, **{name: reading}) == ["a vector of 2 numbers", expected]


@pytest.mark.parametrize(
    ("read_as", "message"),
    [
        ({"bord": "image"}, r"names 'bord', which is no Box here. .*\['observation.board'\]"),
        ({"turn": "vector"}, "names 'turn', which is no Box here"),
        ({"speed": "image"}, r"observation.speed for image, but its shape is \(3,\)"),
        ({"board": "channels_last"}, r"for channels_last, but its shape is \(8, 8\)"),
    ],
)
def test_read_as_is_refused_where_it_cannot_hold(read_as, message):
    space = spaces.Dict(board=pixels(8, 8), speed=Box(0, 1, (3,)), turn=spaces.Discrete(2))
    with pytest.raises(ValueError, match=message):
        inputs_of(space, read_as)


def test_spaces_that_the_trainer_cannot_use_are_named():
    with pytest.raises(TypeError, match=r"observation\['bag'\] is a Sequence"):
        inputs_of(spaces.Dict(bag=spaces.Sequence(spaces.Discrete(2))), {})
    with pytest.raises(TypeError, match=r"action\.0 space is a Box of integers"):
        outputs_of(spaces.Tuple([pixels(2)]))


def test_minigrid_is_read_as_it_comes():
    env = pytest.importorskip("minigrid.envs").EmptyEnv()
    space, observation = env.observation_space, env.reset(seed=0)[0]
    expected = ["one-hot, 4 wide", "a vector of 147 numbers", "text, by the words in it"]
    assert readings(space) == expected
    batch = to_torch({key: np.array([value]) for key, value in observation.items()})
    direction, image, mission = (Encoder(leaf, 1)(batch)[0] for leaf in inputs_of(space, {}))
    assert direction.tolist() == [1, 0, 0, 0]
    assert image.tolist() == observation["image"].ravel().tolist()
    assert mission.count_nonzero() == len(observation["mission"].split())
    assert isinstance(space_from_json(space_to_json(space))["mission"], spaces.Text)


def test_every_pixel_has_a_gradient():
    sizes = [(side, side + more) for side in range(1, 100, 3) for more in (0, 1)]
    for size in [*sizes, (84, 84), (42, 56), (16, 128), (120, 160), (210, 160), (3, 500)]:
        encoder = Encoder(*inputs_of(Box(0, 1, size), {"observation": "image"}), channels=1)
        for parameter in encoder.parameters():  # So that no ReLU is shut.
            torch.nn.init.constant_(parameter, 0.1)
        image = torch.ones(1, *size, requires_grad=True)
        encoder(image).sum().backward()
        assert image.grad.all(), size


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-1, 1, np.float16),
        (0.1, 0.3, np.float16),
        (0.1, 0.3, np.float32),
        (0.1, 0.1 + 1e-10, np.float64),
        (2e6, 3e6, np.float32),
        (-1e12, -1e9, np.float32),
        (1e31, 2e31, np.float64),
        (0, np.inf, np.float32),
        (1e7, np.inf, np.float32),
        (-0.5, np.inf, np.float64),
        (-np.inf, -300, np.float16),
        (-np.inf, 50, np.float32),
        (-np.inf, np.inf, np.float32),
        *[(0, np.finfo(each).max, each) for each in (np.float16, np.float32, np.float64)],
        *[(np.finfo(each).min, np.finfo(each).max, each) for each in (np.float32, np.float64)],
    ],
)
def test_actions_stay_inside_their_bounds_and_vary_there(low, high, dtype):
    space = Box(np.full(2, low, dtype), np.full(2, high, dtype), dtype=dtype)
    distribution = ActionDistribution(outputs_of(space), 0.6)
    first, random = (
        distribution.sample(torch.zeros(500, 2)),
        distribution.sample_at_random(500, None),
    )
    for draws, least_share_inside in [(first, 0.85), (random, 0.99), (100 * random, 0)]:
        actions = distribution.actions(draws).detach().numpy()
        assert actions in batch_space(space, 500)
        assert actions.dtype == dtype
        assert np.isfinite(actions).all()
        inside = actions[(space.low < actions) & (actions < space.high)]
        assert inside.size >= least_share_inside * actions.size
        assert len(np.unique(inside)) >= 500 * least_share_inside


def test_the_largest_float_is_no_bound_to_explore_up_to():
    (output,) = outputs_of(Box(0, np.finfo(np.float32).max, (2,)))
    assert str(output) == "action is 2 numbers, explored from 0 to 2 at first"


@pytest.mark.parametrize(
    "space",
    [
        pixels(84, 84, 3),
        Box(-np.inf, np.inf, (), np.float64),
        Box(np.float32([[-np.inf, 0.1]]), np.float32([[3.4e38, np.inf]])),
        Box(np.float16([0.1, 0.2]), np.float16([1, 2]), dtype=np.float16),
        Box(-(2**62), np.array([1, 2**62 + 1]), dtype=np.int64),
        Box(0, 1, (3,), bool),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], np.int32, start=[[1, 0]]),
        spaces.MultiBinary(4),
        spaces.MultiBinary((2, 3)),
        spaces.Dict([("z", spaces.Text(7)), ("a", spaces.Tuple([spaces.Discrete(2), pixels(2)]))]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_a_space_comes_back_from_json(space):
    back = space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False)))
    assert back == space
    assert repr(back) == repr(space)
    if isinstance(space, Box):  # Their equality is only approximate.
        np.testing.assert_array_equal([back.low, back.high], [space.low, space.high], strict=True)


def test_damaged_json_is_no_space():
    with pytest.raises(ValueError, match=r"\['Box', 0\] is no space"):
        space_from_json(["Tuple", [["Box", 0]]])


def wave(shape, phase):
    """Numbers from -1 to 1 that depend on no generator."""
    return np.sin(phase + 0.7 * np.arange(math.prod(shape)) ** 1.1).reshape(shape)


def weights_of_shapes(shapes):
    return {
        name: torch.tensor(wave(shape, n) / math.prod(shape[1:]) ** 0.5, dtype=torch.float32)
        for n, (name, shape) in enumerate(shapes.items())
    }


def two_observations(inputs):
    def of(leaf):
        numbers = wave([2, *leaf["shape"]], 1)
        return {
            "image": (127 + 127 * numbers).astype(np.uint8),
            "audio": (1000 * numbers).astype(np.int16),
            "vector": numbers,
            "categories": np.array([leaf["low"], leaf["high"]]),
            "text": ("go left", "stop"),
        }[leaf["kind"]]

    return {leaf["path"][0]: of(leaf) for leaf in inputs}


# What vecenv 0.1.0's greedy agents made of those observations, with those weights.
FORMAT_1 = json.loads((HERE / "format-1-outputs.json").read_text())


@pytest.mark.parametrize("name", FORMAT_1)
def test_a_run_of_format_1_has_the_very_same_network(name, tmp_path):
    kept, run = FORMAT_1[name], json.loads((HERE / "cartpole-format-1/run.json").read_text())
    run["settings"] |= kept["settings"]
    run |= {"inputs": kept["inputs"], "output": kept["output"]}
    (tmp_path / "run.json").write_text(json.dumps(run))
    torch.save(weights_of_shapes(kept["shapes"]), tmp_path / "latest.pt")
    policy, observations = load_policy(tmp_path, greedy=True), two_observations(kept["inputs"])
    if kept["settings"]["recurrent"]:
        played, state = policy(observations, np.float32(wave([2, 4], 2)))
        np.testing.assert_allclose(state, kept["state"], atol=1e-4)
    else:
        played = policy(observations)
    np.testing.assert_allclose(played.actions, kept["actions"], 1e-5, 1e-4)
    for figure in ("values", "log_probs"):
        np.testing.assert_allclose(played.extras[figure], kept[figure], atol=1e-4)
