"""`Sampler.episodes(starts=...)`."""

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.sampling.support import every_mode
from vecenv.sampling import Sampler, evaluate


def push(observations):
    return np.ones(len(observations), int)


def carts(count, mode="NextStep"):
    return vecenv.make("CartPole-v1", count, num_workers=0, journal=True, autoreset_mode=mode)


@every_mode
def test_each_episode_goes_on_from_its_snapshot(mode):
    with carts(1, mode) as source, carts(2, mode) as envs:
        [whole] = Sampler(source, push, seed=0).episodes(1)
        source.reset(seed=whole.seed)
        snapshots = []
        for _ in range(5):
            snapshots += source.snapshot()
            source.step([1])
        order = [4, 0, 2, 2, 3]
        sampler = Sampler(envs, push, seed=0)
        episodes = sampler.episodes(starts=[snapshots[step] for step in order])
        for step, episode in zip(order, episodes, strict=True):
            np.testing.assert_array_equal(episode.observations, whole.observations[step:])
            assert episode.seed is None and episode.terminated[-1]
        assert len(sampler.episodes(starts=snapshots[0], max_steps=2)[0]) == 2
        assert sampler.episodes(1)[0].seed == whole.seed


def test_bad_starts_are_refused():
    with carts(1) as envs:
        sampler = Sampler(envs, push)
        sampler.episodes(1)
        ended = envs.snapshot()
        for keywords, message in [
            ({"starts": ended}, r"starts\[0\] was taken at the end of an episode"),
            ({"starts": ended, "n": 2}, "Leave out n"),
            ({"starts": []}, "is empty"),
            ({"starts": [ended]}, r"starts\[0\] is a list"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                sampler.episodes(**keywords)
        with pytest.raises(TypeError, match="Pass a bare"):
            Sampler(gymnasium.vector.VectorWrapper(envs), push).episodes(starts=ended)


def test_an_evaluation_says_which_env_played_each_episode():
    factories = [
        vecenv.make_factory("CartPole-v1", env_kwargs={"max_episode_steps": limit})
        for limit in (2, 5)
    ]
    with vecenv.VecEnv(factories, num_workers=0) as envs:
        played = evaluate(envs, push, 6)
    assert played.env_ids.tolist() == [0, 1, 0, 0, 1, 0]
    assert played.lengths.tolist() == [2, 5, 2, 2, 5, 2]
