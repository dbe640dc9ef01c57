"""The training loop, which can be stopped and resumed without changing its result."""

import contextlib
import functools
import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv.sampling import Rollout
from vecenv.train._learning.collectors import COLLECTORS
from vecenv.train._learning.extensions import ExtensionFactory, Extensions
from vecenv.train._learning.learner import Learner
from vecenv.train._networks.attributes import NetworkCheck
from vecenv.train._networks.encoders import Network
from vecenv.train._networks.team import Team
from vecenv.train._runs.folder import RESULTS
from vecenv.train._runs.history import RATING, History, Means, named
from vecenv.train._runs.report import Progress, say
from vecenv.train._runs.resume import (
    EnvCheckpoints,
    LogEnds,
    log_ends,
    rollout_from_tensors,
    rollout_to_tensors,
)
from vecenv.train._runs.run import Run, Weights
from vecenv.train._self_play.lineup import Lineup
from vecenv.train._setup.blueprint import Envs, sampled, spaces_of
from vecenv.train._setup.envs import EnvPlan
from vecenv.train._setup.machine import seed_generators
from vecenv.train._setup.wrappers import Statistics, own_part, pooled_by_task

OnUpdate = Callable[[dict[str, Any]], Any]
ScoreTests = Callable[[Weights], dict[str, Means]]
_BUILDING, _PLAYING, _LEARNING, _BETWEEN_ROLLOUTS = 1, 3, 4, 5
"""Each use of a run's seed has a stream of its own. The envs' resets have 2."""


