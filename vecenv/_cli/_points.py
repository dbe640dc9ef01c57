"""A figure along a run, and its mean over recent episodes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MOST_MEANS = 2000
_PATIENCE = 4
"""How many windows one env may play while the mean waits for a slower one's first."""


@dataclass(frozen=True)
class Points:
    """The values of a figure, with the run's totals at each."""

    values: np.ndarray
    episodes: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray

    def at(self, rows: np.ndarray | slice) -> "Points":
        return Points(self.values[rows], self.episodes[rows], self.steps[rows], self.seconds[rows])


class RecentMeans(NamedTuple):
    points: Points
    episodes_in_last: int


def recent_means(episodes: Points, env_ids: np.ndarray, window: int) -> RecentMeans:
    """Means of about `window` episodes, in which every env counts equally, as in training.

    Short episodes end first. So the means begin when each env has ended one, and take only as many
    of each env's first episodes as all have, until all have their share of the window.
    """
    rows_of_envs = [np.flatnonzero(env_ids == env_id) for env_id in np.unique(env_ids)]
    if not rows_of_envs:
        return RecentMeans(episodes, 0)
    share = math.ceil(window / len(rows_of_envs))
    first, last = max(rows[0] for rows in rows_of_envs), len(env_ids) - 1
    places = np.unique(np.linspace(first, last, _MOST_MEANS).round().astype(int))
    ended = np.array([np.searchsorted(rows, places, side="right") for rows in rows_of_envs])
    is_waiting = (ended.min(0) < share) & (ended.max(0) < _PATIENCE * share)
    ends = np.where(is_waiting, ended.min(0), ended)
    starts = np.maximum(ends - share, 0)
    means = []
    for rows, start, end in zip(rows_of_envs, starts, ends, strict=True):
        totals = np.concatenate([[0.0], np.cumsum(episodes.values[rows])])
        means.append((totals[end] - totals[start]) / (end - start))
    there = episodes.at(places)
    points = Points(np.mean(means, 0), there.episodes, there.steps, there.seconds)
    return RecentMeans(points, int((ends - starts)[:, -1].sum()))
