"""Infos, flags and ends travel in columns, and come out as a plain loop's."""

import copy
import functools
import os
import signal
import time
import warnings
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.envs import Counter, Scripted, Sleeper, cartpole, factories, play
from tests.matrix import combinations
from tests.support import alarm, assert_same, signalled
from vecenv._core import infos as info_tables
from vecenv._core.infos import info_of_row
from vecenv._engine.pool import episodes
from vecenv._engine.pool.step import Results
from vecenv._engine.worker.output import Slot
from vecenv.sampling import WorkerSampler

pytestmark = pytest.mark.usefixtures("preloaded_workers")

NUMBERS = {
    "float": lambda x: x,
    "int": lambda x: int(x * 2**62),
    "bool": lambda x: x > 0.5,
    "float32": np.float32,
    "uint8": lambda x: np.uint8(255 * x),
}
SHAPED = {
    "numpy bool": lambda x: np.bool_(x > 0.5),
    "mask": lambda x: np.full(3, x > 0.5, np.int8),
    "matrix": lambda x: np.arange(6.0).reshape(3, 2).T * x,
    "nested": lambda x: {"r": x, "deeper": {"l": 3} if x > 0.5 else {}},
}
LOOSE = {"text": str, "none": lambda x: None, "wide": lambda x: np.full(100, x), 7: lambda x: x}
KINDS = {"numbers": NUMBERS, "shaped": NUMBERS | SHAPED, "loose": NUMBERS | SHAPED | LOOSE}


class Moody(gymnasium.Env):
    """Each info has another choice of keys, or none. Its last observations come in two types."""

    observation_space = spaces.Dict(a=spaces.Box(0, 1, (2,), np.float32), b=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(2)

    def __init__(self, kinds):
        self.kinds = kinds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw()

    def step(self, action):
        observation, info = self.draw()
        terminated, truncated = (self.np_random.random(2) < 0.15).tolist()
        return observation, float(action), terminated, truncated, info

    def draw(self):
        draw, makers = self.np_random.random, KINDS[self.kinds]
        share = self.np_random.choice([0, 0.3, 1])
        observation = {
            "a": draw(2, np.float32),
            "b": draw(1, np.float32 if draw() < 0.8 else float),
        }
        return observation, {key: make(draw()) for key, make in makers.items() if draw() < share}


class Unpicklable:
    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        raise TypeError("It stays here.")


def stand_still(observations):
    return np.zeros(len(observations), int)


def play_resetting(envs, steps):
    results = play(envs, 0)
    for _ in range(steps):
        results.append(envs.step(envs.action_space.sample()))
        if (over := results[-1][2] | results[-1][3]).any():
            results.append(envs.reset(options={"reset_mask": over}))
    return results


WAYS = [{}, {"shared_memory": False}, {"threads": 2, "num_workers": 0}, {"max_restarts": 1}]


@combinations(mode=["NextStep", "SameStep", "Disabled"], kinds=[*KINDS])
def test_keys_that_come_and_go(mode, kinds):
    made, run = factories(Moody, 5, kinds=kinds), play_resetting if mode == "Disabled" else play
    expected = run(SyncVectorEnv(made, autoreset_mode=mode), 60)
    for keywords in WAYS:
        with vecenv.VecEnv(made, autoreset_mode=mode, context="fork", **keywords) as envs:
            assert_same(run(envs, 60), expected)


@combinations(mode=["NextStep", "SameStep"], keywords=WAYS)
def test_recv_takes_each_envs_own_row_whatever_its_neighbours_do(mode, keywords):
    made = factories(Moody, 5, kinds="loose")
    plain = SyncVectorEnv(made, autoreset_mode=mode)
    plain.reset(seed=0)
    expected = [plain.step(np.ones(5, int)) for _ in range(80)]
    taken = [0] * 5
    with vecenv.VecEnv(made, autoreset_mode=mode, context="fork", **keywords) as envs:
        envs.reset(seed=0)
        envs.send(np.ones(5, int))
        while max(taken) < 80:
            _, *arrays, infos, env_ids = envs.recv(2)
            for row, env_id in enumerate(env_ids):
                _, *wanted, wanted_infos = expected[taken[env_id]]
                assert [x[row] for x in arrays] == [x[env_id] for x in wanted]
                assert_same(info_of_row(infos, row), info_of_row(wanted_infos, env_id))
                taken[env_id] += 1
            envs.send(np.ones(2, int), env_ids)
        envs.recv()


def test_a_reset_of_other_envs_leaves_what_waits_for_recv():
    with vecenv.VecEnv(factories(Counter, 2, length=1), num_workers=1) as envs:
        envs.reset()
        envs.send([0], [0])
        _, infos = envs.reset(options={"reset_mask": np.array([False, True])})
        assert infos["_step"].tolist() == [False, True]
        _, rewards, terminated, _, infos, _ = envs.recv()
    assert (rewards.tolist(), terminated.tolist(), infos["step"].tolist()) == ([1], [True], [1])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_once_the_keys_are_known_no_worker_sends_a_message(mode, monkeypatch):
    taxi = max(name for name in gymnasium.registry if name.startswith("Taxi-"))

    def make():
        env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(taxi, max_episode_steps=5))
        return gymnasium.wrappers.FlattenObservation(env)

    keywords = {"autoreset_mode": mode, "info_keywords": ["episode.l"], "context": "fork"}
    with vecenv.VecEnv([make] * 4, **keywords) as envs:
        play(envs, 6)
        read, reports = Results._read, []
        monkeypatch.setattr(Results, "_read", lambda *call: reports.extend(read(*call)))
        infos = play(envs, 5, reset=False)[-1][-1]
        assert not reports and infos["action_mask"].shape == (4, 6)
        assert envs.log().extras["episode.l"].tolist() == [5] * 8


