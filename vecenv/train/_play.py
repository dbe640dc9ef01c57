"""Playing what a run has learned: its policy, its envs, its score and its video."""

import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

import vecenv
from vecenv._core import names
from vecenv._core.rendering import working_render_mode
from vecenv._core.system import usable_cores
from vecenv.multiagent import MultiAgentVecEnv, TeamPolicy
from vecenv.sampling import Sampler, evaluate
from vecenv.torch import TorchPolicy
from vecenv.train._networks.encoders import Network
from vecenv.train._networks.team import Team
from vecenv.train._runs.folder import OPPONENTS
from vecenv.train._runs.report import say
from vecenv.train._runs.run import Run
from vecenv.train._runs.score import Score, score_against, score_of, score_over_tasks
from vecenv.train._setup.blueprint import Envs, sampled
from vecenv.train._setup.envs import EnvPlan
from vecenv.train._setup.machine import check_device, seed_generators
from vecenv.train._setup.request import (
    EnvSource,
    RunRequest,
    Task,
    scenario_fingerprints,
    stored_sources,
    tasks_in,
)
from vecenv.train._setup.teams import (
    Sides,
    check_has_opponents,
    has_teams,
    seats_of,
    sides_in_words,
    sides_of,
)
from vecenv.train._setup.wrappers import Statistics

