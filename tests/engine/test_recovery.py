"""`max_restarts`: the caller gets the results of a run with no fault."""

import functools
import os

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.envs import Counter, Faulty, Random, cartpole, factories, misbehave, play, with_fault
from tests.interruptions import kill
from tests.lasting import Threaded
from tests.matrix import combinations
from tests.support import assert_same
from vecenv._recovery import journal

pytestmark = pytest.mark.usefixtures("preloaded_workers")


@combinations(
    mode=["NextStep", "SameStep"],
    fault=[
        ("kill", "step", 47),
        ("segfault", "reset", 1),
        ("raise", "reset", 3),
        ("raise", "step", 60),
        ("exit", "step", 1),
        ("hang", "step", 33),
    ],
)
def test_one_fault_changes_nothing(mode, fault, tmp_path, caplog):
    how, where, at = fault
    made = with_fault(cartpole, 4, 1, how, where=where, at=at, marker=tmp_path / "marker")
    expected = play(SyncVectorEnv([cartpole] * 4, autoreset_mode=mode), 120)
    options = {"autoreset_mode": mode, "num_workers": 2, "log_dir": tmp_path / "logs"}
    with vecenv.VecEnv(made, max_restarts=1, worker_timeout=1, **options) as envs:
        assert_same(play(envs, 120), expected)
        assert envs.restart_count == len(caplog.records) == 1
        episodes = sum(result[2].sum() for result in expected[1:])
        assert envs.log().episodes == episodes
    rows = [len(path.read_text().splitlines()) - 2 for path in (tmp_path / "logs").iterdir()]
    assert sum(rows) == episodes


@combinations(mode=["NextStep", "SameStep", "Disabled"], seeding=["gymnasium", "episode"])
def test_killed_before_every_call(mode, seeding):
    space = spaces.Dict(text=spaces.Text(4), box=spaces.Box(0, 1, (2,)))
    made = factories(Random, 3, observation_space=space, action_space=space)

    def run(killing):
        options = {"autoreset_mode": mode, "seeding": seeding, "num_workers": 2}
        with vecenv.VecEnv(made, max_restarts=100, **options) as envs:
            results = [envs.reset_task([{"goal": i} for i in range(3)], seed=3)]
            envs.action_space.seed(0)
            for step in range(20):
                if killing:
                    kill(envs, *[[0], [1], [0, 1]][step % 3])
                if step % 4 == 1:
                    envs.set_attr("scale", float(step))
                results.append(envs.step(envs.action_space.sample()))
                over = results[-1][2] | results[-1][3]
                if over.any() and (mode == "Disabled" or step % 5 == 0):
                    results.append(envs.reset(options={"reset_mask": over, "extra": step}))
            return results, sorted(envs.log().returns)

    assert_same(run(killing=True), run(killing=False))


def test_a_long_episode_with_changing_dtypes():
    made = [functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5000)] * 2
    plain, actions = SyncVectorEnv(made), np.random.default_rng(0).uniform(-2, 2, (1300, 2, 1))
    with vecenv.VecEnv(made, max_restarts=2) as envs:
        envs.reset(seed=0), plain.reset(seed=0)
        for step, batch in enumerate(actions):
            batch = batch.astype(np.float32 if step % 100 < 30 else np.float64)
            if step in (700, 1290):
                kill(envs, 0)
            ours, theirs = envs.step(batch), plain.step(batch)
            batch[:] = 0
        assert_same(ours, theirs)


@pytest.mark.fresh_workers
def test_a_fault_during_replay(tmp_path):
    def twice_faulty():
        env = Faulty(Threaded(cartpole()), "kill", at=6, marker=tmp_path / "first")
        replaying = (tmp_path / "first").exists()
        return Faulty(env, "segfault", at=3, marker=tmp_path / "second") if replaying else env

    with vecenv.VecEnv([twice_faulty], max_restarts=2) as envs:
        assert_same(play(envs, 30), play(SyncVectorEnv([cartpole]), 30))
        assert envs.restart_count == 2


def test_in_the_callers_process(tmp_path):
    made = with_fault(cartpole, 2, 1, "raise", at=30, marker=tmp_path / "marker")
    with vecenv.VecEnv(made, num_workers=0, max_restarts=1) as envs:
        assert_same(play(envs, 50), play(SyncVectorEnv([cartpole] * 2), 50))


