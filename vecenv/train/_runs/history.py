"""A run's recent episodes, and the curve of their means."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv import EpisodeStats
from vecenv._core.recent import recent_count
from vecenv.train._runs.score import mean_of, task_figures
from vecenv.train._setup.request import task_of_each_env

RECENT_EPISODES = 100
RATING = "rating"
_POINTS_ON_CURVE = 1000
Means = dict[str, float]


class History:
    """A task's means are of each env's latest episodes, and of about `RECENT_EPISODES` at most.

    `means` are the means of the tasks' own, once every task has some.
    """

    def __init__(
        self, num_envs: int, agent_counts: Sequence[int] = (0,), tasks: Sequence[str] = ("",)
    ) -> None:
        self._agent_counts, self._tasks = [*agent_counts], [*tasks]
        self._task_of_env = task_of_each_env(num_envs, len(tasks)).tolist()
        self._depth = math.ceil(RECENT_EPISODES / (num_envs // len(tasks)))
        self._episodes: list[list[Means]] = [[] for _ in range(num_envs)]
        """Each env's latest, with the oldest first."""
        self._steps = [0.0] * len(tasks)
        """Of each task's episodes that have ended."""
        self.ended = 0
        self.means: Means = {}
        self.task_means: dict[str, Means] = {task: {} for task in tasks}
        self.curve: list[dict[str, Any]] = []

    def state_dict(self) -> dict[str, Any]:
        totals = {"ended": self.ended, "steps": self._steps}
        return {"episodes": self._episodes, "curve": self.curve} | totals

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._episodes = state["episodes"] or self._episodes
        self.ended, self.curve = state["ended"], state["curve"]
        steps = state.get("steps", self.curve[-1]["steps"] if self.curve else 0)
        self._steps = np.ravel(steps).tolist()
        self._update_means()

    @property
    def is_settled(self) -> bool:
        """Whether there are enough episodes that a high mean is no accident."""
        return min(map(len, self._episodes)) >= self._depth

    @property
    def figures(self) -> Means:
        """The recent means, as TensorBoard names them."""
        by_task = self.task_means if len(self._tasks) > 1 else {}
        return {f"episode/{name}": x for name, x in self.means.items()} | named("episode", by_task)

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
            self._steps[self._task_of_env[stats.env_ids[row]]] += episode["length"]
        for episodes in self._episodes:
            del episodes[: -self._depth]
        self.ended += len(rows) + stats.episodes - len(stats.returns)  # The log keeps only so many.
        if rows:
            self._update_means()
        return bool(rows)

    def rate(self, rating: float) -> None:
        self.means = self.means | {RATING: rating}

    def mark(
        self, steps: int, all_steps: int, seconds: float, tests: dict[str, Means] | None = None
    ) -> None:
        """Add a point to the curve if one is due, as it is when tests have been scored."""
        since = steps - self.curve[-1]["steps"] if self.curve else math.inf
        is_due = since >= all_steps / _POINTS_ON_CURVE or steps >= all_steps
        if tests or (is_due and (self.means or any(self.task_means.values()))):
            point = {"steps": steps, "episodes": self.ended, "seconds": round(seconds, 2)}
            self.curve.append(point | {"means": self.means})
            if len(self._tasks) > 1:
                self.curve[-1]["tasks"] = self.task_means
            if tests:
                self.curve[-1]["tests"] = tests

    def _update_means(self) -> None:
        self.task_means = {task: self._means(number) for number, task in enumerate(self._tasks)}
        each_tasks = [*self.task_means.values()]
        self.means = _means_over(each_tasks) if all(each_tasks) else {}

    def _means(self, task: int) -> Means:
        pairs = zip(self._episodes, self._task_of_env, strict=True)
        by_env = [episodes for episodes, number in pairs if number == task]
        available = min(map(len, by_env))
        latest = [episodes[::-1][:available] for episodes in by_env]
        lengths = np.array([[episode["length"] for episode in own] for own in latest])
        count = recent_count(lengths, self._steps[task])
        return _means_over([episode for own in latest for episode in own[:count]])


def _means_over(rows: list[Means]) -> Means:
    names = dict.fromkeys(name for row in rows for name in row)
    means = {name: mean_of([row.get(name, math.nan) for row in rows]) for name in names}
    return {name: mean for name, mean in means.items() if math.isfinite(mean)}


def named(group: str, by_task: dict[str, Means]) -> Means:
    return {f"{group}/{name}/{task}": x for task in by_task for name, x in by_task[task].items()}
