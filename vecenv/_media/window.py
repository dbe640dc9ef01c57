"""Showing pictures in an OpenCV window."""

import contextlib
import ctypes
import itertools
import os
import subprocess
import sys
import time
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from vecenv._core.imports import load_cv2
from vecenv._media.tiling import as_rgb

_TRIAL_SECONDS = 20.0
_TRIAL = "import sys; sys.path[:] = sys.argv[1:]; import cv2; cv2.namedWindow('vecenv')"
_INSTEAD = "To go without a window, record a video (vecenv.VideoRecorder, vecenv watch --out FILE)."
_QUIT_KEYS = (ord("q"), 27)
_window_numbers = itertools.count()
_working_displays: set[str] = set()


class Window:
    """A window that opens with its first picture."""

    def __init__(self, title: str = "vecenv") -> None:
        self._title = title
        # OpenCV knows windows by name, and two with one title must stay apart.
        self._name = f"vecenv-{next(_window_numbers)}"
        self._cv2: ModuleType | None = None
        self.dismissed = False
        """Whether the user has pressed Q or Esc, or closed the window."""

    def show(self, image: ArrayLike) -> None:
        bgr = np.ascontiguousarray(as_rgb(image, "The image")[..., ::-1])
        if self._cv2 is not None and not self._exists(self._cv2):
            self.dismissed = True
            self._cv2 = None
        cv2 = self._cv2 or self._open()
        cv2.imshow(self._name, bgr)
        if cv2.waitKey(1) in _QUIT_KEYS:
            self.dismissed = True

    def close(self) -> None:
        cv2, self._cv2 = self._cv2, None
        if cv2 is not None and self._exists(cv2):
            cv2.destroyWindow(self._name)
            cv2.waitKey(1)

    def _open(self) -> ModuleType:
        cv2 = load_cv2()
        if not cv2.currentUIFramework():
            raise RuntimeError(
                "Cannot open a window: this is OpenCV's headless build. Replace it: pip uninstall "
                "-y opencv-python-headless && pip install --force-reinstall --no-deps "
                f"opencv-python. {_INSTEAD}"
            )
        if sys.platform not in ("darwin", "win32"):
            _check_display()
            _leave_x_events_to_qt()
        cv2.namedWindow(self._name, cv2.WINDOW_AUTOSIZE | cv2.WINDOW_GUI_NORMAL)
        cv2.setWindowTitle(self._name, self._title)
        self._cv2 = cv2
        return cv2

    def _exists(self, cv2: ModuleType) -> bool:
        try:
            return bool(cv2.getWindowProperty(self._name, cv2.WND_PROP_AUTOSIZE) >= 0)
        except cv2.error:
            return False


def _leave_x_events_to_qt() -> None:
    """Put the system's libX11-xcb ahead of the copy in OpenCV's wheel.

    Qt claims the window's events through that library, and the copy is too old to tell the
    system's libX11. Xlib then takes some of them: keys get lost, or the window stays blank.
    """
    with contextlib.suppress(OSError):
        ctypes.CDLL("libX11-xcb.so.1", mode=ctypes.RTLD_GLOBAL)


def _check_display() -> None:
    """Let a child process try first, because Qt aborts a process that cannot open a window."""
    display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if not display:
        raise RuntimeError(
            "Cannot open a window: there is no display (DISPLAY is not set). "
            f"Use a desktop session or ssh -X. {_INSTEAD}"
        )
    if display in _working_displays:
        return
    command = [sys.executable, "-c", _TRIAL, *sys.path]
    try:
        trial = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_TRIAL_SECONDS:g} s"
    else:
        if trial.returncode == 0:
            _working_displays.add(display)
            return
        cause = trial.stderr.strip().partition("\n")[0] or f"exit status {trial.returncode}"
    raise RuntimeError(
        f"Cannot open a window on display {display} ({cause}). "
        f"Set DISPLAY to a running X server that admits you. {_INSTEAD}"
    )


# Showing pictures at a steady rate.


class Animation(Window):
    """A window whose `show` waits for the picture's turn."""

    def __init__(self, title: str, fps: float) -> None:
        super().__init__(title)
        self._interval = 1 / fps
        self._due = 0.0

    def show(self, image: ArrayLike) -> None:
        now = time.monotonic()
        time.sleep(max(0.0, self._due - now))
        self._due = max(self._due, now) + self._interval
        super().show(image)
