"""Frozen copies: when a worker has one, what a takeover repeats, and how they end."""

import contextlib
import fcntl
import functools
import gc
import mmap
import multiprocessing
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest

import vecenv
from tests.envs import Counter, Faulty, play
from tests.interruptions import kill
from tests.lasting import Curriculum, Gambler, Hidden, Short, Threaded
from tests.sampling.support import contents
from tests.support import ROOT, alive, assert_same, eventually, run_script
from vecenv._core import processes
from vecenv._engine.transport import forks
from vecenv._recovery import frozen_copies
from vecenv.sampling import WorkerSampler

FROM_COPY = "is back from its frozen copy. The result is exact"


def make(factory, num_envs=1, **keywords):
    defaults = {"num_workers": 1, "context": "fork", "max_restarts": 5}
    return vecenv.VecEnv([factory] * num_envs, **defaults | keywords)


def unharmed(factory, steps, num_envs=1):
    with make(factory, num_envs, max_restarts=0) as envs:
        return play(envs, steps) + play(envs, steps, reset=False)


def copies_of(envs):
    return psutil.Process(envs.worker_pids[0]).children()


@pytest.fixture
def at_every_call(monkeypatch):
    monkeypatch.setattr(frozen_copies, "SHORTEST_INTERVAL", 0)
    monkeypatch.setattr(frozen_copies, "_INTERVAL_PER_FORK", 0)


@pytest.fixture
def only_after_resets(monkeypatch):
    monkeypatch.setattr(frozen_copies, "SHORTEST_INTERVAL", 1000)


def test_no_restarts_no_copies():
    with make(Short, max_restarts=0, journal=True) as envs:
        play(envs, 3)
        assert not copies_of(envs)


def test_one_copy_at_a_time_asleep_and_gone_with_the_envs(at_every_call):
    with make(Short) as envs:
        play(envs, 20)
        (copy,) = copies_of(envs)
        assert eventually(lambda: copy.status() == psutil.STATUS_SLEEPING)
        switches = copy.num_ctx_switches()
        time.sleep(0.2)
        assert copy.num_ctx_switches() == switches
        kill(envs, 0)
        play(envs, 20, reset=False)
        family = psutil.Process(envs.worker_pids[0]), copy, *copies_of(envs)
    assert not any(alive(process.pid) for process in family)


class Complaining(Short):
    shown = 0

    def __init__(self):
        super().__init__()
        warnings.simplefilter("default")
        warnings.showwarning = self.count

    def count(self, *_):
        self.shown += 1

    def step(self, action):
        warnings.warn("Once is enough.", stacklevel=1)
        return super().step(action)


def test_a_copy_does_not_make_python_forget_the_warnings_it_has_shown(at_every_call):
    with make(Complaining) as envs:
        play(envs, 5)
        assert list(envs.get_attr("shown")) == [1]


def test_copies_die_with_a_killed_parent():
    source = """if True:
        import os, time, vecenv
        envs = vecenv.make("CartPole-v1", 2, num_workers=2, max_restarts=3)
        envs.reset()
        groups = envs.worker_pids
        os.kill(groups[0], 9)
        envs.step([0, 0])
        envs.step([0, 0])
        print(*groups, flush=True)
        time.sleep(60)
    """
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as parent:
        groups = {int(word) for word in parent.stdout.readline().split()}
        pids = [pid for pid in psutil.pids() if processes.group_of(pid) in groups]
        parent.kill()
    assert len(pids) >= 4  # Two workers and their copies.
    assert eventually(lambda: not any(map(alive, pids)))


@pytest.mark.parametrize("context", [None, "spawn", "forkserver"])
def test_under_every_context_and_with_blas(context, caplog):
    class Algebra(Hidden):
        def pay(self, action):
            return (np.ones((200, 200)) @ np.ones((200, 200))).max()

    with make(Algebra, context=context) as envs:
        play(envs, 20)
        envs.reset()
        kill(envs, 0)
        results = play(envs, 20, reset=False)
    assert max(result[1].max() for result in results) == 200
    assert FROM_COPY in caplog.text


class Diary(Counter):
    def __init__(self, path):
        super().__init__(length=1000)
        self.path = path

    def step(self, action):
        with open(self.path, "a") as file:
            file.write(f"{self.steps_taken}\n")
        return super().step(action)


