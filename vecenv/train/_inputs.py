"""How each leaf of an observation is read, as plain data that a run can store."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from vecenv.train._spaces import category_ranges, leaves_of, name_of_leaf

SMALLEST_IMAGE_SIDE = 12
_SMALLEST_FLAT_IMAGE_SIDE = 32
"""For floats in two axes, where a table of features is likelier than a picture."""
_PIXEL_RANGES = ((0, 1), (0, 255), (-1, 1))


@dataclass(frozen=True)
class Input:
    """`kind` is image, vector, audio, text or categories."""

    path: list[Any]
    kind: str
    shape: list[int]
    low: list[int] = field(default_factory=list)
    high: list[int] = field(default_factory=list)
    """These two hold the first and last value of each category."""
    channels_last: bool = False
    brightest: float = 1.0
    padded: bool = True
    """These three are an image's. Without padding, a CNN can miss its last rows and columns."""

    def __str__(self) -> str:
        if self.kind == "image":
            *planes, height, width = np.roll(self.shape, int(self.channels_last)).tolist()
            scale = f", divided by {self.brightest:g}" * (self.brightest != 1)
            depth = int(np.prod(planes))
            reading = f"an image of {height}x{width} with {depth} channel{'s' * (depth > 1)}{scale}"
        else:
            reading = {
                "vector": f"a vector of {int(np.prod(self.shape))} numbers",
                "categories": f"one-hot, {sum(self.high) - sum(self.low) + len(self.low)} wide",
                "audio": "sound, by its loudness in bands",
                "text": "text, by the words in it",
            }[self.kind]
        return f"{name_of_leaf('observation', self.path)} is read as {reading}"


def inputs_of(space: Space[Any], read_as: Mapping[str, str]) -> list[Input]:
    leaves = {name_of_leaf("observation", path): (path, leaf) for path, leaf in leaves_of(space)}
    readings = {}
    for key, reading in read_as.items():
        name = key if key in leaves else f"observation.{key}"
        if name not in leaves or not isinstance(leaves[name][1], spaces.Box | spaces.MultiBinary):
            boxes = [n for n, (_, leaf) in leaves.items() if isinstance(leaf, spaces.Box)]
            guess = difflib.get_close_matches(name, boxes, 1) or boxes
            raise ValueError(f"read_as names {key!r}, which is no Box here. Choose from {guess}.")
        readings[name] = reading
    return [_input(path, leaf, readings.get(name)) for name, (path, leaf) in leaves.items()]


def _input(path: list[Any], space: Space[Any], reading: str | None) -> Input:
    shape = list(space.shape or ())
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Input(path, "categories", shape, *category_ranges(space))
    if space.dtype is not None and space.dtype.kind == "U":  # Text, or MiniGrid's missions.
        return Input(path, "text", [])
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        place = "".join(f"[{key!r}]" for key in path)
        raise TypeError(
            f"The observation{place} is a {type(space).__name__}, which the trainer cannot read. "
            "It takes Box, Discrete, MultiDiscrete, MultiBinary and Text, and a Dict or Tuple of "
            "them. Convert it with a wrapper."
        )
    low, high = (
        np.asarray(getattr(space, side, n), float) for n, side in enumerate(("low", "high"))
    )
    if reading is None and _is_sound(space):
        return Input(path, "audio", shape)
    if reading == "vector" or (reading is None and not _is_picture(space, low, high)):
        return Input(path, "vector", shape)
    if len(shape) < 2 + (reading == "channels_last"):
        name = name_of_leaf("observation", path)
        raise ValueError(f"read_as takes {name} for {reading}, but its shape is {tuple(shape)}.")
    last = _has_channels_last(shape) if reading in (None, "image") else reading == "channels_last"
    brightest = float(high.max()) if 1 < high.max() < 1 << 16 else 1.0
    return Input(path, "image", shape, channels_last=last, brightest=brightest)


def _is_sound(space: Any) -> bool:
    shape = space.shape
    return bool(space.dtype == np.int16 and len(shape) == 2 and shape[0] > 256 and shape[1] <= 2)


def _is_picture(space: Any, low: np.ndarray, high: np.ndarray) -> bool:
    shape = list(space.shape)
    if len(shape) < 2 or np.ptp(low.clip(-1e9)) or np.ptp(high.clip(max=1e9)):
        return False
    sides = shape[-3:-1] if _has_channels_last(shape) else shape[-2:]
    if space.dtype.itemsize == 1:
        return bool(min(sides) >= SMALLEST_IMAGE_SIDE)
    least = SMALLEST_IMAGE_SIDE if len(shape) > 2 else _SMALLEST_FLAT_IMAGE_SIDE
    return (low.min(), high.max()) in _PIXEL_RANGES and min(sides) >= least


def _has_channels_last(shape: list[int]) -> bool:
    """Two equal sides are the picture's. Otherwise the channels are the shorter end."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    if middle >= SMALLEST_IMAGE_SIDE and middle in (first, last):
        return middle != last
    return last < first
