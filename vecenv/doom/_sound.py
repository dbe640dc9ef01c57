"""Audio and notifications. Unlike a frame, they must cover every tic of a step."""

import warnings
from typing import Any

import numpy as np
import vizdoom
from gymnasium import spaces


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
