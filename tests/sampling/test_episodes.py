import functools
import os
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers

import vecenv
from tests.envs import Counter, Random, with_fault
from tests.sampling.support import (
    NESTED,
    Recalling,
    ShortOrLong,
    counters,
    every_mode,
    inline,
    lean,
    short_cartpole,
    sync,
    zeros,
)
from tests.support import assert_same
from vecenv.sampling import Evaluation, Sampler, evaluate, group_by_env, rollout

pytestmark = pytest.mark.usefixtures("preloaded_workers")

ENGINES = {
    "vecenv": inline,
    "sync": sync,
    "wrapped": lambda made, mode: wrappers.DictInfoToList(inline(made, mode)),
}


def seeds(seed, count):
    return [int(np.random.SeedSequence([seed, k]).generate_state(1)[0]) for k in range(count)]


def scheduled_lengths(seed, count):
    return [len(rollout(ShortOrLong(), zeros, seed=own)) for own in seeds(seed, count)]


@every_mode
@pytest.mark.parametrize("engine", ENGINES)
def test_episodes_equal_those_of_one_env(mode, engine):
    make_env = functools.partial(Random, NESTED)

    def policy(observations):
        return observations["parts"][0] % 3

    envs = ENGINES[engine]([make_env] * 3, mode)
    sampler = Sampler(envs, policy, seed=5)
    episodes = sampler.episodes(2) + sampler.episodes(8)
    envs.close()
    assert [episode.seed for episode in episodes] == seeds(5, 10)
    for episode in episodes:
        alone = rollout(make_env(), policy, seed=episode.seed)
        for name in ("observations", "actions", "rewards", "terminated", "truncated"):
            assert_same(getattr(episode, name), getattr(alone, name), name)
        np.testing.assert_equal(episode.infos, alone.infos)
        assert episode.reset_info["draw"] == alone.reset_info["draw"]
        # Gymnasium's partial resets cannot avoid giving {} as options.
        assert episode.reset_info["options"] == "None" or engine != "vecenv"


@every_mode
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("count", [2, 11])
def test_exactly_the_scheduled_episodes_count_however_long_they_are(mode, engine, count):
    expected = scheduled_lengths(1, count)
    assert set(expected) == {2, 50}
    envs = ENGINES[engine]([ShortOrLong] * 4, mode)
    result = evaluate(envs, zeros, count, seed=1)
    episodes = Sampler(envs, zeros, seed=1).episodes(count)
    envs.close()
    assert result.lengths.tolist() == result.returns.tolist() == expected
    assert [len(episode) for episode in episodes] == expected


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_envs": 1, "num_workers": 0},
        {"num_envs": 5, "num_workers": 2},
        {"num_envs": 12, "num_workers": 0, "seeding": "episode", "env_index_offset": 3},
    ],
)
def test_evaluate_is_the_same_on_any_number_of_envs_and_workers(keywords):
    expected = [rollout(short_cartpole(), lean, seed=seed).total_reward for seed in seeds(4, 9)]
    assert len(set(expected)) > 2
    with vecenv.make(short_cartpole, **keywords) as envs:
        for _ in range(2):
            assert evaluate(envs, lean, 9, seed=4).returns.tolist() == expected
        assert envs.log().episodes == 18


def test_evaluate_on_doom_does_not_depend_on_the_envs():
    def run(num_envs, mode):
        with vecenv.make("doom/basic", num_envs, frame_skip=8, autoreset_mode=mode) as envs:
            return evaluate(envs, lambda seen: seen.sum(axis=(1, 2, 3)) % 8, 5).returns

    returns = run(1, "NextStep")
    assert len(set(returns)) > 1
    assert_same(run(2, "SameStep"), returns)


@every_mode
def test_evaluate_plays_an_episode_again_that_a_restart_cut_short(mode, tmp_path):
    def unrepeatable():
        env = ShortOrLong()
        noise = np.float32(int.from_bytes(os.urandom(2)))
        return gymnasium.wrappers.TransformObservation(env, lambda seen: seen + noise, None)

    made = with_fault(unrepeatable, 2, 1, "raise", at=60, marker=tmp_path / "marker")
    with inline(made, mode, max_restarts=1) as envs:
        assert evaluate(envs, zeros, 8, seed=1).lengths.tolist() == scheduled_lengths(1, 8)
        assert set(envs.log().lengths) > {2, 50}


def test_evaluate_warns_of_an_episode_that_always_crashes():
    class Doomed(Counter):
        def step(self, action):
            if self.state[1] == 2:
                sys.exit(1)
            return super().step(action)

    with inline([Doomed], max_restarts=9) as envs, pytest.warns(match="Episode 0 crashed twice"):
        assert evaluate(envs, zeros, 1).returns.tolist() == [2]


def test_a_batched_simulation_gives_whole_and_repeatable_episodes():
    envs = gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point")
    episodes = Sampler(envs, lean, seed=0).episodes(7)
    for episode in episodes:
        positions, speeds = episode.observations.T[:2]
        np.testing.assert_allclose(np.diff(positions), 0.02 * speeds[:-1], atol=1e-6)
        assert episode.terminated[-1] and episode.seed is None
    assert evaluate(envs, lean, 7).lengths.tolist() == [len(episode) for episode in episodes]


def test_a_wrapper_that_refuses_partial_resets_works():
    with inline([ShortOrLong] * 3) as envs:
        result = evaluate(wrappers.NormalizeObservation(envs), zeros, 7, seed=1)
    assert result.lengths.tolist() == scheduled_lengths(1, 7)


