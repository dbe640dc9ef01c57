"""Recording a vector env: rendering its envs, and streaming the frames to a file through ffmpeg."""

import math
import os
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import ArrayLike

from vecenv._core.errors import ignoring, reraise_interrupt
from vecenv._media.tiling import Image, as_rgb, tile_images

# Recording a vector env.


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
        """Whether a clip is open."""
        return self._clip is not None

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        # Gymnasium's own vector envs take the mask out of `options`.
        """Reset the envs with this `seed` and these `options`, and record if a clip is due."""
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
        """Step the envs with these `actions`, and record a frame if a clip is open or due."""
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
        """Finish the current clip, and close the envs with these `kwargs`."""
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


# A vector env's tiled pictures: one after each step, or for Doom one of each tic.

_TICS_PER_SECOND = 35.0


class Camera:
    """`every_tic` has an effect only on Doom envs that have a `render_resolution`."""

    def __init__(self, envs: Any, every_tic: bool) -> None:
        self._envs = engine = envs.unwrapped
        self._shows_tics = (
            every_tic
            and hasattr(engine, "call_envs")
            and all(engine.call("has_wrapper_attr", "_render_tics"))
            and all(engine.get_attr("render_resolution"))
        )
        self._filmed: list[int] = []
        """The envs that are keeping the pictures of their tics."""
        self.fps = playback_fps(envs.metadata, getattr(engine, "frame_skip", 1))
        """At which the pictures play in real time."""
        if self._shows_tics:
            self.fps = _TICS_PER_SECOND

    def pictures(self, env_ids: list[int]) -> list[Image]:
        """What has happened since the last call."""
        if self._shows_tics:
            self._filmed = env_ids
            by_env = self._envs.call_envs(env_ids, "_render_tics", True)
            # An env whose episode has ended keeps its last picture for the rest of the step.
            return [
                tile_images([own[min(tic, len(own) - 1)] for own in by_env])
                for tic in range(max(map(len, by_env)))
            ]
        if hasattr(self._envs, "render_tiled"):
            return [self._envs.render_tiled(env_ids)]
        frames = self._envs.render()
        return [tile_images(frames[env_id] for env_id in env_ids)]

    def pause(self) -> None:
        if self._filmed:
            self._envs.call_envs(self._filmed, "_render_tics", False)
            self._filmed = []


# Streaming frames to a video file through ffmpeg.

_DEFAULT_FPS = 30
_PATIENCE_SECONDS = 60.0
# Players need yuv420p, which needs even sides.
_EVEN_SIDES = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p"
_OUTPUT_OPTIONS = {
    ".mp4": f"{_EVEN_SIDES} -c:v libx264 -preset veryfast -crf 20 -movflags +faststart",
    ".webm": f"{_EVEN_SIDES} -c:v libvpx-vp9 -deadline realtime -cpu-used 6 -crf 30 -b:v 0",
    # Browsers slow down GIFs above 50 frames/s. One palette for the whole clip would make
    # ffmpeg hold every frame; with one for each, its differences between frames go wrong.
    ".gif": "-filter_complex fps=min(source_fps\\,50),split[a][b];"
    "[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none -gifflags 0",
}


def playback_fps(metadata: dict[str, Any], frame_skip: int = 1) -> float:
    """The rate at which one picture per agent step plays in the env's real time."""
    return float(metadata.get("render_fps") or _DEFAULT_FPS) / frame_skip


def check_video_path(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in _OUTPUT_OPTIONS:
        raise ValueError(
            f"Cannot tell the video format of {os.fspath(path)!r}: "
            f"end the file's name with one of {', '.join(_OUTPUT_OPTIONS)}."
        )


def check_video_settings(path: str | os.PathLike[str], fps: float) -> None:
    check_video_path(path)
    if not 0 < fps < math.inf:
        raise ValueError(f"fps must be a positive number, not {fps!r}.")


class VideoEncoder:
    """One video file, begun at the first `write` and complete after `close`."""

    def __init__(self, path: str | os.PathLike[str], fps: float) -> None:
        check_video_settings(path, fps)
        self.path = Path(path)
        self.frame_count = 0
        self._fps = fps
        self._ffmpeg: _Ffmpeg | None = None

    def write(self, frame: ArrayLike) -> None:
        image = np.ascontiguousarray(as_rgb(frame))
        if self._ffmpeg is None:
            self._size = image.shape[:2]
            self._ffmpeg = _Ffmpeg(self.path, self._size, self._fps)
            weakref.finalize(self, self._ffmpeg.finish)
        if image.shape[:2] != self._size:
            raise ValueError(
                f"Frame {self.frame_count} of {self.path} has size {image.shape[:2]}, but the "
                f"video began with {self._size}. Render every frame at one size."
            )
        self._ffmpeg.send(image.data)
        self.frame_count += 1

    def close(self) -> None:
        if self._ffmpeg is not None:
            self._ffmpeg.finish()


class _Ffmpeg:
    def __init__(self, path: Path, size: tuple[int, ...], fps: float) -> None:
        import imageio_ffmpeg

        command = [
            imageio_ffmpeg.get_ffmpeg_exe(),
            *["-y", "-loglevel", "error", "-f", "rawvideo", "-pix_fmt", "rgb24"],
            *["-s", f"{size[1]}x{size[0]}", "-framerate", str(fps), "-i", "pipe:0"],
            *_OUTPUT_OPTIONS[path.suffix.lower()].split(),
            f"file:{path.absolute()}",
        ]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("wb").close()  # ffmpeg would report an unwritable path some frames later.
        self._path = path
        self._owner_pid = os.getpid()
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115
        # Unlike a pipe, a socket can be ended while a forked child still holds it.
        self._input, their_end = socket.socketpair()
        self._input.settimeout(_PATIENCE_SECONDS)
        with their_end:
            # In a group of its own, ffmpeg outlasts Ctrl-C and completes the file.
            self._process = subprocess.Popen(
                command,
                stdin=their_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=self._messages,
                process_group=0,
            )

    def send(self, pixels: memoryview) -> None:
        try:
            self._input.sendall(pixels)
        except OSError as error:
            reraise_interrupt(error)
            self.finish()
            raise RuntimeError(f"The encoder of {self._path} takes no more frames.") from error

    def finish(self) -> None:
        if self._messages.closed or os.getpid() != self._owner_pid:
            return
        with self._input, ignoring(OSError):
            self._input.shutdown(socket.SHUT_WR)
        with self._messages:
            try:
                status = self._process.wait(_PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
                status = self._process.wait()
            self._messages.seek(0)
            messages = self._messages.read(1000).decode(errors="replace").strip()
        if status:
            ending = f"signal {-status}" if status < 0 else f"exit status {status}"
            raise RuntimeError(
                f"ffmpeg failed to write {self._path} ({ending}). {messages}".strip()
            )