def test_keys_that_are_new_at_every_step_fill_no_memory(monkeypatch):
    class Numbering(Counter):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {f"step {self.steps_taken}": 1.0}

    monkeypatch.setattr(info_tables, "_MOST_FORMS", 5)
    with vecenv.VecEnv([Numbering] * 2, num_workers=0) as envs:
        assert_same(play(envs, 30), play(SyncVectorEnv([Numbering] * 2), 30))
        assert len(envs._pool._results._forms) <= 5


def test_keys_that_were_learnt_in_a_lost_step_are_told_again():
    class Late(Sleeper):
        def step(self, action):
            return *super().step(action)[:4], {"late": 1.5}

    with vecenv.VecEnv([Late] * 2, num_workers=2, context="fork") as envs:
        envs.reset()
        with signalled(alarm), pytest.raises(TimeoutError):
            envs.step([0, 200])
        envs.reset()
        assert envs.step([0, 0])[-1]["late"].tolist() == [1.5, 1.5]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_new_worker_leaves_nothing_of_the_old_ones_rows(mode, kill):
    made = factories(Moody, 4, kinds="shaped")
    plain = SyncVectorEnv(made, autoreset_mode=mode)
    with vecenv.VecEnv(made, autoreset_mode=mode, num_workers=2, max_restarts=4) as envs:
        assert_same(play(envs, 5), play(plain, 5))
        for seed in range(4):
            kill(
                os.getpgid(envs.worker_pids[0]) if kill is os.killpg else envs.worker_pids[0],
                signal.SIGKILL,
            )
            assert_same(play(envs, 7, seed, reset=False), play(plain, 7, seed, reset=False))
        assert envs.restart_count == 4


def test_a_frozen_copy_clears_the_ends_that_came_after_it():
    with vecenv.make("CartPole-v1", 1, env_kwargs={"max_episode_steps": 3}, max_restarts=1) as envs:
        play(envs, 1)
        envs._pool.frozen_copies.due_at = 0.0
        assert play(envs, 2, reset=False)[-1][3].all()
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        assert not envs.step([0])[3].any()
        assert envs.log().episodes == 1


def test_a_rollout_leaves_the_last_infos_in_the_workers():
    class Locked(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"lock": Unpicklable()}

    with vecenv.VecEnv([Locked], autoreset_mode="SameStep", context="fork") as envs:
        assert WorkerSampler(envs, stand_still, seed=0).steps(7).terminated.sum() == 2


