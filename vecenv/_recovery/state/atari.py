"""The state of Atari's emulator, with the last action and the screen that it leaves out."""

import functools
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

# What Atari's emulator holds beside the state that it gives: an action, and its screen.
#
# Sticky actions decide by a generator whether a frame repeats the last action. The state has that
# generator, as text, and lacks the action. So the action is found by trying which one plays the
# coming sticky frames alike, and is put back by a frame that cannot stick.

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
        """Whether the state can be copied now.

        It cannot while a frame is half rendered, as Qbert's is after a reset.
        """
        state = emulator_state(self._emulator)
        return not (is_half_rendered(state) or state.startswith(_NEVER_COPIED, _STRING_AT + 4))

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
        if is_half_rendered(played[-1]):
            # This state lets every action stick, so the held one stays.
            finish_frame(self._emulator)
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


# Atari's emulator, whose generator outlives an episode, and under some wrappers its game too.

_PRESSES = 30
PROCESSOR, _STATUS_AT = b"M6502Low", 60
_MOST_PARTS_OF_A_FRAME = 1000


def is_emulator(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("ale_py"), "ALEInterface", None)


def emulator_state(emulator: Any) -> bytes:
    return bytes(emulator.cloneState(include_rng=True).serialize())


def set_emulator_state(emulator: Any, state: bytes) -> None:
    emulator.restoreState(sys.modules["ale_py"].ALEState(state))


def is_half_rendered(state: bytes) -> bool:
    """The processor then ran out of instructions, and was not stopped by the frame's end."""
    return PROCESSOR in state and not state[state.index(PROCESSOR) + _STATUS_AT]


def finish_frame(emulator: Any) -> None:
    """Play a half-rendered frame to its end.

    Given another state now, the emulator would render on past the screen's end.
    """
    for _ in range(_MOST_PARTS_OF_A_FRAME):
        if not is_half_rendered(emulator_state(emulator)):
            return
        if emulator.game_over():
            emulator.reset_game()
        emulator.act(emulator.getLegalActionSet()[0])


def hold_each_action(emulator: Any, state: bytes) -> Iterator[None]:
    """Make each action in turn the one that may stick, since the emulator's state leaves it out.

    That matters only for a `state` in the middle of a game: a new game holds no action.
    """
    finish_frame(emulator)
    set_emulator_state(emulator, state)
    in_a_game = emulator.getEpisodeFrameNumber() and not emulator.game_over()
    if in_a_game and emulator.getFloat("repeat_action_probability"):
        for action in dict.fromkeys(emulator.getMinimalActionSet() + emulator.getLegalActionSet()):
            for _ in range(_PRESSES):  # A press is ignored whenever the last action sticks.
                emulator.act(action)
            yield


# The screen of Atari's emulator, which is no part of its state and cannot be set.
#
# So after a restore, the emulator's methods for reading it give the stored one, until it plays on.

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
    """Patch the emulator's readers of the screen to give a held one.

    It patches the class, as instances take no attributes.
    """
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
