import os
import sys
import threading

import gymnasium
import pytest
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.envs import Counter, cartpole, play
from tests.support import assert_not_loaded, assert_same, run_python, run_script
from vecenv._core import system

UNGUARDED = """
import gymnasium, vecenv
from dataclasses import dataclass

@dataclass
class Note:
    text: str

class Mine(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9)
    def reset(self, *, seed=None, options=None):
        return 7, {"note": Note("hello")}

gymnasium.register("Mine-v0", Mine)
gymnasium.register("Named-v0", "__main__:Mine")
made = [Mine, lambda: gymnasium.make("Mine-v0"), lambda: gymnasium.make("Named-v0")]
observations, infos = vecenv.VecEnv(made).reset()
print(observations.tolist(), infos["note"][2] == Note("hello"))
"""


def test_a_script_without_a_guard_and_standard_input(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    for result in (run_python(tmp_path / "script.py"), run_python("-", input=UNGUARDED)):
        assert (result.stdout, result.stderr) == ("[7, 7, 7] True\n", "")


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_contexts(context):
    with vecenv.VecEnv([lambda: cartpole()] * 3, context=context, max_restarts=1) as envs:
        envs.reset()
        os.kill(envs.worker_pids[0], 9)
        assert_same(play(envs, 30), play(SyncVectorEnv([cartpole] * 3), 30))


def test_fork_takes_a_factory_that_cannot_be_pickled():
    lock = threading.Lock()
    with vecenv.VecEnv([lambda: Counter(length=2 + lock.locked())], context="fork") as envs:
        assert envs.get_attr("length") == (2,)


def test_workers_import_only_what_the_factory_needs():
    import torch

    gymnasium.register("Heavy-v0", torch.nn.Linear)
    try:
        with vecenv.VecEnv([Counter]) as envs:
            (loaded,) = envs.call("run", lambda env: set(sys.modules))
    finally:
        del gymnasium.registry["Heavy-v0"]
    assert "vecenv._engine.worker.server" in loaded
    parents_side = "vecenv._engine.pool", "vecenv._engine.transport.local"
    assert_not_loaded(loaded, "torch", "cv2", "vizdoom", *parents_side)


def test_another_thread_holds_a_lock_that_the_factory_takes():
    import logging

    def factory():
        with logging._lock:
            return Counter()

    holding, done = threading.Event(), threading.Event()

    def hold():
        with logging._lock:
            holding.set()
            done.wait(30)

    holder = threading.Thread(target=hold)
    holder.start()
    holding.wait()
    try:
        with vecenv.VecEnv([factory]) as envs:
            assert envs.reset()[0].tolist() == [[1, 0]]
            assert holder.is_alive()
    finally:
        done.set()
        holder.join()


@pytest.mark.parametrize("context", [None, "fork"])
def test_an_env_may_hold_another_vecenv(context):
    class Outer(Counter):
        def __init__(self):
            super().__init__()
            self.inner = vecenv.VecEnv([Counter] * 2, context=context)

        def inner_reset(self):
            return self.inner.reset()[0].tolist()

    with vecenv.VecEnv([Outer], context=context) as envs:
        assert envs.call("inner_reset") == ([[1, 0], [1, 0]],)


@pytest.mark.parametrize("context", [None, "spawn"])
def test_workers_surroundings(context, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "3")
    monkeypatch.setenv("OMPI_RANK", "0")
    monkeypatch.setenv("PMIX_RANK", "0")
    before = dict(os.environ), os.sched_getaffinity(0)
    names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMPI_RANK", "PMIX_RANK"]
    with vecenv.VecEnv([Counter] * 2, context=context, num_workers=2, pin_workers=True) as envs:
        variables = envs.call("run", lambda env: [os.environ.get(name) for name in names])
        assert variables == (["1", "1", None, None],) * 2
        assert envs.call("run", lambda env: os.getcwd()) == (str(tmp_path),) * 2
        cores = sorted(before[1])
        for worker, pid in enumerate(envs.worker_pids):
            assert os.sched_getaffinity(pid) == {cores[worker % len(cores)]}
            assert (os.getpgid(pid), os.getsid(pid)) == (pid, os.getsid(0))
    assert (dict(os.environ), os.sched_getaffinity(0)) == before


def test_a_quota_below_the_mask_means_fewer_workers_and_no_pinning(monkeypatch):
    monkeypatch.setattr(system, "_cgroup_values", lambda *_: [["50000", "100000"]])
    monkeypatch.setattr(system, "total_memory", lambda: 1 << 40)
    with vecenv.VecEnv([Counter] * 4) as envs:
        (pid,) = envs.worker_pids
        assert os.sched_getaffinity(pid) == os.sched_getaffinity(0)


def test_cgroup_files_of_both_versions(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/task\n2:cpu,cpuacct:/job\n3:memory:/job",
        "sys/fs/cgroup/job/cpu.max": "200000 100000\n",
        "sys/fs/cgroup/job/task/cpu.max": "max 100000\n",
        "sys/fs/cgroup/cpu/quota": "-1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    values = list(system._cgroup_values("cpu", ["cpu.max"], ["quota"], tmp_path))
    assert values == [["max", "100000"], ["200000", "100000"], ["-1"]]


def test_made_in_a_thread_that_ends():
    made = []
    thread = threading.Thread(target=lambda: made.append(vecenv.VecEnv([Counter] * 2)))
    thread.start()
    thread.join()
    with made[0] as envs:
        assert play(envs, 2)[-1][0].tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize("context", [None, "fork"])
def test_a_fork_that_exits_leaves_the_workers_alone(context):
    printed = run_script(f"""
        import os, sys, vecenv
        envs = vecenv.make("CartPole-v1", 2, context={context!r})
        envs.reset()
        if not os.fork():
            envs.close()
            sys.exit()
        os.wait()
        print(envs.step([0, 0])[1])
    """)
    assert printed == "[1. 1.]\n"


def test_a_fork_cannot_step_its_parents_envs(tmp_path):
    with vecenv.VecEnv([Counter] * 2) as envs:
        envs.reset()
        if not (child := os.fork()):
            try:
                envs.step([0, 0])
            except vecenv.VecEnvError as error:
                (tmp_path / "error").write_text(str(error))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert "forked from" in (tmp_path / "error").read_text()
        assert envs.step([0, 0])[0].tolist() == [[1, 1], [1, 1]]
