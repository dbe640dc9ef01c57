"""Restarts and checkpoints."""

import threading
from functools import partial

import numpy as np
import pytest
from mpe2 import simple_spread_v4

from tests.interruptions import (
    assert_heals,
    assert_resumes,
    kill,
)
from tests.multiagent.envs import Arena, HiddenDice
from tests.support import assert_same
from vecenv import VecEnvError, WorkerCrash
from vecenv.multiagent import MultiAgentVecEnv

pytestmark = pytest.mark.usefixtures("preloaded_workers")


def play(envs, steps):
    """The same actions every time."""
    agents = envs.possible_agents
    return [
        envs.step({a: np.full(envs.num_envs, (step + i) % 3) for i, a in enumerate(agents)})
        for step in range(steps)
    ]


@pytest.mark.parametrize(
    ("factory", "keywords"),
    [
        (partial(simple_spread_v4.parallel_env, max_cycles=6), {}),
        (Arena, {"frame_skip": 2, "autoreset_mode": "SameStep", "with_state": True}),
        (HiddenDice, {}),
    ],
    ids=["np_random", "late generator", "hidden generator"],
)
def test_a_killed_worker_heals_exactly(factory, keywords):
    make = partial(MultiAgentVecEnv, [factory] * 2, **keywords)
    assert_heals(
        partial(make, num_workers=1),
        lambda envs: (envs.reset(seed=3), play(envs, 17)),
        lambda envs: (play(envs, 15), dict(envs.log().extras)),
        make_unharmed=partial(make, num_workers=0),
    )


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_an_episode_that_cannot_be_replayed_truncates_those_alive(mode):
    def factory():
        threading.Thread(target=threading.Event().wait, daemon=True).start()  # So, no copy.
        return HiddenDice(joins_at=5, risk=0)

    with MultiAgentVecEnv([factory], max_restarts=1, autoreset_mode=mode) as envs:
        envs.reset()
        play(envs, 2)
        kill(envs, 0)
        ((_, _, terminated, truncated, infos),) = play(envs, 1)
        assert infos["restarted"].all()
        assert infos["episode_over"].all()
        stats = envs.log()
        assert stats.returns.tolist() == [8]
        assert np.isnan(stats.extras["return_7"]).all()
        assert [flags[0] for flags in truncated.values()] == [True, True, False]
        assert not any(flags[0] for flags in terminated.values())
        assert infos["alive"][7][0] == (mode == "SameStep")
        assert play(envs, 1)[0][4]["alive"][7].all()


def test_a_crash_names_its_env(tmp_path):
    factories = [Arena, partial(Arena, crash_file=tmp_path / "crash")]
    with MultiAgentVecEnv(factories, num_workers=1) as envs:
        envs.reset()
        (tmp_path / "crash").touch()
        with pytest.raises(WorkerCrash, match="env 1"):
            play(envs, 1)


@pytest.mark.parametrize("factory", [Arena, partial(simple_spread_v4.parallel_env, max_cycles=6)])
def test_checkpoints(factory):
    def before(envs):
        envs.reset()
        observations, *_, infos = play(envs, 17)[-1]
        return observations, infos

    make = partial(MultiAgentVecEnv, [factory] * 3, num_workers=0)
    assert_same(*assert_resumes(make, before, partial(play, steps=15)))


def test_a_checkpoint_of_a_hidden_generator_is_refused_with_the_fix(tmp_path):
    with MultiAgentVecEnv([HiddenDice], num_workers=0, journal=True) as envs:
        envs.reset()
        envs.save_state(tmp_path / "run")
        with pytest.raises(VecEnvError, match='seeding="episode"'):
            envs.load_state(tmp_path / "run")


def test_a_plain_env_is_saved_without_a_doubt(tmp_path, caplog):
    with MultiAgentVecEnv([Arena], journal=True, with_state=True, context="spawn") as envs:
        envs.reset(seed=0)
        play(envs, 3)
        envs.save_state(tmp_path / "envs", verify=True)
    assert not caplog.records
