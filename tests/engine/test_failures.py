"""No hang, no leak, no mystery."""

import functools
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.envs import (
    Closer,
    Counter,
    Faulty,
    Scripted,
    Sleeper,
    TwoArguments,
    Unpicklable,
    cartpole,
    factories,
    play,
    with_fault,
)
from tests.support import ROOT, alive, assert_same, eventually, run_python

FAULTS = [
    ("raise", KeyError, "on purpose"),
    ("unpicklable", Unpicklable, "holds a lock"),
    ("arguments", TwoArguments, "^1 against 2"),
    ("unicode", UnicodeDecodeError, "invalid start byte"),
    ("exit", vecenv.WorkerCrash, "exited with code 3"),
    ("_exit", vecenv.WorkerCrash, "exited with code 4"),
    ("orphan", vecenv.WorkerCrash, "exited with code 5"),
    ("segfault", vecenv.WorkerCrash, "SIGSEGV(?s:.*)in misbehave"),
    ("kill", vecenv.WorkerCrash, "SIGKILL"),
]


@pytest.mark.parametrize("where", ["build", "reset", "step"])
@pytest.mark.parametrize(("how", "kind", "message"), FAULTS)
def test_a_fault_names_env_and_cause(how, kind, message, where):
    made = with_fault(Counter, 4, 3, how, where=where)
    with pytest.raises(kind, match=message) as caught:  # noqa: SIM117
        with vecenv.VecEnv(made, num_workers=2, context="fork") as envs:
            play(envs, 1)
    assert caught.match(r"Raised in env 3|while env 3 was")
    if kind is vecenv.WorkerCrash:
        assert caught.value.env_ids == (2, 3)
    else:
        assert "in misbehave" in str(caught.value.__cause__)


def test_a_segfault_has_its_stack_after_a_library_took_the_signal():
    script = """
import faulthandler, signal, vecenv
from tests.envs import Counter, with_fault
faulthandler.enable()
signal.signal(signal.SIGSEGV, signal.SIG_DFL)
vecenv.VecEnv(with_fault(Counter, 1, 0, "segfault", where="build"), num_workers=1, context="fork")
"""
    assert "in misbehave" in run_python("-c", script, cwd=ROOT).stderr


@pytest.mark.parametrize(
    ("how", "workers"), [("raise", 0), ("exit", 0), ("raise", 2), ("kill", 2), ("hang", 2)]
)
def test_reset_brings_a_failed_engine_back(how, workers, tmp_path):
    made = with_fault(cartpole, 4, 1, how, at=3, marker=tmp_path / "marker")
    timeout = 1 if how == "hang" else None
    with vecenv.VecEnv(made, num_workers=workers, worker_timeout=timeout) as envs:
        envs.set_attr("gravity", 5.0)
        with pytest.raises((KeyError, vecenv.VecEnvError)):
            play(envs, 3)
        assert envs.get_attr("gravity") == (5.0,) * 4
        with pytest.raises(vecenv.VecEnvError, match=r"Call reset\(\)"):
            envs.step([0] * 4)
        with pytest.raises(vecenv.VecEnvError, match="all of them"):
            envs.reset(options={"reset_mask": np.arange(4) == 1})
        plain = SyncVectorEnv([cartpole] * 4)
        plain.set_attr("gravity", 5.0)
        assert_same(play(envs, 30), play(plain, 30))


def test_an_env_that_is_beyond_a_reset_is_rebuilt():
    class Wrecked(Counter):
        def step(self, action):
            self.state = None
            raise OSError("the simulator is gone")

    with vecenv.VecEnv([Wrecked]) as envs:
        with pytest.raises(OSError, match="gone"):
            play(envs, 1)
        assert envs.reset()[0].tolist() == [[1, 0]]


def test_a_dying_factory_does_not_wait_for_a_slow_one():
    made = [lambda: time.sleep(1000), lambda: Faulty(Counter(), "kill", "build")]
    with pytest.raises(vecenv.WorkerCrash, match="env 1 was being built"):
        vecenv.VecEnv(made, num_workers=2)


class TestWorkerTimeout:
    def test_names_the_env_and_its_stack_and_ends_the_worker(self):
        made = with_fault(Counter, 4, 1, "hang")
        with vecenv.VecEnv(made, num_workers=2, worker_timeout=0.5) as envs:
            stuck = envs.worker_pids[0]
            with pytest.raises(vecenv.WorkerTimeout, match=r"(?s)env 1 was.*in hang") as caught:
                play(envs, 1)
            assert not alive(stuck)
        assert isinstance(caught.value, multiprocessing.TimeoutError)
        assert caught.value.env_ids == (0, 1)

    def test_counts_each_env_apart_and_neither_start_up_nor_idling(self):
        def slow_start():
            time.sleep(0.3)
            return Sleeper()

        with vecenv.VecEnv([slow_start] * 4, num_workers=1, worker_timeout=0.8) as envs:
            envs.reset()
            time.sleep(1)
            assert envs.step([300] * 4)[1].tolist() == [1] * 4

    def test_covers_calls_and_stopped_workers(self):
        with vecenv.VecEnv([Counter], worker_timeout=0.5) as envs:
            with pytest.raises(vecenv.WorkerTimeout):
                envs.call("run", lambda env: time.sleep(100))
            envs.reset()
            os.kill(envs.worker_pids[0], signal.SIGSTOP)
            with pytest.raises(vecenv.WorkerTimeout, match="no env was running"):
                envs.step([0])