@pytest.mark.parametrize(
    ("count", "quantile"), [(2, 12.706), (5, 2.776), (6, 2.571), (11, 2.228), (101, 1.984)]
)
def test_the_confidence_interval_is_students(count, quantile):
    returns = np.arange(count, dtype=float)
    result = Evaluation(returns, np.ones(count))
    assert (result.mean, result.std) == (returns.mean(), returns.std(ddof=1))
    margins = (np.array(result.confidence_interval) - result.mean) / (result.std / count**0.5)
    np.testing.assert_allclose(margins, [-quantile, quantile], atol=1e-3)


@pytest.mark.filterwarnings("error")
def test_one_episode_has_no_spread(capsys):
    result = evaluate(sync(counters(3)), zeros, 1, progress=True)
    assert repr(result) == (
        "Evaluation(episodes=1, mean=3.0, std=nan, confidence_interval=(nan, nan))"
    )
    assert "1/1" in capsys.readouterr().err


@pytest.mark.parametrize("min_steps", [1, 3, 60, 200])
def test_min_steps_gives_whole_episodes_in_their_scheduled_order(min_steps):
    with inline([ShortOrLong] * 3) as envs:
        episodes = Sampler(envs, zeros, seed=1).episodes(min_steps=min_steps)
    lengths = [len(episode) for episode in episodes]
    assert lengths == scheduled_lengths(1, len(episodes))
    assert min_steps <= sum(lengths) < min_steps + 3 * 50


@every_mode
def test_max_steps_truncates_unless_the_episode_terminates(mode):
    with inline(counters(2, 3, 9), mode) as envs:
        episodes = Sampler(envs, Recalling(3)).episodes(6, max_steps=3)
        assert evaluate(envs, zeros, 3, max_steps=3).lengths.tolist() == [2, 3, 3]
    groups = group_by_env(episodes)
    assert list(groups) == [0, 1, 2] and sum(map(len, groups.values())) == 6
    for env_id, length in enumerate([2, 3, 3]):
        for episode in groups[env_id]:
            assert episode.observations[:, 1].tolist() == list(range(length + 1))
            assert episode.extras["seen"].tolist() == list(range(length))
            assert (episode.terminated[-1], episode.truncated[-1]) == (env_id < 2, env_id == 2)
            assert episode.returns(0.5, last_value=8)[-1] == (5 if env_id == 2 else 1)
    assert groups[1][0].returns(0.5).tolist() == [1.75, 1.5, 1]


@pytest.mark.parametrize("options", [{"level": 1}, [{"level": 1}, {"level": 2}]])
def test_options_reach_every_reset_unchanged(options):
    before = repr(options)
    with inline(counters(2, 3)) as envs:
        sampler = Sampler(envs, zeros)
        sampler.episodes(5, options=options)
        each = options if isinstance(options, list) else [options] * 2
        assert envs.get_attr("options") == ([each[0]] * 3, [each[1]] * 2)
        with pytest.raises(ValueError, match="options for 1 envs, but there are 2"):
            sampler.episodes(1, options=[{}])
    assert repr(options) == before


@every_mode
@pytest.mark.parametrize("engine", ENGINES)
def test_frames_attributes_and_infos_line_up_with_steps(mode, engine):
    envs = ENGINES[engine](counters(2, 3, render_mode="rgb_array"), mode)
    episodes = Sampler(envs, zeros).episodes(4, frames=True, attributes=["state", "length"])
    envs.close()
    for episode in episodes:
        length = len(episode)
        # A same-step autoreset comes before the last observation can be drawn.
        shown = length + (mode is not AutoresetMode.SAME_STEP)
        assert episode.frames[:, 0, 0, 0].tolist() == list(range(1, shown + 1))
        assert_same(episode.attributes["state"], episode.observations[:-1])
        assert episode.attributes["length"].tolist() == [length] * length
        assert_same(episode.infos, {"step": np.arange(1, length + 1)})


def test_infos_that_come_and_go_get_a_mask():
    class Chatty(Counter):
        def step(self, action):
            infos = [{"n": 1}, {"n": 0.5, "word": "hi", "deep": {"x": [1]}}, {}]
            return *super().step(action)[:4], infos[self.steps_taken - 1]

    with inline([Chatty]) as envs:
        (episode,) = Sampler(envs, zeros).episodes(1)
    only_second = [False, True, False]
    np.testing.assert_equal(episode.infos.pop("deep")["x"].tolist(), [None, [1], None])
    assert {key: column.tolist() for key, column in episode.infos.items()} == {
        "n": [1, 0.5, 0],
        "_n": [True, True, False],
        "word": [None, "hi", None],
        "_word": only_second,
        "_deep": only_second,
    }


def test_flatten_gives_gymnasiums_vectors():
    space = spaces.Dict(grid=spaces.Box(0, 1, (2, 2)), mode=spaces.Discrete(3))
    with inline([lambda: Random(space)]) as envs:
        (whole,), (flat,) = (
            Sampler(envs, lambda seen: seen["mode"], seed=0).episodes(1, flatten=flatten)
            for flatten in (False, True)
        )
    one_hot = np.eye(3)[whole.observations["mode"]]
    assert_same(flat.observations, np.hstack([whole.observations["grid"].reshape(-1, 4), one_hot]))
    assert (flat.actions == one_hot[:-1]).all()
    unbounded = inline([lambda: Random(spaces.Sequence(spaces.Discrete(2)))])
    with unbounded, pytest.raises(ValueError, match="no fixed size"):
        Sampler(unbounded, zeros).episodes(1, flatten=True)


@pytest.mark.parametrize(("amount", "shown"), [({"n": 3}, "3/3"), ({"min_steps": 10}, "10/10")])
def test_the_bar_ends_full(amount, shown, capsys):
    Sampler(sync(counters(3, 4)), zeros, progress=True).episodes(**amount)
    assert shown in capsys.readouterr().err
