"""Streaming frames to a video file through ffmpeg."""

import math
import os
import socket
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vecenv._base.errors import ignoring, reraise_interrupt
from vecenv._media.tiling import as_rgb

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
