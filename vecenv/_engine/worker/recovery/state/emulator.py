"""Atari's emulator, whose generator outlives an episode, and under some wrappers its game too."""

import sys
from collections.abc import Iterator
from typing import Any

_PRESSES = 30


def is_emulator(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("ale_py"), "ALEInterface", None)


def emulator_state(emulator: Any) -> bytes:
    return bytes(emulator.cloneState(include_rng=True).serialize())


def set_emulator_state(emulator: Any, state: bytes) -> None:
    emulator.restoreState(sys.modules["ale_py"].ALEState(state))


def hold_each_action(emulator: Any, state: bytes) -> Iterator[None]:
    """Make each action in turn the one that may stick, since the emulator's state leaves it out.

    That matters only for a `state` in the middle of a game: a new game holds no action.
    """
    set_emulator_state(emulator, state)
    in_a_game = emulator.getEpisodeFrameNumber() and not emulator.game_over()
    if in_a_game and emulator.getFloat("repeat_action_probability"):
        for action in dict.fromkeys(emulator.getMinimalActionSet() + emulator.getLegalActionSet()):
            for _ in range(_PRESSES):  # A press is ignored whenever the last action sticks.
                emulator.act(action)
            yield
