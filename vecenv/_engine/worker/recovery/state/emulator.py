"""Atari's emulator, whose generator outlives an episode, and under some wrappers its game too."""

import sys
from collections.abc import Iterator
from typing import Any

_PRESSES = 30
PROCESSOR, _STATUS_AT = b"M6502Low", 60
_MOST_PARTS_OF_A_FRAME = 1000


def is_emulator(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("ale_py"), "ALEInterface", None)


def emulator_state(emulator: Any) -> bytes:
    return bytes(emulator.cloneState(include_rng=True).serialize())


def set_emulator_state(emulator: Any, state: bytes) -> None:
    emulator.restoreState(sys.modules["ale_py"].ALEState(state))


def is_half_drawn(state: bytes) -> bool:
    """The processor then ran out of instructions, and was not stopped by the frame's end."""
    return PROCESSOR in state and not state[state.index(PROCESSOR) + _STATUS_AT]


def finish_frame(emulator: Any) -> None:
    """Before it is given another state. It would draw that on from here, past the screen's end."""
    for _ in range(_MOST_PARTS_OF_A_FRAME):
        if not is_half_drawn(emulator_state(emulator)):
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
