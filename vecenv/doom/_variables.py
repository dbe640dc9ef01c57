"""Game variables."""

from collections.abc import Iterable, Mapping
from typing import Any

import vizdoom

from vecenv.doom._names import member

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
        return {name: self._read(v) - self._origins[name] for name, v in self.names.items()}

    def value_of(self, name: str, variable: vizdoom.GameVariable) -> float:
        return self._read(variable) - self._origins.get(name, 0.0)


def by_name(names: Iterable[Any], option: str) -> dict[str, vizdoom.GameVariable]:
    variables = [member(vizdoom.GameVariable, name, option) for name in names]
    return {variable.name: variable for variable in variables}
