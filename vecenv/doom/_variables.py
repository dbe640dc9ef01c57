"""Game variables, and rewards for their changes."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import vizdoom

from vecenv.doom._names import member

# The engine carries these over, whole or in part, from one episode into the next.
_CARRIED_OVER = ("DAMAGE_TAKEN", "DAMAGECOUNT", "DEATHCOUNT", "HITCOUNT", "HITS_TAKEN")


class Variables:
    """The scenario's variables and the `added` ones. Every count starts at 0 in each episode."""

    def __init__(self, game: vizdoom.DoomGame, added: Iterable[Any]) -> None:
        chosen = [member(vizdoom.GameVariable, name, "variables") for name in added]
        self.names = {v.name: v for v in [*game.get_available_game_variables(), *chosen]}
        self._origins = dict.fromkeys(self.names, 0.0)

    def begin_episode(self, game: vizdoom.DoomGame) -> None:
        self._read = game.get_game_variable
        for name in _CARRIED_OVER:
            if name in self.names:
                self._origins[name] = self._read(self.names[name])

    def read(self) -> dict[str, float]:
        return {name: self._read(v) - self._origins[name] for name, v in self.names.items()}


class Shaping:
    """Pays a weight for each unit that a variable rises."""

    def __init__(self, weights: Any) -> None:
        if not isinstance(weights, Mapping):
            raise ValueError(f"shaping is a dict such as {{'HEALTH': 0.01}}, not {weights!r}.")
        self._variables = [member(vizdoom.GameVariable, name, "shaping") for name in weights]
        self._weights = [finite(weight, f"shaping[{name!r}]") for name, weight in weights.items()]
        self._values: list[float] = []

    def begin_episode(self, game: vizdoom.DoomGame) -> None:
        self._read = game.get_game_variable
        self._values = list(map(self._read, self._variables))

    def reward(self) -> float:
        """For the changes since the last call."""
        before, self._values = self._values, list(map(self._read, self._variables))
        changes = zip(self._weights, before, self._values, strict=True)
        return sum(weight * (new - old) for weight, old, new in changes)


def finite(value: Any, option: str) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{option} is a finite number, not {value!r}.")
    return float(value)
