"""A user's network that keeps more than its `state_dict`, and a user's factory of Doom games."""

import json
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from tests.matrix import cases
from tests.train.test_devices import BRIEF
from tests.train.test_from_python import weights_of
from vecenv import doom
from vecenv.train import train

pytestmark = pytest.mark.usefixtures("torch_workers", "unscored")
CENTRAL = BRIEF | {"sampling": "central"}


class Base(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer, self.scale = nn.Linear(4, 8), torch.ones(4)

    def forward(self, x):
        return self.layer(x / self.scale)


class Scaled(Base):
    def forward(self, x):
        if self.training:
            self.scale = 0.9 * self.scale + 0.1 * x.std(0)
        return super().forward(x)


class Buffered(Scaled):
    def __init__(self, space, persistent=True):
        super().__init__(space)
        del self.scale
        self.register_buffer("scale", torch.ones(4), persistent=persistent)


class Projected(Base):
    def __init__(self, space):
        super().__init__(space)
        self.scale = torch.rand(4) + 1


class FadingNoise(Base):
    noise = 1.0

    def forward(self, x):
        if self.training:
            self.noise *= 0.5
            x = x + self.noise * torch.randn_like(x)
        return super().forward(x)


class Listed(Base):
    def __init__(self, space):
        super().__init__(space)
        self.more = [nn.Linear(8, 8)]

    def forward(self, x):
        return self.more[0](super().forward(x))


class OwnGenerator(Base):
    def __init__(self, space):
        super().__init__(space)
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        return super().forward(x * self.rng.random())


class WithExtraState(Base):
    def get_extra_state(self):
        return {"calls": 0}


class Logging(Buffered):
    """Nothing that it keeps outside its `state_dict` changes what it computes."""

    def __init__(self, space):
        super().__init__(space)
        self.calls, self.lock, self.dropout = 0, threading.Lock(), nn.Dropout()

    def forward(self, x):
        self.calls += 1
        self.last = [self.dropout(super().forward(x))]
        return self.last[0]


@cases(
    "network,name",
    [(Scaled, "scale"), (Projected, "scale")],
    [
        (lambda space: nn.Sequential(Buffered(space, persistent=False)), "0.scale"),
        (FadingNoise, "noise"),
        (Listed, "more"),
        (OwnGenerator, "rng"),
        (WithExtraState, "_extra_state"),
    ],
)
def test_what_a_saved_network_would_lack_is_refused_by_name(network, name):
    with pytest.raises((TypeError, ValueError), match=f"(keeps|holds) {name}.*register_buffer"):
        train("CartPole-v1", "run", network=network, **CENTRAL)
    assert not Path("run").exists()


def test_buffers_are_saved_and_logs_do_no_harm():
    train("CartPole-v1", "run", network=Logging, **CENTRAL)
    scale = weights_of("run")["encoders.0.module.scale"]
    assert ((scale > 0.9**3) & (scale < 1)).all()


def skipping():
    return gymnasium.wrappers.MaxAndSkipObservation(doom.DoomEnv("basic"), 2)


@cases(
    "factory,expected",
    [
        (
            lambda: doom.DoomEnv("basic"),
            {"frame_skip": 4, "minibatch_size": 64, "auto_shaping": True},
        )
    ],
    [
        (lambda: doom.DoomEnv("take_cover", frame_skip=2), {"frame_skip": 1, "optimizer": "muon"}),
        (skipping, {"frame_skip": 1, "minibatch_size": 64}),
        (lambda: doom.DoomMatch("multi_duel"), {"frame_skip": 4, "opponent_steps": 20_000}),
    ],
)
def test_doom_from_a_factory_gets_dooms_settings_and_keeps_its_options(factory, expected):
    train(factory, "run", **CENTRAL | {"num_envs": 1, "steps": 4, "max_restarts": 0})
    saved = json.loads(Path("run/run.json").read_text())
    assert saved["settings"].items() >= (expected | {"env_kwargs": {}}).items()
    assert saved["inputs"][0]["shape"] == [1, 84, 84]
