"""Reading the entries of `actions`, and sorting a scenario's buttons into groups."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import vizdoom

from vecenv._base.checks import finite
from vecenv.doom._names import member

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
        """From a name, a list of names, {name: value}, or a number for each of the own buttons."""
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
