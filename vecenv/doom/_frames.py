"""From one of the engine's image buffers to an observation."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import vizdoom
from gymnasium import spaces

from vecenv._core.frames import AreaResize, resizer
from vecenv._core.imports import load_cv2
from vecenv.doom._variables import member

# The engine's screen settings, and its pixel formats.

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
    """Set the game's screen and buffers.

    With a `palette`, the engine hands over its colour numbers, which is the least work.
    """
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
        problem = f"it does not render the {missing[0]} buffer"
    else:
        return
    raise ValueError(f"The DoomGame is already started, and {problem}. Leave out its init() call.")


# Cropping, resizing and stacking frames.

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


# The buffer "classes": what kind of thing each pixel shows.

CLASSES = (
    *("Wall", "Floor", "Self", "Player", "Monster", "Explosive", "Hazard"),
    *("Health", "Armor", "Ammo", "Weapon", "Key", "Powerup", "Power", "Artifact"),
    *("PuzzleItem", "QuestItem", "Token", "InteractiveObject", "Breakable", "Bridge"),
    *("Decoration", "Vegetation", "LightSource", "DynamicLight", "Gore", "Gibs", "SFX"),
    *("MapSpot", "ScriptThing", "Internal", "Other"),
)
"""The name of each number in the buffer. All but the first two and the last are ViZDoom's."""
_NUMBERS = {name: number for number, name in enumerate(CLASSES)}
_OTHER = _NUMBERS["Other"]
# The engine gives the map itself the labels 0 and 1, and lists only objects.
_WITHOUT_OBJECTS = np.array([_NUMBERS["Wall"], _NUMBERS["Floor"], *[_OTHER] * 254], np.uint8)


def classes_of(state: Any) -> np.ndarray:
    """The engine's labels tell objects apart, with other numbers in every frame."""
    table = _WITHOUT_OBJECTS.copy()
    for label in state.labels:
        table[label.value] = _NUMBERS.get(label.object_category, _OTHER)
    return load_cv2().LUT(state.labels_buffer, table)