class TrainingLoop:
    def __init__(
        self,
        run: Run,
        envs: Envs,
        network: Network | None,
        extensions: Sequence[ExtensionFactory],
        plan: EnvPlan,
    ) -> None:
        self._run, self._envs, settings = run, envs, run.settings
        tasks = [task.name for task in run.request.tasks]
        seed_generators(settings.seed, 0, _BUILDING)
        self._team = players = Team(run.blueprints, settings, network)
        self._network_check = NetworkCheck(self._team, network, settings.device)
        if settings.sampling == "overlap":  # The learner changes its own weights meanwhile.
            players = Team(run.blueprints, settings, network)
        self._lineup = Lineup(players, envs, settings, len(tasks))
        self.how_it_plays = self._lineup.how_it_plays
        self._collector = COLLECTORS[settings.sampling](sampled(envs), self._lineup, settings)
        self._learners = []
        for member in self._team.members:
            observation_space, action_space = spaces_of(envs, member.blueprint.first_agent)
            arguments = own_part(observation_space), action_space, settings.hidden_size
            own = Extensions(extensions, arguments, settings.device, plan.game_variables)
            self._learners.append(Learner(member.to(settings.device), settings, own, len(tasks)))
        self._has_curriculum = bool(own.having("between_rollouts"))
        self.env_checkpoints = EnvCheckpoints(
            sampled(envs),
            self._collector.sampler,
            settings,
            run.request.is_bundled_doom,
            self._has_curriculum,
        )
        self.history = History(settings.num_envs, run.agent_counts, tasks)
        self.steps, self._seconds_before = 0, 0.0
        self.statistics = self._wrappers_statistics() if plan.keeps_score else {}
        self._playing = self._best = self._weights()
        """The next rollout may be played with the weights from before the last update."""
        self._best_returns: list[float] = []
        self._losses: dict[str, float] = {}
        self._unlearned: list[Rollout] = []

    def begin(self, observations: Any) -> None:
        self._collector.sampler.resume(observations)
        if self._lineup.league:
            self._lineup.league.begin(self._playing.network)

    def begin_from(self, earlier: Run) -> None:
        """Start with another run's weights and statistics."""
        try:
            self._team.module.load_state_dict(earlier.weights("latest").network)
        except RuntimeError as error:
            raise ValueError(
                f"The weights of {earlier.folder} do not fit this run's network. Give both the "
                "same network, hidden_size, channels and recurrent."
            ) from error
        scales = {run.settings.env_kwargs.get("reward_scale") for run in (self._run, earlier)}
        if earlier.folder.has("resume.pt") and len(scales) == 1:  # Or its rewards had other units.
            ours, theirs = ([*map(str, run.request.tasks)] for run in (self._run, earlier))
            tasks = {at: theirs.index(task) for at, task in enumerate(ours) if task in theirs}
            saved = _of_learners(earlier.folder.load("resume.pt"))
            for learner, own in zip(self._learners, saved, strict=True):
                learner.adopt_return_statistics(own, {0: 0} if len(ours + theirs) == 2 else tasks)
        self._playing = self._best = self._weights()

    def resume(self, state: dict[str, Any]) -> None:
        weights = state["weights"]
        self.steps, self._seconds_before = state["steps"], state["seconds"]
        self._run.load_into(self._team, Weights.split(weights["latest"]), "resume.pt")
        self._playing, self._best = (
            Weights.split(weights["playing"]),
            Weights.split(weights["best"]),
        )
        self._best_returns = [*filter(math.isfinite, np.ravel(state["best_return"]).tolist())]
        self._losses = state.get("losses", {})
        for learner, own in zip(self._learners, _of_learners(state), strict=True):
            learner.load_state_dict(own)
        if self._lineup.league:
            self._lineup.league.load_state_dict(state["league"])
            if not self._lineup.league.can_compare_with(state["league"]):
                self._best_returns = []
        self.history.load_state_dict(state["history"])
        self._unlearned = [*map(rollout_from_tensors, state["rollout"] or ())]
        say(f"Resuming at step {self.steps:,}")
        self.env_checkpoints.go_back_to(state["place"], self.steps)

    def run(self, on_update: OnUpdate | None, score_tests: ScoreTests, signals: list[int]) -> None:
        settings, collector = self._run.settings, self._collector
        saved_at, is_last = -math.inf, False
        self._began = time.monotonic()
        if collector.plays_ahead and not self._unlearned:
            self._start_rollout(self.steps)
        with (
            contextlib.closing(Progress(self._run, self.steps)) as progress,
            contextlib.closing(collector),
        ):
            first_step, first_seconds = self.steps, self._seconds_before
            while not is_last:
                lessons, self._unlearned = self._unlearned or self._receive_rollout(), []
                is_last = self._steps_after_rollout >= settings.steps or bool(signals)
                is_due = is_last or time.monotonic() - saved_at >= settings.save_seconds
                # Only now are the envs at rest.
                env_checkpoint = self._take_env_checkpoint() if is_due else None
                self._playing = self._weights()
                if collector.plays_ahead and not is_last:
                    self._start_rollout(self._steps_after_rollout)
                self._losses = collector.meanwhile(functools.partial(self._learn, lessons))
                steps_before, self.steps = self.steps, self._steps_after_rollout
                tests = {} if signals else self._tests_if_due(steps_before, score_tests)
                self.history.mark(self.steps, settings.steps, self._seconds, tests)
                rate = (self.steps - first_step) / (self._seconds - first_seconds)
                figures = self._figures() | {"train/steps_per_second": rate} | named("test", tests)
                # Before the save, as a resume keeps only the events that came before it.
                progress.show(self.steps, figures, self.history, tests)
                if env_checkpoint is not None:
                    self._save(env_checkpoint)
                    saved_at = time.monotonic()
                if (
                    on_update
                    and _is_true(on_update({"steps": self.steps} | figures))
                    and not is_last
                ):
                    return self._save_now()

    def _start_rollout(self, first_step: int) -> None:
        self._collector.start(
            self._playing.network, (self._run.settings.seed, first_step, _PLAYING)
        )

    def _receive_rollout(self) -> list[Rollout]:
        """What each learner gets of it."""
        if not self._collector.plays_ahead:
            self._playing = self._weights()
            self._start_rollout(self.steps)
        rollout = self._collector.finish()
        if self.statistics:
            self.statistics = self._wrappers_statistics()
        stats, league = sampled(self._envs).log(), self._lineup.league
        has_news = self.history.add(stats)
        if league:
            league.rate(stats)
            league.advance(self._steps_after_rollout, self._playing.network)
            self.history.rate(league.rating)
        self._keep_if_best(has_news)
        if self._has_curriculum:
            seed_generators(self._run.settings.seed, self.steps, _BETWEEN_ROLLOUTS)
            figures = {"steps": self._steps_after_rollout} | self._figures()
            for learner in self._learners:
                learner.extensions.between_rollouts(self._envs, figures)
        return self._lineup.lessons(rollout)

    def _keep_if_best(self, has_news: bool) -> None:
        league, history = self._lineup.league, self.history
        recent = [means.get("return", -math.inf) for means in history.task_means.values()]
        if league:
            recent = [history.means[RATING]]
        is_settled = history.is_settled and not (league and self._is_in_first_round)
        if not is_settled or (has_news and _is_as_good(recent, self._best_returns)):
            self._best = self._playing._replace(statistics=self.statistics)
            self._best_returns = recent if is_settled else self._best_returns

    def _learn(self, lessons: list[Rollout]) -> dict[str, float]:
        losses: dict[str, float] = {}
        seed_generators(self._run.settings.seed, self.steps, _LEARNING)  # So none needs saving.
        for learner, rollout in zip(self._learners, lessons, strict=True):
            whose = f"/{learner.agent.blueprint.agents[0]}" if len(lessons) > 1 else ""
            losses |= {name + whose: x for name, x in learner.update(rollout, self.steps).items()}
        return losses

    def _tests_if_due(self, steps_before: int, score_tests: ScoreTests) -> dict[str, Means]:
        """The run's clock stands still meanwhile."""
        interval = self._run.settings.eval_steps
        if not interval or self.steps // interval == steps_before // interval:
            return {}
        began = time.monotonic()
        tests = score_tests(self._weights())
        self._began += time.monotonic() - began
        return tests

    def _figures(self) -> dict[str, float]:
        return self.history.figures | {f"train/{name}": x for name, x in self._losses.items()}

    def _wrappers_statistics(self) -> Statistics:
        each_envs = [*self._envs.call("running_statistics")]
        return pooled_by_task(each_envs, len(self._run.request.tasks))

    @property
    def _steps_after_rollout(self) -> int:
        return self.steps + self._run.settings.rollout_steps * self._run.settings.num_envs

    @property
    def _is_in_first_round(self) -> bool:
        """Whether self-play is in its first round.

        The first weights then play themselves, and a high rating is noise.
        """
        settings = self._run.settings
        return self.steps <= max(
            settings.opponent_steps, settings.rollout_steps * settings.num_envs
        )

    @property
    def _seconds(self) -> float:
        return self._seconds_before + time.monotonic() - self._began

    def _weights(self) -> Weights:
        network = self._team.module.state_dict()
        return Weights(
            {name: t.to("cpu", copy=True) for name, t in network.items()}, self.statistics
        )

    def _take_env_checkpoint(self) -> tuple[dict[str, Any], LogEnds]:
        """Take the envs' checkpoint, and the ends of the monitor files, which the next rollout may
        extend before the save.
        """
        return self.env_checkpoints.take(), log_ends(self._run.folder.path, "logs")

    def _save_now(self) -> None:
        """A rollout that has begun is saved too, and is the first after a resume."""
        if self._collector.plays_ahead:
            self._unlearned = self._receive_rollout()
        self._save(self._take_env_checkpoint())

    def _save(self, taken: tuple[dict[str, Any], LogEnds]) -> None:
        self._network_check.verify()
        env_checkpoint, monitor_ends = taken
        weights = {"latest": self._weights(), "playing": self._playing, "best": self._best}
        state = {
            "steps": self.steps,
            "seconds": self._seconds,
            "weights": {name: each.joined() for name, each in weights.items()},
            "best_return": self._best_returns,
            "losses": self._losses,
            "learner": self._learners[0].state_dict(),
            "other_learners": [learner.state_dict() for learner in self._learners[1:]],
            "league": self._lineup.league and self._lineup.league.state_dict(),
            "history": self.history.state_dict(),
            "logs": log_ends(self._run.folder.path, "tensorboard") | monitor_ends,
            "place": env_checkpoint,
            "rollout": [*map(rollout_to_tensors, self._unlearned)],
        }
        self._run.folder.remove(*RESULTS)
        self._run.folder.save("resume.pt", state)
        publish(self._run, state)


def _is_as_good(returns: list[float], best: list[float]) -> bool:
    """Each task's change counts in proportion to its returns, whatever their scale."""
    pairs = zip(returns, best or returns, strict=True)
    return sum((new - old) / (abs(new) + abs(old)) for new, old in pairs if new != old) >= 0


def publish(run: Run, state: dict[str, Any]) -> None:
    """Write the files that users read, from all that a resume needs."""
    for name in ("latest", "best"):
        run.folder.save(f"{name}.pt", state["weights"][name])
    if league := state.get("league"):
        run.folder.keep_opponents({each["steps"]: each["weights"] for each in league["versions"]})
    run.folder.replace("curve.json", json.dumps(state["history"]["curve"]).encode())


def _of_learners(state: dict[str, Any]) -> list[dict[str, Any]]:
    return [state["learner"], *state.get("other_learners", ())]


def _is_true(answer: Any) -> bool:
    """A callback such as `lambda figures: file.write(...)` does not mean to stop the run."""
    return answer is True or answer is np.True_
