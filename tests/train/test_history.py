"""The figures of a run, and the wrappers from which they come."""

import json
import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import vecenv
from vecenv import EpisodeStats
from vecenv._core.masks import MASK
from vecenv.train._runs.history import History
from vecenv.train._runs.score import in_digits
from vecenv.train._setup.wrappers import (
    OBSERVATION,
    TASK_LENGTH,
    TASK_RETURN,
    Masked,
    PlaysTheTask,
    ReportsTheTask,
    keeping_score,
    pooled,
    with_statistics,
)


def ended(env_ids, returns, **extras):
    """Episodes that are as long as their returns are high."""
    returns, extras = np.array(returns, float), {name: np.array(x) for name, x in extras.items()}
    return EpisodeStats(len(returns), 0, 0, returns, returns, np.array(env_ids, int), extras)


def test_the_curve_does_not_rise_because_short_episodes_end_first():
    history, lengths = History(4), np.array([1, 2, 10, 27])
    for step in range(1, 1000):
        env_ids = np.flatnonzero(step % lengths == 0)
        history.add(ended(env_ids, lengths[env_ids]))
        history.mark(step, 1000, 0)
        assert history.is_settled == (step >= 25 * 27)
    assert history.curve[0]["steps"] == 27
    assert {point["means"]["return"] for point in history.curve} == {10}


@pytest.mark.parametrize("lengths", [(5, 200), (5, 5, 5, 5, 5, 5, 5, 200), range(1, 200)])
def test_a_policy_that_learns_nothing_has_a_level_curve(lengths):
    drawn = np.random.default_rng(0).choice(lengths, (50, 40, 100))
    curves = []
    for run in drawn:
        history, ends = History(40), run.cumsum(1)
        for step in range(200, 1001, 200):
            env_ids, numbers = np.nonzero((step - 200 < ends) & (ends <= step))
            history.add(ended(env_ids, run[env_ids, numbers]))
            curves.append(history.means["return"])
    assert np.reshape(curves, (50, -1)).mean(0) == pytest.approx(np.mean(lengths), rel=0.2)


def test_the_mean_is_of_equally_many_of_each_envs_latest_episodes():
    history = History(2)
    history.add(ended([0] * 200 + [1] * 2, [*range(200), 10, 20]))
    assert history.means["return"] == (198 + 199 + 10 + 20) / 4
    history.add(ended([1] * 500, [150] * 500))
    assert history.means["return"] == (sum(range(150, 200)) + 50 * 150) / 100


def test_the_mean_of_a_short_run_covers_only_its_last_fifth():
    history = History(4)
    history.add(ended([0, 1, 2, 3] * 20, [10] * 64 + [20] * 8 + [30] * 8))
    assert history.means["return"] == 30


def test_the_history_of_an_earlier_release_goes_on():
    history, first = History(4), [{"return": 1, "length": 1}] * 10
    curve = [{"steps": 100, "episodes": 40, "seconds": 1, "means": {"return": 1}}]
    history.load_state_dict({"episodes": [[*first] for _ in range(4)], "ended": 40, "curve": curve})
    history.add(ended([0, 1, 2, 3], [5] * 4))
    assert history.means["return"] == (1 + 5) / 2


def test_a_lost_life_is_no_episode():
    history, nan = History(1), math.nan
    assert not history.add(ended([0], [1], task_return=[nan], task_length=[nan]))
    assert (history.means, history.ended) == ({}, 0)
    assert history.add(ended([0, 0], [1, 2], task_return=[nan, 70], task_length=[nan, 300]))
    assert (history.means, history.ended) == ({"return": 70, "length": 300}, 1)


def test_a_figure_is_the_mean_of_the_episodes_that_have_it():
    history, nan = History(1), math.nan
    history.add(ended([0] * 3, [1, 2, 3], won=[1, nan, 0], never=[nan] * 3, length=[7, 7, 7]))
    assert history.means == {"return": 2, "length": 2, "won": 0.5, "info length": 7}


