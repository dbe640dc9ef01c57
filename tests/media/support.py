"""A real X server, a video reader, and an env whose pictures say where it is."""

import contextlib
import ctypes
import ctypes.util
import os
import shutil
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from tests.support import ROOT, eventually

# With no window manager, windows open at the top left. A small picture is scaled up to here.
IN_THE_PICTURE = (34, 34)


class Counter(gymnasium.Env):
    """Its gray level is 100 in odd episodes, plus 20 for each step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 40}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, np.inf, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=3, size=(16, 24), render_mode="rgb_array"):
        self.length, self.size, self.render_mode = length, size, render_mode
        self.episode, self.renders = -1, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps, np.float32), 1.0, self.steps == self.length, False, {}

    def render(self):
        self.renders += 1
        level = (self.episode % 2 * 100 + self.steps * 20) % 256
        return np.full((*self.size, 3), level, np.uint8)


def read_video(path):
    import cv2

    capture = cv2.VideoCapture(str(path))
    frames = []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    fps = capture.get(cv2.CAP_PROP_FPS)
    capture.release()
    return SimpleNamespace(frames=np.array(frames), fps=fps)


def levels(path):
    """The `Counter` level at the top left of each frame."""
    return [round(frame[:8, :8].mean() / 20) * 20 for frame in read_video(path).frames]


def environment(**changes):
    """Variables for a child that has no display, and imports this checkout from any folder."""
    kept = {key: value for key, value in os.environ.items() if "DISPLAY" not in key}
    return {**kept, "PYTHONPATH": str(ROOT), **changes}


def skip_without_windows():
    import cv2

    if not cv2.currentUIFramework():
        pytest.skip("OpenCV's headless build is installed")


@contextlib.contextmanager
def x_server(*options):
    skip_without_windows()
    if not shutil.which("Xvfb"):
        pytest.skip("Xvfb is not installed")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "1280x1024x24"]
    with subprocess.Popen(
        [*command, "-noreset", *options], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        try:
            server.display = f":{int(server.stdout.readline())}"
            yield server
        finally:
            server.terminate()


@contextlib.contextmanager
def running_on(server, *arguments):
    """Qt ends a process whose X server goes away, so windows open in a child."""
    command = [sys.executable, *map(textwrap.dedent, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, env=environment(DISPLAY=server.display)
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def screenshot(server):
    from PIL import ImageGrab

    return np.asarray(ImageGrab.grab(xdisplay=server.display))


def area_of(color, server):
    """Top, left, height and width of what has this color on the screen, or None."""
    rows, columns = np.nonzero((screenshot(server) == color).all(axis=-1))
    if not rows.size:
        return None
    return rows.min(), columns.min(), np.ptp(rows) + 1, np.ptp(columns) + 1


def counter_plays(server):
    """Whether a `Counter` comes to the screen, and goes through three levels."""
    seen = set()

    def look():
        red, green, blue = screenshot(server)[IN_THE_PICTURE]
        # Black is also the empty screen, and every level is a multiple of 4.
        if red == green == blue != 0 and red % 4 == 0:
            seen.add(red)
        return len(seen) >= 3

    return eventually(look, 30)


def press_q(server):
    """With no window manager, keys go to the window under the pointer."""
    if not ctypes.util.find_library("Xtst"):
        pytest.skip("libXtst is not installed")
    top, left = IN_THE_PICTURE
    xlib, xtest = (ctypes.CDLL(ctypes.util.find_library(name)) for name in ("X11", "Xtst"))
    xlib.XOpenDisplay.restype = ctypes.c_void_p
    display = ctypes.c_void_p(xlib.XOpenDisplay(server.display.encode()))
    xtest.XTestFakeMotionEvent(display, 0, left, top, 0)
    for down in (True, False):
        xtest.XTestFakeKeyEvent(display, xlib.XKeysymToKeycode(display, ord("q")), down, 0)
    xlib.XCloseDisplay(display)
