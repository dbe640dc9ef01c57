"""Building a run's envs: for training, or for playing what was learned."""

import functools
from dataclasses import dataclass, field
from typing import Any

from gymnasium.wrappers import TimeLimit

import vecenv
from vecenv import VecEnv
from vecenv.train import _wrappers
from vecenv.train._request import EnvSource
from vecenv.train._settings import TrainSettings
from vecenv.train._wrappers import TASK_LENGTH, TASK_RETURN, Statistics


@dataclass(frozen=True)
class EnvPlan:
    source: EnvSource
    settings: TrainSettings
    masks: str = ""
    """Where they are found. Those from "info" and "method" are moved into the observation."""
    choices: int = 0
    statistics: Statistics = field(default_factory=dict)

    @property
    def keeps_score(self) -> bool:
        """Whether there may be wrappers between the task's rewards and the learner."""
        return bool(self.source.wrappers) or callable(self.source.env)

    def for_training(self, **keywords: Any) -> VecEnv:
        own = [TASK_RETURN, TASK_LENGTH] * self.keeps_score
        keywords["info_keywords"] = [*own, *self.settings.info_keywords]
        outer = [*self._time_limit(), *[_wrappers.ReportsTheTask] * self.keeps_score]
        return self._make(self.settings.num_envs, outer, False, keywords)

    def for_playing(self, num_envs: int, **keywords: Any) -> VecEnv:
        keywords.setdefault("info_keywords", self.settings.info_keywords)
        outer = [*[_wrappers.PlaysTheTask] * self.keeps_score, *self._time_limit()]
        return self._make(num_envs, outer, True, keywords)

    def _time_limit(self) -> list[Any]:
        limit = self.settings.max_episode_steps
        return [functools.partial(TimeLimit, max_episode_steps=limit)] if limit else []

    def _make(self, count: int, outer: list[Any], frozen: bool, keywords: dict[str, Any]) -> VecEnv:
        source, settings = self.source, self.settings
        wrappers = [*[_wrappers.keeping_score] * self.keeps_score, *source.wrappers]
        if self.statistics:
            options: dict[str, Any] = {"statistics": self.statistics, "frozen": frozen}
            wrappers.append(functools.partial(_wrappers.with_statistics, **options))
        wrappers += outer
        if self.masks in ("info", "method"):
            wrappers.append(
                functools.partial(_wrappers.Masked, source=self.masks, choices=self.choices)
            )
        env, frame_skip = source.env, keywords.pop("frame_skip", settings.frame_skip)
        if settings.atari_preprocessing:
            if not isinstance(env, str):
                raise ValueError("atari_preprocessing needs a game's id, such as ALE/Pong-v5.")
            env, frame_skip = functools.partial(_wrappers.preprocessed_atari, env, frame_skip), 1
        keywords.setdefault("worker_timeout", settings.worker_timeout or None)
        make = vecenv.cluster.make if "num_nodes" in keywords else vecenv.make
        return make(
            env,
            count,
            env_kwargs=settings.env_kwargs | source.kwargs,
            wrappers=wrappers,
            frame_skip=frame_skip,
            **keywords,
        )
