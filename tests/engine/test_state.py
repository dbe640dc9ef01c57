"""Whatever arrives in the middle of a call, or goes wrong around it, no result is corrupted."""

import contextlib
import gc
import itertools
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from gymnasium.error import AlreadyPendingCallError

import vecenv
from tests.envs import Counter, Sleeper, cartpole, factories, play
from tests.matrix import cases
from tests.support import ROOT, alarm, alive, assert_same, eventually, run_script, signalled
from vecenv import VecEnv
from vecenv._core.archive import read_archive, write_archive
from vecenv.sampling import Sampler

pytestmark = pytest.mark.usefixtures("preloaded_workers")


@contextlib.contextmanager
def signalled_at_call(handler, matches):
    """Run a real signal handler just before the first C function that `matches`."""

    def watch(frame, event, function):
        if event == "c_call" and matches(function):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, handler)
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR1, earlier)


def logged_rows(folder):
    return [len(path.read_text().splitlines()) - 2 for path in sorted(folder.iterdir())]


# A call during a call

INTRUDERS = [
    lambda envs: envs.get_attr("pay"),
    lambda envs: envs.set_attr("pay", 5),
    lambda envs: envs.step([0, 0]),
    lambda envs: envs.send([0, 0]),
    lambda envs: envs.reset(),
    lambda envs: envs.render(),
    lambda envs: envs.profile(),
    lambda envs: envs.save_state("state"),
    lambda envs: envs.load_state("state"),
]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", ["thread", "handler"])
def test_a_call_during_a_step_is_refused_and_changes_nothing(source, workers):
    refusals = []

    def intrude(*_):
        for intruder in INTRUDERS:
            with pytest.raises(AlreadyPendingCallError, match="while step is running") as refusal:
                intruder(envs)
            refusals.append(refusal)

    with VecEnv(factories(Sleeper, 2, length=2), num_workers=workers, journal=True) as envs:
        envs.reset(seed=0)
        envs.step([0, 0])
        if source == "thread":
            (thread := threading.Timer(0.05, intrude)).start()
            terminated = envs.step([300, 300])[2]
            thread.join()
        else:
            with signalled(intrude):
                terminated = envs.step([300, 300])[2]
        assert len(refusals) == len(INTRUDERS)
        assert terminated.all() and envs.log().returns.tolist() == [2, 2]
        assert envs.get_attr("pay") == (1, 1)


def test_threads_that_race_for_the_envs_corrupt_nothing():
    def retried(call):
        while True:
            with contextlib.suppress(AlreadyPendingCallError):
                return call()
            time.sleep(0)

    def pester():
        while not done.wait(0.0001):
            answers.append(retried(lambda: envs.get_attr("length")))

    done, answers = threading.Event(), []
    with VecEnv(factories(Counter, 4), autoreset_mode="SameStep") as envs:
        envs.reset()
        (thread := threading.Thread(target=pester)).start()
        ended = [retried(lambda: envs.step([0] * 4))[2].all() for _ in range(3000)]
        done.set()
        thread.join()
    assert ended == [False, False, True] * 1000
    assert set(answers) == {(3, 3, 3, 3)}


@pytest.mark.fresh_workers
def test_close_in_a_signal_handler_waits_for_the_step():
    envs = VecEnv(factories(Sleeper, 2, length=1))
    envs.reset()
    pids = envs.worker_pids
    with signalled(lambda *_: envs.close()):
        assert envs.step([300, 300])[2].all()
    assert envs.closed and not any(map(alive, pids))


# Logs that cannot be written


@pytest.mark.parametrize("then", ["step", "save_state", "close"])
def test_a_failed_log_write_loses_nothing(tmp_path, then):
    logs, away = tmp_path / "logs", tmp_path / "away"
    with VecEnv(factories(Counter, 2)) as envs:
        expected = play(envs, 3) + play(envs, 4, reset=False)
    with VecEnv(factories(Counter, 2), log_dir=logs, journal=True) as envs:
        logs.rename(away)
        results = play(envs, 3)
        for refused in (envs.step, envs.send):
            with pytest.raises(OSError, match=r"Cannot write episode logs in .*Nothing is lost"):
                refused([0, 0])
        away.rename(logs)
        if then == "step":
            assert_same(results + play(envs, 4, reset=False), expected)
        elif then == "save_state":
            envs.save_state(tmp_path / "state")
        else:
            envs.close()
        assert logged_rows(logs) == ([2, 2] if then == "step" else [1, 1])