def interrupted(call, after):
    timer = threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        call()
    timer.join()


class TestCtrlC:
    def test_in_a_step(self):
        with vecenv.VecEnv([Sleeper] * 2) as envs:
            envs.reset()
            pids = envs.worker_pids
            interrupted(lambda: envs.step([700, 0]), after=0.1)
            with pytest.raises(vecenv.VecEnvError, match="interrupted"):
                envs.step([0, 0])
            assert envs.reset()[0].tolist() == [[2, 0], [2, 0]]
            assert envs.worker_pids == pids

    def test_in_a_call(self):
        with vecenv.VecEnv([Counter] * 2) as envs:
            envs.reset()
            interrupted(lambda: envs.call_envs(0, "run", lambda env: time.sleep(0.7)), after=0.1)
            assert envs.get_attr("length") == (3, 3)
            assert envs.step([0, 0])[0].tolist() == [[1, 1], [1, 1]]

    @pytest.mark.filterwarnings("ignore:reset.. discards")
    def test_at_any_moment(self):
        made = factories(Scripted, 4, info={"text": "x" * 100_000})
        expected = play(SyncVectorEnv(made), 2)
        with vecenv.VecEnv(made, max_restarts=1) as envs:

            def step_for_ever():
                while True:
                    envs.step([0] * 4)

            for delay in np.random.default_rng(0).uniform(0.001, 0.01, 40):
                assert_same(play(envs, 2), expected)
                interrupted(step_for_ever, after=delay)

    def test_at_a_terminal_prints_one_traceback(self):
        with script("envs.step([999_000] * 2)", process_group=0) as (parent, family):
            os.killpg(parent.pid, signal.SIGINT)
            assert parent.communicate(timeout=30)[1].count("Traceback") == 1
            assert eventually(lambda: not any(map(alive, family)))


class script:
    """A parent with two workers that each have a child, about to run `last_line`."""

    def __init__(self, last_line, **options):
        source = f"""if True:
            import functools, os, time, vecenv
            from tests.envs import Closer, Sleeper, hang
            class Both(Closer, Sleeper):
                pass
            envs = vecenv.VecEnv([functools.partial(Both, os.devnull)] * 2, num_workers=2)
            envs.reset()
            print(*envs.worker_pids, *envs.get_attr("child"), flush=True)
            try:
                {last_line}
            except KeyboardInterrupt:
                envs.close(timeout=0.2)
                raise
        """
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.parent = subprocess.Popen([sys.executable, "-c", source], cwd=ROOT, **pipes, **options)

    def __enter__(self):
        family = [int(pid) for pid in self.parent.stdout.readline().split()]
        assert len(family) == 4
        time.sleep(0.2)
        return self.parent, family

    def __exit__(self, *exception):
        self.parent.kill()
        self.parent.communicate()


@pytest.mark.parametrize(
    ("last_line", "ending"),
    [
        ("pass", None),
        ("1 / 0", None),
        ("time.sleep(100)", signal.SIGTERM),
        ("envs.call('run', lambda env: hang())", signal.SIGKILL),
        ("time.sleep(100 if os.fork() else 7)", signal.SIGKILL),
    ],
)
def test_nothing_outlives_a_parent_that_never_closes(last_line, ending):
    with script(last_line, process_group=0) as (parent, family):
        if ending:
            parent.send_signal(ending)
        parent.wait(20)
        assert eventually(lambda: not any(map(alive, family)))
        if "fork" in last_line:
            os.killpg(parent.pid, signal.SIGKILL)


class TestClose:
    @pytest.mark.parametrize("how", ["block", "raise"])
    def test_every_other_env_is_closed_once(self, how, tmp_path):
        made = [
            functools.partial(Closer, tmp_path / str(i), how if i == 0 else None) for i in range(4)
        ]
        envs = vecenv.VecEnv(made, num_workers=2)
        family = envs.worker_pids + envs.get_attr("child")
        envs.close(timeout=2)
        envs.close()
        assert [(tmp_path / str(i)).read_text() for i in range(4)] == ["closed "] * 4
        assert envs.closed and eventually(lambda: not any(map(alive, family)))

    def test_with_large_replies_unread_and_a_dead_worker(self, tmp_path):
        envs = vecenv.VecEnv(factories(Closer, 2, note=tmp_path / "note"), num_workers=2)
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        envs.call_async("run", lambda env: bytes(1 << 21))
        with pytest.warns(UserWarning, match="pending call"):
            envs.close()
        assert (tmp_path / "note").read_text() == "closed "

    @pytest.mark.parametrize("options", [{}, {"context": "fork"}, {"num_workers": 0}])
    def test_frees_every_descriptor(self, options):
        gc.collect()
        before = psutil.Process().num_fds()
        with vecenv.VecEnv([Counter] * 2, **options) as envs:
            play(envs, 2)
        gc.collect()
        assert psutil.Process().num_fds() == before

    def test_happens_when_the_last_reference_goes(self):
        pids = vecenv.VecEnv([Counter] * 2).worker_pids
        assert not any(map(alive, pids))
