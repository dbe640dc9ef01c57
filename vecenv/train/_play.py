"""Playing what a run has learned: its policy, its envs, its score and its film."""

import contextlib
import functools
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

import vecenv
from vecenv._base import names
from vecenv._base.drawing import working_render_mode
from vecenv._base.system import usable_cores
from vecenv.multiagent import MultiAgentVecEnv, TeamPolicy
from vecenv.sampling import Sampler, evaluate
from vecenv.torch import TorchPolicy
from vecenv.train._blueprint import envs_have
from vecenv.train._envs import EnvPlan
from vecenv.train._folder import OPPONENTS
from vecenv.train._machine import check_device, seed_generators
from vecenv.train._network import Network
from vecenv.train._report import say
from vecenv.train._request import EnvSource
from vecenv.train._run import Run
from vecenv.train._score import Score, score_against, score_of, score_to_json
from vecenv.train._sides import (
    Sides,
    check_has_opponents,
    has_teams,
    seats_of,
    sides_in_words,
    sides_of,
)
from vecenv.train._team import Envs, Team, sampled

AT_RANDOM = "random"
_SCORE_SEED = 10_000
_LONGEST_EPISODE = 30_000
_DRAWN, _DOOM_SCREEN = "rgb_array", "640x480"
_DOOM_SHAPING = ("reward_scale", "shaping")


def load_policy(
    run: str | os.PathLike[str],
    weights: str = "latest",
    *,
    greedy: bool = False,
    network: Network | None = None,
    agent: Any = None,
    device: str = "cpu",
) -> TorchPolicy:
    """The agent that training left in the folder `run`, as a policy for the samplers.

    Args:
        run: The folder. Nothing in it is run as code, and nothing is imported.
        weights: "latest", "best" for those with the highest recent return or rating in training,
            or an earlier version of self-play, such as "opponents/20480".
        greedy: Take the likeliest action, and draw none.
        network: The run's own, unless that is a class of a module which you have imported.
        agent: Whose policy, where a run's agents have several. It serves in a `TeamPolicy`.
        device: Where it plays, whichever device it was trained on.
    """
    saved = Run.open(run)
    played = saved.agent(weights, network or _imported_network(saved), agent)
    played.greedy = greedy
    check_device(device)
    return played.to(device).policy(device)