@pytest.mark.parametrize("stop", [1, 10, 80])
def test_a_resumed_history_goes_on_as_if_never_stopped(stop):
    rng, whole, resumed = np.random.default_rng(0), History(3), History(3)
    for update in range(100):
        if update == stop:
            saved, resumed = json.dumps(resumed.state_dict()), History(3)
            resumed.load_state_dict(json.loads(saved))
        assert resumed.means == whole.means
        stats = ended(rng.choice(3, 4, p=[0.6, 0.25, 0.15]), rng.random(4))
        for history in (whole, resumed):
            history.add(stats)
            history.mark(update, 100, 0)
    assert resumed.state_dict() == whole.state_dict()
    assert (resumed.ended, resumed.is_settled) == (400, True)


def test_a_long_curve_is_thinned_but_has_its_last_point():
    history = History(1)
    history.add(ended([0], [5]))
    for steps in range(1, 10_001):
        history.mark(steps, 10_000, 0)
    assert [point["steps"] for point in history.curve] == [*range(1, 10_000, 10), 10_000]


class Pays(gymnasium.Env):
    """Five points a step. It observes how many steps have passed."""

    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)

    def __init__(self, length=3):
        self._length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self._steps += 1
        return np.float32([self._steps]), 5.0, self._steps == self._length, False, {}


def history_of(env, num_envs, steps, **keywords):
    history, keywords = History(num_envs), keywords | {"autoreset_mode": "SameStep"}
    with vecenv.make(env, num_envs, num_workers=0, **keywords) as envs:
        envs.reset(seed=0)
        for _ in range(steps):
            envs.step(np.zeros(num_envs, int))
        history.add(envs.log())
    return history


def test_more_episodes_in_one_update_than_the_log_keeps():
    history = history_of(lambda: Pays(length=1), 50, 210)
    assert (history.ended, history.means) == (10_500, {"return": 5, "length": 1})


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *[(0.14, "0.140"), (-0.001234, "-0.00123"), (3.14159, "3.14"), (21, "21.0")],
        *[(2383.46, "2383.5"), (0, "0.0"), (1.5e-7, "1.50e-07")],
        *[(math.nan, "nan"), (-math.inf, "-inf")],
    ],
)
def test_in_digits(value, text):
    assert in_digits(value) == text


def episode(env, seed=None, action=0):
    """Its rewards, and its last info."""
    env.reset(seed=seed)
    rewards = []
    while True:
        _, reward, terminated, truncated, info = env.step(action)
        rewards.append(reward)
        if terminated or truncated:
            return rewards, info


def reshaped(env):
    return wrappers.ClipReward(wrappers.NormalizeReward(env), -1, 1)


@pytest.mark.parametrize(
    "build",
    [lambda: keeping_score(reshaped(Pays())), lambda: reshaped(keeping_score(Pays()))],
    ids=["in the factory", "as wrappers"],
)
def test_the_score_is_counted_beneath_reshaped_rewards(build):
    training, playing = ReportsTheTask(build()), PlaysTheTask(build())
    for _ in range(2):
        rewards, info = episode(training)
        assert max(rewards) == 1
        assert info == {TASK_RETURN: 15, TASK_LENGTH: 3}
        assert episode(playing)[0] == [5, 5, 5]


def test_the_task_of_a_doom_env_is_its_scenario_without_shaping():
    from vecenv.doom import DoomEnv

    with DoomEnv("basic", reward_scale=0.01) as doom:
        task = keeping_score(wrappers.TimeLimit(doom, 5))
        rewards, info = episode(ReportsTheTask(task), seed=0)
        assert (rewards, info[TASK_RETURN]) == ([-0.01] * 5, -5)
        assert episode(PlaysTheTask(task), seed=0)[0] == [-1] * 5


def test_an_abandoned_episode_adds_nothing_to_the_next():
    env = ReportsTheTask(keeping_score(Pays()))
    env.reset()
    env.step(0)
    assert episode(env)[1] == {TASK_RETURN: 15, TASK_LENGTH: 3}


