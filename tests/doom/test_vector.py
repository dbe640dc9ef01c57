import contextlib
import functools
import os

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.doom.support import (
    ATTACK,
    IDLE,
    LEFT,
    SCENARIOS,
    ends,
    episode,
    kill_engine,
    play,
    raw_game,
    write_config,
)
from tests.matrix import cases
from tests.support import assert_same
from vecenv.doom import DoomEnv
from vecenv.sampling import Sampler, WorkerSampler
from vecenv.sb3 import SB3VecEnv

pytestmark = pytest.mark.usefixtures("preloaded_workers")


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("doom") / "short.cfg", "episode_timeout = 30")


@pytest.fixture(scope="module")
def played_by_sync(short):
    with contextlib.closing(SyncVectorEnv([functools.partial(DoomEnv, short)] * 4)) as sync:
        return play(sync, 100, seed=0)


@cases("workers", sample=[0, 3], rest=[1, 2, 4])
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


# The checkpoints lie all over an episode. In numbers 2 and 9, one has just ended.
@cases("resumed", sample=[[9, 2, 0]], rest=[range(9, -1, -1)])
def test_a_checkpoint_continues_in_other_workers(short, tmp_path, resumed):
    keywords = {"frame_skip": 4, "journal": True, "env_kwargs": {"frame_stack": 3}}
    paths, expected = [tmp_path / f"{i}.checkpoint" for i in range(10)], []
    with vecenv.make(short, 2, num_workers=1, **keywords) as envs:
        play(envs, 20, seed=0)
        for path in paths:
            envs.save_state(path)
            expected.append((envs.observations.copy(), play(envs, 10)))
    with vecenv.make(short, 2, num_workers=2, **keywords) as envs:
        for number in resumed:
            observations, later = expected[number]
            assert_same(envs.load_state(paths[number])[0], observations)
            assert_same(play(envs, 10), later)


def test_max_pool_takes_the_brighter_of_the_last_two_frames(doom):
    singly = episode(doom(), seed=0, steps=4, action=LEFT)
    with vecenv.make("doom/basic", 1, frame_skip=4, max_pool=True, num_workers=0) as envs:
        envs.reset(seed=0)
        assert_same(envs.step([LEFT])[0][0], np.maximum(singly[3][0], singly[4][0]))


def test_set_attr_takes_effect_or_is_refused():
    with vecenv.make("doom/basic", 1, wrappers=[gymnasium.Wrapper], max_restarts=1) as envs:
        envs.reset(seed=0)
        envs.set_attr("reward_scale", 0.5)
        assert envs.step([IDLE])[1] == -0.5
        envs.set_attr("shaping", {"AMMO2": 100})
        assert min(envs.step([ATTACK])[1] for _ in range(9)) < -100
        assert envs.get_attr("reward_scale") == (0.5,)
        for name, value, message in [
            ("frame_stack", 4, "frame_stack is fixed"),
            ("reward_scale", "2", "finite number"),
            ("skill", 0, "no skill 0"),
        ]:
            with pytest.raises(ValueError, match=message):
                envs.set_attr(name, value)
        kill_engine(envs.worker_pids[0])
        assert envs.step([IDLE])[1] == -0.5 and envs.restart_count == 1


def test_logs_name_the_scenario_and_hold_the_chosen_variables(short, tmp_path):
    options = {"log_variables": ["ammo2", "HEALTH"], "scenario": short}
    with vecenv.make(
        "vecenv/Doom-v0", 1, env_kwargs=options, frame_skip=30, log_dir="logs"
    ) as envs:
        envs.reset(seed=0)
        envs.step([IDLE])
        assert envs.log().extras["AMMO2"].tolist() == [50]
    header, columns, row = (tmp_path / "logs/0.monitor.csv").read_text().splitlines()
    assert '"env_id": "doom/short"' in header
    assert columns == "r,l,t,kills,scenario_return,AMMO2,HEALTH"
    assert row.endswith(",0.0,-30.0,50.0,100.0")


EVERY_OPTION = {
    "skill": 2,
    "frame_skip": 2,
    "frame_stack": 2,
    "resize": "fast",
    "actions": {
        "walk": ["MOVE_FORWARD"],
        "turn": [{"TURN_LEFT_RIGHT_DELTA": 5}],
        "fire": ["ATTACK"],
    },
    "buffers": ["audio", "notifications"],
    "shaping": {"AMMO2": (1, 2)},
    "log_variables": ["ANGLE"],
}


@cases("more", sample=[{"demo_dir": "demos"}], rest=[{"bots": 2}])
def test_every_option_heals_resumes_and_is_sampled(tmp_path, more):
    settings = f"doom_scenario_path = {SCENARIOS}/cig.wad\n" * ("bots" in more)
    config = write_config(tmp_path / "my.cfg", f"{settings}episode_timeout = 40")
    factory = functools.partial(DoomEnv, config, **EVERY_OPTION, **more)

    def policy(observations):
        return np.ones((len(observations["screen"]), 3), int)

    with vecenv.VecEnv([factory], frame_skip=2, max_restarts=1) as envs:
        play(envs, 14, seed=0)
        envs.save_state("saved")
        expected = play(envs, 4) + play(envs, 8)
        envs.load_state("saved")
        results = play(envs, 4)
        kill_engine(envs.worker_pids[0])
        assert_same(results + play(envs, 8), expected)
        assert envs.restart_count == 1 and ends(expected) == 1
        rollouts = [kind(envs, policy, seed=0).steps(12) for kind in (Sampler, WorkerSampler)]
    assert_same(rollouts[0].observations, rollouts[1].observations)
    assert rollouts[0].observations["audio"].shape == (12, 1, 4 * 1260, 2)
    with contextlib.closing(SB3VecEnv([factory], frame_skip=2)) as envs:
        envs.seed(0)
        envs.reset()
        observations, *_ = envs.step(np.ones((1, 3), int))
    assert_same(observations["audio"], rollouts[0].observations["audio"][1])
