"""The table of docs/failures.md: which envs heal, and which resume."""

import os
import signal
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest

import vecenv
from tests import lasting
from tests.envs import play
from tests.interruptions import (
    assert_heals,
    assert_resumes,
    kill,
)
from tests.lasting import Threaded
from tests.matrix import sampled
from tests.support import alive, assert_same, eventually
from vecenv._engine.transport.local import SubprocessTransport
from vecenv._recovery import frozen_copies


def limited(name):
    return partial(gymnasium.make, name, max_episode_steps=40)


RESUMABLE = {
    "SB3's AtariWrapper": lasting.sb3_atari,
    "sticky actions": lasting.sticky_atari,
    "normalised HalfCheetah": lasting.normalised_cheetah,
    "dm_control": lasting.dm_cartpole,
    "curriculum": lasting.Curriculum,
    "global generators": lasting.Gambler,
    "BipedalWalker in new worlds": lambda: lasting.NewWorlds(lasting.walker()),
    "CartPole": limited("CartPole-v1"),
    "Acrobot": limited("Acrobot-v1"),
    "MountainCar": limited("MountainCarContinuous-v0"),
    "Taxi": limited("Taxi-v4"),
    "LunarLander": limited("LunarLander-v3"),
    "Hopper": limited("Hopper-v5"),
    "Ant": limited("Ant-v5"),
}
ALL = RESUMABLE | {"BipedalWalker": lasting.walker}


def make(factory, num_envs=2, context="fork", **keywords):
    factory().close()  # Forked workers then import nothing.
    return vecenv.VecEnv([factory] * num_envs, num_workers=1, context=context, **keywords)


def last_stretch(envs):
    results = play(envs, 45, 2, reset=False)
    assert envs.log().episodes >= 2 * envs.num_envs
    return results


STRETCHES = partial(play, steps=50), partial(play, steps=45, seed=1, reset=False), last_stretch


def in_three_parts(envs, between=lambda envs: None):
    results = STRETCHES[0](envs)
    for stretch in STRETCHES[1:]:
        between(envs)
        results += stretch(envs)
    return results


@sampled("name", ALL, ["sticky actions", "global generators", "Ant", "BipedalWalker"])
def test_heals_from_a_copy(name, caplog, monkeypatch):
    monkeypatch.setattr(frozen_copies, "SHORTEST_INTERVAL", 0.02)
    assert_heals(partial(make, ALL[name]), *STRETCHES)
    assert caplog.text.count("back from its frozen copy. The result is exact") == 2


@sampled(
    "name", RESUMABLE, ["SB3's AtariWrapper", "global generators", "Taxi", "LunarLander", "Hopper"]
)
def test_heals_by_a_rebuild(name, caplog):
    threaded = partial(vecenv.VecEnv, [lambda: Threaded(RESUMABLE[name]())], context="fork")
    assert_heals(threaded, *STRETCHES, make_unharmed=partial(make, RESUMABLE[name], 1))
    assert caplog.text.count("replayed, as it runs threads. The result is exact") == 2


@sampled("name", RESUMABLE, ["global generators", "Hopper"])
@pytest.mark.parametrize("way", ["back from its frozen copy", "replayed, as it runs threads"])
def test_heals_in_workers_that_are_new_interpreters(name, way, caplog):
    """That is the default way to start them. The other tests fork, which is quicker."""
    factory, wrap = RESUMABLE[name], Threaded if "threads" in way else gymnasium.Wrapper
    assert_heals(partial(vecenv.VecEnv, [lambda: wrap(factory())]), *STRETCHES)
    assert caplog.text.count(f"{way}. The result is exact") == 2


@sampled(
    "name",
    RESUMABLE,
    [
        "SB3's AtariWrapper",
        "normalised HalfCheetah",
        "dm_control",
        "curriculum",
        "global generators",
        "CartPole",
        "Taxi",
        "LunarLander",
    ],
)
def test_resumes(name, caplog):
    def whole_episodes(envs, **how):
        results = play(envs, **how)
        assert envs.log().episodes >= 2
        return results

    before = partial(whole_episodes, steps=95)
    after = partial(whole_episodes, steps=90, seed=1, reset=False)
    loaded, played = assert_resumes(partial(make, RESUMABLE[name]), before, after)
    assert_same(loaded[0], played[-1][0])
    assert "may not" not in caplog.text


