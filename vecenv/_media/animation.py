"""Showing pictures at a steady rate."""

import time

from numpy.typing import ArrayLike

from vecenv._media.window import Window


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
