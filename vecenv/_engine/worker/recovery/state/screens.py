"""The screen of Atari's emulator, which is no part of its state and cannot be set.

So after a restore, the emulator's methods for reading it give the stored one, until it plays on.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

_COLORS = 256
_READERS = ("getScreen", "getScreenGrayscale", "getScreenRGB")

Screen = list[Any]
"""The moment, the compressed palette indices, and each index's gray and RGB values."""
_held: dict[int, Screen] = {}
"""By the emulator's id."""


def take_screen(emulator: Any) -> Screen:
    if held := _held_by(emulator):
        return held
    indices, gray, rgb = (getattr(emulator, name)() for name in _READERS)
    pixel_with = np.zeros(_COLORS, np.intp)
    pixel_with[indices.ravel()] = np.arange(indices.size)
    palettes = gray.ravel()[pixel_with].tobytes(), rgb.reshape(-1, 3)[pixel_with].tobytes()
    return [_moment(emulator), zlib.compress(indices, 1), *palettes]


def hold_screen(emulator: Any, screen: Screen) -> None:
    """It counts for as long as the emulator is at the moment when it was taken."""
    emulator_class: Any = type(emulator)
    _give_held_screens(emulator_class)
    _held[id(emulator)] = screen


def _moment(emulator: Any) -> list[Any]:
    frames = emulator.getFrameNumber(), emulator.getEpisodeFrameNumber()
    return [*frames, emulator.getRAM().tobytes()]


def _held_by(emulator: Any) -> Screen | None:
    if id(emulator) in _held and _held[id(emulator)][0] != _moment(emulator):
        del _held[id(emulator)]
    return _held.get(id(emulator))


@functools.cache
def _give_held_screens(emulator_class: type) -> None:
    """On the class, as its instances take no attributes."""
    for name in _READERS:
        setattr(emulator_class, name, _reader(name, getattr(emulator_class, name)))


def _reader(name: str, read_own: Callable[..., Any]) -> Callable[..., Any]:
    def read(emulator: Any, *buffer: np.ndarray) -> Any:
        result = read_own(emulator, *buffer)
        if screen := _held_by(emulator):
            pixels = buffer[0] if buffer else result
            _, compressed, gray, rgb = screen
            data = zlib.decompressobj().decompress(compressed, pixels.size)
            palette = dict(zip(_READERS, (bytes(range(_COLORS)), gray, rgb), strict=True))[name]
            colors = np.frombuffer(palette, np.uint8).reshape(_COLORS, -1)
            pixels[...] = colors[np.frombuffer(data, np.uint8)].reshape(pixels.shape)
        return result

    return read
