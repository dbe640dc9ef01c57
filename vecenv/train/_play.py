"""Playing what a run has learned: its policy, its envs, its score and its film."""

import contextlib
import math
import os
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

import vecenv
from vecenv import VecEnv
from vecenv._base import names
from vecenv._base.drawing import working_render_mode
from vecenv._base.system import usable_cores
from vecenv.sampling import Sampler, evaluate
from vecenv.torch import TorchPolicy
from vecenv.train._agent import Agent
from vecenv.train._blueprint import envs_have
from vecenv.train._envs import EnvPlan
from vecenv.train._machine import seed_generators
from vecenv.train._network import Network
from vecenv.train._report import say
from vecenv.train._request import EnvSource
from vecenv.train._run import Run
from vecenv.train._score import Score, score_of, score_to_json

_SCORE_SEED = 10_000
_LONGEST_EPISODE = 30_000
_DOOM_SCREEN = "640x480"
_DOOM_SHAPING = ("reward_scale", "shaping")


def load_policy(
    run: str | os.PathLike[str],
    weights: str = "latest",
    *,
    greedy: bool = False,
    network: Network | None = None,
) -> TorchPolicy:
    """The agent that training left in the folder `run`, as a policy for the samplers.

    Args:
        run: The folder. Nothing in it is run as code, and nothing is imported.
        weights: "latest", or "best" for those with the highest recent return in training.
        greedy: Take the likeliest action, and draw none.
        network: The run's own, unless that is a class of a module which you have imported.
    """
    saved = Run.open(run)
    agent = saved.agent(weights, network or _imported_network(saved))
    agent.greedy = greedy
    return agent.policy()


def load_envs(
    run: str | os.PathLike[str],
    num_envs: int = 1,
    *,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Any] | None = None,
    weights: str = "latest",
    **keywords: Any,
) -> VecEnv:
    """Envs for `load_policy`, as the run is scored in: they pay the task's own rewards.

    Args:
        run: The folder. The modules that it names are imported.
        num_envs: How many.
        env: In place of the run's. It is needed if that has no importable name.
        env_kwargs: On top of the run's.
        wrappers: In place of the run's, likewise.
        weights: Those whose running statistics the wrappers get.
        keywords: For `vecenv.make`.
    """
    saved = Run.open(run)
    source = EnvSource.stored_in(saved.request, env, env_kwargs, wrappers)
    return _envs_for(saved, source, weights, num_envs, **keywords)


@dataclass(frozen=True)
class TrainedAgent:
    run: Run
    source: EnvSource
    agent: Agent
    weights: str = "latest"

    @staticmethod
    def of(
        folder: Any, weights: str, greedy: bool, kwargs: Mapping[str, Any], wrappers: list[str]
    ) -> "TrainedAgent":
        """For a command. It imports what the run names, and adds these kwargs and wrappers."""
        run = Run.open(folder)
        source = EnvSource.stored_in(run.request, kwargs=kwargs)
        source = EnvSource.of(source.env, source.kwargs, source.wrappers + wrappers)
        agent = named_agent(run, weights)
        agent.greedy = greedy
        return TrainedAgent(run, source, agent, weights)

    def score(self, episodes: int, seed: int | None = None, at_random: bool = False) -> Score:
        """Training resets its envs by another scheme, so no seed gives one of its episodes."""
        settings, seed = self.run.settings, _SCORE_SEED if seed is None else seed
        limit = settings.max_episode_steps or _LONGEST_EPISODE  # A good agent may never lose.
        limited = replace(self.run, settings=replace(settings, max_episode_steps=limit))
        count = min(settings.num_envs, episodes, 4 * usable_cores())
        policy = TorchPolicy(self.agent.play_at_random) if at_random else self.agent.policy()
        options = {"max_restarts": settings.max_restarts}
        with _envs_for(limited, self.source, self.weights, count, **options) as envs:
            seed_generators(seed)
            score = score_of(evaluate(envs, policy, episodes, seed))
        if not settings.max_episode_steps and (cut := score.lengths.count(limit)):
            say(f"{cut} of the episodes were cut off at {limit:,} steps.")
        return score

    def never_ends(self) -> Score | None:
        """The score of a few episodes, if all of them had to be cut off."""
        few = self.score(min(usable_cores(), self.run.settings.score_episodes))
        return few if set(few.lengths) == {_LONGEST_EPISODE} else None

    as_json = staticmethod(score_to_json)

    def envs_to_show(self, num_envs: int, **keywords: Any) -> VecEnv:
        """A Doom agent keeps its small frames, and is shown large and in colour."""

        def make(mode: str | None, count: int = 1) -> VecEnv:
            options = keywords | {"render_mode": mode}
            return _envs_for(self.run, self.source, self.weights, count, **options)

        envs = make(working_render_mode(self.run.request.env, make), num_envs)
        if envs_have(envs, "render_resolution") and not any(envs.get_attr("render_resolution")):
            envs.set_attr("render_resolution", _DOOM_SCREEN)
        return envs

    def sampler(self, envs: Any, seed: int | None) -> Sampler:
        """It has reset the envs."""
        seed_generators(secrets.randbits(32) if seed is None else seed)
        sampler = Sampler(envs, self.agent.policy())
        sampler.resume(envs.reset(seed=seed)[0])
        return sampler

    def film(self, path: Path, seconds: float, seed: int | None = None) -> None:
        with self.envs_to_show(1) as envs:
            fps = float(envs.metadata.get("render_fps") or 30) / envs.frame_skip
            frames = math.ceil(seconds * fps)
            with vecenv.VideoRecorder(envs, path, length=frames, fps=fps) as recorder:
                self.sampler(recorder, _SCORE_SEED if seed is None else seed).steps(frames)


def named_agent(run: Run, weights: str) -> Agent:
    """With the network that the run names, which is imported."""
    name = run.request.network
    is_named = name and not name.startswith("<")
    return run.agent(weights, names.resolve_network(name) if is_named else _imported_network(run))


def _imported_network(run: Run) -> Network | None:
    if not (name := run.request.network):
        return None
    found = names.find_imported(name)
    if isinstance(found, type) and issubclass(found, nn.Module):  # Anything else could be any code.
        return found
    raise ValueError(
        f"The run in {run.folder} has the network {name}. From Python, pass it to load_policy as "
        "network=."
    )


def _envs_for(run: Run, source: EnvSource, weights: str, num_envs: int, **keywords: Any) -> VecEnv:
    settings, blueprint = run.settings, run.blueprint
    if run.request.is_doom:
        unshaped = {k: v for k, v in settings.env_kwargs.items() if k not in _DOOM_SHAPING}
        own = {k: v for k, v in source.kwargs.items() if k not in _DOOM_SHAPING}
        settings, source = replace(settings, env_kwargs=unshaped), replace(source, kwargs=own)
    plan = EnvPlan(source, settings, blueprint.masks, blueprint.choices)
    if plan.keeps_score:
        plan = replace(plan, statistics=run.weights(weights).statistics)
    with contextlib.ExitStack() as on_failure:
        envs = on_failure.enter_context(plan.for_playing(num_envs, **keywords))
        run.check_spaces(envs)
        on_failure.pop_all()
    return envs
