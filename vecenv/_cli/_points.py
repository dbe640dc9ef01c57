"""A figure along a run, and its mean over recent episodes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vecenv._base.recent import recent_count

_MOST_MEANS = 2000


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
    """Means of about `window` episodes at most, chosen as in training.

    They begin when each env has ended an episode.
    """
    rows_of_envs = [np.flatnonzero(env_ids == env_id) for env_id in np.unique(env_ids)]
    if not rows_of_envs:
        return RecentMeans(episodes, 0)
    share = math.ceil(window / len(rows_of_envs))
    first, last = max(rows[0] for rows in rows_of_envs), len(env_ids) - 1
    places = np.unique(np.linspace(first, last, _MOST_MEANS).round().astype(int))
    ended = np.array([np.searchsorted(rows, places, side="right") for rows in rows_of_envs])
    rows_by_env = np.concatenate(rows_of_envs)
    offsets = np.cumsum([0, *map(len, rows_of_envs[:-1])])
    lengths, means = np.diff(episodes.steps, prepend=0), []
    for place, counts in zip(places, ended.T, strict=True):
        ages = np.arange(min(share, counts.min()))
        latest = rows_by_env[(offsets + counts - 1)[:, None] - ages]
        counted = latest[:, : recent_count(lengths[latest], episodes.steps[place])]
        means.append(episodes.values[counted].mean())
    there = episodes.at(places)
    points = Points(np.array(means), there.episodes, there.steps, there.seconds)
    return RecentMeans(points, counted.size)
