"""`threads=`: a worker's envs side by side. A barrier shows that, where a clock would only hint."""

import asyncio
import ctypes
import multiprocessing
import os
import random
import sqlite3
import sys
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Counter, Random, Sleeper, cartpole, factories, play, with_fault
from tests.interruptions import kill
from tests.matrix import combinations
from tests.support import alarm, alive, assert_same, eventually, signalled
from vecenv import VecEnv, WorkerCrash, WorkerTimeout
from vecenv.multiagent import MultiAgentVecEnv
from vecenv.sampling import Sampler, WorkerSampler

pytestmark = pytest.mark.usefixtures("preloaded_workers")

BARRIER = threading.Barrier(3, timeout=10)
"""Of each worker."""
WAIT = 999
"""The action at which a `Gated` env waits."""


class Meeting(Counter):
    """It gets on only with two other envs of its worker."""

    def __init__(self, is_first=False):
        super().__init__(length=100)
        self.database = sqlite3.connect(":memory:")  # It refuses any other thread.
        if not is_first:
            BARRIER.wait()

    def meet(self):
        self.database.execute("select 1")
        return BARRIER.wait()

    def reset(self, **keywords):
        self.meet()
        return super().reset(**keywords)

    def step(self, action):
        self.meet()
        return super().step(action)

    def close(self):
        self.database.close()


class Gated(Counter):
    def __init__(self, gate):
        super().__init__(length=100)
        self.gate = gate

    def step(self, action):
        if action == WAIT:
            self.wait_at_the_gate()
        return super().step(action)

    def wait_at_the_gate(self):
        while not os.path.exists(self.gate):
            time.sleep(0.005)


def nested():
    space = spaces.Dict(text=spaces.Text(4), box=spaces.Box(0, 1, (2,)))
    return Random(space, space)


@combinations(
    factory=[cartpole, nested],
    mode=["NextStep", "SameStep"],
    options=[{"num_workers": 2}, {"num_workers": 0}, {"shared_memory": False, "frame_skip": 2}],
)
def test_results_are_those_without_threads(factory, mode, options):
    with (
        VecEnv([factory] * 7, autoreset_mode=mode, threads=3, **options) as envs,
        VecEnv([factory] * 7, autoreset_mode=mode, **options | {"num_workers": 0}) as plain,
    ):
        assert_same(play(envs, 60), play(plain, 60))
        assert_same(envs.log().returns, plain.log().returns)


@pytest.mark.parametrize("workers", [0, 1])
def test_all_that_an_env_does_overlaps_and_stays_on_its_thread(workers, caplog):
    made = [partial(Meeting, is_first=True), *[Meeting] * 3]
    with VecEnv(made, num_workers=workers, threads=4) as envs:
        some = np.array([True, False, True, True])
        envs.call_envs([1], "run", lambda env: setattr(env, "meet", lambda: None))
        envs.reset(seed=0)
        assert envs.step([0] * 4)[0][:, 1].tolist() == [1] * 4
        envs.send([0] * 3, np.flatnonzero(some))
        assert sorted(envs.recv()[-1]) == [0, 2, 3]
        assert sorted(envs.call_envs([0, 2, 3], "meet")) == [0, 1, 2]
    assert not caplog.records


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_env_holds_up_no_other(workers, tmp_path):
    with VecEnv([partial(Gated, tmp_path / "open")] * 5, num_workers=workers, threads=2) as envs:
        envs.reset(seed=0)
        envs.send([WAIT, 0, 0, 0, 0])
        for _ in range(3):
            observations, *_, env_ids = envs.recv(4)
            envs.send([0] * 4, env_ids)
        assert sorted(envs.recv(4)[-1]) == [1, 2, 3, 4] and observations[:, 1].tolist() == [3] * 4
        with pytest.raises(multiprocessing.TimeoutError):
            envs.recv(1, timeout=0.05)
        (tmp_path / "open").touch()
        assert envs.recv(1)[0].tolist() == [[1, 1]]


