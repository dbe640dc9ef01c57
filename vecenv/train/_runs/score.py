"""A policy's score, alone or against an opponent."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vecenv.sampling import Evaluation
from vecenv.train._setup.wrappers import GAME_SCORE, SCENARIO_RETURN, TASK_LENGTH, TASK_RETURN

# Which of an episode's logged figures are the task's own, and who has won it.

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
    """Each figure as a table, with a row for each episode and a column for each agent."""
    tables = {
        name: np.column_stack([extras[column] for column in columns])
        for name, columns in _columns_by_figure(extras, agents).items()
    }
    tables["return"] = tables.pop(SCENARIO_RETURN, tables["return"])
    return tables


def mean_over(table: np.ndarray, seats: np.ndarray) -> np.ndarray:
    return (table * seats).sum(1) / seats.sum(-1)


def leads(figures: Figures, sides: np.ndarray) -> np.ndarray:
    """An array of (episodes, sides, sides): 1 where a side is ahead of another, 0 if level, and -1
    if behind.

    `sides` is of (sides, agents). A side's result is the mean over its agents: of the frags in a
    Doom match, and of the return in any other game.
    """
    table = figures.get("frags", figures["return"])
    results = np.column_stack([mean_over(table, side) for side in sides])
    differences = results[:, :, None] - results[:, None, :]
    return np.sign(differences) * (np.abs(differences) > _DRAW)


def outcomes(figures: Figures, sides: np.ndarray) -> np.ndarray:
    """An array of (episodes, sides): 1 for the sole winner, 0.5 for a shared first place, and else
    0.
    """
    others = ~np.eye(len(sides), dtype=bool)
    return (np.where(others, leads(figures, sides), 1).min(2) + 1) / 2


def elo_scores(figures: Figures, sides: np.ndarray) -> np.ndarray:
    """An array of (episodes, sides): the share of the other sides that each has beaten, with half
    for a draw.

    Equal players get 0.5 on average, as Elo expects, however many they are. Their wins would not.
    """
    return (leads(figures, sides).sum(2) / (len(sides) - 1) + 1) / 2


def _columns_by_figure(extras: Mapping[str, np.ndarray], agents: int) -> dict[str, list[str]]:
    """The log begins with each agent's return, which shows how their columns end."""
    endings = [name.removeprefix("return") for name in [*extras][:agents]]
    names = [name.removesuffix(endings[0]) for name in extras if name.endswith(endings[0])]
    columns = {name: [name + ending for ending in endings] for name in names}
    return {name: own for name, own in columns.items() if all(c in extras for c in own)}


# Scores.

_RATES = {"win_rate": 1.0, "draw_rate": 0.5, "loss_rate": 0.0}


@dataclass(frozen=True)
class Score:
    """A policy's score over whole episodes, in the task's own rewards.

    Attributes:
        episodes: How many were played.
        mean_return: Their mean return. For several tasks, this and the other means are over the
            training tasks.
        confidence_interval: The 95% interval for that mean.
        mean_length: In agent steps.
        extras: The means of other figures by name, such as "kills".
        returns: Each episode's.
        lengths: Each episode's.
        win_rate: Against an opponent, or else None. So are `draw_rate` and `loss_rate`.
        env: What was played, with its options.
        held_out: Whether it is a test task, which was never trained on.
        tasks: Each task's own score, by its name.
    """

    episodes: int
    mean_return: float
    confidence_interval: tuple[float, float]
    mean_length: float
    extras: dict[str, float]
    returns: list[float] = dataclasses.field(repr=False)
    lengths: list[int] = dataclasses.field(repr=False)
    win_rate: float | None = None
    draw_rate: float | None = None
    loss_rate: float | None = None
    """These three are None unless there was an opponent."""
    env: str = ""
    """What was played, with the options that the user gave it."""
    held_out: bool = False
    tasks: dict[str, "Score"] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def _means(self) -> dict[str, float]:
        """Named as those of training's episodes are."""
        rates = {name: getattr(self, name) for name in _RATES if self.win_rate is not None}
        means = {"return": self.mean_return, "length": self.mean_length} | self.extras | rates
        return {name: mean for name, mean in means.items() if math.isfinite(mean)}

    def __str__(self) -> str:
        low, high = map(in_digits, self.confidence_interval)
        extras = "".join(f", {name} {in_digits(mean)}" for name, mean in self.extras.items())
        interval = f" (95% interval {low} to {high})" if self.episodes > 1 else ""
        mean = in_digits(self.mean_return)
        rates = ""
        if self.win_rate is not None:
            rates = f"won {self.win_rate:.1%}, drew {self.draw_rate:.1%}, "
            rates += f"lost {self.loss_rate:.1%}; "
        return f"{rates}mean return {mean} over {self.episodes} episodes{interval}{extras}"


def score_of(played: Evaluation, agent_counts: list[int]) -> Score:
    figures = task_figures(played.returns, played.lengths, played.extras, agent_counts)
    return _score(figures, played.lengths)


