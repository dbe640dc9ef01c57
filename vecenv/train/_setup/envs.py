"""Building a run's envs: for training, or for playing what was learned."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

import vecenv
from vecenv import VecEnv, make_factory
from vecenv._core import names
from vecenv._core.checks import whole_number
from vecenv._core.errors import UnequalSpaces, refuse_several_agents
from vecenv._core.system import usable_cores
from vecenv.multiagent import MultiAgentVecEnv
from vecenv.train._setup.blueprint import Blueprint, Envs
from vecenv.train._setup.request import EnvSource, RunRequest, is_named_doom, task_of_each_env
from vecenv.train._setup.settings import TrainSettings
from vecenv.train._setup.spaces import differing_part
from vecenv.train._setup.wrappers import (
    NEEDS_DOOM,
    TASK_LENGTH,
    TASK_RETURN,
    Masked,
    PlaysTheTask,
    ReportsTheTask,
    Statistics,
    WithGameVariables,
    keeping_score,
    standard_atari,
    statistics_of_task,
    with_statistics,
    wrapped_atari,
)

_DOOM_SHAPING = ("reward_scale", "shaping")
_SECONDS_TO_CLOSE = 5
_RESETTING = 2
"""Its stream of the run's seed. The training loop has the others."""


@dataclass(frozen=True)
class EnvPlan:
    request: RunRequest
    sources: list[EnvSource]
    """The envs are dealt among these. They need not be the request's training tasks."""
    settings: TrainSettings
    has_agents: bool
    """Whether they are PettingZoo envs."""
    blueprints: list[Blueprint] = field(default_factory=list)
    """Masks that they expect from an info or a method are moved into the observation."""
    statistics: Statistics = field(default_factory=dict)
    game_variables: tuple[str, ...] = ()
    """Doom's, which extensions read."""

    @property
    def keeps_score(self) -> bool:
        """Whether anything may come between the task's rewards and the learner."""
        return not self.has_agents and any(
            source.wrappers or callable(source.env) or source.kwargs.get("terminal_on_life_loss")
            for source in self.sources
        )

    @contextlib.contextmanager
    def for_training(self, log_dir: Path) -> Iterator[Envs]:
        settings = self.settings
        keywords = {
            "autoreset_mode": "SameStep",
            "max_restarts": settings.max_restarts,
            "log_dir": log_dir,
            "journal": settings.replay is True,  # For checkpoints without restarts.
            "info_keywords": [
                *[TASK_RETURN, TASK_LENGTH] * self.keeps_score,
                *settings.info_keywords,
            ],
            **_worker_keywords(settings),
        }
        envs = self._make(settings.num_envs, keywords, is_training=True)
        try:
            yield envs
        finally:
            envs.close(timeout=_SECONDS_TO_CLOSE)

    def for_playing(self, num_envs: int, **keywords: Any) -> Envs:
        keywords.setdefault("info_keywords", self.settings.info_keywords)
        return self._make(num_envs, keywords, is_training=False)

    def _make(self, count: int, keywords: dict[str, Any], is_training: bool) -> Envs:
        settings = self.settings
        keywords.setdefault("worker_timeout", settings.worker_timeout or None)
        keywords.setdefault("replay", settings.replay)
        keywords.setdefault("threads", settings.env_threads)
        keywords.setdefault("frame_skip", settings.frame_skip)
        options = [self._options(source, is_training) for source in self.sources]
        if self._moves_skip_into_envs():
            options = [{"frame_skip": keywords["frame_skip"]} | own for own in options]
            keywords["frame_skip"] = 1
        if render_mode := keywords.pop("render_mode", None):
            options = [own | {"render_mode": render_mode} for own in options]
        factories = [
            self._factory(source, own, keywords, is_training)
            for source, own in zip(self.sources, options, strict=True)
        ]
        if settings.atari_preprocessing:
            del keywords["frame_skip"]
        numbers = task_of_each_env(whole_number("num_envs", count, 1), len(factories))
        try:
            return self._vector_env([factories[number] for number in numbers], keywords)
        except UnequalSpaces as error:
            if not numbers[error.env_id]:
                raise
            raise self._cannot_share(self.sources[numbers[error.env_id]], error) from None

    def _vector_env(self, factories: list[Any], keywords: dict[str, Any]) -> Envs:
        if not self.has_agents:
            kind = vecenv.cluster.RayVecEnv if "num_nodes" in keywords else VecEnv
            return kind(factories, **keywords)
        if "num_nodes" in keywords:
            raise ValueError("Envs with several agents run on one machine. Leave out --nodes.")
        keywords.setdefault("max_episode_steps", self.settings.max_episode_steps or None)
        return MultiAgentVecEnv(factories, **keywords)

    def _cannot_share(self, source: EnvSource, error: UnequalSpaces) -> ValueError:
        first, other = self.sources[0].task.name, source.task.name
        part, theirs, ours = differing_part(error.kind, error.space, error.expected)
        advice = "Give them equal spaces, by an option or a wrapper, or train them apart."
        if error.kind == "action" and self.request.is_plain_atari:
            advice = "Give all games the same actions, with --kwarg full_action_space=true."
        return ValueError(
            f"The tasks {first} and {other} cannot share a network: {part} is {ours} in the first, "
            f"and {theirs} in the second. {advice}"
        )

    def _moves_skip_into_envs(self) -> bool:
        """A Doom game that is played with a frame_skip of its own must not get the run's too."""
        had_one = any("frame_skip" in options for options in self.request.options_by_task)
        has_one = any("frame_skip" in source.kwargs for source in self.sources)
        return has_one and not had_one and self.request.is_doom

    def _options(self, source: EnvSource, is_training: bool) -> dict[str, Any]:
        is_doom = is_named_doom(source.task.env)
        preset = self.settings.env_kwargs if is_doom or source.number is not None else {}
        options = preset | source.kwargs
        if self.request.is_doom and not is_training:
            options = {name: x for name, x in options.items() if name not in _DOOM_SHAPING}
        if is_doom and self.settings.privileged:
            options["buffers"] = _with_buffers(options.get("buffers"), self.settings.privileged)
        if is_doom and (len(self.request.tasks) > 1 or source.number is None):
            options |= doom_layout(self.request, self.settings, source.kwargs)
        return options

    def _factory(
        self, source: EnvSource, options: dict[str, Any], keywords: Any, is_training: bool
    ) -> Any:
        task = source.task.name if len(self.sources) > 1 else ""
        if self.has_agents and self.game_variables:
            raise TypeError(NEEDS_DOOM)
        if self.has_agents:  # Their vector env skips frames outside the wrappers.
            wrappers = [*source.wrappers, *self._masking_of_agents()]
            return make_factory(source.env, env_kwargs=options, wrappers=wrappers, task=task)
        env, skip = source.env, keywords["frame_skip"]
        if self.settings.atari_preprocessing:
            if not isinstance(env, str):
                raise ValueError("atari_preprocessing needs a game's id, such as ALE/Pong-v5.")
            is_wrapped = self.settings.atari_wrappers
            game = wrapped_atari if is_wrapped else standard_atari
            env, skip = functools.partial(game, env, frame_skip=skip), 1
        wrappers = self._wrappers_of(source, is_training)
        return make_factory(
            env,
            env_kwargs=options,
            wrappers=wrappers,
            frame_skip=skip if wrappers else 1,  # Or else the worker's own is in the right place.
            max_pool=keywords.get("max_pool", False),
            task=task,
        )

    def _masking_of_agents(self) -> list[Any]:
        if choices := {a: b.choices for b in self.blueprints if b.moves_masks for a in b.agents}:
            from vecenv.train._setup.masked_agents import masked_agents

            return [functools.partial(masked_agents, choices=choices)]
        return []

    def _wrappers_of(self, source: EnvSource, is_training: bool) -> list[Any]:
        limit, keeps_score = self.settings.max_episode_steps, self.keeps_score
        time_limit = [functools.partial(TimeLimit, max_episode_steps=limit)] * bool(limit)
        if is_training:
            outer = [*time_limit, *[ReportsTheTask] * keeps_score]
        else:
            outer = [*[PlaysTheTask] * keeps_score, *time_limit]
        wrappers = [*[keeping_score] * keeps_score, *source.wrappers]
        wrappers += [refuse_several_agents] * bool(outer or self.game_variables)
        if statistics := statistics_of_task(self.statistics, source.number):
            options: dict[str, Any] = {"statistics": statistics, "frozen": not is_training}
            wrappers.append(functools.partial(with_statistics, **options))
        wrappers += outer
        for blueprint in self.blueprints:
            if blueprint.moves_masks:
                options = {"source": blueprint.masks, "choices": blueprint.choices}
                wrappers.append(functools.partial(Masked, **options))
        if self.game_variables:
            wrappers.append(functools.partial(WithGameVariables, names=self.game_variables))
        return wrappers