@combinations(
    options=[
        {"threads": 3, "num_workers": 1},
        {"threads": 8, "num_workers": 2, "max_concurrency": 3},
        {"threads": 8, "num_workers": 4, "max_concurrency": 3},
    ],
    way=["step", "send"],
)
def test_no_more_run_at_once_than_allowed(options, way):
    with VecEnv(factories(Sleeper, 8, length=100), **options) as envs:
        envs.reset(seed=0)
        if way == "send":
            envs.send([40] * 8)
        infos = envs.recv()[4] if way == "send" else envs.step([40] * 8)[4]
    began, ended = infos["began"], infos["ended"]
    assert 1 < max(np.sum((began <= moment) & (moment < ended)) for moment in began) <= 3


@combinations(where=["step", "reset", "build", "send"], workers=[1, 0])
def test_an_exception_names_its_env_and_reset_goes_on(where, workers, tmp_path):
    when = {"where": where.replace("send", "step"), "marker": tmp_path / "failed"}
    made = with_fault(Counter, 4, 2, "raise", **when)
    envs = None
    with pytest.raises(KeyError, match="on purpose") as caught:
        envs = VecEnv(made, num_workers=workers, threads=4)
        envs.reset(seed=0)
        if where == "send":
            envs.send([0] * 4)
            envs.recv()
        envs.step([0] * 4)
    assert any("env 2" in note for note in caught.value.__notes__)
    if envs:
        with envs:
            assert play(envs, 2)[-1][0][:, 1].tolist() == [2] * 4


@combinations(how=["segfault", "exit", "spin"], way=["step", "send"])
def test_a_crash_or_hang_names_its_env_among_those_that_wait(how, way):
    made = with_fault(Sleeper, 4, 2, how)
    with VecEnv(made, num_workers=1, threads=4, worker_timeout=0.6) as envs:
        envs.reset(seed=0)
        with pytest.raises((WorkerCrash, WorkerTimeout), match="env 2 was running") as caught:
            if way == "send":
                envs.send([300] * 4)
                envs.recv()
            envs.step([300] * 4)
        assert "misbehave" in str(caught.value)


def test_a_timeout_is_each_envs_own_and_shows_its_stack(tmp_path):
    made = [*factories(Sleeper, 5, length=1000), partial(Gated, tmp_path / "never")]
    with VecEnv(made, num_workers=1, threads=2, worker_timeout=0.5) as envs:
        envs.reset(seed=0)
        envs.step([250] * 6)  # Longer than the limit in all.
        envs.send([10] * 5 + [WAIT])
        with pytest.raises(WorkerTimeout, match="env 5 was running") as caught:
            while True:
                envs.send([10], envs.recv(1)[-1])
        assert "wait_at_the_gate" in str(caught.value)


@pytest.mark.parametrize("workers", [1, 0])
def test_an_interrupt_and_close_do_not_wait_for_the_envs(workers, tmp_path):
    gate = tmp_path / "open"
    envs = VecEnv([partial(Gated, gate)] * 3, num_workers=workers, threads=3)
    try:
        pids = envs.worker_pids
        envs.reset(seed=0)
        with signalled(alarm), pytest.raises(TimeoutError, match="alarm"):
            envs.step([WAIT, 0, WAIT])
        envs.close(timeout=2)
        assert envs.closed and eventually(lambda: not any(map(alive, pids)))
    finally:
        gate.touch()
        envs.close()


@pytest.mark.parametrize("workers", [1, 0])
def test_reset_after_an_interrupt_leaves_nothing_stale(workers):
    with VecEnv(factories(Sleeper, 3), num_workers=workers, threads=3) as envs:
        envs.reset(seed=0)
        with signalled(alarm), pytest.raises(TimeoutError):
            envs.step([200, 0, 200])
        first = envs.reset()[0]
        assert first[:, 1].tolist() == [0] * 3
        assert envs.step([0] * 3)[0][:, 1].tolist() == [1] * 3


class Replayed(Counter):
    def step(self, action):
        BARRIER.wait()
        return super().step(action)


def test_a_rebuild_replays_the_envs_side_by_side(caplog):
    made = factories(Replayed, 3, length=100)
    with VecEnv(made, num_workers=1, threads=3, max_restarts=1) as envs:
        play(envs, 4)
        kill(envs, 0)
        assert envs.step([0] * 3)[0].tolist() == [[1, 5]] * 3
    assert "is exact" in caplog.text and "threads" in caplog.text


