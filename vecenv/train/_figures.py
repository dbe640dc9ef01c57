"""Which of an episode's logged figures are the task's own, and who has won it."""

from collections.abc import Mapping

import numpy as np

from vecenv.train._wrappers import GAME_SCORE, SCENARIO_RETURN, TASK_LENGTH, TASK_RETURN

Figures = dict[str, np.ndarray]
"""Each has a row for each episode."""
_DRAW = 1e-9


def task_figures(
    returns: np.ndarray, lengths: np.ndarray, extras: Mapping[str, np.ndarray], kinds: list[int]
) -> Figures:
    """The return is without whatever helps the learner: Doom's shaping, or a wrapper's clipping.

    `kinds` counts the agents of each kind. A team's return is their sum, and the rest are means.
    """
    others = {name: values for name, values in extras.items() if name != GAME_SCORE}
    if agents := sum(kinds):
        tables, by_agent = agent_figures(extras, agents), _columns_by_figure(extras, agents)
        returns = tables.pop("return").sum(1)
        taken = {column for columns in by_agent.values() for column in columns}
        taken -= set(by_agent["return"] if len(kinds) > 1 else ())
        others = {name: table.mean(1) for name, table in tables.items()}
        others |= {name: values for name, values in extras.items() if name not in taken}
    returns, lengths = others.pop(TASK_RETURN, returns), others.pop(TASK_LENGTH, lengths)
    return {"return": others.pop(SCENARIO_RETURN, returns), "length": lengths} | {
        f"info {name}" if name in ("return", "length") else name: values
        for name, values in others.items()
    }


def agent_figures(extras: Mapping[str, np.ndarray], agents: int) -> Figures:
    """With a column for each agent."""
    tables = {
        name: np.column_stack([extras[column] for column in columns])
        for name, columns in _columns_by_figure(extras, agents).items()
    }
    tables["return"] = tables.pop(SCENARIO_RETURN, tables["return"])
    return tables


def mean_over(table: np.ndarray, seats: np.ndarray) -> np.ndarray:
    return (table * seats).sum(1) / seats.sum(-1)


def leads(figures: Figures, sides: np.ndarray) -> np.ndarray:
    """Of (episodes, sides, sides): 1 where a side is ahead of another, 0 if level, -1 if behind.

    `sides` is of (sides, agents). A side's result is the mean over its agents: of the frags in a
    Doom match, and of the return in any other game.
    """
    table = figures.get("frags", figures["return"])
    results = np.column_stack([mean_over(table, side) for side in sides])
    differences = results[:, :, None] - results[:, None, :]
    return np.sign(differences) * (np.abs(differences) > _DRAW)


def outcomes(figures: Figures, sides: np.ndarray) -> np.ndarray:
    """Of (episodes, sides): 1 for the sole winner, 0.5 for a shared first place, and else 0."""
    others = ~np.eye(len(sides), dtype=bool)
    return (np.where(others, leads(figures, sides), 1).min(2) + 1) / 2


def elo_scores(figures: Figures, sides: np.ndarray) -> np.ndarray:
    """Of (episodes, sides): the share of the other sides that it has beaten, with half for a draw.

    Equal players get 0.5 on average, as Elo expects, however many they are. Their wins would not.
    """
    return (leads(figures, sides).sum(2) / (len(sides) - 1) + 1) / 2


def _columns_by_figure(extras: Mapping[str, np.ndarray], agents: int) -> dict[str, list[str]]:
    """The log begins with each agent's return, which shows how their columns end."""
    endings = [name.removeprefix("return") for name in [*extras][:agents]]
    names = [name.removesuffix(endings[0]) for name in extras if name.endswith(endings[0])]
    columns = {name: [name + ending for ending in endings] for name in names}
    return {name: own for name, own in columns.items() if all(c in extras for c in own)}
