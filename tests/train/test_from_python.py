"""`train`, `load_envs` and `load_policy` as a script or a notebook calls them."""

import concurrent.futures
import functools
import json
import random
import re
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import vecenv
from tests.train.envs import Doors, Quiz, Recall
from vecenv.sampling import evaluate
from vecenv.train import load_envs, load_policy, train

pytestmark = pytest.mark.usefixtures("torch_workers")
QUICK = {"num_envs": 8, "workers": 1, "rollout_steps": 16, "score_episodes": 8, "video_seconds": 0}
CENTRAL = QUICK | {"sampling": "central"}


class Reader(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 8), nn.Dropout(0.1), nn.Tanh())

    def forward(self, observations):
        return self.layers(observations)


def weights_of(run, name="latest"):
    return torch.load(Path(run, f"{name}.pt"))


def surroundings():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        torch.tensor(1e-40, dtype=torch.float32).mul(1).item(),
        (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
    )


def test_an_own_network_learns_under_the_gru_and_leaves_the_caller_as_it_was():
    def make_env():
        return Recall()

    seen = []
    with torch.no_grad():
        before = surroundings()
        options = CENTRAL | {"recurrent": True, "gamma": 0.9, "minibatch_size": 64}
        result = train(
            make_env, "run", network=Reader, steps=3000, on_update=seen.append, **options
        )
        assert surroundings() == before
    assert result.steps == seen[-1]["steps"] == 3072 and result.score.episodes == 8
    names = {"episode/return", "train/kl", "train/clip_fraction", "train/explained_variance"}
    assert names <= seen[-1].keys()

    with pytest.raises(ValueError, match=r"<make_env>, which has no importable name.*env="):
        load_envs("run")
    with load_envs("run", 2, env=make_env, num_workers=0) as envs:
        assert evaluate(envs, load_policy("run", greedy=True), 20).mean == 1

    described = Path("run/run.json").read_text()
    for name in ("this:Reader", "os:system"):
        Path("run/run.json").write_text(described.replace(f"{__name__}:Reader", name))
        with pytest.raises(ValueError, match="pass it to load_policy as network="):
            load_policy("run")
    assert load_policy("run", network=Reader)


def test_a_run_that_its_callback_stops_goes_on_to_the_same_weights_in_any_thread():
    learn = functools.partial(train, Quiz, env_kwargs={"shown": "text"}, steps=768, **QUICK)
    learn("unbroken")
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        stopped = thread.submit(learn, "run", on_update=lambda figures: figures["steps"] == 256)
        assert stopped.result().steps == 256
    finished = learn("run")
    for name in ("latest", "best"):
        torch.testing.assert_close(
            weights_of("run", name), weights_of("unbroken", name), rtol=0, atol=0
        )
    assert learn("run") == finished


def test_init_starts_from_the_weights_and_statistics_of_another_run(caplog):
    train(Doors, "first", steps=2000, hidden_size=16, learning_rate=0.01, **CENTRAL)
    options = CENTRAL | {"steps": 128, "learning_rate": 1e-9}
    tuned = train(Doors, "tuned", env_kwargs={"source": "method"}, init="first", **options)
    first, second = weights_of("first"), weights_of("tuned")
    torch.testing.assert_close(second["actor.4.weight"], first["actor.4.weight"])
    count = "encoders.0.normalizer.count"
    assert second[count] == first[count] + 128 and tuned.score.mean_return > 8
    with pytest.raises(ValueError, match="other spaces"):
        train("CartPole-v1", "other", init="first", **options)
    with pytest.raises(ValueError, match="do not fit this run's network"):
        train(Doors, "other", init="first", hidden_size=8, **options)
    assert not Path("other").exists()

    with vecenv.make(Doors, 1, num_workers=0) as envs:
        load_policy("first")(envs.reset()[0])
    assert "trained with masks, and gets none" in caplog.text


def test_the_best_weights_are_those_that_played_the_best_episodes(monkeypatch):
    class Fading(gymnasium.Env):
        """Its one-step episodes pay most during the third rollout."""

        observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)
        steps = -1

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            self.steps += 1
            return 0, action / 10 - abs(self.steps // 16 - 2), True, False, {}

    latest = []
    options = CENTRAL | {"steps": 640, "save_seconds": 0}
    train(Fading, "run", on_update=lambda _: latest.append(weights_of("run")), **options)
    torch.testing.assert_close(weights_of("run", "best"), latest[1], rtol=0, atol=0)
    assert not torch.equal(latest[1]["actor.4.bias"], latest[2]["actor.4.bias"])
    assert len(json.loads(Path("run/curve.json").read_text())) == 5


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"network": nn.Linear(4, 4)}, TypeError, "network is a built Linear. Pass its class"),
        ({"network": lambda space: nn.Flatten(0)}, ValueError, r"\(rows, features\).*\(12,\)"),
        ({"network": lambda space: nn.Linear(5, 1)}, RuntimeError, "Raised by the network"),
        ({"wrappers": gymnasium.Wrapper}, TypeError, "wrappers must be a list"),
        ({"on_update": True}, TypeError, "on_update must be a function"),
        ({"hidden_size": 10**6}, ValueError, "at most 16,384"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(keywords, error, message):
    with pytest.raises(error, match=message):
        train("CartPole-v1", "run", **CENTRAL | keywords)
    assert not Path("run").exists()


def test_threads_for_the_envs_change_no_weight():
    for name, threads in [("plain", 1), ("threaded", 4)]:
        train("CartPole-v1", name, steps=256, env_threads=threads, **CENTRAL)
    torch.testing.assert_close(weights_of("threaded"), weights_of("plain"), rtol=0, atol=0)
    with load_envs("threaded", 2) as envs:
        envs.reset()
        assert envs.profile().threads == 4


class Branching(Reader):
    def forward(self, observations):
        return self.layers(observations if observations.max() > 0 else -observations)


@pytest.mark.parametrize(
    ("options", "how"),
    [
        ({"network": Reader}, "compiled, in ONNX Runtime"),
        ({"network": Branching}, r"in torch. The policy cannot be compiled: .*py, line \d+, takes"),
        ({"compile": False}, "in torch on cpu"),
    ],
)
def test_a_run_says_how_its_policy_plays(options, how, capfd):
    assert train("CartPole-v1", "run", steps=256, **QUICK, **options).steps == 256
    assert re.search(f"Policy: +{how}", capfd.readouterr().err)


def test_images_with_their_channels_last_are_compiled(capfd):
    def in_colour(env):
        space = gymnasium.spaces.Box(0, 255, (40, 48, 3), np.uint8)
        return gymnasium.wrappers.TransformObservation(env, lambda _: space.low, space)

    train("CartPole-v1", "run", wrappers=[in_colour], steps=128, **QUICK)
    assert re.search("Policy: +compiled", capfd.readouterr().err)
