"""RaySampler on a real two-node cluster, beside a local Sampler."""

import importlib
import json
import multiprocessing
import pickle
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

import vecenv
from tests.cluster.conftest import STORE_BYTES
from tests.envs import Counter, Sleeper, cartpole, factories, with_fault
from tests.sampling.support import Counting, Recalling, contents
from tests.support import assert_same
from vecenv._cli import main
from vecenv.cluster import RaySampler, RayVecEnv
from vecenv.sampling import PolicyOutput, Sampler, WorkerSampler


def linear_policy():
    class Linear:
        weights = np.ones(4)

        def set_weights(self, weights):
            self.weights = weights

        def __call__(self, observations):
            scores = (observations * self.weights).sum(axis=1)
            return PolicyOutput((scores > 0).astype(int), {"scores": scores})

    return Linear()


def test_rollouts_equal_a_local_samplers_and_carry_their_version(cluster):
    policy, weights = linear_policy(), np.array([1.0, -1.0, 0.5, 0.0])
    with (
        RaySampler([cartpole] * 5, policy, num_nodes=2, seed=3) as remote,
        vecenv.VecEnv([cartpole] * 5, num_workers=0) as envs,
    ):
        local = Sampler(envs, policy, seed=3)
        remote.steps_async(40)
        assert remote.set_weights(weights) == 1  # Too late for the rollouts under way.
        results = [(remote.steps_wait(), local.steps(40))]
        policy.set_weights(weights.copy())
        weights[:] = 0
        results.append((remote.steps(40), local.steps(40)))

        for version, (parts, expected) in enumerate(results):
            assert [env_id for part in parts for env_id in part.env_ids] == list(range(5))
            assert [(part.version, part.restarted) for part in parts] == [(version, False)] * 2
            for name in ("observations", "next_observations", "actions", "rewards", "valid"):
                joined = np.concatenate([getattr(part.rollout, name) for part in parts], axis=1)
                assert_same(joined, getattr(expected, name))
            assert parts[0].rollout.observations.flags.writeable
        ours, theirs = remote.log(), envs.log()
        assert ours.episodes == theirs.episodes > 0
        assert ours.mean_return == pytest.approx(theirs.mean_return)
        assert sorted(zip(ours.env_ids, ours.returns, strict=True)) == sorted(
            zip(theirs.env_ids, theirs.returns, strict=True)
        )
        assert remote.log().episodes == 0
    with pytest.raises(ClosedEnvironmentError):
        remote.steps(1)


def test_errors_calls_out_of_turn_and_memory_counted_from_a_nodes_first_env(cluster):
    class Drowsy(Recalling):
        def act(self, *arguments, **keywords):
            output = super().act(*arguments, **keywords)
            return PolicyOutput(output.actions + 300, output.extras)

    made = with_fault(Sleeper, 4, 3, "raise", at=3)
    with RaySampler(made, Drowsy(2), num_nodes=2) as sampler:
        with pytest.raises(TypeError, match="set_weights"):
            sampler.set_weights({})
        with pytest.raises(NoAsyncCallError):
            sampler.steps_wait()
        sampler.steps_async(2)
        with pytest.raises(AlreadyPendingCallError):
            sampler.steps(1)
        with pytest.raises(multiprocessing.TimeoutError):
            sampler.steps_wait(timeout=0.01)
        seen = [part.rollout.extras["seen"].tolist() for part in sampler.steps_wait()]
        assert seen == [[[0, 0], [1, 1]]] * 2
        with pytest.raises(KeyError, match="Raised in env 3"):
            sampler.steps(1)
        assert len(sampler.steps(1)) == 2


@pytest.mark.matrix
def test_a_full_store_or_a_policys_ray_error_spends_no_restart(cluster):
    class Moody:
        mood = None

        def set_weights(self, mood):
            self.mood = mood

        def __call__(self, observations):
            if self.mood == "bereaved":
                raise ray.exceptions.RayActorError(error_msg="The policy's own actor died.")
            size = STORE_BYTES if self.mood == "bulky" else 1
            return PolicyOutput([0], {"load": np.zeros((1, size), np.uint8)})

    with RaySampler([Counter], Moody(), max_restarts=1) as sampler:
        sampler.set_weights(bytes(STORE_BYTES))
        with pytest.raises(vecenv.VecEnvError, match="store is full"):
            sampler.steps(1)
        sampler.set_weights("bereaved")
        with pytest.raises(ray.exceptions.RayActorError, match="own actor"):
            sampler.steps(1)
        sampler.set_weights("bulky")
        with pytest.raises(vecenv.VecEnvError, match="store is full"):
            sampler.steps(1)
        sampler.set_weights(None)
        assert (sampler.steps(1)[0].restarted, sampler.restart_count) == (False, 0)