def test_only_the_steps_since_the_copy_are_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(frozen_copies, "SHORTEST_INTERVAL", 0.3)
    monkeypatch.setattr(frozen_copies, "_INTERVAL_PER_FORK", 0)
    with make(functools.partial(Diary, tmp_path / "diary")) as envs:
        play(envs, 300)
        time.sleep(0.3)
        monkeypatch.setattr(frozen_copies, "SHORTEST_INTERVAL", 1000)
        play(envs, 3, reset=False)
        kill(envs, 0)
        envs.step([0])
    assert (tmp_path / "diary").read_text().split()[299:] == [
        str(step) for step in (299, 300, 301, 302, 300, 301, 302, 303)
    ]


class Clerk(Short):
    """Reads one file through two duplicates and apart from them, and writes two others."""

    def __init__(self):
        first = os.open("data", os.O_RDONLY)
        self.readers = first, os.dup(first), os.open("data", os.O_RDONLY | os.O_NONBLOCK)
        self.readers += (os.open("data", os.O_RDONLY),)
        self.mapped = mmap.mmap(first, 0, prot=mmap.PROT_READ)
        os.set_inheritable(first, True)
        os.read(first, 3)
        self.placed = os.open("placed", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self.appended = os.open("appended", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)

    def pay(self, action):
        paid = sum(os.read(reader, 1)[0] for reader in self.readers)
        for writer in (self.placed, self.appended):
            os.write(writer, bytes([paid]))
        return paid

    def modes(self):
        descriptors = *self.readers, self.placed, self.appended
        return [(forks.flags_of(fd), os.get_inheritable(fd)) for fd in descriptors]


@pytest.fixture
def data():
    Path("data").write_bytes(bytes(range(100)))


def test_open_files_go_on_from_the_right_place(data, only_after_resets, caplog):
    expected, written = unharmed(Clerk, 30), Path("placed").read_bytes()
    with make(Clerk) as envs:
        results, modes = play(envs, 30), envs.call("modes")
        so_far = Path("appended").read_bytes()
        kill(envs, 0)
        assert_same(results + play(envs, 30, reset=False), expected)
        assert envs.call("modes") == modes
    assert FROM_COPY in caplog.text
    assert Path("placed").read_bytes() == written
    assert Path("appended").read_bytes() == so_far + written


@pytest.mark.parametrize(
    "change",
    [
        lambda: os.remove("appended"),
        lambda: os.replace(shutil.copy("placed", "new"), "placed"),
        lambda: Path("data").write_bytes(bytes(101)),
    ],
    ids=["removed", "replaced", "rewritten"],
)
def test_a_copy_whose_file_has_changed_is_not_used(change, data, only_after_resets, caplog):
    with make(Clerk) as envs:
        play(envs, 3)
        change()
        kill(envs, 0)
        play(envs, 3, reset=False)
    assert "was rebuilt" in caplog.text and "one of its files has changed" in caplog.text


@pytest.mark.parametrize("mapped", [False, True])
def test_a_copy_holds_no_lock_that_is_taken_after_the_fork(
    mapped, data, monkeypatch, at_every_call
):
    class Locking(Short):
        def __init__(self):
            self.open()

        def open(self):
            self.file = os.open("data", os.O_RDONLY)
            self.memory = mapped and mmap.mmap(self.file, 0, prot=mmap.PROT_READ)

        def step(self, action):
            for _ in range(2):
                fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.close(self.file)
                self.memory = None
                self.open()
            return super().step(action)

    let_go = forks.OpenFile.let_go
    monkeypatch.setattr(forks.OpenFile, "let_go", lambda file: time.sleep(0.02) or let_go(file))
    with make(Locking) as envs:
        play(envs, 5)
        assert copies_of(envs) and envs.restart_count == 0


def test_a_copy_runs_no_finalizer(monkeypatch, only_after_resets):
    class Litter:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            Path("finalized").touch()

    def sleep_among_garbage(*arguments):
        Litter()
        _ = [[] for _ in range(10 * gc.get_threshold()[0])]
        Path("asleep").touch()
        sleep(*arguments)

    sleep = forks.Freezer._sleep
    monkeypatch.setattr(forks.Freezer, "_sleep", sleep_among_garbage)
    with make(Short) as envs:
        play(envs, 2)
        assert eventually(Path("asleep").exists) and not Path("finalized").exists()


class Owner(Curriculum):
    _not_state = ("resource",)

    def __init__(self, acquire):
        super().__init__()
        self.resource = acquire()


def owning(acquire):
    return lambda: Owner(acquire)


def holding(flags, act=lambda descriptor: None):
    return owning(lambda: act(os.open("data", flags)))


def map_and_close(descriptor):
    earlier = processes.own_descriptors().keys() - {descriptor}
    memory = mmap.mmap(descriptor, 0)
    for duplicate in processes.own_descriptors().keys() - earlier:
        os.dup2(os.open(os.devnull, os.O_RDONLY), duplicate)
    return memory


READ_LOCK = struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, 0, 0, 0)
LOCKS = {
    "flock": lambda fd: fcntl.flock(fd, fcntl.LOCK_SH),
    "POSIX lock": lambda fd: fcntl.lockf(fd, fcntl.LOCK_SH),
    "OFD lock": lambda fd: fcntl.fcntl(fd, fcntl.F_OFD_SETLK, READ_LOCK),
    "lease": lambda fd: fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK),
}
OBSTACLES = {
    "thread": (lambda: Threaded(Curriculum()), "it runs threads"),
    "child": (owning(lambda: subprocess.Popen(["sleep", "100"])), "it has child processes"),
    "SIGCHLD": (owning(lambda: signal.signal(signal.SIGCHLD, print)), "it has a handler for"),
    "timer": (owning(lambda: signal.alarm(1000)), "it has a timer running"),
    "socket": (owning(socket.socketpair), "it has socket:"),
    "epoll": (owning(select.epoll), "it has anon_inode:[eventpoll] open"),
    "/proc": (owning(lambda: os.open("/proc/uptime", os.O_RDONLY)), "it has /proc/uptime open"),
    "listing": (owning(os.scandir), "it has the folder {cwd} open"),
    "read and write": (holding(os.O_RDWR), "it has {cwd}/data open for both reading and writing"),
    "temporary": (owning(lambda: tempfile.TemporaryFile("wb", dir=".")), "it has {cwd}/"),  # noqa: SIM115
    "deleted": (
        owning(lambda: (os.open(shutil.copy("data", "gone"), os.O_RDONLY), os.remove("gone"))),
        "it has {cwd}/gone (deleted) open, which cannot be opened again",
    ),
    "anonymous": (owning(lambda: mmap.mmap(-1, 1)), "it has a shared mapping of anonymous memory"),
    "mapped": (holding(os.O_RDWR, map_and_close), "it has a shared mapping of {cwd}/data"),
    "semaphore": (owning(multiprocessing.Lock), "it has a shared mapping of /dev/shm/sem."),
} | {name: (holding(os.O_RDONLY, f), "it holds a lock on {cwd}/data") for name, f in LOCKS.items()}