@combinations(how=["segfault", "raise"], way=["step", "send"])
def test_healing_is_exact(how, way, tmp_path):
    def trajectories(envs):
        seen = [envs.reset(seed=0)[0]]
        for t in range(40):
            if way == "send":
                envs.send([t % 2] * 5)
                observations, *_, env_ids = envs.recv()
                seen.append(observations[np.argsort(env_ids)])
            else:
                seen.append(envs.step([t % 2] * 5)[0])
        return seen, sorted(envs.log().returns)

    made = with_fault(cartpole, 5, 1, how, at=30, marker=tmp_path / "failed")
    with (
        VecEnv(made, num_workers=2, threads=3, max_restarts=1) as envs,
        VecEnv([cartpole] * 5, num_workers=0) as plain,
    ):
        assert_same(trajectories(envs), trajectories(plain))
    assert (tmp_path / "failed").exists()


def test_checkpoints_and_snapshots_move_between_threads_and_none(tmp_path):
    make = partial(vecenv.make, "LunarLander-v3", 4, journal=True, num_workers=1)
    with make(threads=2) as envs, make() as plain:
        play(envs, 20)
        envs.save_state(tmp_path / "envs")
        plain.load_state(tmp_path / "envs")
        assert_same(play(envs, 20, reset=False), play(plain, 20, reset=False))
        envs.reset(seed=1)
        envs.restore(plain.snapshot())
        assert_same(play(envs, 20, reset=False), play(plain, 20, reset=False))


@combinations(kind=[WorkerSampler, Sampler], mode=["SameStep", "NextStep"])
def test_samplers(kind, mode):
    def rollout(**options):
        with VecEnv([cartpole] * 5, autoreset_mode=mode, num_workers=2, **options) as envs:
            sampler = kind(envs, lambda seen: (seen[:, 1] > 0).astype(int), seed=0)
            sampler.steps(30)
            steps = sampler.steps(30)
            return steps.next_observations, steps.terminated, steps.valid, envs.log().returns

    assert_same(rollout(threads=2, max_restarts=1), rollout())


def test_sb3_several_agents_and_doom():
    from mpe2 import simple_spread_v4

    from vecenv.sb3 import SB3VecEnv

    def sb3(**options):
        with SB3VecEnv([cartpole] * 3, num_workers=1, **options) as envs:
            envs.seed(0)
            return envs.reset(), [envs.step(np.zeros(3, int))[:3] for _ in range(20)]

    def agents(**options):
        with MultiAgentVecEnv([simple_spread_v4.parallel_env] * 3, **options) as envs:
            return play(envs.joint, 30)

    def doom(**options):
        with vecenv.make("doom/basic", 3, num_workers=1, frame_skip=4, **options) as envs:
            return play(envs, 20)

    for results in (sb3, agents, doom):
        assert_same(results(threads=3), results())


class Busy(Counter):
    def step(self, action):
        until = time.thread_time() + action / 1000
        while time.thread_time() < until:
            ctypes.PyDLL(None).getpid()
        return super().step(action)


@pytest.mark.parametrize(("kind", "waits"), [(Sleeper, True), (Busy, False)])
def test_profile_tells_waiting_from_computing(kind, waits):
    with VecEnv(factories(kind, 4, length=100), num_workers=1) as envs:
        envs.reset(seed=0)
        for _ in range(4):
            envs.step([20] * 4)
        profile = envs.profile()
    assert (profile.blocked_share > 0.5) == ("threads=4" in str(profile)) == waits


@pytest.mark.parametrize("threads", [0, -1, 2.5, "many", None])
def test_a_bad_count_is_refused(threads):
    with pytest.raises((TypeError, ValueError), match="threads"):
        VecEnv([Counter], threads=threads)


def test_a_restore_after_a_failure_reports_no_earlier_end(tmp_path):
    made = with_fault(partial(Counter, length=2), 2, 1, "raise", at=2, marker=tmp_path / "failed")
    with VecEnv(made, num_workers=1, threads=2, journal=True) as envs:
        envs.reset(seed=0)
        snapshots = envs.snapshot()
        with pytest.raises(KeyError):
            play(envs, 2, reset=False)
        envs.restore(snapshots)
        assert not envs.step([0, 0])[2].any() and not len(envs.log().returns)


