"""What the stand-in device cannot show. These run only where torch finds a GPU."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import vecenv
from tests.train.test_devices import Mixed, Wide
from tests.train.test_from_python import Reader, weights_of
from vecenv.sampling import Sampler, WorkerSampler
from vecenv.torch import TorchPolicy, TorchVecEnv, compile_policy
from vecenv.train import load_policy, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")
BRIEF = {"num_envs": 4, "workers": 2, "rollout_steps": 16, "minibatch_size": 16, "steps": 384}
BRIEF |= {"score_episodes": 1, "video_seconds": 0}
RUNS = {
    "workers": ("CartPole-v1", {}),
    "central, dropout": ("CartPole-v1", {"sampling": "central", "network": Reader}),
    "overlap": ("CartPole-v1", {"network": Wide}),
    "a2c": ("Pendulum-v1", {"algo": "a2c"}),
    "recurrent": (Mixed, {"recurrent": True, "optimizer": "muon"}),
    "recurrent, overlap": (Mixed, {"recurrent": True, "sampling": "overlap"}),
    "doom": ("doom/basic", {}),
    "atari, overlap, bfloat16": ("atari/Pong", {"sampling": "overlap", "precision": "bfloat16"}),
    "self-play": (
        "tests.train.test_several_agents:Nim",
        {"self_play": True, "opponent_steps": 128},
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_same_weights_and_keeps_the_callers_generator(unscored, name):
    env, settings = RUNS[name]
    learn = functools.partial(train, env, device="cuda", **BRIEF, **settings)
    torch.cuda.manual_seed(1)
    before = torch.cuda.get_rng_state()
    learn("unbroken")
    assert torch.equal(torch.cuda.get_rng_state(), before)
    torch.cuda.manual_seed(2)
    learn("run", on_update=lambda figures: figures["steps"] >= 192)
    learn("run")
    weights = weights_of("run")
    assert {each.device.type for each in weights.values()} == {"cpu"}
    torch.testing.assert_close(weights, weights_of("unbroken"), rtol=0, atol=0)


def test_an_agent_learns_there_and_plays_alike_on_the_cpu():
    result = train("CartPole-v1", "run", device="cuda", steps=40_000, workers=2, video_seconds=0)
    assert result.score.mean_return > 200
    assert json.loads(Path("run/run.json").read_text())["settings"]["sampling"] == "workers"
    observations = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    here, there = (load_policy("run", device=each)(observations) for each in ("cpu", "cuda"))
    np.testing.assert_allclose(here.extras["values"], there.extras["values"], atol=1e-4)


class Greedy(nn.Linear):
    def forward(self, observations):
        return super().forward(observations).argmax(1)


@pytest.mark.parametrize("context", [None, "fork"])
@pytest.mark.parametrize("compiled", [False, True])
def test_workers_play_a_network_that_is_on_the_gpu(context, compiled):
    network = Greedy(4, 2).cuda()

    def played(sampler_type):
        with vecenv.make("CartPole-v1", 4, num_workers=2, context=context) as envs:
            policy = TorchPolicy(network, "cuda")
            if compiled and sampler_type is WorkerSampler:
                policy = compile_policy(network, envs.reset(seed=0)[0], required=True)
            sampler = sampler_type(envs, policy, seed=0)
            if sampler_type is WorkerSampler:
                sampler.set_weights(network.state_dict())
            return sampler.steps(30).actions

    np.testing.assert_array_equal(played(WorkerSampler), played(Sampler))
    assert network.weight.is_cuda


def test_a_vector_env_takes_and_returns_tensors_on_the_gpu():
    with TorchVecEnv(vecenv.make("CartPole-v1", 4, num_workers=2), "cuda") as envs:
        envs.reset(seed=0)
        *results, _ = envs.step(torch.ones(4, dtype=torch.int64, device="cuda"))
    assert all(each.is_cuda for each in results)
    assert results[1].tolist() == [1, 1, 1, 1]