class Arcade(Pays):
    """Its own emulator. A life lasts 40 frames, and every tenth frame pays five points."""

    observation_space, action_space = spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Discrete(3)
    _frameskip = 1

    def __init__(self):
        self.ale = self

    def reset(self, **keywords):
        super().reset(**keywords)
        return self.observation_space.low, {}

    def step(self, action):
        self._steps += 1
        return (
            self.observation_space.low,
            5.0 * (self._steps % 10 == 0),
            not self.lives(),
            False,
            {},
        )

    def lives(self):
        return max(3 - self._steps // 40, 0)

    def game_over(self):
        return not self.lives()

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "LEFT"]

    def getScreenGrayscale(self, screen):
        screen.fill(0)


def as_sb3_does(env):
    atari = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    return atari.AtariWrapper(env, noop_max=2, frame_skip=2)


def as_gymnasium_does(env):
    pytest.importorskip("cv2")
    env = wrappers.AtariPreprocessing(env, noop_max=2, frame_skip=2, terminal_on_life_loss=True)
    return wrappers.ClipReward(env, -1, 1)


@pytest.mark.parametrize("wrap", [as_sb3_does, as_gymnasium_does])
def test_a_score_is_of_a_whole_game(wrap):
    for inner in (keeping_score(wrap(Arcade())), wrap(keeping_score(Arcade()))):
        env = PlaysTheTask(inner)
        assert [sum(episode(env, seed)[0]) for seed in (0, 1)] == [60, 60]


@pytest.mark.filterwarnings("error:.*Env.reset")
@pytest.mark.parametrize("wrap", [as_sb3_does, as_gymnasium_does])
def test_a_score_in_the_real_emulator_takes_all_lives(wrap):
    pytest.importorskip("ale_py")
    with gymnasium.make("ale_py:ALE/Breakout-v5", frameskip=1) as game:
        episode(PlaysTheTask(keeping_score(wrap(game))), seed=0, action=1)
        assert game.unwrapped.ale.lives() == 0


def test_a_game_that_was_cut_off_does_not_go_on_in_the_next_score():
    env = wrappers.TimeLimit(PlaysTheTask(keeping_score(as_sb3_does(Arcade()))), 10)
    assert [sum(episode(env, seed=0)[0]) for _ in range(3)] == [10, 10, 10]


@pytest.mark.parametrize(
    ("wrap", "games", "points"), [(as_sb3_does, 2, 60), (as_gymnasium_does, 6, 20)]
)
def test_training_reports_the_games_that_it_plays(wrap, games, points):
    """After a lost life SB3's wrapper plays on, and Gymnasium's starts a new game."""
    layers, keywords = [keeping_score, wrap, ReportsTheTask], [TASK_RETURN, TASK_LENGTH]
    history = history_of(Arcade, 1, 120, wrappers=layers, info_keywords=keywords)
    assert (history.ended, history.means["return"]) == (games, points)
    assert history.means["length"] == pytest.approx(points, rel=0.2)


def normalizing(length=3):
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Pays(length)))


def statistics_after(length):
    env = ReportsTheTask(normalizing(length))
    episode(env)
    return env.running_statistics()


def test_pooled_statistics_are_of_all_that_the_envs_have_seen():
    statistics, seen = pooled([statistics_after(2), statistics_after(9)]), [*range(3), *range(10)]
    name = "NormalizeObservation.obs_rms"
    assert statistics[f"{name}.mean"] == pytest.approx([np.mean(seen)], rel=1e-3)
    assert statistics[f"{name}.var"] == pytest.approx([np.var(seen)], rel=1e-3)
    assert "NormalizeReward.return_rms.var" in statistics


def test_statistics_gain_no_weight_by_being_handed_out_and_pooled_again():
    statistics = pooled([statistics_after(2), statistics_after(9)])
    envs = [ReportsTheTask(with_statistics(normalizing(), statistics, False)) for _ in range(2)]
    for name, again in pooled([env.running_statistics() for env in envs]).items():
        assert again == pytest.approx(statistics[name]), name


@pytest.mark.parametrize("frozen", [True, False])
def test_wrappers_start_from_given_statistics(frozen):
    env = with_statistics(normalizing(), statistics_after(8), frozen)
    first = env.reset()[0]
    seen = [*range(9)] + [0] * (not frozen)
    assert first.dtype == np.float32
    assert first == pytest.approx([-np.mean(seen) / np.std(seen)], rel=1e-3)
    episode(env)
    assert (env.reset()[0] == first) == frozen


