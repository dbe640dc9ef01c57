"""Recording a vector env."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from vecenv._media.camera import Camera
from vecenv._media.encoder import VideoEncoder, check_video_settings


class VideoRecorder(VectorWrapper):
    """Stream the tiled screens of `envs` to `.mp4` (H.264), `.webm` or `.gif` files.

    Without a trigger, one clip is written to `path`, from the first reset until `close`.
    With one, each clip is named like `<stem>-step-2000.mp4` or `<stem>-episode-3.mp4`, and
    ends with the episode. Episodes are those of the first recorded env.

    Args:
        envs: A vector env with `render_mode="rgb_array"`.
        path: The file; its suffix picks the format.
        env_ids: The envs to show, by default all. No other env renders.
        step_trigger: Given the number of `step` calls so far, says whether to start a clip.
        episode_trigger: The same, given the number of an episode that begins, from 0.
        length: End each clip after this many frames instead.
        fps: Frames per second. By default the video plays in the env's real time.
        on_video: Called with the path of each finished clip.
        seconds: In place of `length`, end each clip when it has played for so long.
        every_tic: For Doom envs with a `render_resolution`, record a frame for each tic of a step.
    """

    def __init__(
        self,
        envs: VectorEnv,
        path: str | os.PathLike[str],
        *,
        env_ids: Sequence[int] | None = None,
        step_trigger: Callable[[int], bool] | None = None,
        episode_trigger: Callable[[int], bool] | None = None,
        length: int | None = None,
        fps: float | None = None,
        on_video: Callable[[Path], object] | None = None,
        seconds: float | None = None,
        every_tic: bool = False,
    ) -> None:
        super().__init__(envs)
        if envs.render_mode != "rgb_array":
            raise ValueError(
                f"Cannot record envs whose render_mode is {envs.render_mode!r}: "
                "make them with render_mode='rgb_array'."
            )
        if length is not None and not (isinstance(length, int | np.integer) and length > 0):
            raise ValueError(f"length must be a positive number of frames, not {length!r}.")
        for trigger in (step_trigger, episode_trigger):
            if trigger is not None and not callable(trigger):
                raise TypeError(
                    f"A trigger is a function such as `lambda n: n % 100 == 0`, not {trigger!r}."
                )
        if seconds is not None and not (length is None and 0 < seconds < math.inf):
            raise ValueError(f"seconds must be above 0, and not given with length: {seconds!r}.")
        self._camera = Camera(envs, every_tic)
        fps = self._camera.fps if fps is None else fps
        check_video_settings(path, fps)
        self.videos: list[Path] = []
        """The finished clips, oldest first."""
        self._path = Path(path)
        self._env_ids = _checked_ids(env_ids, envs.num_envs)
        self._step_trigger = step_trigger
        self._episode_trigger = episode_trigger
        self._has_trigger = step_trigger is not None or episode_trigger is not None
        self._length = math.ceil(seconds * fps) if seconds else length
        self._fps = fps
        self._on_video = on_video
        self._autoreset = AutoresetMode(envs.metadata.get("autoreset_mode", "NextStep"))
        self._clip: VideoEncoder | None = None
        self._steps = 0
        self._episode = -1
        self._episode_over = False

    @property
    def recording(self) -> bool:
        return self._clip is not None

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        # Gymnasium's own vector envs take the mask out of `options`.
        mask = options.get("reset_mask") if isinstance(options, dict) else None
        result = self.env.reset(seed=seed, options=options)
        if mask is None or mask[self._env_ids[0]]:
            first = self._episode < 0
            self._begin_episode()
            if first:
                self._consult_step_trigger()
            self._capture()
        return result

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        _, _, terminated, truncated, _ = result
        lead = self._env_ids[0]
        done = bool(terminated[lead] or truncated[lead])
        self._steps += 1
        if self._episode_over or (done and self._autoreset is AutoresetMode.SAME_STEP):
            self._begin_episode()
        else:
            self._episode_over = done
        self._consult_step_trigger()
        self._capture()
        if self._episode_over:
            self._end_episode()
        return result

    def stop(self) -> None:
        """Finish the current clip, if any, and leave the envs open."""
        clip, self._clip = self._clip, None
        if clip is None or not clip.frame_count:
            return
        clip.close()
        self.videos.append(clip.path)
        if self._on_video is not None:
            self._on_video(clip.path)

    def close(self, **kwargs: Any) -> None:
        try:
            self.stop()
        finally:
            self.env.close(**kwargs)

    def __del__(self) -> None:
        """Older Gymnasium would close the envs here, while their owner may still use them."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin_episode(self) -> None:
        self._end_episode()
        self._episode += 1
        self._episode_over = False
        if not self._has_trigger and self._episode == 0:
            self._clip = VideoEncoder(self._path, self._fps)
        self._consult(self._episode_trigger, "episode", self._episode)

    def _end_episode(self) -> None:
        if self._has_trigger and self._length is None:
            self.stop()

    def _consult_step_trigger(self) -> None:
        self._consult(self._step_trigger, "step", self._steps)

    def _consult(self, trigger: Callable[[int], bool] | None, unit: str, count: int) -> None:
        if self._clip is None and trigger is not None and trigger(count):
            path = self._path.with_stem(f"{self._path.stem}-{unit}-{count}")
            self._clip = VideoEncoder(path, self._fps)

    def _capture(self) -> None:
        if self._clip is None:
            self._camera.pause()
            return
        for picture in self._camera.pictures(self._env_ids):
            try:
                self._clip.write(picture)
            except (OSError, RuntimeError):
                self._clip = None  # A broken clip is reported once, and never listed in `videos`.
                raise
            if self._clip.frame_count == self._length:
                return self.stop()


def _checked_ids(env_ids: Sequence[int] | None, num_envs: int) -> list[int]:
    ids = np.arange(num_envs) if env_ids is None else np.asarray(env_ids)
    listed = ids.ndim == 1 and ids.size > 0 and ids.dtype.kind in "iu"
    if not listed or ids.min() < 0 or ids.max() >= num_envs or len(set(ids)) < len(ids):
        raise ValueError(
            f"env_ids must list different envs from 0 to {num_envs - 1}, not {env_ids!r}."
        )
    return [int(i) for i in ids]
