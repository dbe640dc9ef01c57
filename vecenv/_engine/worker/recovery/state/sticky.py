"""Atari's sticky actions, which decide by a generator whether a frame repeats the last action.

The emulator's state has that generator, as text, and lacks the action. So the action is found by
trying which one plays the coming sticky frames alike, and is put back by a frame that cannot stick.
"""

import re
import sys
from typing import Any

import numpy as np

from vecenv._engine.worker.recovery.state.emulator import (
    emulator_state,
    is_emulator,
    set_emulator_state,
)

_WORDS = 624
_GENERATOR = re.compile(rb"(?<![\d ])(?:\d+ ){%d}\d+" % _WORDS)
_NEVER_STICKS, _ALWAYS_STICKS = 0x12DD9BB3, 0
"""Words from which the twister draws its largest and its smallest number."""
_FRAMES_AHEAD = 200
_STRING_AT = 28


def sticky_actions_for(value: Any) -> "StickyActions | None":
    """None unless `value` is an emulator whose state is laid out as expected."""
    if not is_emulator(value):
        return None
    state = emulator_state(value)
    is_known = len(_GENERATOR.findall(state)) == 2
    return (
        StickyActions(value)
        if is_known and _with_generator(state, *_generator_in(state)) == state
        else None
    )


class StickyActions:
    def __init__(self, emulator: Any) -> None:
        self._emulator, self.parts = emulator, (emulator,)
        self._probability = emulator.getFloat("repeat_action_probability")
        actions = emulator.getMinimalActionSet() + emulator.getLegalActionSet()
        self._actions = {action.value: action for action in actions}
        state = emulator_state(emulator)
        self._unsticking = _with_generator(state, [_NEVER_STICKS] * _WORDS, 0)

    def take(self) -> list[Any]:
        """The emulator then has the state that it had, but shows a later frame."""
        if not self._probability or self._emulator.game_over(with_truncation=False):
            return [0]
        state, some = emulator_state(self._emulator), next(iter(self._actions))
        words, position = _generator_in(state)
        bits = np.random.MT19937()
        bits.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": position}}
        sticks = bits.random_raw(2 * _FRAMES_AHEAD)[::2] / 2**32 < self._probability
        # One frame at least, since a new seed can make that one stick.
        frames = max(int(np.append(sticks, False).argmin()), 1)
        sticking = _with_generator(state, [_ALWAYS_STICKS] * _WORDS, 0)
        seen = self._play(sticking, some, frames)
        for held in self._actions:
            self.put([held])
            if self._play(sticking, some, frames) == seen:
                set_emulator_state(self._emulator, state)
                return [held]
        raise ValueError("no action explains what Atari's emulator does")

    def structure(self) -> int:
        return 0

    def put(self, taken: list[Any]) -> None:
        """It leaves the emulator in some other state."""
        if self._probability:
            set_emulator_state(self._emulator, self._unsticking)
            self._emulator.act(self._actions[taken[0]])

    def reseed(self, seed: int) -> None:
        words = np.random.SeedSequence(seed).generate_state(_WORDS).tolist()
        state = _with_generator(emulator_state(self._emulator), words, _WORDS)
        set_emulator_state(self._emulator, state)

    def _play(self, state: bytes, action: int, frames: int) -> list[bytes]:
        set_emulator_state(self._emulator, state)
        played = []
        for _ in range(frames):
            self._emulator.act(self._actions[action])
            played.append(emulator_state(self._emulator))
        return played


def _last_generator(state: bytes) -> re.Match[bytes]:
    """The first is the console's own."""
    return [*_GENERATOR.finditer(state)][-1]


def _generator_in(state: bytes) -> tuple[np.ndarray, int]:
    *words, position = map(int, _last_generator(state)[0].split())
    return np.array(words, np.uint32), position


def _with_generator(state: bytes, words: Any, position: int) -> bytes:
    """The text follows its length, and ends a string that follows its own."""
    found = _last_generator(state)
    text = " ".join(map(str, [*words, position])).encode()
    length = found.start() + len(text) - _STRING_AT
    parts = state[: _STRING_AT - 4], _length(length), state[_STRING_AT : found.start() - 4]
    return b"".join([*parts, _length(len(text)), text, state[found.end() :]])


def _length(length: int) -> bytes:
    return length.to_bytes(4, sys.byteorder)
