"""From the engine's state to an observation."""

import string
import warnings
from typing import Any

import numpy as np
import vizdoom
from gymnasium import spaces

from vecenv.doom._frames import FrameOptions, Frames, Screen, classes_of, configure_screen
from vecenv.doom._launch import EngineLauncher
from vecenv.doom._variables import Variables, hint

_IMAGES = ("depth", "labels", "classes", "automap")
BUFFERS = (*_IMAGES, "gamevariables", "audio", "notifications")
"""The names that the option `buffers` takes."""
_MOST_CHARACTERS = 32_768
_ABOVE_STATUS_BAR = 168 / 200


class Observer:
    def __init__(
        self,
        buffers: list[str],
        resolution: Any,
        options: FrameOptions,
        variables: Variables,
        tics: int,
        has_status_bar: bool,
    ) -> None:
        for name in buffers:
            if name not in BUFFERS:
                raise ValueError(f"buffers has the unknown name {name!r}. {hint(name, BUFFERS)}")
        if "gamevariables" in buffers and not variables.names:
            raise ValueError(
                "buffers asks for 'gamevariables', and this game has none. "
                "Add some, as in variables=['HEALTH']."
            )
        self._buffers, self._resolution, self._options = buffers, resolution, options
        self.variables, self.frame_stack = variables, options.frame_stack
        self._audio_tics = self._notification_tics = tics
        self._share_of_view = _ABOVE_STATUS_BAR if has_status_bar else 1

    @property
    def columns(self) -> list[str]:
        """The names of the numbers in "gamevariables"."""
        return list(self.variables.names) if "gamevariables" in self._buffers else []

    def configure(self, game: vizdoom.DoomGame, launcher: EngineLauncher) -> None:
        """Have the engine make what the observation needs, and nothing else."""
        enabled = [name for name in self._buffers if name != "gamevariables"]
        enabled = ["labels" if name == "classes" else name for name in enabled]
        options = self._options
        wants_palette = options.resize == "fast" and not (options.color or game.is_running())
        palette = launcher.files.wads.palette if wants_palette else None
        self.screen: Screen = configure_screen(
            game, self._resolution, options.color, palette, enabled
        )
        self.size_buffers(game)

    def size_buffers(self, game: vizdoom.DoomGame) -> None:
        """An engine reads these sizes only as it starts."""
        for name, tics in (("audio", self._audio_tics), ("notifications", self._notification_tics)):
            if not game.is_running():
                getattr(game, f"set_{name}_buffer_size")(tics)
            elif name in self._buffers and getattr(game, f"get_{name}_buffer_size")() != tics:
                raise ValueError(
                    f"The DoomGame is already started, and its {name} buffer does not hold the "
                    f"{tics} tics of a step. Leave out its init() call."
                )

    def make_space(self, game: vizdoom.DoomGame) -> spaces.Space[Any]:
        images = [name for name in self._buffers if name in _IMAGES]
        horizon = self.screen.height * self._share_of_view / 2
        self._frames = {
            n: Frames(n, self.screen, self._options, horizon) for n in ("screen", *images)
        }
        self._screen_frames = self._frames["screen"]
        parts: dict[str, Any] = {name: frames.space for name, frames in self._frames.items()}
        if "gamevariables" in self._buffers:
            limit = float(np.finfo(np.float32).max) / 2
            shape = (len(self.variables.names),)
            parts["gamevariables"] = spaces.Box(-limit, limit, shape, np.float32)
        if "audio" in self._buffers:
            parts["audio"] = audio_space(game, self._audio_tics)
        if "notifications" in self._buffers:
            parts["notifications"] = spaces.Text(
                _MOST_CHARACTERS, min_length=0, charset=string.printable
            )
        self._space = spaces.Dict(parts) if self._buffers else parts["screen"]
        return self._space

    def cover_frames(self, frames: int, outermost_space: Any) -> bool:
        """Let the last of `frames` steps tell of them all. True if the engine must start anew."""
        self._notification_tics *= frames
        if "audio" in self._buffers and lengthen_audio(self._space, outermost_space, frames):
            self._audio_tics *= frames
        return "audio" in self._buffers or "notifications" in self._buffers

    def forget(self) -> None:
        for frames in self._frames.values():
            frames.forget()

    def close_step(self, max_pool: bool) -> None:
        for frames in self._frames.values():
            frames.close_step(max_pool)

    def observe(self, state: Any, same_step: bool = False, stale: bool = False) -> Any:
        """`same_step` replaces the newest stacked frame. A `stale` state has been heard before."""
        if not self._buffers:
            return self._screen_frames.observe(state.screen_buffer, same_step)
        observation: dict[str, Any] = {
            name: frames.observe(_image_of(state, name), same_step)
            for name, frames in self._frames.items()
        }
        if "gamevariables" in self._buffers:
            values = list(self.variables.read().values())
            observation["gamevariables"] = np.array(values, np.float32)
        if "audio" in self._buffers:
            audio = state.audio_buffer
            observation["audio"] = np.zeros_like(audio) if stale else audio.copy()
        if "notifications" in self._buffers:
            observation["notifications"] = "" if stale else state.notifications_buffer
        return observation


def _image_of(state: Any, buffer: str) -> np.ndarray:
    return classes_of(state) if buffer == "classes" else getattr(state, f"{buffer}_buffer")


# Audio and notifications. Unlike a frame, they must cover every tic of a step.


def audio_space(game: vizdoom.DoomGame, tics: int) -> spaces.Box:
    samples = int(game.get_audio_sampling_rate()) // vizdoom.DEFAULT_TICRATE * tics
    return spaces.Box(-(2**15), 2**15 - 1, (samples, 2), np.int16)


def lengthen_audio(own: Any, outermost: Any, frames: int) -> bool:
    """Make room for `frames` steps of audio in an env's space, if its wrappers allow that."""
    audio = own["audio"]
    if not (isinstance(outermost, spaces.Dict) and outermost.spaces.get("audio") == audio):
        warnings.warn(
            f"A wrapper has changed the observation, so its audio covers only 1 of the {frames} "
            "frames of a step. Give frame_skip to the Doom env, and not to the vector env.",
            stacklevel=2,
        )
        return False
    shape = (audio.shape[0] * frames, 2)
    longer = spaces.Box(audio.low.min(), audio.high.max(), shape, audio.dtype)
    own["audio"] = outermost["audio"] = longer
    return True
