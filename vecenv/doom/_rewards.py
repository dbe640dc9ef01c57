"""From the scenario's reward to the agent's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import vizdoom

from vecenv._base.checks import finite
from vecenv.doom._names import member

_EVENTS_THAT_PAY = (
    *("armor", "damage_made", "damage_taken", "death", "frag", "health", "hit", "hit_taken"),
    *("item", "kill", "living", "map_exit", "secret"),
)


class _Term(NamedTuple):
    variable: vizdoom.GameVariable
    gain_weight: float
    loss_weight: float


class Rewards:
    def __init__(self, game: vizdoom.DoomGame, has_opponents: bool) -> None:
        self.scale = 1.0
        self.scenario_return = 0.0
        self._has_opponents = has_opponents
        self._pays_frags = has_opponents and not any(
            getattr(game, f"get_{event}_reward")() for event in _EVENTS_THAT_PAY
        )
        self._terms: list[_Term] = []
        self._read: Any = None

    def shape(self, weights: Any) -> None:
        if not isinstance(weights, Mapping):
            raise ValueError(f"shaping is a dict such as {{'HEALTH': 0.01}}, not {weights!r}.")
        self._terms = [_term(name, weight) for name, weight in weights.items()]
        if self._read:
            self._values = self._read_terms()

    def begin_episode(self, game: vizdoom.DoomGame) -> None:
        self._read = game.get_game_variable
        self._values = self._read_terms()
        self.scenario_return = 0.0
        self._frags = self._read(vizdoom.GameVariable.FRAGCOUNT)
        self._is_dead = False

    def end_episode(self) -> None:
        self._read = None

    def pay(self, reward: float) -> float:
        """The step's reward, given the engine's."""
        respawned = False
        if self._has_opponents:
            frags, self._frags = self._frags, self._read(vizdoom.GameVariable.FRAGCOUNT)
            if self._pays_frags and not reward:  # The map's script may have paid already.
                reward = self._frags - frags
            was_dead, self._is_dead = self._is_dead, self._read(vizdoom.GameVariable.DEAD)
            respawned = was_dead and not self._is_dead
        self.scenario_return += reward
        reward *= self.scale
        return reward + self._shaped(respawned) if self._terms else reward

    def _shaped(self, respawned: bool) -> float:
        before, self._values = self._values, self._read_terms()
        return sum(
            (term.gain_weight if new > old else term.loss_weight) * (new - old)
            for term, old, new in zip(self._terms, before, self._values, strict=True)
            # To pay for a new life's health and ammunition would be to pay for dying.
            if not respawned or term.variable.name.endswith(("COUNT", "_TAKEN"))
        )

    def _read_terms(self) -> list[float]:
        return [self._read(term.variable) for term in self._terms]


def _term(name: Any, weight: Any) -> _Term:
    variable = member(vizdoom.GameVariable, name, "shaping")
    pair = weight if isinstance(weight, list | tuple) else (weight, weight)
    if len(pair) != 2:
        raise ValueError(
            f"shaping[{name!r}] is a weight, or one for gains and one for losses, not {weight!r}."
        )
    return _Term(variable, *(finite(part, f"shaping[{name!r}]") for part in pair))