def load_envs(
    run: str | os.PathLike[str],
    num_envs: int = 1,
    *,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Any] | None = None,
    weights: str = "latest",
    **keywords: Any,
) -> Any:
    """Envs for `load_policy`, as the run is scored in: they pay the task's own rewards.

    They are a `VecEnv`, or a `MultiAgentVecEnv` if the run has several agents.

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


class Rival(NamedTuple):
    run: Run
    team: Team


@dataclass(frozen=True)
class TrainedAgent:
    run: Run
    source: EnvSource
    team: Team
    weights: str = "latest"
    opponent: Rival | str | None = None
    """Who takes the other sides: a run's weights, `AT_RANDOM`, or by default the team itself."""

    @staticmethod
    def of(
        folder: Any, weights: str, greedy: bool, kwargs: Mapping[str, Any], wrappers: list[str]
    ) -> "TrainedAgent":
        """For a command. It imports what the run names, and adds these kwargs and wrappers."""
        run = Run.open(folder)
        source = EnvSource.stored_in(run.request, kwargs=kwargs)
        source = EnvSource.of(source.env, source.kwargs, source.wrappers + wrappers)
        return TrainedAgent(run, source, _named_team(run, weights, greedy), weights)

    def against(self, opponent: str) -> "TrainedAgent":
        """`opponent` is `AT_RANDOM`, a run's folder, or a file of weights in one."""
        if sum(self.run.agent_counts) < 2:
            raise ValueError(f"The run in {self.run.folder} has one agent, so leave out --against.")
        check_has_opponents(self.sides)
        if opponent == AT_RANDOM:
            return replace(self, opponent=AT_RANDOM)
        folder, weights = Path(opponent), "latest"
        if folder.suffix == ".pt" and not folder.is_dir():
            path, folder = folder, folder.absolute().parent
            weights = path.stem
            if folder.name == OPPONENTS:
                folder, weights = folder.parent, f"{OPPONENTS}/{weights}"
            if not path.is_file():
                raise FileNotFoundError(f"There is no {path}. Name a run, or a .pt file of one.")
        run = Run.open(folder)
        team = _named_team(run, weights, self.team.members[0].greedy)
        return replace(self, opponent=Rival(run, team))

    @property
    def sides(self) -> Sides:
        return sides_of([each.agents for each in self.run.blueprints], self.run.settings.teams)

    def say_teams(self) -> None:
        if has_teams(self.sides):
            say(f"Teams: {sides_in_words(self.sides)}")

    def score(self, episodes: int, seed: int | None = None) -> Score:
        with self.scoring(episodes) as score:
            return score(episodes, seed)

    @contextlib.contextmanager
    def scoring(self, most_episodes: int) -> Iterator[Callable[..., Score]]:
        """Gives `score(episodes, seed, at_random)`, whose calls share one set of envs."""
        settings = self.run.settings
        limit = settings.max_episode_steps or _LONGEST_EPISODE  # A good agent may never lose.
        limited = replace(self.run, settings=replace(settings, max_episode_steps=limit))
        count = min(settings.num_envs, most_episodes)
        if any(leaf.kind == "image" for leaf in self.run.blueprint.inputs):  # Slow to start.
            count = min(count, max(settings.env_threads, 4) * usable_cores())
        # Each episode has a seed of its own, so an autoreset would be work for nothing.
        options = {"max_restarts": settings.max_restarts, "autoreset_mode": "Disabled"}
        with _envs_for(limited, self.source, self.weights, count, **options) as envs:
            yield functools.partial(self._score, envs)

    def _score(
        self, envs: Envs, episodes: int, seed: int | None = None, at_random: bool = False
    ) -> Score:
        """Training resets its envs by another scheme, so no seed gives one of its episodes."""
        seed_generators(seed := _SCORE_SEED if seed is None else seed)
        if self.opponent and isinstance(envs, MultiAgentVecEnv):
            score = self._score_on_each_side(envs, episodes, seed, at_random)
        else:
            policy = self.team.policy_for(envs, self.team.policies(envs, at_random))
            played = evaluate(sampled(envs), policy, episodes, seed)
            score = score_of(played, self.run.agent_counts)
        cut = score.lengths.count(_LONGEST_EPISODE)
        if cut and not self.run.settings.max_episode_steps:
            say(f"{cut} of the episodes were cut off at {_LONGEST_EPISODE:,} steps.")
        return score

    def _score_on_each_side(
        self, envs: MultiAgentVecEnv, episodes: int, seed: int, at_random: bool
    ) -> Score:
        """Every side gets the same seeds, so that the luck of a deal cancels."""
        sides, seats = self.sides[:episodes], seats_of(self.sides, envs.possible_agents)
        played = [
            evaluate(envs.joint, self._on_side(envs, side, at_random), len(numbers), seed)
            for side, numbers in zip(
                sides, np.array_split(range(episodes), len(sides)), strict=True
            )
        ]
        # Sides by spaces may part team mates, who always tie, so that none would ever win.
        return score_against(played, seats, pools_rivals=self.run.settings.teams == "spaces")

    def _on_side(self, envs: MultiAgentVecEnv, side: list[str], at_random: bool) -> TeamPolicy:
        rival = self.opponent if isinstance(self.opponent, Rival) else Rival(self.run, self.team)
        rival.run.check_spaces(envs)
        theirs = rival.team.by_agent(envs, rival.team.policies(envs, self.opponent == AT_RANDOM))
        ours = self.team.by_agent(envs, self.team.policies(envs, at_random))
        return TeamPolicy(
            envs, theirs | {agent: ours[agent] for agent in ours if str(agent) in side}
        )

    def never_ends(self) -> Score | None:
        """The score of a few episodes, if all of them had to be cut off."""
        few = self.score(min(usable_cores(), self.run.settings.score_episodes))
        return few if set(few.lengths) == {_LONGEST_EPISODE} else None

    as_json = staticmethod(score_to_json)

    def envs_to_show(self, num_envs: int, **keywords: Any) -> Envs:
        """A Doom agent keeps its small frames, and is shown large and in colour."""

        def make(mode: str | None, count: int = 1) -> Envs:
            options = keywords | {"render_mode": mode}
            return _envs_for(self.run, self.source, self.weights, count, **options)

        name, is_known = self.run.request.env, self.run.request.is_bundled_doom
        mode = working_render_mode(name, make) if self.source.wrappers or not is_known else _DRAWN
        envs = make(mode, num_envs)
        if envs_have(envs, "render_resolution") and not any(envs.get_attr("render_resolution")):
            envs.set_attr("render_resolution", _DOOM_SCREEN)
        return envs

    def sampler(self, envs: Envs, stepped: Any, seed: int | None) -> Sampler:
        """It has reset `stepped`, which is `sampled(envs)` or a wrapper around that."""
        seed_generators(secrets.randbits(32) if seed is None else seed)
        if self.opponent and isinstance(envs, MultiAgentVecEnv):
            policy = self._on_side(envs, self.sides[0], at_random=False)
        else:
            policy = self.team.policy_for(envs, self.team.policies(envs))
        sampler = Sampler(stepped, policy)
        sampler.resume(stepped.reset(seed=seed)[0])
        return sampler

    def film(self, path: Path, seconds: float, seed: int | None = None) -> None:
        with self.envs_to_show(1) as envs:
            fps = float(envs.metadata.get("render_fps") or 30) / envs.frame_skip
            frames = math.ceil(seconds * fps)
            with vecenv.VideoRecorder(sampled(envs), path, length=frames, fps=fps) as recorder:
                self.sampler(envs, recorder, _SCORE_SEED if seed is None else seed).steps(frames)


def named_network(run: Run) -> Network | None:
    """The one that the run names, which is imported."""
    name = run.request.network
    is_named = name and not name.startswith("<")
    return names.resolve_network(name) if is_named else _imported_network(run)


def _named_team(run: Run, weights: str, greedy: bool) -> Team:
    team = run.team(weights, named_network(run))
    for member in team.members:
        member.greedy = greedy
    return team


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


def _envs_for(run: Run, source: EnvSource, weights: str, num_envs: int, **keywords: Any) -> Envs:
    settings = run.settings
    if run.request.is_doom:
        unshaped = {k: v for k, v in settings.env_kwargs.items() if k not in _DOOM_SHAPING}
        own = {k: v for k, v in source.kwargs.items() if k not in _DOOM_SHAPING}
        settings, source = replace(settings, env_kwargs=unshaped), replace(source, kwargs=own)
    plan = EnvPlan(source, settings, bool(run.blueprint.agents), run.blueprints)
    if plan.keeps_score:
        plan = replace(plan, statistics=run.weights(weights).statistics)
    with contextlib.ExitStack() as on_failure:
        envs = plan.for_playing(num_envs, **keywords)
        on_failure.callback(envs.close)
        run.check_spaces(envs)
        on_failure.pop_all()
    return envs
