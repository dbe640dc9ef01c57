"""The training loop, which can be stopped and resumed without changing its result."""

import contextlib
import json
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv.sampling import Rollout, Sampler, WorkerSampler
from vecenv.train._folder import RESULTS
from vecenv.train._history import RATING, History
from vecenv.train._learner import Learner
from vecenv.train._lineup import Lineup
from vecenv.train._logs import log_ends
from vecenv.train._machine import seed_generators
from vecenv.train._network import Network
from vecenv.train._network_state import NetworkCheck
from vecenv.train._place import Place, rollout_from_tensors, rollout_to_tensors
from vecenv.train._report import Progress, say
from vecenv.train._run import Run, Weights
from vecenv.train._team import Envs, Team, sampled
from vecenv.train._wrappers import pooled

OnUpdate = Callable[[dict[str, Any]], Any]
_BUILDING, _RESETTING, _PLAYING, _LEARNING = range(1, 5)
"""Each use of a run's seed has a stream of its own."""


def env_seeds(seed: int, num_envs: int, steps_done: int = 0) -> list[int]:
    """Not `seed + i`, with which the runs of seeds 0 and 1 would share most envs."""
    return np.random.SeedSequence([seed, steps_done, _RESETTING]).generate_state(num_envs).tolist()


class TrainingLoop:
    def __init__(self, run: Run, envs: Envs, network: Network | None, keeps_score: bool) -> None:
        self._run, self._envs, settings = run, sampled(envs), run.settings
        seed_generators(settings.seed, 0, _BUILDING)
        self._team = Team(run.blueprints, settings, network)
        self._network_check = NetworkCheck(self._team, network, settings.device)
        self._lineup = lineup = Lineup(self._team, envs, settings)
        self.how_it_plays = lineup.how_it_plays
        kind = WorkerSampler if settings.sampling == "workers" else Sampler
        self._sampler: Sampler | WorkerSampler = kind(self._envs, lineup.policy, seed=settings.seed)
        self._learners = [
            Learner(each.to(settings.device), settings) for each in self._team.members
        ]
        self.place = Place(self._envs, self._sampler, settings, run.request.is_bundled_doom)
        self.history = History(settings.num_envs, run.agent_counts)
        self.steps, self._seconds_before = 0, 0.0
        self.statistics = pooled([*envs.call("running_statistics")]) if keeps_score else {}
        self._playing = self._best = self._weights()
        """The workers play the next rollout with the weights from before the last update."""
        self._best_return = -math.inf
        self._unlearned: list[Rollout] = []

    def begin(self, observations: Any) -> None:
        self._sampler.resume(observations)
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
        if earlier.folder.has("resume.pt"):
            saved = _of_learners(earlier.folder.load("resume.pt"))
            for learner, own in zip(self._learners, saved, strict=True):
                learner.adopt_return_statistics(own)
        self._playing = self._best = self._weights()

    def resume(self, state: dict[str, Any]) -> None:
        settings, weights = self._run.settings, state["weights"]
        self.steps, self._seconds_before = state["steps"], state["seconds"]
        self._run.load_into(self._team, Weights.split(weights["latest"]), "resume.pt")
        self._playing, self._best = (
            Weights.split(weights["playing"]),
            Weights.split(weights["best"]),
        )
        self._best_return = state["best_return"]
        for learner, own in zip(self._learners, _of_learners(state), strict=True):
            learner.load_state_dict(own)
        if self._lineup.league:
            self._lineup.league.load_state_dict(state["league"])
            if not self._lineup.league.can_compare_with(state["league"]):
                self._best_return = -math.inf
        self.history.load_state_dict(state["history"])
        self._unlearned = [*map(rollout_from_tensors, state["rollout"] or ())]
        say(f"Resuming at step {self.steps:,}")
        if not self.place.go_back_to(state["place"]):
            seeds = env_seeds(settings.seed, settings.num_envs, self.steps)
            self._sampler.resume(self._envs.reset(seed=seeds)[0])

    def run(self, on_update: OnUpdate | None, signals: list[int]) -> None:
        settings, saved_at, is_last = self._run.settings, -math.inf, False
        self._began = time.monotonic()
        if not self._unlearned:
            self._ask_for_rollout()
        with contextlib.closing(Progress(self._run, self.steps)) as progress:
            while not is_last:
                lessons, self._unlearned = self._unlearned or self._receive_rollout(), []
                is_last = self._steps_after_rollout >= settings.steps or bool(signals)
                is_due = is_last or time.monotonic() - saved_at >= settings.save_seconds
                place = self.place.take() if is_due else None  # Only now are the envs at rest.
                self._playing = self._weights()
                if not is_last:
                    self._ask_for_rollout()
                losses = self._learn(lessons)
                # Before the save, as a resume keeps only the events that came before it.
                figures = progress.show(self.steps, self.history.means, losses)
                if place is not None:
                    self._save(place)
                    saved_at = time.monotonic()
                if on_update and _is_true(on_update(figures)) and not is_last:
                    return self._save_now()

    def _ask_for_rollout(self) -> None:
        if isinstance(self._sampler, WorkerSampler):
            self._sampler.set_weights(self._lineup.weights_for_policy(self._playing.network))
            self._sampler.steps_async(self._run.settings.rollout_steps)

    def _receive_rollout(self) -> list[Rollout]:
        """What each learner gets of it."""
        if isinstance(self._sampler, WorkerSampler):
            rollout = self._sampler.steps_wait()
        else:
            self._playing = self._weights()
            self._lineup.policy.set_weights(self._lineup.weights_for_policy(self._playing.network))
            seed_generators(self._run.settings.seed, self.steps, _PLAYING)
            rollout = self._sampler.steps(self._run.settings.rollout_steps)
        if self.statistics:
            self.statistics = pooled([*self._envs.call("running_statistics")])
        stats, league = self._envs.log(), self._lineup.league
        has_news = self.history.add(stats)
        if league:
            league.rate(stats)
            league.advance(self._steps_after_rollout, self._playing.network)
            self.history.rate(league.rating)
        recent = self.history.means.get(RATING if league else "return", -math.inf)
        is_settled = self.history.is_settled and not (league and self._is_in_first_round)
        if not is_settled or (has_news and recent >= self._best_return):
            self._best = self._playing._replace(statistics=self.statistics)
            self._best_return = recent if is_settled else self._best_return
        return self._lineup.lessons(rollout)

    def _learn(self, lessons: list[Rollout]) -> dict[str, float]:
        settings, losses = self._run.settings, dict[str, float]()
        seed_generators(settings.seed, self.steps, _LEARNING)  # So that no generator needs saving.
        for learner, rollout in zip(self._learners, lessons, strict=True):
            whose = f"/{learner.agent.blueprint.agents[0]}" if len(lessons) > 1 else ""
            losses |= {name + whose: x for name, x in learner.update(rollout, self.steps).items()}
        self.steps = self._steps_after_rollout
        self.history.mark(self.steps, settings.steps, self._seconds)
        return losses

    @property
    def _steps_after_rollout(self) -> int:
        return self.steps + self._run.settings.rollout_steps * self._run.settings.num_envs

    @property
    def _is_in_first_round(self) -> bool:
        """Then the first weights, or nearly those, play themselves, and a high rating is luck."""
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

    def _save_now(self) -> None:
        """The rollout that the workers have begun is saved too, and is the first after a resume."""
        if isinstance(self._sampler, WorkerSampler):
            self._unlearned = self._receive_rollout()
        self._save(self.place.take())

    def _save(self, place: dict[str, Any]) -> None:
        self._network_check.verify()
        weights = {"latest": self._weights(), "playing": self._playing, "best": self._best}
        state = {
            "steps": self.steps,
            "seconds": self._seconds,
            "weights": {name: each.joined() for name, each in weights.items()},
            "best_return": self._best_return,
            "learner": self._learners[0].state_dict(),
            "other_learners": [learner.state_dict() for learner in self._learners[1:]],
            "league": self._lineup.league and self._lineup.league.state_dict(),
            "history": self.history.state_dict(),
            "logs": log_ends(self._run.folder.path),
            "place": place,
            "rollout": [*map(rollout_to_tensors, self._unlearned)],
        }
        self._run.folder.remove(*RESULTS)
        self._run.folder.save("resume.pt", state)
        publish(self._run, state)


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
