"""RayVecEnv on a real two-node cluster, beside a local VecEnv."""

import contextlib
import multiprocessing
from functools import partial

import numpy as np
import psutil
import pytest
import ray
from gymnasium import spaces

import vecenv
from tests.branching import check_branches
from tests.cluster.conftest import STORE_BYTES, env_workers
from tests.envs import Chatty, Counter, Random, Sleeper, cartpole, factories, play, with_fault
from tests.interruptions import (
    assert_heals,
    kill,
)
from tests.lasting import Hidden
from tests.support import assert_same, eventually
from vecenv._vector.make import make_factory
from vecenv.cluster import RayVecEnv


def free_cpus():
    return ray.available_resources().get("CPU", 0)


def test_results_calls_and_cpus(cluster, stop_waiting_for_cpus):
    space = spaces.Dict(text=spaces.Text(4), box=spaces.Box(0, 1, (2,)))
    made = factories(Random, 5, observation_space=space, action_space=space)
    options = {"autoreset_mode": "SameStep", "frame_skip": 2}
    with (
        RayVecEnv(made, num_nodes=2, num_workers=3, **options) as remote,
        vecenv.VecEnv(made, num_workers=0, **options) as local,
    ):
        assert len(set(remote.node_ids)) == 2
        assert remote.num_workers == 3
        assert {process.pid for process in env_workers()} == set(remote.worker_pids)
        assert eventually(lambda: free_cpus() == 1)
        for pid in remote.worker_pids:
            assert psutil.Process(pid).environ()["OMP_NUM_THREADS"] == "1"
        assert_same(play(remote, 40), play(local, 40))
        for envs in (remote, local):
            envs.set_attr("scale", [2.0, 3.0], env_ids=[0, 4])
        assert remote.get_attr("scale") == (2.0, 1.0, 1.0, 1.0, 3.0)
        with pytest.raises(AttributeError, match="missing"):
            remote.get_attr("missing")
        assert_same(play(remote, 10, reset=False), play(local, 10, reset=False))
        assert sorted(remote.log().returns) == sorted(local.log().returns)
        stop_waiting_for_cpus()
        with pytest.raises(vecenv.VecEnvError, match=r"cannot supply 2 CPUs.* 1, 0 CPUs free"):
            RayVecEnv(made, num_workers=2)
    assert eventually(lambda: free_cpus() == 4)
    assert ray.is_initialized()


def test_a_step_is_one_message_per_node_and_recv_is_first_ready(cluster, monkeypatch):
    with RayVecEnv(factories(Sleeper, 4, length=100)) as envs:
        envs.reset(seed=0)
        transport = envs._pool.transport
        messages, exchange = [], transport._exchange
        monkeypatch.setattr(
            transport, "_exchange", lambda *a, **k: (messages.append(a[0]), exchange(*a, **k))
        )
        envs.step([0, 20, 0, 0])
        assert len(messages) == len(set(messages)) == 2

        envs.send([1500, 0, 0, 0])
        assert sorted(envs.recv(3)[-1]) == [1, 2, 3]
        with pytest.raises(multiprocessing.TimeoutError):
            envs.recv(1, timeout=0.01)
        observations, *_, env_ids = envs.recv(1)
        assert (observations.tolist(), env_ids.tolist()) == ([[1, 2]], [0])


@pytest.mark.matrix
def test_doom_checkpoints_move_both_ways(cluster, tmp_path):
    made = [make_factory("doom/basic")] * 2
    options = {"frame_skip": 4, "journal": True}
    with vecenv.VecEnv(made, **options) as local, RayVecEnv(made, 2, **options) as remote:
        play(local, 25)
        for source, target in ((local, remote), (remote, local)):
            play(source, 7, seed=1, reset=False)
            source.save_state(tmp_path / "state")
            target.load_state(tmp_path / "state")
            assert_same(play(target, 30, reset=False), play(source, 30, reset=False))


def test_errors_keep_their_type_and_reset_brings_the_envs_back(cluster):
    made = with_fault(Counter, 2, 1, "raise", at=2)
    made[0] = with_fault(Counter, 1, 0, "hang", at=3)[0]
    with RayVecEnv(made, 2, worker_timeout=1) as envs:
        with pytest.raises(KeyError, match="on purpose") as caught:
            play(envs, 2)
        assert "Raised in env 1." in caught.value.__notes__
        assert "misbehave" in str(caught.value.__cause__)
        with pytest.raises(vecenv.WorkerTimeout, match="env 0 was running") as caught:
            play(envs, 1)
        assert caught.value.env_ids == (0,)
        assert play(envs, 2)[-1][0][:, 1].tolist() == [2, 2]


@pytest.mark.matrix
def test_a_full_store_or_a_failed_task_spends_no_restart(cluster):
    class Bulky(Counter):
        def step(self, action):
            *results, _ = super().step(action)
            return *results, {"load": bytes(STORE_BYTES if action else 0)}

    with RayVecEnv([Bulky] * 2, 2, max_restarts=1) as envs:
        envs.reset(seed=0)
        with pytest.raises(vecenv.VecEnvError, match=r"store is full.*object_store_memory"):
            envs.reset(options={"load": bytes(STORE_BYTES)})
        envs.reset(seed=0)
        with pytest.raises(vecenv.VecEnvError, match=r"store is full.*object_store_memory"):
            envs.step([1, 1])  # Both nodes fail, and one reset must do.
        envs.reset(seed=0)
        envs._pool.transport._nodes[0].outbox.append("no command")
        with pytest.raises(ValueError, match=r"(?s)unpack.*vecenv's actor in a call to node"):
            envs.step([0, 0])
        envs.reset(seed=0)
        assert envs.step([0, 0])[0][:, 1].tolist() == [1, 1]
        assert (envs.restart_count, len(set(envs.node_ids))) == (0, 2)


