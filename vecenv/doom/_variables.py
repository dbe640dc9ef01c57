"""Game variables, and looking up the names of ViZDoom's that users type."""

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import vizdoom

# Game variables.

# The engine carries these over, whole or in part, from one episode into the next.
_CARRIED_OVER = ("DAMAGE_TAKEN", "DAMAGECOUNT", "DEATHCOUNT", "HITCOUNT", "HITS_TAKEN")
# Players can be telefragged before a match's first frame.
_FRAGS = tuple(name for name in vizdoom.GameVariable.__members__ if name.endswith("FRAGCOUNT"))
COUNTS = {name: vizdoom.GameVariable.__members__[name] for name in _CARRIED_OVER + _FRAGS}


class Variables:
    """Some game variables, each under a name. Every count starts at 0 in each episode."""

    def __init__(
        self, names: Mapping[str, vizdoom.GameVariable], keep_early_frags: bool = False
    ) -> None:
        self.names = names
        self._counts = _CARRIED_OVER if keep_early_frags else _CARRIED_OVER + _FRAGS
        self._origins = dict.fromkeys(names, 0.0)

    def begin_episode(self, game: vizdoom.DoomGame) -> None:
        self._read = game.get_game_variable
        for name, variable in self.names.items():
            if variable.name in self._counts:
                self._origins[name] = self._read(variable)

    def read(self) -> dict[str, float]:
        return {name: self.value_of(name, variable) for name, variable in self.names.items()}

    def value_of(self, name: str, variable: vizdoom.GameVariable) -> float:
        return self._read(variable) - self._origins.get(name, 0.0)


def by_name(names: Iterable[Any], option: str) -> dict[str, vizdoom.GameVariable]:
    variables = [member(vizdoom.GameVariable, name, option) for name in names]
    return {variable.name: variable for variable in variables}


# Looking up names that users type.


def hint(name: object, choices: Iterable[str]) -> str:
    """The likely meaning of a name that is not among `choices`, and the choices."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).lower(), by_lowercase)
    guess = " or ".join(repr(by_lowercase[match]) for match in close)
    listed = f"The choices are {', '.join(_with_ranges(by_lowercase.values()))}."
    return f"Did you mean {guess}? {listed}" if close else listed


def _with_ranges(names: Iterable[str]) -> Iterator[str]:
    """Shortens a long run such as USER1, USER2 and so on."""
    for _, group in itertools.groupby(names, lambda name: re.sub(r"\d+", "#", name)):
        run = list(group)
        numbers = [int("0" + re.sub(r"\D", "", name)) for name in run]
        is_range = len(run) > 6 and numbers == list(range(numbers[0], numbers[0] + len(run)))
        yield from [f"{run[0]} to {run[-1]}"] if is_range else run


def member(enum: Any, name: Any, option: str) -> Any:
    """The member of one of ViZDoom's enums that `name` stands for."""
    if isinstance(name, enum):
        return name
    if isinstance(name, str) and name.upper() in enum.__members__:
        return enum.__members__[name.upper()]
    raise ValueError(f"{option} has the unknown name {name!r}. {hint(name, enum.__members__)}")


def as_list(names: Any) -> list[Any]:
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
