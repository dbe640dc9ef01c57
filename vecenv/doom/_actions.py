"""Action spaces, and turning an action into the state of each button."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import vizdoom
from gymnasium import spaces

from vecenv.doom._names import hint, member

_MODES = ("combinations", "single", "multibinary")
_MOST_COMBINED_BUTTONS = 8


class ButtonTable:
    """A Discrete space whose every action is one row of button values."""

    def __init__(self, rows: Sequence[Sequence[float]]) -> None:
        self._rows = {number: list(map(float, row)) for number, row in enumerate(rows)}
        self.space: spaces.Space[Any] = spaces.Discrete(len(rows))

    def buttons(self, action: Any) -> list[float]:
        try:
            return self._rows[operator.index(action)]
        except (KeyError, TypeError):
            raise ValueError(
                f"A Doom action is an integer from 0 to {len(self._rows) - 1}, not {action!r}."
            ) from None


class ButtonVector:
    """One value for each button: bits for the binary ones, floats for the delta ones."""

    def __init__(self, available: Sequence[vizdoom.Button]) -> None:
        self._is_delta = np.array([vizdoom.is_delta_button(button) for button in available])
        deltas = int(self._is_delta.sum())
        limit = float(np.finfo(np.float32).max)
        self._parts: dict[str, spaces.Space[Any]] = {}
        if deltas < len(available):
            self._parts["binary"] = spaces.MultiBinary(len(available) - deltas)
        if deltas:
            # Half the range, so that sampling does not overflow.
            self._parts["continuous"] = spaces.Box(-limit / 2, limit / 2, (deltas,), np.float32)
        self.space = spaces.Dict(self._parts) if deltas else self._parts["binary"]

    def buttons(self, action: Any) -> list[float]:
        values = np.zeros(len(self._is_delta))
        try:
            parts = action if "continuous" in self._parts else {"binary": action}
            for name, space in self._parts.items():
                part = np.asarray(parts[name], float)
                valid = np.isfinite(part) if name == "continuous" else (part == 0) | (part == 1)
                if part.shape != space.shape or not valid.all():
                    raise ValueError
                values[self._is_delta == (name == "continuous")] = part
        except (IndexError, KeyError, TypeError, ValueError):
            raise ValueError(f"The Doom action {action!r} is not in {self.space}.") from None
        return values.tolist()


def can_combine(available: Sequence[vizdoom.Button]) -> bool:
    """Whether the default, an action for each combination of buttons, is practical."""
    has_delta = any(map(vizdoom.is_delta_button, available))
    return len(available) <= _MOST_COMBINED_BUTTONS and not has_delta


def make_controls(actions: Any, available: Sequence[vizdoom.Button]) -> ButtonTable | ButtonVector:
    if not available:
        raise ValueError("This Doom game has no buttons. List some under available_buttons.")
    if not isinstance(actions, str):
        if not _is_list(actions) or len(actions) == 0:
            raise ValueError(
                f"actions is one of {_MODES} or a list of button lists, not {actions!r}."
            )
        return ButtonTable([_row(entry, available) for entry in actions])
    if actions == "multibinary":
        return ButtonVector(available)
    if actions == "single":
        binary = [[button] for button in available if vizdoom.is_binary_button(button)]
        return ButtonTable([_row(entry, available) for entry in [[], *binary]])
    if actions != "combinations":
        raise ValueError(f"actions={actions!r} is unknown. {hint(actions, _MODES)}")
    if not can_combine(available):
        raise ValueError(
            f"actions='combinations' takes at most {_MOST_COMBINED_BUTTONS} buttons and no delta "
            f"buttons, and this game has {len(available)}: {_listed(available)}. Choose "
            "actions='single', actions='multibinary' or a list of button lists."
        )
    return ButtonTable(list(itertools.product((0, 1), repeat=len(available))))


def _row(entry: Any, available: Sequence[vizdoom.Button]) -> list[float]:
    """Button values from a list of the pressed buttons, or from a value for each."""
    if _is_list(entry):
        if all(isinstance(item, str | vizdoom.Button) for item in entry):
            pressed = [member(vizdoom.Button, item, "actions") for item in entry]
            if all(button in available for button in pressed):
                return [float(button in pressed) for button in available]
        elif len(entry) == len(available):
            values = np.asarray(entry)
            if values.ndim == 1 and values.dtype.kind in "biuf" and np.isfinite(values).all():
                return values.tolist()
    raise ValueError(
        f"actions holds {entry!r}. Each entry lists the names of the buttons to press, or a number "
        f"for each of this game's {len(available)} buttons: {_listed(available)}."
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _listed(buttons: Sequence[vizdoom.Button]) -> str:
    return ", ".join(button.name for button in buttons)
