"""Every kind of network that the trainer builds is compiled, and plays as it does in torch."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.matrix import combinations
from vecenv._compile.runtime import leaves_in
from vecenv._core.masks import MASK
from vecenv.torch import compile_policy
from vecenv.train._networks.agent import Agent
from vecenv.train._setup.blueprint import Blueprint
from vecenv.train._setup.settings import TrainSettings
from vecenv.train._setup.spaces import probe_batch

VECTOR = spaces.Box(-3, 3, (4,), np.float64)
OBSERVED = {
    "vector": VECTOR,
    "image": spaces.Box(0, 255, (24, 32, 3), np.uint8),
    "nested": spaces.Tuple([VECTOR, spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
    "masked": spaces.Dict({"place": VECTOR, MASK: spaces.MultiBinary(6)}),
}
ACTIONS = {
    "choice": spaces.Discrete(6),
    "buttons": spaces.MultiBinary(3),
    "mixed": spaces.Tuple([spaces.MultiDiscrete([2, 4]), spaces.Box(-2, 2, (2,))]),
    "choices": spaces.MultiDiscrete([2, 4]),
}


@combinations(observed=[*OBSERVED], actions=[*ACTIONS], recurrent=[False, True])
def test_the_trainers_networks_compile(observed, actions, recurrent):
    space = OBSERVED[observed]
    torch.manual_seed(0)
    settings = TrainSettings(hidden_size=16, channels=4, recurrent=recurrent)
    agent = Agent(Blueprint.of(space, ACTIONS[actions], "", settings), settings)
    policy = compile_policy(agent.policy().policy, probe_batch(space, 4), required=True)
    arguments = probe_batch(space, 9), *[np.ones((9, 16), np.float32)] * recurrent
    ours, theirs = (each(*arguments) for each in (policy, agent.policy()))
    ours, theirs = (each[0] if recurrent else each for each in (ours, theirs))
    assert ours.extras["values"] == pytest.approx(theirs.extras["values"], abs=1e-5)
    for own, other in zip(leaves_in(ours.actions), leaves_in(theirs.actions), strict=True):
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
