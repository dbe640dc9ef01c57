"""`AtariEnv` is Gymnasium's standard wrappers, bit for bit, wherever vecenv takes an env."""

import copy
import functools
import json
import os
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, ClipReward, FrameStackObservation

import vecenv
from tests.envs import play
from tests.matrix import cases, sampled
from tests.media.support import read_video
from tests.support import assert_same
from vecenv._cli import main
from vecenv.atari import AtariEnv
from vecenv.train._setup.wrappers import standard_atari, wrapped_atari

pytestmark = pytest.mark.usefixtures("preloaded_workers")

GAMES = [spec.name for spec in gymnasium.registry.values() if spec.namespace == "ALE"]
OF_THE_WRAPPER = {
    *("noop_max", "frame_skip", "screen_size", "terminal_on_life_loss"),
    *("grayscale_obs", "grayscale_newaxis", "scale_obs"),
}


def wrapped(game, frame_stack=4, **options):
    own = {name: options.pop(name) for name in OF_THE_WRAPPER & options.keys()}
    game = gymnasium.make(f"ALE/{game}-v5", frameskip=1, render_mode="rgb_array", **options)
    return FrameStackObservation(AtariPreprocessing(game, **own), frame_stack)


def assert_plays_alike(game, episodes, **options):
    ours, theirs = AtariEnv(game, **options), wrapped(game, **options)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    ours.action_space.seed(0)
    for seed in (3, *[None] * (episodes - 1)):
        assert_same(ours.reset(seed=seed), theirs.reset(seed=seed))
        over = False
        while not over:
            action = ours.action_space.sample()
            assert_same(result := ours.step(action), theirs.step(action))
            over = result[2] or result[3]
            result[0].fill(7)  # The caller's own.
        assert_same(ours.render(), theirs.render())


@cases(
    "options",
    [
        {},
        {"terminal_on_life_loss": True, "frame_skip": 3, "scale_obs": True, "frame_stack": 1},
        {"grayscale_obs": False, "screen_size": (64, 50), "max_num_frames_per_episode": 103},
    ],
    [
        {"noop_max": 0},
        {"noop_max": 300, "max_num_frames_per_episode": 50},
        {"frame_skip": 1},
        {"frame_skip": 2},
        {"frame_skip": 7, "frame_stack": 2},
        {"screen_size": (80, 105)},
        {"screen_size": (160, 210)},
        {"screen_size": 224},
        {"terminal_on_life_loss": True},
        {"grayscale_obs": False, "grayscale_newaxis": True, "scale_obs": True},
        {"grayscale_newaxis": True},
        {"mode": 4, "difficulty": 1},
        {"repeat_action_probability": 0.0, "full_action_space": True},
        {"continuous": True, "continuous_action_threshold": 0.3, "noop_max": 0},
        *({"max_num_frames_per_episode": frames} for frames in range(100, 104)),
    ],
)
def test_whole_games_are_those_of_the_wrappers(options):
    assert_plays_alike("Breakout", 3, **options)


