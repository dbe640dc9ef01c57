"""Action spaces, and turning an action into the state of each button."""

import itertools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import vizdoom
from gymnasium import spaces

from vecenv._core.checks import finite
from vecenv.doom._variables import hint, member

# Reading the entries of `actions`, and sorting a scenario's buttons into groups.

Press = dict[vizdoom.Button, float]
"""The value of each button that an entry holds."""

_RIVALS = (
    ("MOVE_FORWARD", "MOVE_BACKWARD"),
    ("MOVE_LEFT", "MOVE_RIGHT"),
    ("MOVE_UP", "MOVE_DOWN"),
    ("TURN_LEFT", "TURN_RIGHT"),
    ("LOOK_UP", "LOOK_DOWN"),
    ("SELECT_NEXT_ITEM", "SELECT_PREV_ITEM"),
    ("SELECT_NEXT_WEAPON", "SELECT_PREV_WEAPON", *(f"SELECT_WEAPON{slot}" for slot in range(10))),
)
# Degrees in a tic, or speeds, of which 50 is running.
_LARGEST_DELTAS = {"TURN_LEFT_RIGHT_DELTA": 10.0, "LOOK_UP_DOWN_DELTA": 2.5}
_LARGEST_SPEED = 50.0
_DELTA_FRACTIONS = (-1, -0.2, 0.2, 1)
_TURN = vizdoom.Button.TURN_LEFT_RIGHT_DELTA
_TURN_KEYS = {vizdoom.Button.TURN_LEFT: -1, vizdoom.Button.TURN_RIGHT: 1}
# In degrees for each tic. The slow turn goes as far as a key that is held for one tic of four.
_SLOW_TURN, _TURN_OF_A_KEY, _FAST_TURN = 0.44, 2.0, 7.0
_NO_AUTOAIM = re.compile(r"sv_noautoaim\s+(1|true)\b", re.IGNORECASE)


class Buttons:
    def __init__(self, game: vizdoom.DoomGame) -> None:
        self._game = game
        self._own = game.get_available_buttons()

    def __str__(self) -> str:
        return ", ".join(button.name for button in self._own)

    def group(self, name: Any, entries: Any) -> list[Press]:
        if not (is_list(entries) and len(entries)):
            raise ValueError(
                f"actions[{name!r}] is a list of the group's entries, such as "
                f"['TURN_LEFT', 'TURN_RIGHT'], not {entries!r}."
            )
        return list(map(self.press, entries))

    def press(self, entry: Any) -> Press:
        """Read one entry of `actions`.

        It is a name, a list of names, {name: value}, or a number for each of the scenario's
        buttons.
        """
        if isinstance(entry, str | vizdoom.Button):
            return self._named({entry: 1})
        if isinstance(entry, Mapping):
            return self._named(entry)
        if is_list(entry):
            if all(isinstance(item, str | vizdoom.Button | Mapping) for item in entry):
                return {b: value for item in entry for b, value in self.press(item).items()}
            values = np.asarray(entry, object)
            if len(entry) == len(self._own) and all(map(_is_finite, values)):
                return dict(zip(self._own, map(float, entry), strict=True))
        raise ValueError(
            f"actions holds {entry!r}. An entry is a button's name, a list of names, a dict of "
            f"names and values, or a number for each of this game's {len(self._own)} buttons: "
            f"{self}."
        )

    def rows(self, presses: Sequence[Press]) -> list[list[float]]:
        available = self._game.get_available_buttons()
        return [[press.get(button, 0.0) for button in available] for press in presses]

    def _named(self, values: Mapping[Any, Any]) -> Press:
        press = {}
        for name, value in values.items():
            button = member(vizdoom.Button, name, "actions")
            press[button] = finite(value, f"In actions, the value of {button.name}")
            if vizdoom.is_binary_button(button) and value not in (0, 1):
                raise ValueError(
                    f"actions gives {button.name} the value {value!r}, but it is pressed (1) or "
                    "not (0). Only the buttons whose names end in _DELTA take other values."
                )
            if button not in self._game.get_available_buttons():
                if self._game.is_running():
                    raise ValueError(
                        f"The DoomGame is already started, so {button.name} cannot be added to "
                        f"its buttons ({self}). Leave out its init() call."
                    )
                self._game.add_available_button(button)
        return press


def replace_buttons(game: vizdoom.DoomGame, names: list[Any]) -> None:
    buttons = [*dict.fromkeys(member(vizdoom.Button, name, "buttons") for name in names)]
    if game.is_running() and buttons != game.get_available_buttons():
        raise ValueError(
            "The DoomGame is already started, so its buttons cannot change. Leave out its init() "
            "call."
        )
    game.set_available_buttons(buttons)


def default_groups(game: vizdoom.DoomGame) -> list[list[Press]]:
    """Groups and their entries come in the order of the game's buttons."""
    groups: dict[Any, list[Press]] = {}
    for button in game.get_available_buttons():
        if vizdoom.is_delta_button(button):
            usual = _LARGEST_DELTAS.get(button.name, _LARGEST_SPEED)
            largest = game.get_button_max_value(button) or usual
            groups[button] = [{button: fraction * largest} for fraction in _DELTA_FRACTIONS]
        else:
            rivals = next((names for names in _RIVALS if button.name in names), button)
            groups.setdefault(rivals, []).append({button: 1.0})
    return list(groups.values())


def aiming_groups(game: vizdoom.DoomGame, own: list[vizdoom.Button]) -> list[list[Press]]:
    """The default groups, except that turning and firing are one choice, which has slow turns.

    As a group of its own, fire is pressed in half of all steps, and no single press then matters.
    An entry is empty where the scenario's `own` buttons could not do the same.
    """
    listed, fire = game.get_available_buttons(), vizdoom.Button.ATTACK
    aims_by_itself = not _NO_AUTOAIM.search(game.get_game_args())

    def live(press: Press) -> Press:
        [button] = press
        is_needless = aims_by_itself and button.name.startswith("LOOK_")
        return press if button in own and not is_needless else {}

    aim: list[Press] = []
    for key, side in _TURN_KEYS.items():
        if key in listed or _TURN in listed:
            slow = Buttons(game).press({_TURN: side * _SLOW_TURN})
            aim.append(slow if key in own else live(slow))
            is_key = key in own and key in listed
            aim.append({key: 1.0} if is_key else live({_TURN: side * _TURN_OF_A_KEY}))
            aim += [live({_TURN: side * _FAST_TURN})] * (_TURN in listed)
    aim += [live({fire: 1.0})] * (fire in listed)
    others = [
        group for group in default_groups(game) if not group[0].keys() & {*_TURN_KEYS, _TURN, fire}
    ]
    return [[*map(live, group)] for group in others] + [aim] * bool(aim)


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_) and bool(np.isfinite(value))


# Action spaces.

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