@pytest.mark.matrix
def test_car_racing_is_rebuilt_for_pygames_thread_and_resumes(caplog, tmp_path):
    def interrupt(envs):
        kill(envs, 0)
        envs.save_state(tmp_path / "state")
        envs.load_state(tmp_path / "state")

    with vecenv.make(limited("CarRacing-v3"), 1) as envs:
        expected = in_three_parts(envs)
    with vecenv.make(limited("CarRacing-v3"), 1, max_restarts=2) as envs:
        assert_same(in_three_parts(envs, interrupt), expected)
    assert caplog.text.count("replayed, as it runs threads. The result is exact") == 2
    assert "may not" not in caplog.text


def test_a_bipedal_walker_resumes_only_in_its_first_episode(tmp_path):
    with make(lasting.walker, 1, journal=True) as envs:
        play(envs, 20)
        envs.save_state(tmp_path / "first", verify=True)
        expected = play(envs, 300, 1, reset=False)
        with pytest.raises(vecenv.VecEnvError, match=r"would not load.*a new b2World"):
            envs.save_state(tmp_path / "later", verify=True)
    with make(lasting.walker, 1, journal=True) as envs:
        envs.reset()
        envs.load_state(tmp_path / "first")
        assert_same(play(envs, 300, 1, reset=False), expected)


def test_a_rebuilt_bipedal_walker_is_flagged(caplog):
    with make(lasting.walker, 1, max_restarts=1) as envs:
        play(envs, 50)
        os.killpg(envs.worker_pids[0], signal.SIGKILL)
        assert envs.step(envs.action_space.sample())[4]["restarted"].all()
    assert "not exact" in caplog.text and "a new b2World" in caplog.text


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_loss_that_comes_with_the_last_reply_is_flagged_a_step_later(mode, caplog, monkeypatch):
    actions, receive = np.zeros((2, 4), np.float32), SubprocessTransport.receive

    def receive_late(transport, awaited):
        monkeypatch.setattr(SubprocessTransport, "receive", receive)
        os.kill(slow, signal.SIGCONT)
        assert eventually(transport.board.all_answered)
        return receive(transport, awaited)

    monkeypatch.setattr(frozen_copies, "SHORTEST_INTERVAL", 1000)
    options = {"num_workers": 2, "context": "fork", "autoreset_mode": mode, "max_restarts": 1}
    with vecenv.VecEnv([lasting.walker] * 2, **options) as envs:
        play(envs, 50)
        expected = envs.step(actions)
    with vecenv.VecEnv([lasting.walker] * 2, **options) as envs:
        if not envs._pool.transport.board:
            pytest.skip("There is no board on this machine.")
        play(envs, 50)
        slow, lost = envs.worker_pids
        os.kill(slow, signal.SIGSTOP)
        assert eventually(lambda: psutil.Process(slow).status() == psutil.STATUS_STOPPED)
        envs.step_async(actions)
        assert eventually(lambda: envs._pool.transport.board.has_answered(1))
        family = [lost, *(child.pid for child in psutil.Process(lost).children())]
        os.killpg(lost, signal.SIGKILL)
        assert eventually(lambda: not any(map(alive, family)))
        monkeypatch.setattr(SubprocessTransport, "receive", receive_late)
        assert_same(envs.step_wait(), expected)
        assert "not exact" in caplog.text
        assert envs.step(actions)[4]["restarted"].tolist() == [False, True]


@pytest.mark.parametrize("wrapper", [gymnasium.Wrapper, Threaded])
def test_a_call_is_not_lost(wrapper, tmp_path):
    def run(interrupt):
        made = [lambda: wrapper(lasting.Tunable())] * 2
        with vecenv.VecEnv(made, num_workers=1, context="fork", max_restarts=3) as envs:
            results = play(envs, 2)
            for by in (10, 200, 3000):
                envs.call("raise_stake", by)
                results += play(envs, 2, reset=False)
                interrupt(envs)
                results += play(envs, 9, reset=False)
        assert max(result[1].max() for result in results[1:]) == 3211
        return results

    def reload(envs):
        envs.save_state(tmp_path / "state")
        envs.call("raise_stake", 5)
        envs.load_state(tmp_path / "state")

    expected = run(lambda envs: None)
    assert_same(run(lambda envs: kill(envs, 0)), expected)
    assert_same(run(reload), expected)