def test_an_interrupted_step_does_not_haunt_a_later_rollout(tmp_path):
    with vecenv.VecEnv(factories(Sleeper, 1), journal=True, context="fork") as envs:
        envs.reset()
        envs.save_state(tmp_path / "checkpoint")
        board = envs._pool.transport.board
        with (
            mock.patch.object(board, "collect", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            envs.step([0])
        envs.load_state(tmp_path / "checkpoint")
        sampler = WorkerSampler(envs, stand_still, seed=0)
        sampler.steps(2)
        sampler.steps_async(2)
        with (
            mock.patch.object(envs._pool._requests, "expect", side_effect=SystemExit),
            pytest.warns(match="discards"),
        ):
            envs.reset()


def test_infinite_returns_are_logged_in_silence():
    with vecenv.VecEnv(factories(Counter, 2, length=1), num_workers=0) as envs:
        envs.set_attr("pay", [np.inf, -np.inf])
        play(envs, 1)
        with warnings.catch_warnings(action="error"):
            assert np.isnan(envs.log().mean_return)


def test_the_log_is_the_same_however_often_it_is_folded(monkeypatch):
    monkeypatch.setattr(episodes, "_MOST_CHUNKS", 3)
    monkeypatch.setattr(episodes, "_KEPT_EPISODES", 10)
    plain = gymnasium.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([cartpole] * 4))
    play(plain, 200)
    lengths = list(plain.length_queue)
    with vecenv.VecEnv([cartpole] * 4, num_workers=0) as envs:
        play(envs, 200)
        log = envs.log()
    assert (log.episodes, log.mean_length) == (len(lengths), np.mean(lengths))
    assert log.lengths.tolist() == log.returns.tolist() == lengths[-10:]


def test_observations_of_another_dtype_are_refused_by_the_quick_way_only_once(monkeypatch):
    refused, convert = [], Slot.convert
    monkeypatch.setattr(Slot, "convert", lambda *call: refused.append(convert(*call)))
    made = [functools.partial(Scripted, spaces.Box(0, 1, (2,)), observation=np.full(2, 0.5))]
    with vecenv.VecEnv(made, num_workers=0) as envs:
        assert_same(play(envs, 5), play(SyncVectorEnv(made), 5))
    assert len(refused) == 1


class Dawdling(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.02)
        return self.env.step(action)


@pytest.mark.parametrize("keywords", [{}, {"frame_skip": 2}, {"threads": 2}])
def test_profile_splits_the_steps_among_the_wrappers_on_request(keywords):
    wrappers = [Dawdling, functools.partial(gymnasium.wrappers.ClipReward, max_reward=1)]
    with vecenv.make(Sleeper, 2, wrappers=wrappers, num_workers=1, **keywords) as envs:
        envs.reset()
        assert not envs.profile(wrappers=True).wrappers
        envs.step([10, 10])
        profile = envs.profile()
        envs.step([0, 0])
        assert not envs.profile().wrappers
    seconds = profile.wrappers
    assert [*seconds] == [
        "ClipReward",
        "Dawdling",
        "Sleeper",
    ]
    assert seconds["Dawdling"] >= 0.04 and seconds["Sleeper"] >= 0.02 * keywords.get(
        "frame_skip", 1
    )
    assert seconds["ClipReward"] < seconds["Sleeper"]
    assert "Dawdling" in str(profile)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_timing_the_wrappers_changes_no_copy_of_an_env_and_leaves_no_trace(copier):
    class LooksAhead(gymnasium.Wrapper):
        def step(self, action):
            copier(self.env).step(action)
            return self.env.step(action)

    step = Counter.step
    with vecenv.make(Counter, 1, wrappers=[LooksAhead], num_workers=0) as envs:
        envs.profile(wrappers=True)
        play(envs, 1)
        assert envs.get_attr("steps_taken") == (1,)
    assert Counter.step is step


def test_timing_the_wrappers_changes_no_snapshot():
    with vecenv.make("CartPole-v1", 2, journal=True, context="fork") as envs:
        envs.profile(wrappers=True)
        play(envs, 3)
        snapshots, expected = envs.snapshot(), play(envs, 30, reset=False)
        envs.restore(snapshots)
        assert_same(play(envs, 30, reset=False), expected)
        assert envs.profile().wrappers["CartPoleEnv"] > 0


class SlowToLoad:
    def __reduce__(self):
        return time.sleep, (0.05,)


def test_the_time_for_infos_is_transport():
    with vecenv.VecEnv([lambda: Scripted(info={"x": SlowToLoad()})] * 2, context="fork") as envs:
        envs.reset()
        envs.profile()
        envs.step([0, 0])
        profile = envs.profile()
    assert profile.transport >= 0.1
    assert all(worker.transport >= 0.09 for worker in profile.workers)