AT_RANDOM = "random"
_SCORE_SEED = 10_000
_LONGEST_EPISODE = 30_000
_RENDER_MODE, _DOOM_SCREEN = "rgb_array", "640x480"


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
        greedy: Take the likeliest action, and sample none.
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
        env: The name of one of the run's tasks, or other tasks as `train` takes them. By default
            the envs are dealt among the training tasks. It is needed if they have no name.
        env_kwargs: On top of the run's.
        wrappers: In place of the run's, likewise.
        weights: Those whose running statistics the wrappers get.
        keywords: For `vecenv.make`.
    """
    saved = Run.open(run)
    sources = stored_sources(saved.request, _tasks_for(saved.request, env), env_kwargs, wrappers)
    plan = _plan_for(saved, sources)
    if plan.keeps_score:
        plan = replace(plan, statistics=saved.weights(weights).statistics)
    return _checked_envs(saved, plan, num_envs, **keywords)


def _tasks_for(request: RunRequest, env: Any) -> list[tuple[Task, Any]]:
    known = {task.name: task for task in (*request.tasks, *request.tests)}
    if env is None:
        return [(task, None) for task in request.tasks]
    if isinstance(env, str) and env in known:
        return [(known[env], None)]
    given = tasks_in(env, "env")
    if len(given) == len(request.tasks) == 1:  # It stands in for the run's own.
        return [(replace(task, name=request.tasks[0].name), own) for task, own in given]
    return given


class Rival(NamedTuple):
    run: Run
    team: Team


@dataclass(frozen=True)
class TrainedAgent:
    run: Run
    sources: list[EnvSource]
    """The tasks that it is scored and shown in."""
    team: Team
    statistics: Statistics
    opponent: Rival | str | None = None
    """Who takes the other sides: a run's weights, `AT_RANDOM`, or by default the team itself."""

    @staticmethod
    def of(
        folder: Any,
        weights: str,
        greedy: bool,
        kwargs: Mapping[str, Any],
        wrappers: list[str],
        tests: list[str],
    ) -> "TrainedAgent":
        """Load a run's agent for a command.

        It imports what the run names, and adds the last three arguments.
        """
        run = Run.open(folder)
        today = replace(run.request, fingerprints=scenario_fingerprints(run.request.tasks))
        for scenario in today.changed_contents(run.request):
            say(
                f"The {scenario} has been edited since {folder} was trained. It plays as it is now."
            )
        given = [task for task, _ in tasks_in(tests, "--test")]
        tasks: dict[str, Task] = {}
        for task in (*run.request.tasks, *run.request.tests, *given):
            tasks.setdefault(task.name, task)
        pairs = [(task, None) for task in tasks.values()]
        added = [*map(names.resolve_wrapper, wrappers)]
        sources = [
            replace(source, wrappers=source.wrappers + added)
            for source in stored_sources(run.request, pairs, kwargs)
        ]
        team = _named_team(run, weights, greedy)
        return TrainedAgent(run, sources, team, run.weights(weights).statistics)

    def only_in(self, tasks: list[str]) -> "TrainedAgent":
        chosen = [Task.parse(text).name for text in tasks]
        return replace(self, sources=[each for each in self.sources if each.task.name in chosen])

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
        """Score the agent on so many episodes in each task."""
        scores = {}
        for source in self.sources:
            with self.scoring(source, episodes) as score:
                scores[source.task.name] = score(episodes, seed)
        return score_over_tasks(scores)

    @contextlib.contextmanager
    def scoring(self, source: EnvSource, most_episodes: int) -> Iterator[Callable[..., Score]]:
        """Gives `score(episodes, seed, at_random)`, whose calls share one set of envs."""
        settings = self.run.settings
        limit = settings.max_episode_steps or _LONGEST_EPISODE  # A good agent may never lose.
        limited = replace(self.run, settings=replace(settings, max_episode_steps=limit))
        count = min(settings.num_envs, most_episodes)
        if any(leaf.kind == "image" for leaf in self.run.blueprint.inputs):  # Slow to start.
            count = min(count, max(settings.env_threads, 4) * usable_cores())
        # Each episode has a seed of its own, so an autoreset would be work for nothing.
        options = {"max_restarts": settings.max_restarts, "autoreset_mode": "Disabled"}
        plan = _plan_for(limited, [source], self.statistics)
        with _checked_envs(limited, plan, count, **options) as envs:
            yield functools.partial(self._score, envs, source)

    def _score(
        self,
        envs: Envs,
        source: EnvSource,
        episodes: int,
        seed: int | None = None,
        at_random: bool = False,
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
        return replace(score, env=source.description, held_out=source.number is None)

    def _score_on_each_side(
        self, envs: MultiAgentVecEnv, episodes: int, seed: int, at_random: bool
    ) -> Score:
        """Every side gets the same seeds, so that a good deal helps each of them once."""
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

    def never_ends(self, source: EnvSource) -> Score | None:
        """The score of a few episodes, if all of them had to be cut off."""
        episodes = min(usable_cores(), self.run.settings.score_episodes)
        with self.scoring(source, episodes) as score:
            few = score(episodes)
        return few if set(few.lengths) == {_LONGEST_EPISODE} else None

    def envs_to_show(self, num_envs: int | None = None, **keywords: Any) -> Envs:
        """Make envs that can be rendered.

        By default there is one for each task, or for the first two and the last two.

        A Doom agent keeps its small frames, and is shown large and in colour.
        """
        sources = self.sources if num_envs else self.sources[:2] + self.sources[2:][-2:]
        plan = _plan_for(self.run, sources, self.statistics)

        def make(mode: str | None, count: int = 1) -> Envs:
            return _checked_envs(self.run, plan, count, **keywords | {"render_mode": mode})

        is_known = self.run.request.is_bundled_doom and not sources[0].wrappers
        mode = _RENDER_MODE if is_known else working_render_mode(sources[0].task.name, make)
        envs = make(mode, len(sources) if num_envs is None else num_envs)
        if all(envs.call("has_wrapper_attr", "render_resolution")):
            chosen = [own or _DOOM_SCREEN for own in envs.get_attr("render_resolution")]
            envs.set_attr("render_resolution", chosen)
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

    def record_video(self, path: Path, seconds: float, seed: int | None = None) -> None:
        with (
            self.envs_to_show() as envs,
            vecenv.VideoRecorder(sampled(envs), path, seconds=seconds, every_tic=True) as recorder,
        ):
            sampler = self.sampler(envs, recorder, _SCORE_SEED if seed is None else seed)
            while recorder.recording:
                sampler.steps(1)


def check_tests(run: Run, tests: list[EnvSource]) -> None:
    """Build one env of each test task, so that a mistake shows before the training and not after
    it.
    """
    for test in tests:
        _checked_envs(run, _plan_for(run, [test]), 1).close()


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


def _plan_for(run: Run, sources: list[EnvSource], statistics: Statistics | None = None) -> EnvPlan:
    has_agents = bool(run.blueprint.agents)
    return EnvPlan(run.request, sources, run.settings, has_agents, run.blueprints, statistics or {})


def _checked_envs(run: Run, plan: EnvPlan, num_envs: int, **keywords: Any) -> Envs:
    with contextlib.ExitStack() as on_failure:
        envs = plan.for_playing(num_envs, **keywords)
        on_failure.callback(envs.close)
        run.check_spaces(envs, [each.task.name for each in plan.sources if each.number is None])
        on_failure.pop_all()
    return envs
