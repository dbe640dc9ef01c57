"""From one of the engine's image buffers to an observation."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv._base.opencv import load_cv2
from vecenv.doom._screen import to_rgb


@dataclass(frozen=True)
class FrameOptions:
    size: tuple[int, int] | None
    crop: tuple[int, int, int, int] | None
    color: bool
    channels_first: bool
    frame_stack: int
    normalize: bool

    def __post_init__(self) -> None:
        if self.size is not None and not _are_integers(self.size, count=2, least=1):
            raise ValueError(f"size is (height, width) in pixels, or None, not {self.size!r}.")
        if self.crop is not None and not _are_integers(self.crop, count=4, least=0):
            raise ValueError(
                "crop is the margins (top, bottom, left, right) in pixels, each 0 or more, "
                f"not {self.crop!r}."
            )
        if not _are_integers([self.frame_stack], count=1, least=1):
            raise ValueError(f"frame_stack is an integer of 1 or more, not {self.frame_stack!r}.")
        for name in ("color", "channels_first", "normalize"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} is True or False, not {getattr(self, name)!r}.")


class Frames:
    """Crops, resizes and stacks the frames of one buffer."""

    def __init__(
        self, buffer: str, screen_size: tuple[int, int], screen_format: str, options: FrameOptions
    ) -> None:
        self._cv2 = load_cv2()
        is_picture = buffer in ("screen", "automap")
        self._color = is_picture and options.color
        native = screen_format == ("RGB24" if options.color else "GRAY8")
        self._foreign_format = screen_format if is_picture and not native else None
        # Labels are object numbers: averaging or scaling them would invent objects.
        self._interpolation = (
            self._cv2.INTER_NEAREST if buffer == "labels" else self._cv2.INTER_AREA
        )
        self._normalize = options.normalize and buffer != "labels"

        height, width = screen_size
        top, bottom, left, right = options.crop or (0, 0, 0, 0)
        cropped = (height - top - bottom, width - left - right)
        if min(cropped) < 1:
            raise ValueError(
                f"crop={options.crop} leaves nothing of a screen {height} high and {width} wide. "
                "Its numbers are the margins to remove: (top, bottom, left, right)."
            )
        self._window = np.s_[top : height - bottom, left : width - right] if options.crop else None
        height, width = map(int, options.size or cropped)
        self._width_height = (width, height)

        self._depth = options.frame_stack
        self._history: list[np.ndarray] = []
        self._axis = 0 if options.channels_first else 2
        channels = (3 if self._color else 1) * self._depth
        shape = (channels, height, width) if options.channels_first else (height, width, channels)
        self._gray_shape = (1, height, width) if options.channels_first else (height, width, 1)
        self.space = (
            spaces.Box(0, 1, shape, np.float32)
            if self._normalize
            else spaces.Box(0, 255, shape, np.uint8)
        )

    def forget(self) -> None:
        self._history = []

    def observe(self, image: np.ndarray) -> np.ndarray:
        """Add a frame, and return the observation as a new array."""
        if self._foreign_format:
            image = to_rgb(image, self._foreign_format)
            if not self._color:
                image = self._cv2.cvtColor(image, self._cv2.COLOR_RGB2GRAY)
        if self._window:
            image = image[self._window]
        frame = self._cv2.resize(image, self._width_height, interpolation=self._interpolation)
        if not self._color:
            frame = frame.reshape(self._gray_shape)
        elif self._axis == 0:
            frame = frame.transpose(2, 0, 1).copy()
        if self._normalize:
            frame = np.divide(frame, 255, dtype=np.float32)
        if self._depth == 1:
            return frame
        self._history = [*self._history[1:], frame] if self._history else [frame] * self._depth
        return np.concatenate(self._history, self._axis)


def _are_integers(values: Any, count: int, least: int) -> bool:
    return (
        isinstance(values, list | tuple)
        and len(values) == count
        and all(isinstance(value, Integral) and int(value) >= least for value in values)
    )
