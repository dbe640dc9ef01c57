"""However frames are skipped, an observation tells of the agent's steps."""

import contextlib
import functools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import MaxAndSkipObservation, TransformObservation
from stable_baselines3.common.env_util import make_vec_env

import vecenv
from tests.doom.support import IDLE, LEFT, RIGHT, episode, raw_game
from tests.support import assert_same
from vecenv.doom import DoomEnv
from vecenv.sb3 import SB3VecEnv

pytestmark = pytest.mark.usefixtures("preloaded_workers")

STACKING = functools.partial(DoomEnv, frame_stack=3)
AUDIO = functools.partial(DoomEnv, "basic_audio", buffers=["audio"])


def wrapped(factory, wrapper=gymnasium.Wrapper):
    return lambda: wrapper(factory())


def observations(factory, action=LEFT, **keywords):
    with vecenv.make(factory, 1, num_workers=0, **keywords) as envs:
        return [envs.reset(seed=0)[0], *(envs.step([action])[0] for _ in range(4))]


def stacked(frames):
    return [np.hstack([frames[max(t - age, 0)] for age in (2, 1, 0)]) for t in range(len(frames))]


class Subclass(DoomEnv):
    def step(self, action):
        return super().step(action)


@pytest.fixture(scope="module")
def stacks():
    return stacked(observations(DoomEnv, frame_skip=4))


@pytest.mark.parametrize(
    ("factory", "keywords"),
    [
        (functools.partial(STACKING, frame_skip=4), {}),
        (wrapped(functools.partial(STACKING, frame_skip=2)), {"frame_skip": 2}),
        (wrapped(STACKING), {"frame_skip": 4}),
        (wrapped(STACKING), {"frame_skip": 4, "wrappers": [gymnasium.Wrapper]}),
        (functools.partial(Subclass, frame_stack=3), {"frame_skip": 4}),
    ],
    ids=["own", "both", "in a wrapper", "between wrappers", "subclass"],
)
def test_the_stack_holds_agent_steps(stacks, factory, keywords):
    assert_same(observations(factory, **keywords), stacks)


def test_the_stack_holds_agent_steps_under_a_wrapper_that_skips(stacks):
    last = observations(wrapped(STACKING, lambda env: MaxAndSkipObservation(env, 4)))[-1]
    assert_same(last[:, :2], stacks[-1][:, :2])


def test_the_stack_holds_agent_steps_in_sb3(stacks):
    keywords = {"frame_skip": 4, "num_workers": 0}
    envs = make_vec_env(STACKING, seed=0, vec_env_cls=SB3VecEnv, vec_env_kwargs=keywords)
    with contextlib.closing(envs):
        assert_same([envs.reset(), *(envs.step(np.array([LEFT]))[0] for _ in range(4))], stacks)


@pytest.mark.parametrize("wrappers", [[], [gymnasium.Wrapper]])
def test_the_stack_holds_the_pooled_frames(wrappers):
    keywords = {"frame_skip": 4, "max_pool": True, "wrappers": wrappers}
    assert_same(observations(STACKING, **keywords), stacked(observations(DoomEnv, **keywords)))


def test_a_checkpoint_whose_stack_holds_tics_still_loads(stacks):
    """It was saved after the first of the steps that `observations` takes."""
    with vecenv.VecEnv([wrapped(STACKING)], frame_skip=4, journal=True) as envs:
        loaded, _ = envs.load_state(Path(__file__).with_name("stacked-tics-format-1.checkpoint"))
        assert_same(loaded[:, -1], stacks[1][:, -1])
        assert_same([envs.step([LEFT])[0] for _ in range(3)][-1], stacks[-1])


@pytest.fixture(scope="module")
def heard():
    """What 4 steps of 4 tics sound like, gathered tic by tic."""
    with AUDIO() as env:
        tics = [step[0]["audio"] for step in episode(env, seed=0, steps=16, action=IDLE)[1:]]
    assert np.std(tics) > 100
    return np.concatenate(tics)