def test_two_wrappers_of_a_kind_keep_their_own_statistics():
    trained = ReportsTheTask(wrappers.NormalizeObservation(normalizing()))
    episode(trained)
    statistics = trained.running_statistics()
    fresh = with_statistics(wrappers.NormalizeObservation(normalizing()), statistics, True)
    assert fresh.env.env.obs_rms.mean == pytest.approx([1.5], rel=1e-3)
    assert fresh.obs_rms.mean == trained.get_wrapper_attr("obs_rms").mean != 1.5


class GivesMask(Pays):
    def __init__(self, action_space, mask):
        super().__init__(length=2)
        self.action_space, self._mask = action_space, mask

    def action_masks(self):
        return self._mask

    def reset(self, **keywords):
        return super().reset(**keywords)[0], {MASK: self._mask}

    def step(self, action):
        *outcome, terminated, truncated, _ = super().step(action)
        return *outcome, terminated, truncated, {} if terminated else {MASK: self._mask}


TWO, THREE, NUMBER = spaces.Discrete(2), spaces.Discrete(3), spaces.Box(0, 1)
TWO_AND_THREE = spaces.MultiDiscrete([2, 3])
OF_TWO, OF_THREE = np.int8([0, 1]), np.int8([1, 1, 0])


@pytest.mark.parametrize("source", ["info", "method"])
@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (THREE, OF_THREE, "110"),
        (THREE, [False, True, False], "010"),
        (TWO_AND_THREE, (OF_TWO, OF_THREE), "01110"),
        (TWO_AND_THREE, np.array([0, 1, 1, 1, 0], bool), "01110"),
        (
            spaces.MultiDiscrete([[2, 3], [3, 2]]),
            ((OF_TWO, OF_THREE), (OF_THREE, OF_TWO)),
            "0111011001",
        ),
        (spaces.MultiBinary(2), [True, False, True, True], "1011"),
        (spaces.Dict(a=TWO, b=THREE), {"b": OF_THREE, "a": OF_TWO}, "01110"),
        (spaces.Dict(a=NUMBER, b=THREE), {"b": OF_THREE}, "110"),
        (spaces.Dict(a=TWO, b=THREE), {"a": None, "b": OF_THREE}, "11110"),
        (spaces.Tuple([NUMBER, TWO]), (None, OF_TWO), "01"),
        (spaces.Tuple([NUMBER, TWO]), (0, 1), "01"),
        (spaces.Tuple([TWO_AND_THREE, TWO]), ((OF_TWO, OF_THREE), OF_TWO), "0111001"),
        (spaces.Tuple([spaces.Dict(a=TWO), THREE]), ({"a": OF_TWO}, OF_THREE), "01110"),
    ],
)
def test_a_mask_is_moved_into_the_observation(source, space, mask, expected):
    env = Masked(GivesMask(space, mask), source, len(expected))
    observations = [env.reset()[0], env.step(None)[0], env.step(None)[0]]
    assert all(each in env.observation_space for each in observations)
    assert [each[OBSERVATION] for each in observations] == [0, 1, 2]
    masks = ["".join(map(str, each[MASK])) for each in observations]
    assert masks == [expected, expected, "1" * len(expected)]


@pytest.mark.parametrize(
    ("source", "origin"), [("info", r"info\['action_mask'\]"), ("method", r"action_masks\(\)")]
)
@pytest.mark.parametrize(
    ("space", "mask"),
    [
        *[(TWO_AND_THREE, each) for each in (None, [], {}, OF_THREE, [0] * 5, {"a": OF_TWO})],
        (spaces.Dict(a=TWO, b=THREE), {"a": OF_TWO, "typo": OF_THREE}),
        (spaces.Dict(a=TWO, b=THREE), {}),
        (spaces.Tuple([TWO, THREE]), (OF_TWO,)),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(source, origin, space, mask):
    with pytest.raises(ValueError, match=f"{origin} must say .* the 5 choices .* masks=false"):
        Masked(GivesMask(space, mask), source, 5).reset()
