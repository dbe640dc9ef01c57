"""A run's recent episodes, and the curve of their means."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv import EpisodeStats
from vecenv._base.recent import recent_count
from vecenv.train._figures import task_figures
from vecenv.train._score import mean_of

RECENT_EPISODES = 100
RATING = "rating"
_POINTS_ON_CURVE = 1000


class History:
    """The means are of each env's latest episodes, and of about `RECENT_EPISODES` at most."""

    def __init__(self, num_envs: int, agent_counts: Sequence[int] = (0,)) -> None:
        self._agent_counts = [*agent_counts]
        self._depth = math.ceil(RECENT_EPISODES / num_envs)
        self._episodes: list[list[dict[str, float]]] = [[] for _ in range(num_envs)]
        """Each env's latest, with the oldest first."""
        self._steps = 0.0
        """Of all episodes that have ended."""
        self.ended = 0
        self.means: dict[str, float] = {}
        self.curve: list[dict[str, Any]] = []

    def state_dict(self) -> dict[str, Any]:
        totals = {"ended": self.ended, "steps": self._steps}
        return {"episodes": self._episodes, "curve": self.curve} | totals

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._episodes = state["episodes"] or self._episodes
        self.ended, self.curve = state["ended"], state["curve"]
        self._steps = state.get("steps", self.curve[-1]["steps"] if self.curve else 0)
        self.means = self._means()

    @property
    def is_settled(self) -> bool:
        """Whether there are enough episodes that a high mean is no luck."""
        return min(map(len, self._episodes)) >= self._depth

    def add(self, stats: EpisodeStats) -> bool:
        """False if no whole episode is among them."""
        if not stats.episodes:
            return False
        figures = task_figures(stats.returns, stats.lengths, stats.extras, self._agent_counts)
        rows = np.flatnonzero(~np.isnan(figures["length"])).tolist()
        columns = {name: values.tolist() for name, values in figures.items()}
        for row in rows:
            episode = {name: column[row] for name, column in columns.items()}
            self._episodes[stats.env_ids[row]].append(episode)
            self._steps += episode["length"]
        for episodes in self._episodes:
            del episodes[: -self._depth]
        self.ended += len(rows) + stats.episodes - len(stats.returns)  # The log keeps only so many.
        self.means = self._means() if rows else self.means
        return bool(rows)

    def rate(self, rating: float) -> None:
        self.means = self.means | {RATING: rating}

    def mark(self, steps: int, all_steps: int, seconds: float) -> None:
        since = steps - self.curve[-1]["steps"] if self.curve else math.inf
        if self.means and (since >= all_steps / _POINTS_ON_CURVE or steps >= all_steps):
            place = {"steps": steps, "episodes": self.ended, "seconds": round(seconds, 2)}
            self.curve.append(place | {"means": self.means})

    def _means(self) -> dict[str, float]:
        available = min(map(len, self._episodes))
        latest = [episodes[::-1][:available] for episodes in self._episodes]
        lengths = np.array([[episode["length"] for episode in own] for own in latest])
        count = recent_count(lengths, self._steps)
        counted = [episode for own in latest for episode in own[:count]]
        names = dict.fromkeys(name for episode in counted for name in episode)
        means = {name: mean_of([each.get(name, math.nan) for each in counted]) for name in names}
        return {name: mean for name, mean in means.items() if math.isfinite(mean)}