def test_a_crash_without_a_stack_that_comes_again_is_raised():
    class Quitting(Sleeper):
        def step(self, action):
            super().step(action)
            os._exit(4)

    with VecEnv([Sleeper, Quitting], num_workers=1, threads=2, max_restarts=50) as envs:
        envs.reset(seed=0)
        with pytest.raises(WorkerCrash, match="several of its envs") as caught:
            envs.step([900, 50])
    assert "happened again" in caught.value.__notes__[-1]


def test_numpys_error_settings_reach_the_threads():
    with np.errstate(all="raise"), VecEnv([Counter] * 2, threads=2) as envs:
        assert envs.call("run", lambda env: np.geterr()["divide"]) == ("raise",) * 2


def test_an_exception_that_takes_no_note_is_still_answered():
    class Frozen(Exception):
        def add_note(self, note):
            raise AttributeError("frozen")

    class Failing(Counter):
        def step(self, action):
            raise Frozen

    with VecEnv([Failing] * 2, threads=2) as envs, pytest.raises(AttributeError, match="frozen"):
        envs.reset()
        envs.send([0, 0])
        envs.recv()


@pytest.mark.parametrize("threads", [1, 2])
def test_envs_are_finalised_when_their_worker_ends(threads, tmp_path):
    class Mortal(Counter):
        def __del__(self, touch=(tmp_path / "finalised").touch):
            touch()

    with VecEnv([Mortal], threads=threads, context="spawn") as envs:
        envs.reset()
    assert (tmp_path / "finalised").exists()


@pytest.mark.parametrize("workers", [1, 0])
def test_each_env_has_an_event_loop_until_it_is_closed(workers, tmp_path):
    class Asking(Counter):
        def ask(self):
            self.loop = asyncio.get_event_loop()
            return self.loop.run_until_complete(asyncio.sleep(0, id(self.loop)))

        def close(self):
            (tmp_path / str(self.ask())).touch()

    with VecEnv([Asking] * 3, num_workers=workers, threads=3) as envs:
        process = psutil.Process(*envs.worker_pids)
        unused, loops = process.num_fds(), envs.call("ask")
        assert len(set(loops)) == 3 and envs.call("ask") == loops
        assert process.num_fds() == unused + 9
    assert {int(path.name) for path in tmp_path.iterdir()} == set(loops)
    assert workers or process.num_fds() <= unused


class Drawing(Counter):
    def __init__(self, draw, when):
        super().__init__()
        self.draw, self.when = draw, when
        self.draw_at("build")

    def draw_at(self, moment):
        if moment == self.when:
            eval(self.draw, {"np": np, "random": random, "torch": sys.modules.get("torch")})

    def reset(self, **keywords):
        self.draw_at("reset")
        return super().reset(**keywords)

    def step(self, action):
        self.draw_at("step")
        return super().step(action)


@pytest.mark.parametrize(
    ("draw", "when", "way"),
    [
        ("np.random.rand()", "step", "step"),
        ("np.random.rand()", "build", "step"),
        ("random.random()", "reset", "step"),
        ("random.random()", "step", "send"),
        ("torch.rand(1)", "step", "step"),
    ],
)
def test_draws_from_a_global_generator_are_named_once(draw, when, way, caplog):
    name = draw.rpartition(".")[0]
    if name == "torch":
        import torch  # noqa: F401
    made = [partial(Drawing, draw, when)] * 3
    with VecEnv(made, num_workers=int(name != "torch"), threads=3) as envs:
        envs.reset(seed=0)
        for _ in range(3):
            envs.step([0] * 3) if way == "step" else (envs.send([0] * 3), envs.recv())
    (record,) = caplog.records
    assert f"generator of {name} was used by at least one of envs " in record.message


@pytest.mark.parametrize("workers", [1, 0])
def test_the_draws_of_others_are_not_taken_for_the_envs(workers, caplog):
    with VecEnv(factories(Sleeper, 2), num_workers=workers, threads=2, journal=True) as envs:
        WorkerSampler(envs, lambda seen: np.random.randint(2, size=2), seed=0).steps(3)
        envs.reset(seed=1)
        envs.restore(envs.snapshot())
        envs.send([30, 30])
        time.sleep(0.01)
        np.random.rand()
        envs.recv()
    assert not caplog.records