@pytest.mark.matrix
def test_a_lost_node_is_replayed_and_gets_the_weights(lose_node):
    class Constant:
        action = 0

        def set_weights(self, action):
            self.action = action

        def __call__(self, observations):
            return np.full(len(observations), self.action)

    made = factories(Counter, 2, length=100)
    with RaySampler(made, Constant(), num_nodes=2, seed=0, max_restarts=1) as sampler:
        sampler.set_weights(7)
        sampler.steps(5)
        assert lose_node() in sampler.node_ids
        for part in sampler.steps(5):
            assert (part.version, part.restarted) == (1, False)
            assert (part.rollout.actions == 7).all()
            assert part.rollout.observations[0, 0, 1] == 5
        assert sampler.restart_count == 1


def test_vecenv_train_runs_on_the_users_cluster(cluster, capfd):
    settings = "workers=2 score_episodes=8 video_seconds=0"
    status = main(f"train CartPole-v1 --nodes 2 --steps 6144 --out run --set {settings}".split())
    torch.set_flush_denormal(False)
    assert status == 0, capfd.readouterr().err
    assert json.loads(Path("run/score.json").read_text())["mean_return"] > 40  # Random: 22.
    assert json.loads(Path("run/run.json").read_text())["settings"]["nodes"] == 2


def test_a_worker_sampler_sends_weights_once_to_a_node_and_outlives_one(
    lose_node, stop_waiting_for_cpus, monkeypatch
):
    class Heavy(Counting):
        def set_weights(self, weights):
            self.threshold = weights[0]

        def __call__(self, observations, state):
            draws = np.random.random(len(observations))
            return (draws > self.threshold).astype(int), super().__call__(observations, state)[1]

    def run(envs, during_the_second):
        sampler, played = WorkerSampler(envs, Heavy(), seed=1), []
        for number in range(3):
            sampler.set_weights(np.full(125_000, 0.3 + number / 10))
            sampler.steps_async(600 if number == 1 else 20)
            if number == 1:
                during_the_second()
            played.append(contents(sampler.steps_wait()))
        return played, envs.log().returns

    with vecenv.VecEnv([cartpole] * 4, num_workers=4) as envs:
        expected = run(envs, lambda: None)
    with RayVecEnv([cartpole] * 4, num_nodes=2, num_workers=4, max_restarts=1) as envs:
        stop_waiting_for_cpus()
        transport, sizes = envs._pool.transport, []

        def exchange(node, together, send=transport._exchange):
            sizes.append(len(pickle.dumps(node.outbox)))
            send(node, together)

        monkeypatch.setattr(transport, "_exchange", exchange)
        assert_same(run(envs, lose_node), expected)
        assert (envs.num_workers, envs.restart_count) == (4, 1)
        assert 1_000_000 < max(sizes) < 2_000_000  # One copy for the two workers of a node.


@pytest.mark.matrix
def test_a_reset_cancels_a_rollout_on_a_node(cluster):
    def policy(observations):
        time.sleep(0.01)
        return np.zeros(len(observations), int)

    with RayVecEnv([Counter], num_nodes=1) as envs:
        sampler, pids = WorkerSampler(envs, policy), envs.worker_pids
        sampler.steps_async(100_000)  # Longer than this test's deadline.
        with pytest.warns(UserWarning, match="pending rollout"):
            envs.reset()
        assert len(sampler.steps(3)) == 3 and envs.worker_pids == pids


def test_nodes_get_the_scripts_settings_and_explore_differently(cluster, tmp_path, monkeypatch):
    (tmp_path / "tuned.py").write_text(
        "import gymnasium\nLIMIT = 9\n"
        "def make(): return gymnasium.make('CartPole-v1', max_episode_steps=LIMIT)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    tuned, rng = importlib.import_module("tuned"), np.random.default_rng(0)
    tuned.LIMIT = 3
    try:
        with RaySampler([tuned.make] * 2, lambda seen: rng.integers(2, size=1), 2) as sampler:
            first, second = sampler.steps(60)
            assert set(sampler.log().lengths) == {3}
    finally:
        del sys.modules["tuned"]
    assert (first.rollout.actions != second.rollout.actions).any()
