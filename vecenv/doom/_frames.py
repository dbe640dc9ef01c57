"""From one of the engine's image buffers to an observation."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecenv._base.frames import AreaResize, resizer
from vecenv._base.opencv import load_cv2
from vecenv.doom._classes import CLASSES
from vecenv.doom._screen import Screen

_DENSE_ABOVE, _DENSE_BELOW = 0.05, 0.12
"""How far from the horizon the rows are half as dense, in shares of the way to the screen's top."""


@dataclass(frozen=True)
class FrameOptions:
    size: tuple[int, int] | None
    crop: tuple[int, int, int, int] | None
    color: bool
    channels_first: bool
    frame_stack: int
    normalize: bool
    resize: str
    dense_horizon: bool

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
        if self.resize not in ("area", "fast"):
            raise ValueError(f"resize is 'area' or 'fast', not {self.resize!r}.")
        for name in ("color", "channels_first", "normalize", "dense_horizon"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} is True or False, not {getattr(self, name)!r}.")


class _Resize(NamedTuple):
    width_height: tuple[int, int]
    interpolation: int
    window: Any = None


class Frames:
    """Crops, resizes and stacks the frames of one buffer."""

    def __init__(self, buffer: str, screen: Screen, options: FrameOptions, horizon: float) -> None:
        is_picture = buffer in ("screen", "automap")
        self._color = is_picture and bool(options.color)
        self._convert = screen.converter(options.color) if is_picture else None
        # Averaging or scaling the numbers of objects would invent other objects.
        has_numbers = buffer in ("labels", "classes")
        way = "nearest" if has_numbers else options.resize
        self._normalize = options.normalize and not has_numbers
        self._may_pool = buffer != "classes"

        height, width = screen.height, screen.width
        top, bottom, left, right = map(int, options.crop or (0, 0, 0, 0))
        cropped = (height - top - bottom, width - left - right)
        if min(cropped) < 1:
            raise ValueError(
                f"crop={options.crop} leaves nothing of a screen {height} high and {width} wide. "
                "Its numbers are the margins to remove: (top, bottom, left, right)."
            )
        self._window = np.s_[top : height - bottom, left : width - right] if options.crop else None
        height, width = map(int, options.size or cropped)
        rows, self._picked_rows = screen.height, None
        if options.dense_horizon:  # Two rows are picked for each that the resize leaves.
            rows = 2 * height
            self._picked_rows = _rows_around(horizon, range(top, screen.height - bottom), rows)
            top, bottom, cropped = 0, 0, (rows, cropped[1])
            self._window = np.s_[0:rows, left : screen.width - right]
        source, margins = (rows, screen.width, *[3] * self._color), (top, bottom, left, right)
        self._by_area = resizer(
            AreaResize(source, (height, width), margins, bool(options.channels_first))
        )
        self._resizes = [] if way == "area" else _resizes(way, cropped[::-1], (width, height))
        """OpenCV's steps, for the other ways."""

        self._depth = options.frame_stack
        self._history: list[np.ndarray] = []
        self._replaced: np.ndarray | None = None
        self._axis = 0 if options.channels_first else 2
        channels = 3 if self._color else 1
        self._frame_shape, shape = (
            (count, height, width) if options.channels_first else (height, width, count)
            for count in (channels, channels * self._depth)
        )
        self.space = (
            spaces.Box(0, 1, shape, np.float32)
            if self._normalize
            else spaces.Box(0, len(CLASSES) - 1 if buffer == "classes" else 255, shape, np.uint8)
        )

    def forget(self) -> None:
        self._history, self._replaced = [], None

    def close_step(self, max_pool: bool) -> None:
        """Keep the frame that the agent saw, which the vector env may have pooled from two."""
        if max_pool and self._may_pool and self._replaced is not None:
            self._history[-1] = np.maximum(self._replaced, self._history[-1])
        self._replaced = None

    def observe(self, image: np.ndarray, same_step: bool) -> np.ndarray:
        """Add a frame or replace the newest, and return the observation as a new array."""
        if self._picked_rows is not None:
            image = image.take(self._picked_rows, 0)
        if self._convert:
            image = self._convert(image)
        if self._resizes:
            frame = self._resized_by_opencv(image)
        else:
            self._by_area(image, frame := np.empty(self._frame_shape, np.uint8))
        if self._normalize:
            frame = np.divide(frame, 255, dtype=np.float32)
        if self._depth == 1:
            return frame
        if same_step:
            self._replaced, self._history[-1] = self._history[-1], frame
        else:
            self._history = [*self._history[1:], frame] if self._history else [frame] * self._depth
        return np.concatenate(self._history, self._axis)

    def _resized_by_opencv(self, image: np.ndarray) -> np.ndarray:
        frame = image[self._window] if self._window else image
        for width_height, interpolation, window in self._resizes:
            source = frame[window] if window else frame
            frame = load_cv2().resize(source, width_height, interpolation=interpolation)
        if self._color and self._axis == 0:
            return frame.transpose(2, 0, 1).copy()
        return frame.reshape(self._frame_shape)


def _rows_around(horizon: float, rows: range, count: int) -> np.ndarray:
    """Things grow as they come nearer and leave the horizon, so the gaps between rows may too."""
    offsets = (np.array(rows) + 0.5 - horizon) / horizon
    density = 1 / (1 + np.abs(offsets) / np.where(offsets < 0, _DENSE_ABOVE, _DENSE_BELOW))
    shares = density.cumsum() / density.sum()
    return rows.start + shares.searchsorted((np.arange(count) + 0.5) / count)


def _resizes(way: str, source: tuple[int, ...], target: tuple[int, int]) -> list[_Resize]:
    """The fast way halves by area for as long as it can, and does the rest bilinearly."""
    cv2 = load_cv2()
    if way == "nearest":
        return [_Resize(target, cv2.INTER_NEAREST)]
    resizes = []
    width, height = source
    while width >= 2 * target[0] and height >= 2 * target[1]:
        is_even = width % 2 == height % 2 == 0
        width, height = width // 2, height // 2
        window = None if is_even else np.s_[: 2 * height, : 2 * width]
        resizes.append(_Resize((width, height), cv2.INTER_AREA, window))
    return [*resizes, _Resize(target, cv2.INTER_LINEAR)]


def _are_integers(values: Any, count: int, least: int) -> bool:
    return (
        isinstance(values, list | tuple)
        and len(values) == count
        and all(isinstance(value, Integral) and int(value) >= least for value in values)
    )
