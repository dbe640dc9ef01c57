"""Other devices, by a stand-in, and torch's global settings during and after `train`."""

import concurrent.futures
import contextlib
import functools
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from tests.matrix import cases
from tests.support import eventually
from tests.train.stand_in_device import StandInDevice, is_on_device
from tests.train.test_from_python import Reader, weights_of
from vecenv.train import Extension, load_policy, train
from vecenv.train._learning.optimizer import _orthogonalised
from vecenv.train._setup.machine import borrowed_torch

pytestmark = pytest.mark.usefixtures("torch_workers")
BRIEF = {"num_envs": 2, "workers": 1, "rollout_steps": 4, "epochs": 1, "steps": 24}
BRIEF |= {"compile": False, "score_episodes": 1, "video_seconds": 0}


class Mixed(gymnasium.Env):
    """It observes and takes float64, as MuJoCo's envs may."""

    def __init__(self):
        numbers = spaces.Box(-0.1, 0.1, (2,), np.float64)
        picture = spaces.Box(0, 255, (12, 12, 1), np.uint8)
        self.observation_space = spaces.Dict(a=numbers, b=picture, c=spaces.Discrete(3))
        self.action_space = spaces.Tuple([numbers, spaces.Discrete(2)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        return self.observe(), float(action[0].sum() + action[1]), False, self.t == 3, {}

    def observe(self):
        picture = self.np_random.integers(256, size=(12, 12, 1), dtype=np.uint8)
        return {"a": self.np_random.uniform(-0.1, 0.1, 2), "b": picture, "c": self.t % 3}


def test_the_stand_in_has_a_devices_rules():
    with StandInDevice("mps").plugged_in():
        there = torch.ones(2, device="mps")
        assert (there * 2).cpu().numpy().tolist() == [2, 2]
        for broken in (there.numpy, there.double, lambda: there + torch.ones(2)):
            with pytest.raises((TypeError, RuntimeError), match=r"numpy|float64|same device"):
                broken()


@cases(
    "kind,env,options",
    [("mps", Mixed, {"recurrent": True, "optimizer": "muon"})],
    [("cuda", Mixed, {"algo": "a2c"}), ("cuda", "CartPole-v1", {"network": Reader})],
)
def test_a_device_resumes_exactly_and_keeps_the_callers_generator(unscored, kind, env, options):
    learn = functools.partial(train, env, device=kind, sampling="central", **BRIEF, **options)
    with StandInDevice(kind).plugged_in() as device:
        before = device.generator.manual_seed(1).get_state()
        learn("unbroken")
        assert torch.equal(device.generator.get_state(), before)
        device.generator.manual_seed(2)
        learn("run", on_update=lambda _: True)
        learn("run")
    assert {"linear", "exponential_", "grad"} <= device.calls
    torch.testing.assert_close(weights_of("run"), weights_of("unbroken"), rtol=0, atol=0)


class Wide(nn.Sequential):
    """Few weights, which it applies in many places."""

    def __init__(self, space):
        spread = nn.Unflatten(1, (1, 4)), nn.Upsample(4000), nn.Conv1d(1, 64, 1)
        super().__init__(*spread, nn.Conv1d(64, 64, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())


class Noisy(Wide):
    def forward(self, observations):
        return super().forward(observations) + np.random.random()


@cases("network,sampling", [(None, "workers"), (Wide, "overlap")], [(Noisy, "central")])
def test_by_default_only_a_large_policy_plays_on_the_device(unscored, network, sampling):
    with StandInDevice("cuda").plugged_in():
        train("CartPole-v1", "run", device="cuda", network=network, **BRIEF)
    assert json.loads(Path("run/run.json").read_text())["settings"]["sampling"] == sampling


class Meets(Extension):
    def rewards(self, rollout):
        Path("learning").touch()
        assert eventually(Path("stepped meanwhile").exists)
        return rollout.rewards


class Waits(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 6:  # In the second rollout.
            assert eventually(Path("learning").exists)
            Path("stepped meanwhile").touch()
        return super().step(action)


@cases("sampling", ["overlap"], ["workers"])
def test_the_envs_step_while_the_learner_learns(unscored, sampling):
    keywords = BRIEF | {"sampling": sampling, "max_restarts": 0}
    train("CartPole-v1", "run", wrappers=[Waits], extensions=[Meets], **keywords)
    assert Path("stepped meanwhile").exists()


def test_a_run_goes_on_and_plays_on_another_device(unscored):
    steps = []
    learn = functools.partial(train, "CartPole-v1", "run", **BRIEF)

    def once(figures):
        steps.append(figures["steps"])
        return True

    with StandInDevice("cuda").plugged_in():
        learn(device="cuda", on_update=once)
    with pytest.raises(ValueError, match=r"cannot use the device 'cuda:99'.*Try the device cpu"):
        learn(device="cuda:99")
    learn(on_update=once)
    observations = np.random.default_rng(0).normal(size=(5, 4))
    with StandInDevice("mps").plugged_in() as device:
        learn(device="mps", on_update=once)
        assert steps == [8, 16, 24] and "grad" in device.calls
        policy = load_policy("run", device="mps")
        assert all(map(is_on_device, policy.policy.__self__.parameters()))
        values = policy(observations).extras["values"]
    np.testing.assert_array_equal(values, load_policy("run")(observations).extras["values"])


def precisions():
    backends = [getattr(each, "matmul", 0) for each in (torch.backends.cuda, torch.backends.mkldnn)]
    found = [getattr(each, "fp32_precision", None) for each in backends]
    with contextlib.suppress(RuntimeError):
        found.append(torch.get_float32_matmul_precision())
    return found


@pytest.mark.parametrize("how", ["overall", "by backend"])
def test_the_callers_shortcuts_are_off_in_training_and_back_afterwards(how):
    cudnn, matrix = torch.backends.cudnn, torch.randn(64, 256)
    expected = _orthogonalised(matrix)
    with borrowed_torch():  # It undoes what this test sets.
        if how == "overall":
            torch.set_float32_matmul_precision("medium")
        elif precisions()[0]:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        cudnn.deterministic, cudnn.benchmark = False, True
        before = precisions()
        with torch.autocast("cpu"), torch.device("meta"), borrowed_torch():
            assert torch.get_float32_matmul_precision() == "highest"
            assert not torch.backends.cuda.matmul.allow_tf32
            assert cudnn.deterministic and not cudnn.benchmark
            assert torch.ones(1).device.type == "cpu"
            torch.testing.assert_close(_orthogonalised(matrix), expected, rtol=0, atol=1e-4)
        assert precisions() == before
        assert cudnn.benchmark and not cudnn.deterministic


def test_no_thread_of_torch_flushes_denormals_afterwards():
    def kept():
        denormals = torch.ones(1 << 18, dtype=torch.int32).view(torch.float32)
        return int(denormals.mul(1).view(torch.int32).sum())

    def in_a_thread_with_no_pool_yet():
        torch.set_flush_denormal(False)  # An example that ran in this process may have set it.
        with borrowed_torch():
            torch.set_num_threads(2)
            during = kept()
        torch.set_num_threads(2)
        return during, kept()

    threads = torch.get_num_threads()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        counts = thread.submit(in_a_thread_with_no_pool_yet).result()
    torch.set_num_threads(threads)
    assert counts == (0, 1 << 18)
