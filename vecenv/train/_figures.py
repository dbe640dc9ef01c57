"""Which of an episode's logged figures are the task's own, and who has won it."""

from collections.abc import Mapping

import numpy as np

from vecenv.train._wrappers import SCENARIO_RETURN, TASK_LENGTH, TASK_RETURN

Figures = dict[str, np.ndarray]
"""Each has a row for each episode."""
_DRAW = 1e-9


def task_figures(
    returns: np.ndarray, lengths: np.ndarray, extras: Mapping[str, np.ndarray], kinds: list[int]
) -> Figures:
    """The return is without whatever helps the learner: Doom's shaping, or a wrapper's clipping.

    `kinds` counts the agents of each kind. A team's return is their sum, and the rest are means.
    """
    others = dict(extras)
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


def outcomes(figures: Figures, ours: np.ndarray) -> np.ndarray:
    """1 where the seats that are `ours` have done better on average than the others, 0.5 for a
    draw and 0 for a loss. A Doom match goes by frags, and any other game by the return.
    """
    table = figures.get("frags", figures["return"])
    lead = mean_over(table, ours) - mean_over(table, ~ours)
    return (np.sign(lead) * (np.abs(lead) > _DRAW) + 1) / 2


def _columns_by_figure(extras: Mapping[str, np.ndarray], agents: int) -> dict[str, list[str]]:
    """The log begins with each agent's return, which shows how their columns end."""
    endings = [name.removeprefix("return") for name in [*extras][:agents]]
    names = [name.removesuffix(endings[0]) for name in extras if name.endswith(endings[0])]
    columns = {name: [name + ending for ending in endings] for name in names}
    return {name: own for name, own in columns.items() if all(c in extras for c in own)}
