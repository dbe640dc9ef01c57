"""From the scenario's reward to the agent's."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import vizdoom

from vecenv._core.checks import finite
from vecenv.doom._variables import member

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
        self.settings: tuple[float, Any] = (1.0, None)
        """The scale and the shaping."""
        self.scenario_return = 0.0
        self._has_opponents = has_opponents
        self._pays_frags = has_opponents and not any(
            getattr(game, f"get_{event}_reward")() for event in _EVENTS_THAT_PAY
        )
        self._terms: list[_Term] = []
        self._read: Any = None

    def configure(self, scale: float, shaping: dict[str, Any] | None) -> bool:
        """True if that changes anything."""
        if (scale, shaping) == self.settings:
            return False
        if shaping and not all(isinstance(key, str) for key in shaping):
            raise ValueError(
                f"Edit shaping by name, as in shaping['HEALTH'] = 0.01. It holds {shaping!r}."
            )
        self._terms = [_term(name, weight) for name, weight in (shaping or {}).items()]
        self.settings = scale, copy.deepcopy(shaping)
        if self._read:
            self._values = self._read_terms()
        return True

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
        reward *= self.settings[0]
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


class RewardSettings:
    """An env's `reward_scale` and `shaping`.

    Both lie in its `vars` under those names, where heals, checkpoints and snapshots find them. A
    restore or an edit in place passes no setter, so each step looks for changes.
    """

    _rewards_changed = False
    """Whether they have changed since the latest reset."""

    @property
    def reward_scale(self) -> float:
        """The factor on the scenario's reward. It may be set at any time."""
        return vars(self)["reward_scale"]

    @reward_scale.setter
    def reward_scale(self, scale: float) -> None:
        vars(self)["reward_scale"] = finite(scale, "reward_scale")

    @property
    def shaping(self) -> dict[str, Any] | None:
        """The reward for each unit that a game variable changes. It may be set or edited."""
        return vars(self)["shaping"]

    @shaping.setter
    def shaping(self, weights: Mapping[Any, Any] | None) -> None:
        vars(self)["shaping"] = None if weights is None else _checked_shaping(weights)

    def _apply_reward_settings(self, rewards: Iterable[Rewards]) -> None:
        """Call it before the engine moves."""
        settings = self.__dict__
        for each in rewards:
            if each.configure(settings["reward_scale"], settings["shaping"]):
                self._rewards_changed = True


def _checked_shaping(weights: Any) -> dict[str, Any]:
    """A copy with names as its keys, since a checkpoint cannot hold ViZDoom's enums."""
    if not isinstance(weights, Mapping):
        raise ValueError(f"shaping is a dict such as {{'HEALTH': 0.01}}, not {weights!r}.")
    checked = {}
    for key, weight in weights.items():
        variable = _term(key, weight).variable
        checked[key if isinstance(key, str) else variable.name] = copy.copy(weight)
    return checked


def _term(name: Any, weight: Any) -> _Term:
    variable = member(vizdoom.GameVariable, name, "shaping")
    pair = weight if isinstance(weight, list | tuple) else (weight, weight)
    if len(pair) != 2:
        raise ValueError(
            f"shaping[{name!r}] is a weight, or one for gains and one for losses, not {weight!r}."
        )
    return _Term(variable, *(finite(part, f"shaping[{name!r}]") for part in pair))