@pytest.mark.matrix
def test_a_lost_node_is_replayed_on_another(lose_node, caplog):
    made = [cartpole] * 6
    with vecenv.VecEnv(made, num_workers=0) as local:
        expected = play(local, 30) + play(local, 30, reset=False) + play(local, 30, reset=False)
    with RayVecEnv(made, 2, num_workers=4, cpus_per_worker=0.5, max_restarts=2) as envs:
        results = play(envs, 30)
        kill(envs, 0)
        results += play(envs, 30, reset=False)
        lost = lose_node()
        results += play(envs, 30, reset=False)
        assert_same(results, expected)
        assert envs.restart_count == 2
        assert lost not in envs.node_ids
        assert envs.log().episodes == sum(result[2].sum() for result in expected[1:])
    assert sum(lost[:8] in record.getMessage() for record in caplog.records) == 1


def test_a_worker_is_back_from_its_copy_on_the_node(cluster, caplog):
    on_ray = partial(RayVecEnv, [Hidden] * 2, 1, num_workers=2)
    local = partial(vecenv.VecEnv, [Hidden] * 2, num_workers=0)
    stretches = partial(play, steps=20), partial(play, steps=20, reset=False)
    assert_heals(on_ray, *stretches, workers=(0, 1), make_unharmed=local)
    assert caplog.text.count("frozen copy. The result is exact") == 2


def test_without_restarts_a_lost_node_is_named(lose_node, stop_waiting_for_cpus, caplog):
    with RayVecEnv([cartpole] * 4, 2, num_workers=4) as envs:
        first = play(envs, 3)
        stop_waiting_for_cpus()
        lost = lose_node()
        with pytest.raises(vecenv.WorkerCrash, match=f"Ray node {lost[:8]}"):
            _ = envs.worker_pids
        with pytest.raises(vecenv.WorkerCrash, match=f"Ray node {lost[:8]}") as caught:
            envs.step(np.zeros(4, int))
        assert caught.value.env_ids == tuple(np.flatnonzero(np.array(envs.node_ids) == lost))
        assert_same(play(envs, 3), first)
    assert "overbooked" in caplog.text


def test_new_envs_avoid_a_dead_node_that_ray_still_lists_and_log_to_the_driver(lose_node, caplog):
    caplog.set_level("INFO", "my_env")
    assert eventually(lambda: free_cpus() == 4)
    lost = lose_node()
    with RayVecEnv([Chatty, Counter, Counter, Counter]) as envs:
        assert (envs.num_workers, lost in envs.node_ids) == (2, False)
        play(envs, 2)
        assert caplog.messages == ["step 0", "step 1"]
    assert caplog.messages[2:] == ["closing"]


@pytest.mark.matrix
def test_a_frozen_node_is_replaced(cluster, monkeypatch):
    monkeypatch.setattr(vecenv.cluster._transport, "_SILENCE_SECONDS", 1.0)
    with RayVecEnv([Counter], worker_timeout=1, max_restarts=1) as envs:
        play(envs, 1)
        relay = psutil.Process(envs.worker_pids[0]).parent()
        relay.suspend()
        try:
            assert envs.step([0])[0].tolist() == [[1, 2]]
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                relay.kill()
        assert envs.restart_count == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_nodes": 3}, "only 2"),
        ({"num_nodes": 0}, "at least 1"),
        ({"num_workers": 0}, "local VecEnv"),
        ({"context": "fork"}, "local VecEnv"),
        ({"cpus_per_worker": 0}, "above 0"),
    ],
)
def test_bad_arguments(keywords, message):
    with pytest.raises(ValueError, match=message):
        RayVecEnv([cartpole] * 2, **keywords)


def test_too_few_nodes(cluster, stop_waiting_for_cpus):
    stop_waiting_for_cpus()
    with pytest.raises(vecenv.VecEnvError, match=r"cannot supply 4 CPUs on 4 node\(s\)"):
        RayVecEnv([cartpole] * 4, num_nodes=4)


def test_envs_that_outlive_their_ray_start_no_other(running_cluster, monkeypatch):
    with RayVecEnv([Counter]) as envs:
        ray.shutdown()
        with monkeypatch.context() as patch:
            patch.setattr(ray, "init", lambda: pytest.fail("Ray was started."))
            for call in (envs.reset, envs.reset, lambda: envs.worker_pids):
                with pytest.raises(vecenv.VecEnvError, match="Ray was shut down"):
                    call()
    ray.init(address=running_cluster.address, logging_level="ERROR", log_to_driver=False)


def test_snapshots_branch_across_nodes(cluster, tmp_path):
    def make(count, **keywords):
        build = vecenv.cluster.make if keywords["num_workers"] == 2 else vecenv.make
        nodes = {"num_nodes": 2} if keywords["num_workers"] == 2 else {}
        return build("CartPole-v1", count, frame_skip=4, **nodes | keywords)

    assert check_branches(make, 2, tmp_path, moves=9) == {"copied"}


def test_threads_on_a_node(cluster):
    with RayVecEnv(factories(Sleeper, 4, length=100), 1, num_workers=1, threads=4) as envs:
        envs.reset(seed=0)
        infos = envs.step([200] * 4)[4]
        assert infos["began"].max() < infos["ended"].min()
        envs.send([1000, 0, 0, 0])
        assert sorted(envs.recv(3)[-1]) == [1, 2, 3]
        assert envs.recv(1)[0].tolist() == [[1, 2]]