def score_against(played: list[Evaluation], sides: np.ndarray, pools_rivals: bool) -> Score:
    """`sides` is of (sides, agents). Ours was the first in the first of `played`, and so on.

    With `pools_rivals`, ours wins if it is ahead of the mean of all other agents.
    """
    parts = [agent_figures(each.extras, sides.shape[1]) for each in played]
    tables = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    lengths = np.concatenate([each.lengths for each in played])
    our_side = np.repeat(range(len(played)), [len(each.lengths) for each in played])
    ours = sides[our_side]
    figures = {name: mean_over(table, ours) for name, table in tables.items()}
    figures |= {f"opponent_{name}": mean_over(table, ~ours) for name, table in tables.items()}
    results = outcomes(tables, sides)[range(len(lengths)), our_side]
    if pools_rivals:
        of_each = [outcomes(tables, np.array([side, ~side]))[:, 0] for side in sides]
        results = np.array(of_each)[our_side, range(len(lengths))]
    rates: Any = {name: float(np.mean(results == result)) for name, result in _RATES.items()}
    return replace(_score(figures | {"length": lengths}, lengths), **rates)


def _score(figures: Figures, lengths: np.ndarray) -> Score:
    own = Evaluation(figures.pop("return"), lengths)
    low, high = own.confidence_interval
    return Score(
        len(own.returns),
        float(own.mean),
        (float(low), float(high)),
        float(figures.pop("length").mean()),
        {name: mean_of(values) for name, values in figures.items()},
        own.returns.tolist(),
        own.lengths.tolist(),
    )


def score_over_tasks(tasks: dict[str, Score]) -> Score:
    trained = [score for score in tasks.values() if not score.held_out] or [*tasks.values()]
    if len(trained) == 1:
        return replace(trained[0], tasks=tasks)
    mean = mean_of([each.mean_return for each in trained])
    margins = [each.confidence_interval[1] - each.mean_return for each in trained]
    margin = math.hypot(*margins) / len(trained)  # The tasks' errors are independent.
    names = dict.fromkeys(name for each in trained for name in each.extras)
    rates: Any = {
        name: mean_of([getattr(each, name) for each in trained])
        for name in _RATES
        if trained[0].win_rate is not None
    }
    return Score(
        sum(each.episodes for each in trained),
        mean,
        (mean - margin, mean + margin),
        mean_of([each.mean_length for each in trained]),
        {name: mean_of([each.extras.get(name, math.nan) for each in trained]) for name in names},
        [value for each in trained for value in each.returns],
        [value for each in trained for value in each.lengths],
        **rates,
        env=" ".join(each.env for each in trained),
        tasks=tasks,
    )


def score_lines(score: Score, remark: str = "") -> list[str]:
    """One for each task, and one for their mean. `remark` follows each name."""
    lines = [f"{title_of(name, own)}{remark}: {own}" for name, own in score.tasks.items()]
    trained = sum(not own.held_out for own in score.tasks.values())
    return lines + [f"Over the {trained} training tasks{remark}: {score}"] * (trained > 1)


def title_of(name: str, score: Score) -> str:
    """What was played, after the task's name if that is one of the user's own."""
    is_as_typed = score.env.partition(",")[0] == name.partition(",")[0].strip()
    return (score.env if is_as_typed else f"{name} ({score.env})") + " (held out)" * score.held_out


def score_to_json(score: Score, random: Score | None = None) -> str:
    def fields_of(own: Score, at_random: Score | None) -> dict[str, Any]:
        fields = {name: x for name, x in vars(own).items() if x is not None and name != "tasks"}
        return fields | ({"random_mean_return": at_random.mean_return} if at_random else {})

    randoms = random.tasks if random and len(score.tasks) > 1 else {}
    tasks = {name: fields_of(own, randoms.get(name)) for name, own in score.tasks.items()}
    return json_without_nan(fields_of(score, random) | {"tasks": tasks})


def score_from_json(saved: dict[str, Any]) -> Score:
    def number(value: float | None) -> float:
        return math.nan if value is None else value

    fields = {name: value for name, value in saved.items() if name != "random_mean_return"}
    fields["confidence_interval"] = tuple(map(number, saved["confidence_interval"]))
    fields["extras"] = {name: number(value) for name, value in saved["extras"].items()}
    fields["tasks"] = {name: score_from_json(own) for name, own in saved.get("tasks", {}).items()}
    return Score(**fields)


def json_without_nan(value: Any) -> str:
    """JSON has no NaN, which is the interval of a single episode or seed."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None), indent=1)


def mean_of(values: Any) -> float:
    """The mean of the values that are not NaN."""
    known = np.asarray(values, float)[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def in_digits(value: float) -> str:
    """Format a number with a decimal, and at least three significant digits."""
    size = math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 1
    return f"{value:.{max(2 - size, 1)}f}" if size > -5 else f"{value:.2e}"
