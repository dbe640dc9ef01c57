"""Kill, stop and segfault workers, their copies and Doom engines, and check that nothing shows.

    python -m tests.chaos [WORKLOAD ...] [--faults N] [--seed S]

Every result must equal that of the same calls without faults, and afterwards no process,
descriptor, shared memory or temporary folder may be left. Envs that only a frozen copy can heal
may be flagged instead, and then a new run begins. The seed fixes the calls and the faults; the
moments at which they land are left to the scheduler.
"""

import argparse
import contextlib
import faulthandler
import functools
import gc
import itertools
import logging
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import psutil

import vecenv
from tests import lasting
from tests.sampling.support import contents
from tests.support import alive, assert_same, eventually
from tests.trap import AWAITED, CALLS_TO_PASS, CAUGHT_PID, NOTHING, REPLAY, RESET, Trap
from vecenv._vector.make import make_factory
from vecenv.sampling import WorkerSampler


class Workload(NamedTuple):
    env: str | Callable
    num_envs: int = 4
    faults: int = 200
    worker_timeout: float = 0.5
    keywords: dict = {}  # noqa: RUF012
    method: str | None = None
    """One that changes the envs, to `call` now and then."""
    needs_copies: bool = False
    """Whether a rebuild may end in a flagged truncation."""


WORKLOADS = {
    "cartpole": Workload("CartPole-v1", 8),
    "halfcheetah": Workload(lasting.half_cheetah),
    "doom": Workload("doom/defend_the_center", 4, 50, 2.0, {"frame_skip": 4}),
    "atari": Workload(lasting.sb3_atari, worker_timeout=1.0),
    "standard_atari": Workload("atari/Breakout", worker_timeout=1.0),
    "normalised": Workload(lasting.normalised_cheetah),
    "dm_control": Workload(lasting.dm_cartpole),
    "curriculum": Workload(lasting.Curriculum),
    "called": Workload(lasting.Tunable, method="raise_stake"),
    "globals": Workload(lasting.Gambler, needs_copies=True),
    "walker": Workload(lasting.walker, needs_copies=True),
}
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGSEGV)
MOMENTS = ("any time", "reset", "replay", "two at once", "copy", "start-up", "with its copy")
PATIENCE_SECONDS = 60


