"""What Atari's emulator holds beside the state that it gives: an action, and its screen.

Sticky actions decide by a generator whether a frame repeats the last action. The state has that
generator, as text, and lacks the action. So the action is found by trying which one plays the
coming sticky frames alike, and is put back by a frame that cannot stick.
"""

import re
import sys
from typing import Any

import numpy as np

from vecenv._engine.worker.recovery.state.emulator import (
    PROCESSOR,
    emulator_state,
    finish_frame,
    is_emulator,
    is_half_drawn,
    set_emulator_state,
)
from vecenv._engine.worker.recovery.state.screens import hold_screen, take_screen

_WORDS = 624
_GENERATOR = re.compile(rb"(?<![\d ])(?:\d+ ){%d}\d+" % _WORDS)
_NEVER_STICKS, _ALWAYS_STICKS = 0x12DD9BB3, 0
"""Words from which the twister draws its largest and its smallest number."""
_FRAMES_AHEAD = 200
_STRING_AT = 28
_NEVER_COPIED = (b"0db4f4150fecf77e4ce72ca4d04c052f", b"c5930d0e8cdae3e037349bfa08e871be")
"""The checksums of 3D Tic-Tac-Toe and Yars' Revenge, whose frames build on the ones before."""


def atari_for(value: Any) -> "Atari | None":
    """None unless `value` is an emulator whose state is laid out as expected."""
    if not is_emulator(value):
        return None
    state = emulator_state(value)
    is_known = len(_GENERATOR.findall(state)) == 2 and PROCESSOR in state
    is_known = is_known and _with_generator(state, *_generator_in(state)) == state
    return Atari(value) if is_known else None


class Atari:
    def __init__(self, emulator: Any) -> None:
        self._emulator, self.parts = emulator, (emulator,)
        self._probability = emulator.getFloat("repeat_action_probability")
        actions = emulator.getMinimalActionSet() + emulator.getLegalActionSet()
        self._actions = {action.value: action for action in actions}
        self._unsticking = b""

    def can_copy(self) -> bool:
        """Not while a frame is half drawn, as Qbert's is after a reset."""
        state = emulator_state(self._emulator)
        return not (is_half_drawn(state) or state.startswith(_NEVER_COPIED, _STRING_AT + 4))

    def take(self) -> list[Any]:
        screen = take_screen(self._emulator)
        held = self._held_action()
        hold_screen(self._emulator, screen)
        return [held, screen]

    def structure(self) -> int:
        return 0

    def assets(self) -> int:
        return 0

    def put(self, taken: list[Any]) -> None:
        """It leaves the emulator in some other state. Older checkpoints have no screen."""
        held, screen = taken
        finish_frame(self._emulator)
        if self._probability:
            self._hold(held)
        if screen:
            hold_screen(self._emulator, screen)

    def _held_action(self) -> int:
        if not self._probability or self._emulator.game_over(with_truncation=False):
            return 0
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
            self._hold(held)
            if self._play(sticking, some, frames) == seen:
                set_emulator_state(self._emulator, state)
                return held
        raise ValueError("no action explains what Atari's emulator does")

    def _hold(self, action: int) -> None:
        """Play a whole frame in which this action cannot fail to become the held one."""
        self._unsticking = self._unsticking or self._before_a_whole_frame()
        set_emulator_state(self._emulator, self._unsticking)
        self._emulator.act(self._actions[action])

    def _before_a_whole_frame(self) -> bytes:
        """An early state of a new game, with a generator that lets nothing stick."""
        self._emulator.reset_game()
        finish_frame(self._emulator)
        return _with_generator(emulator_state(self._emulator), [_NEVER_STICKS] * _WORDS, 0)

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
        if is_half_drawn(played[-1]):
            finish_frame(
                self._emulator
            )  # This state lets every action stick, so the held one stays.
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