@pytest.mark.parametrize(
    ("factory", "keywords"),
    [
        (functools.partial(AUDIO, frame_skip=4), {}),
        (functools.partial(AUDIO, frame_skip=2), {"frame_skip": 2}),
        (wrapped(AUDIO), {"frame_skip": 4, "max_pool": True}),
        ("VizdoomBasicAudio-v1", {"frame_skip": 4, "max_pool": True}),
    ],
    ids=["own", "both", "pooled", "ViZDoom's id"],
)
def test_audio_covers_every_tic(heard, factory, keywords):
    steps = observations(factory, IDLE, **keywords)[1:]
    assert_same(np.concatenate([step["audio"][0] for step in steps]), heard)


def test_audio_that_a_wrapper_cuts_short_is_reported():
    def audio_alone(env):
        return TransformObservation(env, lambda seen: seen["audio"], env.observation_space["audio"])

    with pytest.warns(UserWarning, match="only 1 of the 4 frames"):
        assert observations(wrapped(AUDIO, audio_alone), frame_skip=4)[-1].shape == (1, 1260, 2)


@pytest.mark.parametrize(
    "factory",
    [
        functools.partial(DoomEnv, "basic_notifications", buffers=["notifications"]),
        "VizdoomBasicNotifications-v1",
    ],
)
def test_a_notification_in_a_skipped_frame_is_seen_once(factory):
    texts = [seen["notifications"][0] for seen in observations(factory, IDLE, frame_skip=4)]
    assert [text.partition(":")[0] for text in texts] == ["", "Shoot", "", "", ""]


def test_a_started_game_keeps_its_screen_when_its_buffers_grow():
    def factory():
        game = raw_game("basic_notifications", screen_format="CRCGCB")
        game.set_notifications_buffer_size(1)
        game.init()
        return DoomEnv(game, buffers=["notifications"])

    seen = observations(factory, IDLE, frame_skip=4)[1]
    assert seen["screen"].shape == (1, 1, 84, 84) and seen["notifications"][0].startswith("Shoot")


def test_the_cue_of_basic_audio_tells_where_the_monster_is(doom):
    env = doom("basic_audio", buffers=["audio"], frame_skip=4)
    for seed in range(6):
        seen, _ = env.reset(seed=seed)
        for _ in range(75):
            left, right = seen["audio"].std(axis=0)
            balance = (left - right) / (left + right + 1e-9)
            action = 1 if abs(balance) < 0.02 else LEFT if balance > 0 else RIGHT
            seen, _, won, out_of_time, _ = env.step(action)
            if won or out_of_time:
                break
        assert won and not seen["audio"].any()


def test_the_cue_of_basic_notifications_names_the_monster_to_kill(doom):
    env = doom("basic_notifications", buffers=["notifications", "labels"], frame_skip=4)
    for seed in range(4):
        env.reset(seed=seed)
        name = env.step(IDLE)[0]["notifications"].split()[-1]
        while state := env.game.get_state():
            (target,) = (label for label in state.labels if label.object_name == name)
            offset = target.x + target.width / 2 - 80
            _, reward, *_ = env.step(1 if abs(offset) < 4 else LEFT if offset < 0 else RIGHT)
        assert reward > 90 and env._episode_extras()["kills"] == 1


def test_a_scenario_without_its_cue_says_so(doom):
    with pytest.warns(UserWarning, match=r"pass buffers=\['notifications'\]"):
        assert doom("basic_notifications").observation_space.shape == (1, 84, 84)


def test_missing_openal_is_named(tmp_path, monkeypatch):
    (tmp_path / "libopenal.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"needs OpenAL.*libopenal1"):
        AUDIO()


def test_a_released_checkpoint_of_a_skip_beneath_a_wrapper_loads_in_silence(caplog):
    wrappers = [functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=30)]
    keywords = {"env_kwargs": {"size": (21, 21)}, "wrappers": wrappers, "frame_skip": 4}
    with vecenv.make("doom/basic", 1, journal=True, num_workers=0, **keywords) as envs:
        envs.load_state(Path(__file__).with_name("skip-format-3.checkpoint"))
        assert "restarted" not in envs.step([0])[-1]
    assert not caplog.text
