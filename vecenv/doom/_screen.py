"""The engine's screen settings, and its pixel formats."""

from collections.abc import Collection
from typing import Any

import numpy as np
import vizdoom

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


def configure_screen(
    game: vizdoom.DoomGame, resolution: Any, color: bool, buffers: Collection[str]
) -> None:
    """Have the engine draw what the observation needs, and nothing else."""
    if game.is_running():
        _check_started(game, resolution, buffers)
        return
    game.set_screen_resolution(_resolution("160x120" if resolution is None else resolution))
    game.set_screen_format(vizdoom.ScreenFormat.RGB24 if color else vizdoom.ScreenFormat.GRAY8)
    game.set_window_visible(False)
    # The weapon's sway carries over into the next episode, whose frames would then depend on more
    # than its seed. The game's own arguments come last, so they can bring it back.
    game.set_game_args(f"+movebob 0 {game.get_game_args()}")
    game.set_sound_enabled(False)
    game.set_render_all_frames(False)
    game.set_objects_info_enabled(False)
    game.set_sectors_info_enabled(False)
    for name in ("audio", "automap", "depth", "labels", "notifications"):
        getattr(game, f"set_{name}_buffer_enabled")(name in buffers)


def to_rgb(image: np.ndarray, screen_format: str) -> np.ndarray:
    """A new (height, width, 3) array."""
    if screen_format == "GRAY8":
        return np.stack([image] * 3, axis=-1)
    if screen_format in _PLANAR:
        image = image.transpose(1, 2, 0)
    return image[..., _RGB_CHANNELS[screen_format]].copy()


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