class Saboteur(threading.Thread):
    """Signals the VecEnv's own workers and their children, one incident after another."""

    def __init__(self, envs, board, faults, seed):
        super().__init__(daemon=True)
        self.envs, self.board, self.faults = envs, board, faults
        self.random = random.Random(seed)
        self.calls_done = 0
        self.history = []
        self.tally = Counter()
        self.worker_pids_seen = set()
        self.dismissed = threading.Event()
        self.failure = None

    def run(self):
        try:
            start = self.random.randrange(len(MOMENTS))
            moments = itertools.cycle(MOMENTS[start:] + MOMENTS[:start])
            while len(self.history) < self.faults:
                self._incident(next(moments))
        except InterruptedError:
            pass
        except Exception as error:
            self.failure = error
            if isinstance(error, TimeoutError):
                faulthandler.dump_traceback()
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def _incident(self, moment):
        time.sleep(self.random.uniform(0, 0.05))
        workers = self._workers()
        first, second = self.random.sample(SIGNALS, 2)
        slot = self.random.randrange(len(workers))
        if moment == "reset":
            self._arm(RESET)
            victims = self._hit(self._caught(), first, moment)
        elif moment == "two at once":
            victims = self._hit(workers[slot], first, moment)
            victims += self._hit(workers[slot - 1], self.random.choice(SIGNALS), moment)
        elif moment == "replay":
            # Another signal the second time: the same fault at the same step counts as recurring.
            self._arm(REPLAY)
            victims = self._hit(workers[slot], first, "any time", engines=False)
            victims += self._hit(self._caught(), second, moment)
        elif moment == "start-up":
            victims = self._hit(workers[slot], first, "any time", engines=False)
            self._wait("a new worker", lambda: self._workers()[slot] != workers[slot])
            time.sleep(self.random.uniform(0, 0.2))
            victims += self._hit(self._workers()[slot], second, moment, engines=False)
        elif moment == "copy":
            victims = self._kill_copies(workers[slot], moment)
        elif moment == "with its copy":
            victims = self._kill_copies(workers[slot], moment)
            victims += self._hit(workers[slot], first, moment)
        else:
            victims = self._hit(workers[slot], first, moment)
        self._wait(f"the end of {victims}", lambda: not any(map(alive, victims)))
        healed_at = self.calls_done + 5
        self._wait("five more calls", lambda: self.calls_done >= healed_at)

    def _hit(self, worker_pid, number, moment, engines=True):
        assert worker_pid in self._workers(), f"{worker_pid} is missing from worker_pids"
        victim, kind = psutil.Process(worker_pid), "worker"
        children = []
        for child in victim.children():
            with contextlib.suppress(psutil.NoSuchProcess):  # A frozen copy may be replaced now.
                if child.name() == "vizdoom":
                    children.append(child)
        if engines and children and self.random.random() < 0.6:
            victim, kind = self.random.choice(children), "engine"
        victim.send_signal(number)
        self._note(number, kind, victim.pid, moment)
        return [victim.pid]

    def _kill_copies(self, worker_pid, moment):
        """The latest is the worker's child. During a takeover, the woken one is its parent."""
        worker, killed = psutil.Process(worker_pid), []
        for process in filter(None, [*worker.children(), worker.parent()]):
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                in_group = os.getpgid(process.pid) == os.getpgid(worker_pid)
                if in_group and process.name() != "vizdoom" and alive(process.pid):
                    process.kill()
                    killed.append(process.pid)
        if killed:
            self._note(signal.SIGKILL, "frozen copy", killed, moment)
        return killed

    def _note(self, number, kind, victim, moment):
        self.tally.update([number.name, kind, moment])
        self.history.append(f"call {self.calls_done}: {number.name} to {kind} {victim} ({moment})")

    def _arm(self, awaited):
        self.board[CAUGHT_PID] = 0
        self.board[CALLS_TO_PASS] = self.random.randrange(4) if awaited == REPLAY else 0
        self.board[AWAITED] = awaited

    def _caught(self):
        self._wait("a trap", lambda: self.board[CAUGHT_PID])
        return int(self.board[CAUGHT_PID])

    def _workers(self):
        pids = list(self.envs.worker_pids)
        self.worker_pids_seen.update(pids)
        return pids

    def _wait(self, what, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.dismissed.wait(0.002):
                raise InterruptedError
            if time.monotonic() > deadline:
                raise TimeoutError(f"Hang: waited {PATIENCE_SECONDS} s for {what}")
            self._workers()


class Dice:
    """A recurrent policy whose actions depend on its draws, its state and its weights."""

    def __init__(self, space):
        self.space, self.weight = space, 0.0

    def set_weights(self, weight):
        self.weight = weight

    def initial_state(self, rows):
        return np.zeros(rows)

    def __call__(self, observations, state):
        state = (state + self.weight + np.random.random(len(state))) % 1
        if isinstance(self.space, gymnasium.spaces.Discrete):
            return (state * self.space.n).astype(int), state
        return np.outer(state, self.space.high), state


def calls(envs, seed, method):
    """Make an endless seeded series of calls, and yield the name and result of each."""
    rng = np.random.default_rng(seed)
    envs.action_space.seed(seed)
    observations, infos = envs.reset(seed=seed)
    yield "first reset", (observations, infos)
    sampler = WorkerSampler(envs, Dice(envs.single_action_space), seed=seed)
    sampler.resume(observations)
    while True:
        draw = rng.random()
        if draw < 0.002:
            yield "seeded reset", envs.reset(seed=int(rng.integers(1 << 30)))
        elif draw < 0.005:
            yield "reset", envs.reset()
        elif draw < 0.015:
            mask = np.arange(envs.num_envs) == rng.integers(envs.num_envs)
            yield "masked reset", envs.reset(options={"reset_mask": mask})
        elif draw < 0.02 and method:
            yield "call", envs.call(method, draw)
        elif draw < 0.1:
            sampler.set_weights(draw)
            yield "rollout", contents(sampler.steps(int(rng.integers(1, 12))))
        elif draw < 0.25:
            yield "send and recv", step_first_ready(envs, envs.action_space.sample())
        else:
            yield "step", envs.step(envs.action_space.sample())


def step_first_ready(envs, actions):
    envs.send(actions)
    halves = [envs.recv(envs.num_envs // 2), envs.recv()]
    order = np.argsort(np.concatenate([half[5] for half in halves]))

    def joined(*parts):
        if isinstance(parts[0], dict):
            return {key: joined(*(part[key] for part in parts)) for key in parts[0]}
        return np.concatenate(parts)[order]

    columns = [joined(*(half[i] for half in halves)) for i in range(4)]
    return (*columns, any("restarted" in half[4] for half in halves))


class Verdicts(logging.Handler):
    """Counts what the warnings say of each restart."""

    def __init__(self):
        super().__init__()
        self.tally = Counter()
        self.flagged = None

    def emit(self, record):
        message = record.getMessage()
        self.tally["healed from a copy"] += "is back from its frozen copy" in message
        self.tally["rebuilt"] += "was rebuilt" in message
        if "not exact" in message:
            self.flagged = message


def episode_summary(envs):
    stats = envs.log()
    return stats.episodes, round(stats.mean_return, 6) if stats.episodes else None


def shared_memory():
    """What is in /dev/shm, less the files of Doom games that other programs are playing."""
    doom_files = ("ViZDoomSM", "ViZDoomMQCtr", "ViZDoomMQDoom")
    in_use = {
        prefix + word
        for process in psutil.process_iter(["name"])
        if process.info["name"] == "vizdoom"
        for word in command_line(process)
        for prefix in doom_files
    }
    maps = Path("/proc/self/maps").read_text().splitlines()
    mapped = {line for line in maps if "memfd:" in line or "/dev/shm" in line}
    return (set(os.listdir("/dev/shm")) - in_use) | mapped


def command_line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def descriptors():
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            found.add(f"{link.name} -> {link.readlink()}")
    return found


def processes(groups):
    """Our descendants, and orphans too: they stay in the process group of their worker."""
    found = {child.pid for child in psutil.Process().children(recursive=True)}
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getpgid(pid) in groups and alive(pid):
                found.add(pid)
    return found


@contextlib.contextmanager
def nothing_left(groups):
    probes = {
        "processes": functools.partial(processes, groups),
        "descriptors": descriptors,
        "shared memory": shared_memory,
        "temporary files": lambda: set(os.listdir(tempfile.gettempdir())),
        "files in the working folder": lambda: set(os.listdir()),
    }
    before = {name: probe() for name, probe in probes.items()}
    yield
    gc.collect()

    def left():
        return {name: new for name, probe in probes.items() if (new := probe() - before[name])}

    assert eventually(lambda: not left()), f"Left behind: {left()}"


class Ordeal(NamedTuple):
    results: list
    episodes: tuple | None
    """None if the run ended at a flagged truncation."""
    history: list
    tally: Counter


def suffer(make, workload, board, faults, seed, groups):
    """Play until the saboteur is done, or an env is flagged."""
    results, verdicts = [], Verdicts()
    with make(max_restarts=10 * faults, worker_timeout=workload.worker_timeout) as envs:
        saboteur = Saboteur(envs, board, faults, seed)
        logging.getLogger("vecenv").addHandler(verdicts)
        try:
            saboteur.start()
            for name, result in calls(envs, seed, workload.method):
                if verdicts.flagged:
                    assert workload.needs_copies, verdicts.flagged
                    if name == "step" and "restarted" not in result[4]:
                        results.append(result)  # The worker had answered, so this must be exact.
                        infos = envs.step(envs.action_space.sample())[4]
                        assert "restarted" in infos, "The info has no flag"
                    break
                results.append(result)
                saboteur.calls_done += 1
                if not saboteur.is_alive():
                    break
        except BaseException as error:
            error.add_note("\n".join(["The last faults:", *saboteur.history[-4:]]))
            if saboteur.failure is None:
                raise
            raise AssertionError(f"The saboteur says: {saboteur.failure!r}") from error
        finally:
            saboteur.dismissed.set()
            saboteur.join()
            logging.getLogger("vecenv").removeHandler(verdicts)
            board[AWAITED] = NOTHING
            groups |= saboteur.worker_pids_seen
        if saboteur.failure:
            raise saboteur.failure
        # One restart may answer two faults, and a Doom env replaces a dead engine at a reset.
        assert 2 * envs.restart_count >= saboteur.tally["worker"], "Some faults went unnoticed"
        tally = saboteur.tally + verdicts.tally
        tally.update(calls=len(results), flagged=bool(verdicts.flagged))
        episodes = None if verdicts.flagged else episode_summary(envs)
        return Ordeal(results, episodes, saboteur.history, tally)


def compare(ordeal, envs, seed, method):
    pairs = zip(ordeal.results, calls(envs, seed, method), strict=False)
    for number, (result, (name, expected)) in enumerate(pairs):
        try:
            assert_same(result, expected, f"call {number} ({name})")
        except AssertionError as error:
            earlier = [line for line in ordeal.history if call_of(line) <= number]
            error.add_note("\n".join([f"Got {result!r:.300} after:", *earlier[-4:]]))
            raise
    if ordeal.episodes:
        assert_same(ordeal.episodes, episode_summary(envs), "episodes logged")


def check(workload, faults, seed, mode, board_path):
    board = np.memmap(board_path, np.int64, "w+", shape=3)
    plain = make_factory(workload.env, **workload.keywords)
    trap = functools.partial(Trap, board_path=board_path)
    trapped = make_factory(workload.env, wrappers=[trap], **workload.keywords)
    # As many workers in both runs, since each has its own generators for the policy.
    make = functools.partial(vecenv.VecEnv, num_workers=2, autoreset_mode=mode)
    # Half of the envs stay unwrapped, to keep the engine's hooks into them under test.
    make_victims = functools.partial(make, [trapped, plain] * (workload.num_envs // 2))
    done, tally, groups = 0, Counter(), set()
    while done < faults:
        with nothing_left(groups):
            own_seed = 1000 * seed + done
            ordeal = suffer(make_victims, workload, board, faults - done, own_seed, groups)
            with make([plain] * workload.num_envs) as envs:
                compare(ordeal, envs, own_seed, workload.method)
            done, tally = done + len(ordeal.history), tally + ordeal.tally
            del ordeal, envs  # Arrays may keep shared memory mapped.
    return f"{done} faults; " + ", ".join(f"{name} {n}" for name, n in sorted(tally.items()))


def call_of(fault):
    return int(fault.split()[1].rstrip(":"))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--faults", type=int, help="per workload; default: 200, and 50 on Doom")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mode", choices=["NextStep", "SameStep"], help="default: half in each")
    parser.add_argument("--verbose", action="store_true", help="show the engine's warnings")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {sorted(unknown)}; choose from {list(WORKLOADS)}")
    if arguments.verbose:
        logging.getLogger("vecenv").addHandler(logging.StreamHandler())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    modes = [arguments.mode] if arguments.mode else ["NextStep", "SameStep"]
    failures = 0
    with tempfile.TemporaryDirectory(prefix="vecenv-chaos-") as scratch:
        # Private folders, so that whatever appears in them is ours.
        tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp(dir=scratch)
        # Doom lists sound devices. PulseAudio then keeps one folder per user, by default in TMPDIR.
        os.environ["PULSE_RUNTIME_PATH"] = tempfile.mkdtemp(dir=scratch)
        with contextlib.chdir(tempfile.mkdtemp(dir=scratch)):
            for name in arguments.workloads or WORKLOADS:
                workload = WORKLOADS[name]
                faults = -(-(arguments.faults or workload.faults) // len(modes))
                for seed, mode in enumerate(modes, arguments.seed):
                    began = time.monotonic()
                    try:
                        report = "ok: " + check(workload, faults, seed, mode, f"{scratch}/board")
                    except Exception:
                        failures += 1
                        report = f"FAILED\n{traceback.format_exc()}"
                    print(f"{name}, {mode}, {time.monotonic() - began:.0f} s, {report}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
