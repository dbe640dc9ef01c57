"""The engine's screen settings, and its pixel formats."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import vizdoom

from vecenv._base.opencv import load_cv2
from vecenv.doom._names import member

_PLANAR = ("CRCGCB", "CBCGCR")
_RGB_CHANNELS = {
    "CRCGCB": slice(0, 3),
    "CBCGCR": slice(2, None, -1),
    "RGB24": slice(0, 3),
    "BGR24": slice(2, None, -1),
    "RGBA32": slice(0, 3),
    "ARGB32": slice(1, 4),
    "BGRA32": slice(2, None, -1),
    "ABGR32": slice(3, 0, -1),
}


class Screen:
    """The size of the engine's pictures, and how to get colour or gray from their pixels."""

    def __init__(self, game: vizdoom.DoomGame, palette: bytes | None) -> None:
        self.height, self.width = game.get_screen_height(), game.get_screen_width()
        self._format = game.get_screen_format().name
        self._colors = None if palette is None else np.frombuffer(palette, np.uint8).reshape(-1, 3)

    def to_rgb(self, image: np.ndarray) -> np.ndarray:
        """A new (height, width, 3) array."""
        if self._colors is not None:
            return self._colors.take(image, axis=0)
        if self._format == "GRAY8":
            return np.stack([image] * 3, axis=-1)
        if self._format in _PLANAR:
            image = image.transpose(1, 2, 0)
        return image[..., _RGB_CHANNELS[self._format]].copy()

    def converter(self, color: bool) -> Callable[[np.ndarray], np.ndarray] | None:
        """None if the pictures come as they are wanted."""
        if self._format == ("RGB24" if color else "GRAY8"):
            return None
        if color:
            return self.to_rgb
        cv2 = load_cv2()
        if self._colors is None:
            return lambda image: cv2.cvtColor(self.to_rgb(image), cv2.COLOR_RGB2GRAY)
        red, green, blue = self._colors.T
        grays = (0.21 * red + 0.72 * green + 0.07 * blue).astype(np.uint8)  # As the engine's.
        return lambda image: cv2.LUT(image, grays)


def configure_screen(
    game: vizdoom.DoomGame,
    resolution: Any,
    color: bool,
    palette: bytes | None,
    buffers: Collection[str],
) -> Screen:
    """With a `palette`, the engine hands over its colour numbers, which is the least work."""
    if game.is_running():
        _check_started(game, resolution, buffers)
        return Screen(game, None)
    game.set_screen_resolution(_resolution("160x120" if resolution is None else resolution))
    screen_format = "DOOM_256_COLORS8" if palette else "RGB24" if color else "GRAY8"
    game.set_screen_format(vizdoom.ScreenFormat.__members__[screen_format])
    game.set_window_visible(False)
    game.set_sound_enabled(False)
    game.set_render_all_frames(False)
    game.set_objects_info_enabled(False)
    game.set_sectors_info_enabled(False)
    for name in ("audio", "automap", "depth", "labels", "notifications"):
        getattr(game, f"set_{name}_buffer_enabled")(name in buffers)
    return Screen(game, palette)


def check_rendering(mode: Any, resolution: Any) -> None:
    if mode not in ("rgb_array", None):
        raise ValueError(
            f"render_mode is 'rgb_array' or None, not {mode!r}. For a window, use "
            "VecEnv.show() or gymnasium.wrappers.HumanRendering."
        )
    if resolution is not None:
        screen_size(resolution)


def screen_size(resolution: Any) -> tuple[int, ...]:
    """The width and the height."""
    return tuple(map(int, _resolution(resolution).name.removeprefix("RES_").split("X")))


def _resolution(value: Any) -> vizdoom.ScreenResolution:
    if isinstance(value, list | tuple) and len(value) == 2:
        value = f"{max(value)}x{min(value)}"  # Every screen is wider than it is high.
    if isinstance(value, str):
        value = "RES_" + value.upper().removeprefix("RES_")
    return member(vizdoom.ScreenResolution, value, "resolution")


def _check_started(game: vizdoom.DoomGame, resolution: Any, buffers: Collection[str]) -> None:
    if game.get_screen_format() == vizdoom.ScreenFormat.DOOM_256_COLORS8:
        problem = "its screen format holds palette numbers, not colours"
    elif resolution is not None:
        problem = "its resolution cannot change"
    elif missing := [name for name in buffers if not getattr(game, f"is_{name}_buffer_enabled")()]:
        problem = f"it does not draw the {missing[0]} buffer"
    else:
        return
    raise ValueError(f"The DoomGame is already started, and {problem}. Leave out its init() call.")