def assert_rebuilt(factory, why, caplog):
    with make(factory) as envs:
        results = play(envs, 30)
        assert not [child for child in copies_of(envs) if child.name() != "sleep"]
        kill(envs, 0)
        assert_same(results + play(envs, 30, reset=False), unharmed(Curriculum, 30))
    (warning,) = caplog.messages
    assert f"was rebuilt and replayed, as {why.format(cwd=os.getcwd())}" in warning
    assert "result is exact" in warning


@pytest.mark.parametrize("kind", OBSTACLES)
def test_what_a_fork_would_not_hold_is_rebuilt(kind, data, caplog):
    assert_rebuilt(*OBSTACLES[kind], caplog)


@pytest.mark.parametrize("mode", ["rb", "wb"])
def test_a_position_shared_with_the_caller_means_a_rebuild(mode, data, caplog):
    with open("data", mode):
        assert_rebuilt(Curriculum, "it may share its position in {cwd}/data", caplog)


def test_a_forked_worker_knows_what_is_vecenvs_and_what_is_only_output():
    """In a new interpreter, where no fixture hides anything from the workers."""
    source = """
        import logging, os, sys, vecenv
        logging.basicConfig(stream=sys.stdout)
        log = open("log", "a")
        options = dict(num_workers=2, context="fork", max_restarts=9)
        with vecenv.make("CartPole-v1", 2, **options) as first:
            first.reset()
            os.kill(first.worker_pids[0], 9)
            first.step([0, 0])
            with vecenv.make("CartPole-v1", 2, **options) as second:
                second.reset()
                second.step([0, 0])
                os.kill(second.worker_pids[1], 9)
                second.step([0, 0])
    """
    printed = run_script(source)
    assert printed.count(FROM_COPY) == 2, printed


def group_members(group):
    return {pid for pid in psutil.pids() if processes.group_of(pid) == group and alive(pid)}


def test_one_copy_after_every_heal(only_after_resets, caplog):
    with make(Hidden) as envs:
        results, (group,) = play(envs, 12), envs.worker_pids
        for _ in range(4):
            kill(envs, 0)
            results += play(envs, 3, reset=False)
            (copy,) = copies_of(envs)
            assert group_members(group) == {copy.pid, *envs.worker_pids}
    with make(Hidden, max_restarts=0) as envs:
        expected = play(envs, 12)
        for _ in range(4):
            expected += play(envs, 3, reset=False)
    assert_same(results, expected)
    assert caplog.text.count(FROM_COPY) == 4


