import contextlib
import functools
import os

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.doom.support import IDLE, LEFT, episode, kill_engine, raw_game, write_config
from tests.support import assert_same
from vecenv.doom import DoomEnv


def play(envs, steps, seed=None):
    envs.action_space.seed(0)
    first = [] if seed is None else [envs.reset(seed=seed)]
    return first + [envs.step(envs.action_space.sample()) for _ in range(steps)]


def ends(results):
    return sum(int((step[2] | step[3]).sum()) for step in results if len(step) == 5)


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("doom") / "short.cfg", "episode_timeout = 30")


@pytest.fixture(scope="module")
def played_by_sync(short):
    with contextlib.closing(SyncVectorEnv([functools.partial(DoomEnv, short)] * 4)) as sync:
        return play(sync, 100, seed=0)


@pytest.mark.parametrize("workers", range(5))
def test_any_number_of_workers_equals_sync(short, played_by_sync, workers):
    assert ends(played_by_sync) >= 12
    with vecenv.make(short, 4, num_workers=workers) as envs:
        assert_same(play(envs, 100, seed=0), played_by_sync)


@pytest.mark.parametrize("seeding", ["gymnasium", "episode"])
def test_seeded_episodes_differ_within_a_run_and_match_across_runs(seeding):
    def first_frames():
        # One step lasts a whole episode.
        with vecenv.make("doom/health_gathering", 2, frame_skip=2100, seeding=seeding) as envs:
            first = [envs.reset(seed=7)[0]]
            later = [envs.step([IDLE, IDLE])[0] for _ in range(8)][1::2]
        return [frame.tobytes() for batch in first + later for frame in batch]

    frames = first_frames()
    assert len(set(frames)) == 10
    assert first_frames() == frames


def test_the_last_skip_stops_at_the_timeout(short, doom):
    singly = episode(doom(short), seed=0, action=LEFT)
    with vecenv.make(short, 1, frame_skip=4, env_kwargs={"reward_scale": 0.5}) as envs:
        envs.reset(seed=0)
        steps = [envs.step([LEFT]) for _ in range(8)]
        stats = envs.log()
    assert [step[1][0] for step in steps] == [-2] * 7 + [-1]
    assert (steps[-1][2][0], steps[-1][3][0]) == (False, True)
    assert_same([step[0][0] for step in steps], [singly[i][0] for i in [*range(4, 30, 4), 30]])
    assert (stats.returns.tolist(), stats.lengths.tolist()) == ([-15], [8])
    assert {name: list(values) for name, values in stats.extras.items()} == {
        "kills": [0],
        "scenario_return": [-30],
    }


def test_kills_are_logged():
    with vecenv.make("doom/defend_the_center", 1, frame_skip=8) as envs:
        assert ends(play(envs, 150, seed=0)) >= 2
        stats = envs.log()
    assert stats.extras["kills"].sum() > 0
    assert_same(stats.extras["kills"] - 1, stats.returns)  # 1 for a kill, -1 for dying.


def test_a_factory_may_return_a_game():
    factories = [raw_game, functools.partial(raw_game, started=True), DoomEnv]
    with vecenv.VecEnv(factories, frame_skip=4, num_workers=1) as envs:
        observations, _ = envs.reset(seed=[5, 5, 5])
        assert (observations == observations[2]).all()
        assert envs.step([IDLE] * 3)[1].tolist() == [-4] * 3
        assert [envs.get_game_variables(i) for i in range(3)] == [{"AMMO2": 50}] * 3


def test_a_game_with_delta_buttons_keeps_them_all():
    with vecenv.make(lambda: raw_game("deathmatch"), 1) as envs:
        shapes = {name: space.shape for name, space in envs.single_action_space.items()}
        assert shapes == {"binary": (17,), "continuous": (3,)}
        assert play(envs, 3, seed=0)[-1][0] in envs.observation_space


@pytest.mark.parametrize(
    ("env_id", "wrappers"),
    [("VizdoomBasic-v1", []), ("VizdoomBasicNotifications-MultiBinary-v1", [gymnasium.Wrapper])],
)
def test_vizdooms_own_ids(env_id, wrappers):
    options = {"frame_skip": 40}
    with vecenv.make(env_id, 2, env_kwargs=options, wrappers=wrappers, num_workers=1) as envs:
        results = play(envs, 12, seed=0)
        variables = envs.get_game_variables(1)
    assert os.listdir() == []
    full_id = f"vizdoom.gymnasium_wrapper:{env_id}"
    factories = [lambda: gymnasium.make(full_id, **options)] * 2
    with contextlib.closing(SyncVectorEnv(factories)) as sync:
        expected = play(sync, 12, seed=0)
        game = sync.envs[1].unwrapped.game
        (variable,) = game.get_available_game_variables()
        assert variables == {variable.name: game.get_game_variable(variable)}
    assert ends(expected) >= 2
    assert_same(results, expected)


def test_a_killed_engine_is_healed_without_a_trace(short):
    options = {"frame_stack": 2, "shaping": {"AMMO2": 0.1}}
    keywords = {"frame_skip": 4, "num_workers": 1, "max_restarts": 1}
    with vecenv.make(short, 2, env_kwargs=options, **keywords) as envs:
        expected = play(envs, 20, seed=0) + play(envs, 20)
        expected_log = envs.log()
        results = play(envs, 20, seed=0)
        kill_engine(envs.worker_pids[0])
        assert_same(results + play(envs, 20), expected)
        assert envs.restart_count == 1
        assert_same(envs.log().extras, expected_log.extras)


def test_a_checkpoint_continues_in_other_workers(short, tmp_path):
    keywords = {"frame_skip": 4, "journal": True, "env_kwargs": {"frame_stack": 3}}
    paths, expected = [tmp_path / f"{i}.checkpoint" for i in range(10)], []
    with vecenv.make(short, 2, num_workers=1, **keywords) as envs:
        play(envs, 20, seed=0)
        for path in paths:  # One at every point of an episode, and after its end.
            envs.save_state(path)
            expected.append((envs.observations.copy(), play(envs, 10)))
    with vecenv.make(short, 2, num_workers=2, **keywords) as envs:
        for path, (observations, later) in reversed(list(zip(paths, expected, strict=True))):
            assert_same(envs.load_state(path)[0], observations)
            assert_same(play(envs, 10), later)


def test_max_pool_takes_the_brighter_of_the_last_two_frames(doom):
    singly = episode(doom(), seed=0, steps=4, action=LEFT)
    with vecenv.make("doom/basic", 1, frame_skip=4, max_pool=True, num_workers=0) as envs:
        envs.reset(seed=0)
        assert_same(envs.step([LEFT])[0][0], np.maximum(singly[3][0], singly[4][0]))
