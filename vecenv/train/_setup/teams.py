"""Who plays with whom and against whom: what the setting `teams` means."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

Sides = list[list[str]]
"""The names of the agents on each side. A side is a team, or an agent that plays for itself."""
_RULES = ("auto", "spaces", "none")
_EXAMPLE = "such as [[red_0, red_1], [blue_0, blue_1]]"


def checked_teams(given: Any) -> str | Sides:
    """The setting as it is stored."""
    if given is None or given is False:
        return "none"
    if isinstance(given, str) and given in _RULES:
        return given
    teams = [*given.values()] if isinstance(given, dict) else given
    if _is_filled_list(teams) and all(map(_is_filled_list, teams)):
        return [[*map(str, team)] for team in teams]
    raise ValueError(
        f"The setting teams must be {', '.join(_RULES)}, or a list of each team's agents, "
        f"{_EXAMPLE}, not {given!r}."
    )


def sides_of(kinds: Sides, teams: str | Sides) -> Sides:
    """`kinds` has the agents that share each network, and `teams` is the setting."""
    agents = [agent for kind in kinds for agent in kind]
    if not isinstance(teams, str):
        _check_members(teams, agents)
        return teams
    by_prefix: dict[str, list[str]] = {}
    for agent in agents:
        by_prefix.setdefault(agent.rstrip("0123456789"), []).append(agent)
    alone = [[agent] for agent in agents]
    if teams == "auto" and len(by_prefix) < len(agents):
        return [*by_prefix.values()] if len(by_prefix) > 1 else alone
    return kinds if teams != "none" and len(kinds) > 1 else alone


def check_has_opponents(sides: Sides) -> None:
    if len(sides) < 2:
        raise ValueError(
            "The setting teams puts all agents in one team, so there is nobody to play against. "
            f"Give two teams or more, {_EXAMPLE}."
        )


def seats_of(sides: Sides, agents: Sequence[Any]) -> np.ndarray:
    """A boolean array of (sides, agents): whether the agent plays on that side."""
    return np.array([[str(agent) in side for agent in agents] for side in sides])


def has_teams(sides: Sides) -> bool:
    return any(len(side) > 1 for side in sides)


def sides_in_words(sides: Sides) -> str:
    teams = ", ".join(f"[{', '.join(side)}]" for side in sides)
    words = teams if has_teams(sides) else "none, so each agent plays for itself"
    return f"{words} (the setting teams changes this)"


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _check_members(teams: Sides, agents: list[str]) -> None:
    if not agents:
        raise ValueError("This env has one agent, so leave out the setting teams.")
    named = Counter(agent for team in teams for agent in team)
    faults = [f"{name} is no agent of this env" for name in named if name not in agents]
    faults += [f"{name} is named {named[name]} times" for name in agents if named[name] > 1]
    faults += [f"{name} is in no team" for name in agents if not named[name]]
    if faults:
        raise ValueError(
            f"In the setting teams, {faults[0]}. Name each of these once: {', '.join(agents)}."
        )