@pytest.mark.parametrize("linux_keeps_codes", [True, False])
def test_how_a_successor_ended_is_told_if_it_is_known(linux_keeps_codes, monkeypatch, caplog):
    if not linux_keeps_codes:
        monkeypatch.setattr(processes, "open_pidfd", lambda pid: None)
    elif tuple(map(int, os.uname().release.split(".")[:2])) < (6, 15):
        pytest.skip("This Linux forgets the exit code of a reaped process.")
    with make(Hidden) as envs:
        play(envs, 3)
        kill(envs, 0)
        play(envs, 3, reset=False)
        (successor,) = envs.worker_pids
        os.kill(successor, signal.SIGTERM)
        if not eventually(lambda: not psutil.pid_exists(successor)):
            pytest.skip("Nothing reaps orphans here.")
        play(envs, 3, reset=False)
    assert FROM_COPY in caplog.messages[1]
    assert (") was killed by SIGTERM" if linux_keeps_codes else ") ended") in caplog.messages[1]


def test_no_zombie_is_left_to_a_caller_that_is_pid_1():
    unshare = ["unshare", "-Urpf", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("No PID namespace can be made here.")
    source = """if True:
        import os, subprocess, psutil, vecenv
        from tests.interruptions import kill
        from tests.lasting import Short

        class Parent(Short):
            def __init__(self):
                self.child = subprocess.Popen(["sleep", "100"])

        stranger = subprocess.Popen(["sh", "-c", "exit 7"])
        others = lambda: set(psutil.pids()) - {1, stranger.pid}
        assert os.getpid() == 1
        for factory in (Short, Parent):
            with vecenv.VecEnv([factory], num_workers=1, context="fork", max_restarts=9) as envs:
                envs.reset()
                envs.step([0])
                for _ in range(3):
                    kill(envs, 0)
                    envs.step([0])
                    assert len(others()) == 2, others()  # The worker, and its copy or child.
            assert not others(), others()
        assert stranger.wait() == 7
    """
    result = subprocess.run([*unshare, sys.executable, "-c", source], cwd=ROOT, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize(("factory", "exact"), [(Curriculum, True), (Hidden, False)])
def test_a_killed_copy_ends_in_a_rebuild(factory, exact, only_after_resets, caplog):
    with make(factory) as envs:
        results = play(envs, 10)
        copies_of(envs)[0].kill()
        kill(envs, 0)
        results += play(envs, 10, reset=False)
    assert "as its frozen copy is lost" in caplog.text
    assert ("result is exact" in caplog.text) == exact
    if exact:
        assert_same(results, unharmed(factory, 10))
    else:
        assert "changes in Hidden.count are not stored" in caplog.text


def test_a_killed_copy_is_replaced(at_every_call, caplog):
    with make(Hidden) as envs:
        results = play(envs, 12)
        copies_of(envs)[0].kill()
        envs.get_attr("t")
        kill(envs, 0)
        assert_same(results + play(envs, 12, reset=False), unharmed(Hidden, 12))
    assert FROM_COPY in caplog.text


def test_a_leak_that_the_copy_holds_too_ends_in_a_rebuild(at_every_call, caplog):
    leaked = []

    class Leaky(Curriculum):
        def step(self, action):
            leaked.append(action)
            if len(leaked) > 45:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    def leaky():
        env = Leaky()
        env._restore_point_every_episode = True  # Or the replay of earlier ones would leak as much.
        return env

    with make(leaky, max_restarts=1) as envs:
        assert_same(play(envs, 30) + play(envs, 30, reset=False), unharmed(Curriculum, 30))
        assert envs.restart_count == 1
    assert "as the fault came again. The result is exact" in caplog.messages[-1]


def test_a_copy_from_before_memory_ran_out_is_not_used(
    tmp_path, monkeypatch, only_after_resets, caplog
):
    monkeypatch.setattr(processes, "out_of_memory_kills", (tmp_path / "killed").exists)
    with make(Curriculum) as envs:
        results = play(envs, 12)
        (tmp_path / "killed").touch()
        kill(envs, 0)
        assert_same(results + play(envs, 12, reset=False), unharmed(Curriculum, 12))
    assert "or memory ran out. The result is exact" in caplog.text


def once_if_told(order, method, after):
    """A method of the worker that kills it, the first time that it finds the file `order`."""

    def obey():
        with contextlib.suppress(FileNotFoundError):
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def sabotaged(*arguments):
        result = method(*arguments) if after else obey()
        if after and result:
            obey()
        return result if after else method(*arguments)

    return sabotaged


@pytest.mark.parametrize(
    ("name", "after"), [("_freeze", False), ("_freeze", True), ("discard_copy", False)]
)
def test_a_kill_during_the_fork(name, after, tmp_path, monkeypatch, at_every_call, caplog):
    method = once_if_told(tmp_path / "order", getattr(forks.Freezer, name), after)
    monkeypatch.setattr(forks.Freezer, name, method)
    with make(Hidden) as envs:
        results = play(envs, 12)
        (tmp_path / "order").touch()
        results += play(envs, 12, reset=False)
        assert envs.restart_count == 1
    assert_same(results, unharmed(Hidden, 12))
    assert FROM_COPY in caplog.text


def test_a_kill_during_the_takeover(tmp_path, monkeypatch, only_after_resets, caplog):
    method = once_if_told(tmp_path / "order", forks.Freezer._take_over, after=False)
    monkeypatch.setattr(forks.Freezer, "_take_over", method)
    with make(Hidden) as envs:
        results = play(envs, 12)
        (tmp_path / "order").touch()
        kill(envs, 0)
        results += play(envs, 12, reset=False)
    assert not (tmp_path / "order").exists()
    assert_same(results, unharmed(Hidden, 12))
    assert FROM_COPY in caplog.text


def test_a_copy_that_always_fails_gives_way_to_a_rebuild(monkeypatch, only_after_resets, caplog):
    monkeypatch.setattr(forks.Freezer, "_take_over", lambda *_: os._exit(7))
    with make(Curriculum, max_restarts=1) as envs:
        results = play(envs, 12)
        kill(envs, 0)
        assert_same(results + play(envs, 12, reset=False), unharmed(Curriculum, 12))
    assert "as its frozen copy failed too. The result is exact" in caplog.text


@pytest.mark.parametrize("how", ["raise", "hang", "segfault"])
def test_any_fault_heals_from_the_copy(how, tmp_path, caplog):
    def faulty():
        return Faulty(Hidden(), how, at=17, marker=tmp_path / "marker")

    with make(faulty, worker_timeout=0.7) as envs:
        assert_same(play(envs, 12) + play(envs, 12, reset=False), unharmed(Hidden, 12))
    assert FROM_COPY in caplog.text


def test_batches_in_the_callers_hands_stay_as_they_are(only_after_resets):
    class Wide(gymnasium.ObservationWrapper):
        observation_space = gymnasium.spaces.Box(0, 7, (100_000,))

        def observation(self, observation):
            return np.repeat(observation, 100_000)

    with make(lambda: Wide(Hidden())) as envs:
        held = [result[0] for result in play(envs, 6)]
        values = [batch.copy() for batch in held]
        kill(envs, 0)
        envs.step([0])
        assert_same(held, values)


def test_under_send_and_recv(only_after_resets, caplog):
    def run(killing):
        with make(Hidden, 3) as envs:
            envs.reset(seed=0)
            results = []
            for step in range(40):
                env_ids = [[0], [2, 1], [1], [0, 2]][step % 4]
                envs.send([step % 3] * len(env_ids), env_ids)
                if killing and step % 13 == 12:
                    kill(envs, 0)
                results.append(envs.recv())
            return results

    assert_same(run(killing=True), run(killing=False))
    assert caplog.text.count(FROM_COPY) >= 2


class Drifting:
    """A policy with weights, draws, and a memory that no sampler knows of."""

    weight = calls = 0

    def set_weights(self, weight):
        self.weight = weight

    def __call__(self, observations):
        self.calls += 1
        return (np.random.randint(3, size=len(observations)) + self.weight + self.calls // 4) % 3


@pytest.mark.parametrize("factory", [Hidden, Gambler])
def test_under_rollouts_in_the_workers(factory, only_after_resets, caplog):
    def run(killing):
        with make(factory, 2) as envs:
            sampler, results = WorkerSampler(envs, Drifting(), seed=0), []
            for number in range(8):
                sampler.set_weights(number // 2)
                if killing and number in (3, 6):
                    kill(envs, 0)
                results.append(contents(sampler.steps(9)))
            return results

    assert_same(run(killing=True), run(killing=False))
    assert caplog.text.count(FROM_COPY) == 2


def test_shared_global_generators_are_flagged_after_a_rebuild(caplog):
    with make(lambda: Threaded(Gambler()), 2) as envs:
        play(envs, 20)
        kill(envs, 0)
        assert envs.step([0, 0])[4]["restarted"].all()
    assert "not exact" in caplog.text and "Draw from self.np_random instead" in caplog.text