class Steady(Counter):
    """A Counter whose episodes do not know their number."""

    def __init__(self):
        super().__init__(length=9)

    def reset(self, **keywords):
        self.state[0] = 0
        return super().reset(**keywords)


class Noisy(Steady):
    def step(self, action):
        self.state[0] = 1 + int.from_bytes(os.urandom(2))
        return super().step(action)


class Poisoned(Steady):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        misbehave(self.how if action == 13 else None)
        return super().step(action)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_only_an_env_that_differs_is_truncated(mode):
    options = {"num_workers": 1, "max_restarts": 2, "autoreset_mode": mode}
    with vecenv.VecEnv([Steady, Noisy], **options) as envs:
        last = play(envs, 4)[-1][0]
        kill(envs, 0)
        observations, rewards, terminated, truncated, infos = envs.step([0, 0])
        assert (rewards.tolist(), truncated.tolist()) == ([1, 0], [False, True])
        assert not terminated.any() and infos["restarted"].tolist() == [False, True]
        assert_same(infos["final_obs"][1] if mode == "SameStep" else observations[1], last[1])
        assert observations[0].tolist() == [1, 5]
        kill(envs, 0)
        observations, _, _, truncated, _ = envs.step([0, 0])
        assert observations[:, 1].tolist() == [6, mode == "SameStep"] and not truncated.any()
        stats = envs.log()
    assert (stats.env_ids.tolist(), stats.returns.tolist()) == ([1], [4])


class NoisyGraph(Random):
    """No seed decides what it shows."""

    def __init__(self):
        super().__init__(spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)))

    def observe(self):
        self.observation_space.seed(os.getpid())
        return self.observation_space.sample()


def test_an_env_that_differs_is_truncated_even_if_it_shows_no_array():
    with vecenv.VecEnv([NoisyGraph], max_restarts=1) as envs:
        play(envs, 1)
        kill(envs, 0)
        assert envs.step([0])[4]["restarted"].tolist() == [True]


@pytest.mark.parametrize("how", ["segfault", "hang"])
def test_a_crash_that_recurs_truncates_that_env(how):
    options = {"num_workers": 1, "max_restarts": 5, "worker_timeout": 0.7}
    with vecenv.VecEnv(factories(Poisoned, 2, how=how), **options) as envs:
        envs.reset(seed=0)
        envs.step([0, 0])
        observations, _, _, truncated, infos = envs.step([0, 13])
        assert observations.tolist() == [[1, 2], [1, 1]]
        assert truncated.tolist() == infos["restarted"].tolist() == [False, True]
        assert envs.restart_count == 2
        assert envs.step([0, 0])[0].tolist() == [[1, 3], [1, 0]]


def test_an_exception_that_recurs_is_raised():
    with vecenv.VecEnv(factories(Poisoned, 1, how="raise"), max_restarts=5) as envs:
        envs.reset()
        with pytest.raises(KeyError, match="happened again"):
            envs.step([13])
        assert envs.restart_count == 1


@pytest.mark.fresh_workers
def test_a_spent_budget_raises_the_fault():
    with vecenv.VecEnv([Steady], max_restarts=1) as envs:
        envs.reset()
        kill(envs, 0)
        envs.step([0])
        kill(envs, 0)
        with pytest.raises(vecenv.WorkerCrash, match=r"(?s)SIGKILL.*max_restarts=1"):
            envs.step([0])
        assert play(envs, 1)[-1][0].tolist() == [[1, 1]]


def test_an_episode_beyond_the_cap_is_truncated(monkeypatch, tmp_path):
    monkeypatch.setattr(journal, "MAX_EPISODE_STEPS", 4)
    with vecenv.VecEnv([lambda: Threaded(Steady())] * 2, num_workers=1, max_restarts=1) as envs:
        play(envs, 3)
        envs.reset(options={"reset_mask": np.array([True, False])})
        play(envs, 2, reset=False)
        with pytest.raises(vecenv.VecEnvError, match="env 1 outgrew the journal"):
            envs.save_state(tmp_path / "state")
        kill(envs, 0)
        assert envs.step([0, 0])[3].tolist() == [False, True]