@sampled("game", GAMES, [])
def test_every_game(game):
    noop_max = 30 * (AtariEnv(game, noop_max=0).get_action_meanings()[0] == "NOOP")
    assert_plays_alike(game, 2, noop_max=noop_max, max_num_frames_per_episode=6000)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vecenv.make("atari/Brakeout", 1), "Did you mean Breakout"),
        (
            lambda: vecenv.make("atari/Pong", 1, frame_skip=4, num_workers=0),
            "skips 4 frames by itself",
        ),
        (
            lambda: vecenv.VecEnv([lambda: AtariEnv("Pong")], frame_skip=2, num_workers=0),
            "--kwarg frame_skip=2",
        ),
        (lambda: AtariEnv("PongNoFrameskip-v4"), "Did you mean Pong"),
        (lambda: AtariEnv("Pong", frameskip=1), "Did you mean frame_skip"),
        (lambda: AtariEnv("Pong", scale_obs="false"), "True or False"),
        (lambda: AtariEnv("Pong", repeat_action_probability=25), "between 0 and 1"),
        (lambda: AtariEnv("Pong", max_num_frames_per_episode=1e4), "whole number"),
        (lambda: AtariEnv("Pong", screen_size=(1, 2, 3)), "one side or"),
        (lambda: AtariEnv("Pong", frame_stack=0), "frame_stack"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_game_has_many_spellings_and_can_be_copied():
    env = copy.deepcopy(AtariEnv("space invaders", frame_stack=2))
    assert (env.spec.id, env.observation_space.shape) == ("atari/SpaceInvaders", (2, 84, 84))


def test_it_heals_resumes_and_branches_and_logs_the_games_own_score(tmp_path):
    keywords = {
        "env_kwargs": {"max_num_frames_per_episode": 800},
        "wrappers": [functools.partial(ClipReward, max_reward=1)],
    }
    with vecenv.make("atari/SpaceInvaders", 1, max_restarts=1, **keywords) as envs:
        play(envs, 150)
        envs.save_state(tmp_path / "checkpoint")
        snapshots, expected = envs.snapshot(), play(envs, 70, reset=False)
        log = envs.log()
        assert log.extras["game_score"][0] >= 5 * log.returns[0] > 0
        envs.restore(snapshots)
        assert_same(play(envs, 70, reset=False), expected)
        envs.load_state(tmp_path / "checkpoint")
        os.killpg(envs.worker_pids[0], signal.SIGKILL)
        assert_same(play(envs, 70, reset=False), expected)
        assert envs.restart_count == 1


def test_under_stable_baselines3():
    from stable_baselines3.common.vec_env import DummyVecEnv

    from vecenv.sb3 import SB3VecEnv

    options = {"max_num_frames_per_episode": 60}
    plain = DummyVecEnv([lambda: wrapped("Pong", **options)])
    with SB3VecEnv([functools.partial(AtariEnv, "Pong", **options)]) as envs:
        for each in (envs, plain):
            each.seed(0)
        assert_same(envs.reset(), plain.reset())
        for action in np.random.default_rng(0).integers(6, size=(20, 1)):
            assert_same(envs.step(action), plain.step(action))


def test_watch_shows_it_in_colour_and_in_real_time(tmp_path):
    clip = tmp_path / "clip.mp4"
    assert main(f"watch atari/Pong --num-envs 1 --seconds 1 --out {clip}".split()) == 0
    video = read_video(clip)
    assert len(video.frames) == video.fps == 15
    assert np.ptp(video.frames[-1].mean((0, 1))) > 30


BRIEFLY = {"steps": 48, "num_envs": 1, "sampling": "central", "compile": False, "hidden_size": 8}
BRIEFLY |= {"rollout_steps": 16, "minibatch_size": 16, "epochs": 1}


@cases("env", ["ALE/Breakout-v5"], ["PongNoFrameskip-v4", "atari/Breakout"])
def test_the_trainer_learns_from_it_what_a_stored_run_learns_from_the_wrappers(
    env, tmp_path, monkeypatch
):
    import torch

    from vecenv.train import load_envs, train

    monkeypatch.setattr("vecenv.train._training._result", lambda *_: (0, None))
    new, old = tmp_path / "new", tmp_path / "old"
    train(env, new, **BRIEFLY)
    with load_envs(new, 1, num_workers=0) as envs:
        assert envs._pool.call([0], lambda env: type(env.unwrapped)) == [AtariEnv]

    gymnasium_id = env.replace("atari/Breakout", "ALE/Breakout-v5")
    train(gymnasium_id, old, atari_wrappers=True, on_update=lambda _: True, **BRIEFLY)
    saved = json.loads((old / "run.json").read_text())
    del saved["settings"]["atari_wrappers"], saved["request"]["overrides"]["atari_wrappers"]
    (old / "run.json").write_text(json.dumps(saved | {"version": 2}))  # It had no AtariEnv.
    train(gymnasium_id, old, **BRIEFLY)
    ours, theirs = (torch.load(run / "latest.pt") for run in (new, old))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.parametrize("make", [standard_atari, wrapped_atari])
def test_the_trainer_takes_its_options_for_an_id_too(make):
    from vecenv.train._setup.request import RunRequest, Task
    from vecenv.train._setup.settings import choose_settings

    settings = choose_settings(
        RunRequest([Task.parse("ALE/Pong-v5")], {"frame_skip": "2"}), ["atari"]
    )
    env = make("ALE/Pong-v5", frame_skip=settings.frame_skip, frame_stack=3, noop_max=0)
    assert env.reset()[0].shape == (3, 84, 84) and env.step(0)[-1]["episode_frame_number"] == 2
