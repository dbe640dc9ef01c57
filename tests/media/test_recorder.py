import gc

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import vecenv
from tests.media.support import Counter, levels, read_video
from vecenv import VideoRecorder


def play(recorder, steps):
    recorder.reset(seed=0)
    for _ in range(steps):
        _, _, done, _, _ = recorder.step(recorder.action_space.sample())
        if done.any() and recorder.metadata["autoreset_mode"] is AutoresetMode.DISABLED:
            recorder.reset(options={"reset_mask": done})


def clips(recorder):
    return {path.name: levels(path) for path in recorder.videos}


def test_without_a_trigger_one_clip_holds_the_whole_grid(tmp_path):
    with VideoRecorder(SyncVectorEnv([Counter] * 3), tmp_path / "all.mp4") as recorder:
        play(recorder, 5)
    assert recorder.closed
    assert clips(recorder) == {"all.mp4": [0, 20, 40, 60, 100, 120]}
    assert read_video(tmp_path / "all.mp4").frames.shape[1:] == (32, 48, 3)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_episode_clip_holds_that_episode_alone(tmp_path, mode):
    envs = vecenv.VecEnv([lambda: Counter(2), Counter], num_workers=0, autoreset_mode=mode)
    finished = []
    with VideoRecorder(
        envs,
        tmp_path / "clip.mp4",
        env_ids=[1],
        episode_trigger=lambda episode: episode in (1, 2),
        on_video=finished.append,
    ) as recorder:
        play(recorder, 12)
        assert not recorder.recording
    # A same-step autoreset leaves no moment to render the last state.
    count = 3 if mode is AutoresetMode.SAME_STEP else 4
    assert clips(recorder) == {
        "clip-episode-1.mp4": [100, 120, 140, 160][:count],
        "clip-episode-2.mp4": [0, 20, 40, 60][:count],
    }
    assert finished == recorder.videos


def test_step_clips_render_only_the_chosen_env_and_only_while_recording(tmp_path):
    envs = vecenv.VecEnv([Counter] * 3, num_workers=2)
    options = {"env_ids": [0], "step_trigger": lambda step: step % 6 == 0, "length": 3}
    with VideoRecorder(envs, tmp_path / "clip.mp4", **options) as recorder:
        play(recorder, 11)
        assert envs.get_attr("renders") == (6, 0, 0)
    assert clips(recorder) == {"clip-step-0.mp4": [0, 20, 40], "clip-step-6.mp4": [140, 160, 0]}


def test_an_exception_leaves_a_playable_clip(tmp_path):
    recorder = VideoRecorder(SyncVectorEnv([Counter]), tmp_path / "clip.mp4")
    with pytest.raises(KeyError), recorder:
        play(recorder, 2)
        raise KeyError
    assert clips(recorder) == {"clip.mp4": [0, 20, 40]}


def test_an_unwritable_path_is_reported_once(tmp_path):
    (tmp_path / "clip.mp4").mkdir()
    with VideoRecorder(SyncVectorEnv([Counter]), tmp_path / "clip.mp4") as recorder:
        with pytest.raises(IsADirectoryError):
            recorder.reset()
        play(recorder, 1)
    assert recorder.videos == []


def test_doom_plays_in_real_time_despite_frame_skip(tmp_path):
    envs = vecenv.make("doom/basic", 2, frame_skip=4)
    with VideoRecorder(envs, tmp_path / "doom.mp4") as recorder:
        play(recorder, 9)
        last = envs.render_tiled()
    video = read_video(tmp_path / "doom.mp4")
    assert video.fps == pytest.approx(35 / 4)
    assert video.frames.shape == (10, *last.shape)
    assert np.abs(video.frames[-1].astype(int) - last).mean() < 8 < last.std()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "clip.avi"}, r"\.mp4, \.webm, \.gif"),
        ({"env_ids": [2]}, "from 0 to 1"),
        ({"env_ids": []}, "from 0 to 1"),
        ({"env_ids": 0}, "must list"),
        ({"length": 0}, "length must be"),
        ({"fps": 0}, "fps must be"),
        ({"step_trigger": 100}, "function"),
        ({"envs": SyncVectorEnv([lambda: Counter(render_mode=None)])}, "render_mode='rgb_array'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        VideoRecorder(**{"envs": SyncVectorEnv([Counter] * 2), "path": "clip.mp4", **options})


def test_a_dropped_recorder_leaves_the_envs_open(tmp_path):
    with vecenv.VecEnv([Counter], num_workers=0) as envs:
        VideoRecorder(envs, tmp_path / "clip.mp4")
        gc.collect()
        assert not envs.closed
