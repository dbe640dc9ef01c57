"""Building a run's envs: for training, or for playing what was learned."""

import functools
from dataclasses import dataclass, field
from typing import Any

from gymnasium.wrappers import TimeLimit

import vecenv
from vecenv import VecEnv
from vecenv._base.errors import refuse_several_agents
from vecenv.multiagent import MultiAgentVecEnv, make
from vecenv.train import _wrappers
from vecenv.train._blueprint import Blueprint
from vecenv.train._request import EnvSource
from vecenv.train._settings import TrainSettings
from vecenv.train._team import Envs
from vecenv.train._wrappers import TASK_LENGTH, TASK_RETURN, Statistics


@dataclass(frozen=True)
class EnvPlan:
    source: EnvSource
    settings: TrainSettings
    has_agents: bool
    """Whether they are PettingZoo envs."""
    blueprints: list[Blueprint] = field(default_factory=list)
    """Masks that they expect from an info or a method are moved into the observation."""
    statistics: Statistics = field(default_factory=dict)

    @property
    def keeps_score(self) -> bool:
        """Whether anything may come between the task's rewards and the learner."""
        source = self.source
        ends_with_a_life = source.kwargs.get("terminal_on_life_loss")
        return not self.has_agents and bool(
            source.wrappers or callable(source.env) or ends_with_a_life
        )

    def for_training(self, **keywords: Any) -> Envs:
        own = [TASK_RETURN, TASK_LENGTH] * self.keeps_score
        keywords["journal"] = self.settings.replay is True  # For checkpoints without restarts.
        keywords["info_keywords"] = [*own, *self.settings.info_keywords]
        outer = [*self._time_limit(), *[_wrappers.ReportsTheTask] * self.keeps_score]
        return self._make(self.settings.num_envs, outer, False, keywords)

    def for_playing(self, num_envs: int, **keywords: Any) -> Envs:
        keywords.setdefault("info_keywords", self.settings.info_keywords)
        outer = [*[_wrappers.PlaysTheTask] * self.keeps_score, *self._time_limit()]
        return self._make(num_envs, outer, True, keywords)

    def _time_limit(self) -> list[Any]:
        limit = self.settings.max_episode_steps
        return [functools.partial(TimeLimit, max_episode_steps=limit)] if limit else []

    def _make(self, count: int, outer: list[Any], frozen: bool, keywords: dict[str, Any]) -> Envs:
        keywords.setdefault("worker_timeout", self.settings.worker_timeout or None)
        keywords.setdefault("replay", self.settings.replay)
        keywords.setdefault("threads", self.settings.env_threads)
        keywords.setdefault("frame_skip", self.settings.frame_skip)
        keywords["env_kwargs"] = self.settings.env_kwargs | self.source.kwargs
        if self.has_agents:
            return self._with_agents(count, keywords)
        return self._with_one_agent(count, outer, frozen, keywords)

    def _with_agents(self, count: int, keywords: dict[str, Any]) -> MultiAgentVecEnv:
        if "num_nodes" in keywords:
            raise ValueError("Envs with several agents run on one machine. Leave out --nodes.")
        wrappers = [*self.source.wrappers]
        if choices := {a: b.choices for b in self.blueprints if b.moves_masks for a in b.agents}:
            from vecenv.train._masked_agents import masked_agents

            wrappers.append(functools.partial(masked_agents, choices=choices))
        keywords.setdefault("max_episode_steps", self.settings.max_episode_steps or None)
        return make(self.source.env, count, wrappers=wrappers, **keywords)

    def _with_one_agent(self, count: int, outer: list[Any], frozen: bool, keywords: Any) -> VecEnv:
        source, env = self.source, self.source.env
        wrappers = [*[_wrappers.keeping_score] * self.keeps_score, *source.wrappers]
        wrappers += [refuse_several_agents] * bool(outer)
        if self.statistics:
            options: dict[str, Any] = {"statistics": self.statistics, "frozen": frozen}
            wrappers.append(functools.partial(_wrappers.with_statistics, **options))
        wrappers += outer
        for blueprint in self.blueprints:
            if blueprint.moves_masks:
                options = {"source": blueprint.masks, "choices": blueprint.choices}
                wrappers.append(functools.partial(_wrappers.Masked, **options))
        if self.settings.atari_preprocessing:
            if not isinstance(env, str):
                raise ValueError("atari_preprocessing needs a game's id, such as ALE/Pong-v5.")
            game = (
                _wrappers.wrapped_atari
                if self.settings.atari_wrappers
                else _wrappers.standard_atari
            )
            env = functools.partial(game, env, frame_skip=keywords.pop("frame_skip"))
        build = vecenv.cluster.make if "num_nodes" in keywords else vecenv.make
        return build(env, count, wrappers=wrappers, **keywords)