def test_a_row_that_is_cut_short_is_written_once(tmp_path):
    script = """
        import os, resource, signal, vecenv
        from tests.envs import Counter
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with vecenv.VecEnv([Counter], log_dir="logs") as envs:
            envs.reset()
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            size = os.path.getsize("logs/0.monitor.csv")
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 4, limits[1]))
            try:
                while True:
                    envs.step([0])
            except OSError as error:
                print(error)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            envs.step([0])
    """
    printed = run_script(script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    rows = (tmp_path / "logs/0.monitor.csv").read_text().splitlines()[2:]
    assert "File too large" in printed
    assert [row.split(",")[:2] for row in rows] == [["3.0", "3"]]


def test_close_says_so_if_rows_are_still_missing(tmp_path):
    envs = VecEnv([Counter], log_dir=tmp_path / "logs")
    pids = envs.worker_pids
    (tmp_path / "logs").rename(tmp_path / "away")
    play(envs, 3)
    with pytest.raises(OSError, match="Cannot write episode logs"):
        envs.close()
    assert not any(map(alive, pids))
    (tmp_path / "away").rename(tmp_path / "logs")
    envs.close()
    assert logged_rows(tmp_path / "logs") == [1]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_sampler_keeps_its_episodes_after_a_failed_log_write(tmp_path, overlap):
    logs, away = tmp_path / "logs", tmp_path / "away"
    with VecEnv([lambda n=n: Counter(n) for n in (3, 20)], log_dir=logs) as envs:
        sampler = Sampler(envs, lambda batch: np.zeros(len(batch), int), overlap=overlap)
        logs.rename(away)
        with pytest.raises(OSError, match="Cannot write episode logs"):
            sampler.steps(10)
        away.rename(logs)
        states = np.array(envs.get_attr("state"))
        rollout = sampler.steps(2)
        assert states[1, 0] == 1 and states[1, 1] >= 2
        assert_same(rollout.observations[0], states)
        assert rollout.valid[0].tolist() == [False, True]


# Interrupts


# Python drops an interrupt that lands in a weak reference's callback, and says so.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.fresh_workers
@cases("stride", sample=[11], rest=[1])
def test_close_can_be_finished_wherever_it_was_interrupted(stride):
    def interrupt(number, frame):
        raise KeyboardInterrupt

    gc.collect()
    descriptors, interruptions = psutil.Process().num_fds(), 0
    for position in itertools.count(step=stride):
        envs = VecEnv(factories(Counter, 2), num_workers=2)
        pids, calls = envs.worker_pids, itertools.count()
        try:
            with signalled_at_call(interrupt, lambda _: next(calls) == position):  # noqa: B023
                envs.close(terminate=True)
            if next(calls) <= position:
                break
        except KeyboardInterrupt:
            interruptions += 1
        envs.close()
        assert not any(map(psutil.pid_exists, pids)), position
        del envs
        gc.collect()
        assert psutil.Process().num_fds() == descriptors, position
    assert interruptions * stride > 20


@pytest.mark.parametrize("workers", [0, 2])
def test_an_interrupted_call_needs_no_reset(workers):
    with VecEnv(factories(Counter, 2), num_workers=workers) as envs:
        expected = play(envs, 2)
    with VecEnv(factories(Counter, 2), num_workers=workers) as envs:
        envs.reset(seed=0)
        with pytest.raises(TimeoutError, match="alarm"), signalled(alarm):
            envs.call("run", lambda env: time.sleep(0.3))
        assert_same(play(envs, 2, reset=False), expected[1:])
        assert envs.get_attr("length") == (3, 3)


def test_an_interrupted_profile_keeps_the_steps_in_flight():
    with VecEnv(factories(Sleeper, 2, length=1)) as envs:
        envs.reset(seed=0)
        envs.send([300, 300])
        with pytest.raises(TimeoutError, match="alarm"), signalled(alarm):
            envs.profile()
        assert envs.recv()[2].tolist() == [True, True]
        assert sum(worker.steps for worker in envs.profile().workers) >= 0.6


@pytest.mark.parametrize(
    ("call", "function"),
    [
        (lambda envs: envs.step([0]), "open"),
        (lambda envs: envs.save_state("state"), "fsync"),
        (lambda envs: envs.load_state("state"), "read"),
    ],
    ids=["log", "save_state", "load_state"],
)
def test_an_alarm_is_not_taken_for_a_disk_error(call, function):
    with VecEnv(factories(Counter, 1, length=1), log_dir="logs", journal=True) as envs:
        envs.reset(seed=0)
        envs.save_state("state")
        with (
            pytest.raises(TimeoutError, match=r"^alarm$"),
            signalled_at_call(alarm, lambda called: called.__name__ == function),
        ):
            call(envs)


def test_an_alarm_in_an_env_of_this_process_is_not_healed():
    with VecEnv([Sleeper], num_workers=0, max_restarts=1) as envs:
        envs.reset(seed=0)
        with pytest.raises(TimeoutError, match="alarm"), signalled(alarm):
            envs.step([300])
        assert envs.restart_count == 0


# Job control


def test_a_suspended_job_does_not_time_out():
    script = """
        import os, subprocess, time, vecenv
        from tests.envs import Counter

        class Busy(Counter):
            def step(self, action):
                end = time.process_time() + 0.3
                while time.process_time() < end:
                    pass
                return super().step(action)

        with vecenv.VecEnv([Busy], worker_timeout=1.5) as envs:
            envs.reset()
            pids = f"{os.getpid()} {envs.worker_pids[0]}"
            commands = f"sleep 0.1; kill -STOP {pids}; sleep 2; kill -CONT {pids}"
            with subprocess.Popen(["sh", "-c", commands]):
                began = time.monotonic()
                envs.step([0])
                print(time.monotonic() - began)
    """
    assert float(run_script(script, cwd=ROOT)) > 2


def test_a_worker_that_reads_the_terminal_is_reported():
    script = """
import fcntl, getpass, termios, vecenv
fcntl.ioctl(0, termios.TIOCSCTTY)
try:
    vecenv.VecEnv([getpass.getpass])
except vecenv.WorkerCrash as error:
    print(error, "Echo:", bool(termios.tcgetattr(0)[3] & termios.ECHO))
"""
    ours, theirs = pty.openpty()
    try:
        command = [sys.executable, "-c", script]
        subprocess.run(command, stdin=theirs, stdout=theirs, start_new_session=True, timeout=30)
        shown = os.read(ours, 1 << 16).decode() if select.select([ours], [], [], 5)[0] else ""
    finally:
        os.close(ours)
        os.close(theirs)
    assert "was stopped for reading the terminal while env 0 was being built" in shown
    assert "Echo: True" in shown


@pytest.mark.fresh_workers
def test_a_child_in_a_session_of_its_own_outlives_the_envs():
    def start_children(env):
        command = [shutil.which("sleep"), "100"]
        return [subprocess.Popen(command, start_new_session=own).pid for own in (False, True)]

    with VecEnv([Counter]) as envs:
        ((in_the_group, apart),) = envs.call("run", start_children)
    try:
        assert eventually(lambda: not alive(in_the_group)) and alive(apart)
    finally:
        os.kill(apart, signal.SIGKILL)


# Refused checkpoints


class Remembering(Counter):
    """No replay could bring its running episode back, as it counts all earlier ones."""

    def step(self, action):
        if action == 999:
            raise KeyError("on purpose")
        return super().step(action)


def malformed(episode):
    episode["events"] = [[np.zeros((2, 5))]]


def raising(episode):
    episode["events"] = [[np.array([999])]]


def differing(episode):
    episode["return"] += 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("spoil", "error"),
    [(malformed, ValueError), (raising, KeyError), (differing, vecenv.VecEnvError)],
)
def test_a_refused_checkpoint_leaves_the_running_episodes(spoil, error, workers):
    options = {"num_workers": workers, "journal": True}
    with VecEnv(factories(Remembering, 2), **options) as envs:
        envs.reset(seed=0)
        envs.step([1, 1])
        envs.save_state("state")
        expected = [envs.step([1, 1]) for _ in range(12)]
    content = read_archive("state", "checkpoint", 4)
    spoil(content["envs"][1]["episode"])
    write_archive("state", "checkpoint", 4, content)

    with VecEnv(factories(Remembering, 2), **options) as envs:
        envs.reset(seed=0)
        results = [envs.step([1, 1]) for _ in range(6)]
        with pytest.raises(error):
            envs.load_state("state")
        results += [envs.step([1, 1]) for _ in range(7)]
        assert_same(results[1:], expected)
        assert envs.get_attr("steps_taken") == (10, 10)


def test_a_refused_checkpoint_leaves_an_episode_that_has_not_moved():
    with VecEnv([cartpole], journal=True) as envs:
        play(envs, 3, seed=1)
        envs.save_state("state")
        expected = play(envs, 30)
    content = read_archive("state", "checkpoint", 4)
    differing(content["envs"][0]["episode"])
    write_archive("state", "checkpoint", 4, content)
    with VecEnv([cartpole], journal=True) as envs:
        envs.reset(seed=0)
        with pytest.raises(vecenv.VecEnvError, match="did not reproduce env 0"):
            envs.load_state("state")
        assert_same(play(envs, 30, reset=False), expected[1:])


# Options


class Grabbing(Counter):
    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed, options=options)
        options.setdefault("goals", []).append("taken")
        return result


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("task", [{}, {"goals": [7]}])
def test_an_env_cannot_edit_its_task(task, workers):
    given = {key: list(value) for key, value in task.items()}
    with VecEnv([Grabbing], num_workers=workers, autoreset_mode="SameStep") as envs:
        envs.reset_task(given)
        play(envs, 6, reset=False)
        envs.reset()
        assert envs.get_attr("options") == ([task] * 4,) and given == task
