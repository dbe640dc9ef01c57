"""A policy's score, and which of an episode's figures are the task's own."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vecenv.sampling import Evaluation
from vecenv.train._wrappers import TASK_LENGTH, TASK_RETURN

_SCENARIO_RETURN = "scenario_return"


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

    def __str__(self) -> str:
        low, high = map(in_digits, self.confidence_interval)
        extras = "".join(f", {name} {in_digits(mean)}" for name, mean in self.extras.items())
        interval = f" (95% interval {low} to {high})" if self.episodes > 1 else ""
        mean = in_digits(self.mean_return)
        return f"mean return {mean} over {self.episodes} episodes{interval}{extras}"


def score_of(played: Evaluation) -> Score:
    figures = task_figures(played.returns, played.lengths, played.extras)
    own = replace(played, returns=figures.pop("return"))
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
    text = json.dumps(dataclasses.asdict(score) | more)
    return json.dumps(json.loads(text, parse_constant=lambda name: None), indent=1)


def task_figures(
    returns: np.ndarray, lengths: np.ndarray, extras: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The return is without whatever helps the learner: Doom's shaping, or a wrapper's clipping."""
    others = dict(extras)
    returns, lengths = others.pop(TASK_RETURN, returns), others.pop(TASK_LENGTH, lengths)
    return {"return": others.pop(_SCENARIO_RETURN, returns), "length": lengths} | {
        f"info {name}" if name in ("return", "length") else name: values
        for name, values in others.items()
    }


def mean_of(values: Any) -> float:
    """Of those that are known."""
    known = np.asarray(values, float)[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def in_digits(value: float) -> str:
    """With a decimal, and at least three digits that count."""
    size = math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 1
    return f"{value:.{max(2 - size, 1)}f}" if size > -5 else f"{value:.2e}"
