"""VecEnv against Gymnasium's SyncVectorEnv."""

import copy
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.envs import Random, cartpole, factories, play
from tests.matrix import cases, combinations
from tests.strategies import any_space
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("preloaded_workers")

CALLS = ["step"] * 6 + ["halves", "reset", "seeded", "masked", "set_attr", "get_attr"]


DRAWN = {
    "observation_space": any_space,
    "action_space": any_space,
    "count": st.integers(1, 5),
    "workers": st.integers(0, 5),
    "mode": st.sampled_from(AutoresetMode),
    "shared_memory": st.booleans(),
    "journal": st.booleans(),
    "calls": st.lists(st.sampled_from(CALLS), min_size=8, max_size=25),
    "seed": st.integers(0, 1000),
}


@cases("examples", sample=[30], rest=[120])
def test_any_spaces_and_calls(examples):
    limited = settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    limited(given(**DRAWN)(assert_equal_to_sync))()


def assert_equal_to_sync(
    observation_space, action_space, count, workers, mode, shared_memory, journal, calls, seed
):
    made = factories(Random, count, observation_space=observation_space, action_space=action_space)
    plain = SyncVectorEnv(made, autoreset_mode=mode)
    options = {"num_workers": workers, "journal": journal, "autoreset_mode": mode}
    rng = np.random.default_rng(seed)
    ours, theirs = [], []

    def both(method, *args, **kwargs):
        ours.append(getattr(envs, method)(*args, **kwargs))
        theirs.append(copy.deepcopy(getattr(plain, method)(*args, **copy.deepcopy(kwargs))))

    with vecenv.VecEnv(made, shared_memory, **options) as envs:
        assert envs.observation_space == plain.observation_space
        assert envs.action_space == plain.action_space
        plain.action_space.seed(seed)
        both("reset", seed=seed)
        for call in calls:
            if call in ("step", "halves"):
                actions = plain.action_space.sample()
                if call == "step":
                    both("step", actions)
                else:
                    envs.step_async(actions)
                    ours.append(envs.step_wait())
                    theirs.append(plain.step(actions))
                over = ours[-1][2] | ours[-1][3]
                if mode is AutoresetMode.DISABLED and over.any():
                    both("reset", options={"reset_mask": over})
            elif call == "reset":
                both("reset", options={"level": 2})
            elif call == "seeded":
                both(
                    "reset", seed=[int(s) if s % 2 else None for s in rng.integers(99, size=count)]
                )
            elif call == "masked":
                mask = np.arange(count) == rng.integers(count)
                both("reset", seed=seed + 1, options={"reset_mask": mask, "level": 1})
            elif call == "set_attr":
                both("set_attr", "scale", rng.random(count).tolist())
            else:
                both("get_attr", "scale")
    # Compared only now, so that a result which changed after its call would show.
    assert_same(ours, theirs)


@combinations(name=["CartPole-v1", "HalfCheetah-v5"], workers=[0, 1, 3, 2, 5])
def test_real_envs_for_any_number_of_workers(name, workers):
    made = [functools.partial(gymnasium.make, name, max_episode_steps=30)] * 5
    expected = play(SyncVectorEnv(made), 80)
    with vecenv.VecEnv(made, num_workers=workers) as envs:
        assert_same(play(envs, 80), expected)


def test_float64_actions_reach_a_float32_box_uncast():
    made = [functools.partial(gymnasium.make, "HalfCheetah-v5")] * 2
    plain, actions = SyncVectorEnv(made), np.random.default_rng(0).uniform(-1, 1, (3, 2, 6))
    with vecenv.VecEnv(made) as envs:
        assert_same(envs.reset(seed=0), plain.reset(seed=0))
        for batch in (actions[0], actions[1].astype(np.float32), actions[2]):
            assert_same(envs.step(batch), plain.step(batch))


def test_vector_wrappers():
    def wrapped(envs):
        envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))
        return wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(envs))

    def without_clock(results):
        for info in (info for result in results for info in result[-1]):
            info.get("episode", {}).pop("t", None)
        return results

    try:
        expected = without_clock(play(wrapped(SyncVectorEnv([cartpole] * 3)), 60))
    except KeyError:
        pytest.skip("This Gymnasium's DictInfoToList cannot read its RecordEpisodeStatistics")
    with vecenv.VecEnv([cartpole] * 3) as envs:
        assert_same(without_clock(play(wrapped(envs), 60)), expected)


@pytest.mark.fresh_workers
def test_make_vec_with_the_class_swapped(monkeypatch):
    monkeypatch.setattr(gymnasium.vector, "AsyncVectorEnv", vecenv.VecEnv)
    with gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="async") as envs:
        assert repr(envs) == "VecEnv(CartPole-v1, num_envs=2)"
        assert_same(play(envs, 30), play(SyncVectorEnv([cartpole] * 2), 30))
        assert envs.np_random_seed == (0, 1)
        assert envs.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
