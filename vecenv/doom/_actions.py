"""Action spaces, and turning an action into the state of each button."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import vizdoom
from gymnasium import spaces

from vecenv.doom._buttons import Buttons, Press, aiming_groups, default_groups, is_list
from vecenv.doom._names import hint

_MODES = ("combinations", "single", "multibinary", "groups", "aim")
_MOST_COMBINED_BUTTONS = 8


class _Unchosen(str):
    """A default that can be told from the same word given by the caller."""


DEFAULT_ACTIONS = _Unchosen("combinations")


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


class ButtonGroups:
    """A MultiDiscrete space: from each group one entry, or none for 0."""

    def __init__(self, groups: Sequence[Sequence[Press]], available: list[vizdoom.Button]) -> None:
        self._width = len(available)
        self._is_delta = list(map(vizdoom.is_delta_button, available))
        self._groups = [
            {
                number: [(available.index(button), value) for button, value in press.items()]
                for number, press in enumerate([{}, *group])
            }
            for group in groups
        ]
        self.space = spaces.MultiDiscrete([len(group) for group in self._groups])

    def buttons(self, action: Any) -> list[float]:
        values = [0.0] * self._width
        try:
            for group, choice in zip(self._groups, action, strict=True):
                for column, value in group[operator.index(choice)]:
                    held = values[column]
                    values[column] = held + value if self._is_delta[column] else held or value
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"The Doom action {action!r} is not in {self.space}.") from None
        return values


class ButtonVector:
    """One value for each button: bits for the binary ones, floats for the delta ones."""

    def __init__(self, game: vizdoom.DoomGame) -> None:
        available = game.get_available_buttons()
        self._is_delta = np.array([vizdoom.is_delta_button(button) for button in available])
        unlimited = float(np.finfo(np.float32).max) / 2  # Half, so that sampling does not overflow.
        deltas = filter(vizdoom.is_delta_button, available)
        limits = np.array([game.get_button_max_value(b) or unlimited for b in deltas], np.float32)
        self._parts: dict[str, spaces.Space[Any]] = {}
        if len(limits) < len(available):
            self._parts["binary"] = spaces.MultiBinary(len(available) - len(limits))
        if len(limits):
            self._parts["continuous"] = spaces.Box(-limits, limits)
        self.space = spaces.Dict(self._parts) if len(limits) else self._parts["binary"]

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


class Controls(NamedTuple):
    space: spaces.Space[Any]
    buttons: Callable[[Any], list[float]]
    """From an action to a value for each of the game's buttons."""


def make_controls(actions: Any, game: vizdoom.DoomGame, own: list[vizdoom.Button]) -> Controls:
    """The game gains any button that `actions` names and that it lacks.

    Otherwise only the scenario's `own` buttons have an effect, or it would be another game.
    """
    if isinstance(actions, str) and actions == "aim" and game.get_available_buttons():
        groups = ButtonGroups(aiming_groups(game, own), game.get_available_buttons())
        return Controls(groups.space, groups.buttons)
    chosen = _of_all_buttons(actions, game)
    is_own = [button in own for button in game.get_available_buttons()]
    if not isinstance(actions, str) or all(is_own):
        return Controls(chosen.space, chosen.buttons)
    return Controls(
        chosen.space, lambda action: [*map(operator.mul, chosen.buttons(action), is_own)]
    )


def _of_all_buttons(
    actions: Any, game: vizdoom.DoomGame
) -> ButtonTable | ButtonGroups | ButtonVector:
    buttons = Buttons(game)
    if isinstance(actions, Mapping) and actions:
        groups = [buttons.group(name, entries) for name, entries in actions.items()]
        return ButtonGroups(groups, game.get_available_buttons())
    if is_list(actions) and len(actions):
        return ButtonTable(buttons.rows([buttons.press(entry) for entry in actions]))
    if not isinstance(actions, str):
        raise ValueError(
            f"actions is one of {_MODES}, a list of button lists or a dict of groups, "
            f"not {actions!r}."
        )
    if actions not in _MODES:
        raise ValueError(f"actions={actions!r} is unknown. {hint(actions, _MODES)}")
    available = game.get_available_buttons()
    if not available:
        raise ValueError("This Doom game has no buttons. List some under available_buttons.")
    if actions == "multibinary":
        return ButtonVector(game)
    if actions == "single":
        binary = [{button: 1.0} for button in available if vizdoom.is_binary_button(button)]
        return ButtonTable(buttons.rows([{}, *binary]))
    if actions == "combinations" and can_combine(available):
        return ButtonTable(list(itertools.product((0, 1), repeat=len(available))))
    if actions == "groups" or isinstance(actions, _Unchosen):
        return ButtonGroups(default_groups(game), available)
    raise ValueError(
        f"actions='combinations' takes at most {_MOST_COMBINED_BUTTONS} buttons and no delta "
        f"buttons, and this game has {len(available)}: {buttons}. Choose actions='groups', "
        "actions='single', actions='multibinary' or a list of button lists."
    )