def doom_layout(
    request: RunRequest, settings: TrainSettings, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The buttons and variables of all training tasks, which held-out ones get too.

    `kwargs` has the values of those options that the request cannot store.
    """
    games = []
    tasks = zip(request.tasks, request.options_by_task, request.stored_options, strict=True)
    for task, texts, stored in tasks:
        if not names.is_doom(task.env):
            return {}
        given = {name: kwargs[name] for name in texts if name in kwargs and name not in stored}
        games.append((task.env, settings.env_kwargs | stored | given))
    from vecenv.doom import common_options

    return common_options(games)


def _with_buffers(given: Any, wanted: list[str]) -> list[str]:
    """Doom's option `buffers`, and those of `wanted` that are names of buffers."""
    from vecenv.doom import BUFFERS

    own = [given] if isinstance(given, str) else [*(given or ())]
    return [*dict.fromkeys([*own, *(name for name in wanted if name in BUFFERS)])]


def _worker_keywords(settings: TrainSettings) -> dict[str, Any]:
    workers, cores = settings.workers, usable_cores()
    if settings.nodes:
        return {"num_nodes": settings.nodes, "num_workers": workers or None}
    if not workers and cores > 4 and settings.device == "cpu":  # The learner needs some too.
        workers = min(cores // 2, settings.num_envs)
    return {"num_workers": workers or None}


def env_seeds(seed: int, num_envs: int, steps_done: int = 0) -> list[int]:
    """Each env's seed.

    They are not `seed + i`, with which the runs of seeds 0 and 1 would share most envs.
    """
    return np.random.SeedSequence([seed, steps_done, _RESETTING]).generate_state(num_envs).tolist()
