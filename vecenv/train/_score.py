"""A policy's score, alone or against an opponent."""

import dataclasses
import json
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vecenv.sampling import Evaluation
from vecenv.train._figures import Figures, agent_figures, mean_over, outcomes, task_figures

_RATES = {"win_rate": 1.0, "draw_rate": 0.5, "loss_rate": 0.0}


@dataclass(frozen=True)
class Score:
    """Over whole episodes, in the task's own rewards. `extras` has the means of other figures."""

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


def score_to_json(score: Score, **more: Any) -> str:
    """JSON has no NaN, which is the interval of a single episode."""
    fields = {name: x for name, x in dataclasses.asdict(score).items() if x is not None}
    text = json.dumps(fields | more)
    return json.dumps(json.loads(text, parse_constant=lambda name: None), indent=1)


def mean_of(values: Any) -> float:
    """Of those that are known."""
    known = np.asarray(values, float)[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def in_digits(value: float) -> str:
    """With a decimal, and at least three digits that count."""
    size = math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 1
    return f"{value:.{max(2 - size, 1)}f}" if size > -5 else f"{value:.2e}"
