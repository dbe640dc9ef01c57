"""What a rebuild or a resume does to the memory that a worker's policy keeps in its attributes."""

import json
import os
import signal
from functools import partial

import numpy as np
import pytest
import torch

from tests.multiagent.envs import Arena
from tests.sampling.support import Counting, Recalling, contents, counters, inline, zeros
from tests.support import assert_same
from vecenv import VecEnv
from vecenv.multiagent import MultiAgentVecEnv, TeamPolicy
from vecenv.sampling import PolicyOutput, WorkerSampler
from vecenv.torch import TorchPolicy

pytestmark = pytest.mark.usefixtures("preloaded_workers")


@pytest.mark.parametrize(
    ("threads", "seen", "said"),
    [
        (1, [3, 3, 3, 3], "frozen copy. The result is exact"),
        (2, [3, 3, 0, 0], "the policy has lost what it kept in Recalling.seen"),
    ],
)
def test_a_rebuild_names_the_lost_memory_and_tells_the_policy(threads, seen, said, caplog):
    with VecEnv(counters(9, 9, 9, 9), num_workers=2, max_restarts=1, threads=threads) as envs:
        sampler = WorkerSampler(envs, Recalling(4))
        sampler.steps(3)
        os.kill(envs.worker_pids[1], signal.SIGKILL)  # A worker with threads has no frozen copy.
        rollout = sampler.steps(2)
    assert rollout.extras["seen"][0].tolist() == seen and not rollout.episode_starts.any()
    assert said in caplog.text and ("is exact" in caplog.text) == (threads == 1)


def played_and_resumed(envs, policy):
    sampler = WorkerSampler(envs, policy, seed=0)
    sampler.steps(3)
    envs.save_state("state")
    saved = json.dumps(sampler.state_dict())
    played = sampler.steps(2)
    sampler.resume(envs.load_state("state")[0], json.loads(saved))
    return played, sampler.steps(2)


def test_a_resume_names_the_lost_memory_and_tells_the_policy(caplog):
    with inline(counters(9), journal=True) as envs:
        _, resumed = played_and_resumed(envs, Recalling(1))
    assert resumed.extras["seen"].tolist() == [[0], [1]]
    assert "may not be exact: the policy has lost what it kept in Recalling.seen" in caplog.text


class Network(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.total = torch.zeros(())

    def choose(self, observations):
        return self(observations.float()).softmax(1).multinomial(1)[:, 0]

    def add_up(self, observations):
        self.total += observations.sum()
        return self.choose(observations)


def counting_closure():
    calls = 0

    def count(observations):
        nonlocal calls
        calls += 1
        return zeros(observations)

    return count


class Forgetful:
    """It has `act` and a generator, but no memory."""

    def __init__(self):
        self.rng = np.random.default_rng()

    def act(self, observations, env_ids, episode_starts):
        return PolicyOutput(self.rng.integers(2, size=len(env_ids)), {"starts": episode_starts})


@pytest.mark.parametrize(
    ("policy", "named"),
    [
        (TorchPolicy(Network().add_up), "in Network.total."),
        (counting_closure(), "in the variables of count."),
        (TorchPolicy(Network().choose), None),
        (Forgetful(), None),
        (Counting(), None),
    ],
)
def test_only_a_policy_that_changes_itself_is_named(policy, named, caplog):
    with inline(counters(9, 9), journal=True) as envs:
        played, resumed = played_and_resumed(envs, policy)
    assert_same(contents(resumed), contents(played))
    assert named in caplog.text if named else not caplog.text


@pytest.mark.parametrize("inner", [Recalling(3), Forgetful(), Counting()])
def test_a_team_is_named_by_its_members_memory(inner, caplog):
    with MultiAgentVecEnv([partial(Arena, risk=0)], num_workers=0, journal=True) as envs:
        played_and_resumed(envs.joint, TeamPolicy(envs, inner))
    named = ["kept in Recalling.seen." in message for message in caplog.messages]
    assert named == [True] * isinstance(inner, Recalling)
