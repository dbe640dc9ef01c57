"""`train`: from a request to a finished run with its score, curve and film."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from vecenv._base import names
from vecenv._base.errors import SeveralAgents
from vecenv.train import _format_1, _machine
from vecenv.train._blueprint import blueprints_of, doom_in, kinds_of
from vecenv.train._envs import EnvPlan
from vecenv.train._folder import RunFolder
from vecenv.train._logs import rewind_logs
from vecenv.train._loop import OnUpdate, TrainingLoop, env_seeds, publish
from vecenv.train._network import Network
from vecenv.train._play import AT_RANDOM, TrainedAgent
from vecenv.train._report import describe, draw_curve, say
from vecenv.train._request import EnvSource, RunRequest, fingerprints_of, name_of, texts_of
from vecenv.train._run import Run, Weights
from vecenv.train._score import Score, score_to_json
from vecenv.train._settings import checked_overrides, choose_settings, presets_for
from vecenv.train._signals import deferred_signals
from vecenv.train._team import Envs, sampled

_MAY_CHANGE = ("worker_timeout", "save_seconds", "device", "replay")
"""Settings that a resume may give anew, as it is the same run with any of their values."""
_OF_THE_NETWORK = ("recurrent", "hidden_size", "activation", "channels", "normalize_observations")
_SECONDS_TO_CLOSE = 5


@dataclass(frozen=True)
class TrainResult:
    """How many steps the run has had, and the score of its latest weights on fresh episodes."""

    steps: int
    score: Score


def train(
    env: Any,
    out: str | os.PathLike[str],
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Any] = (),
    network: Network | str | None = None,
    init: str | os.PathLike[str] | None = None,
    on_update: OnUpdate | None = None,
    **settings: Any,
) -> TrainResult:
    """Train an agent with PPO or A2C, score it and film it. The same call resumes a stopped run.

    Args:
        env: Whatever `vecenv.make` takes, or "module:factory". It may be a PettingZoo env.
        out: The run's folder.
        env_kwargs: Options of each env, on top of the preset's.
        wrappers: Functions from env to env, innermost first.
        network: Makes a torch module from the observation space. That turns a batch of
            observations into (rows, features), and the trainer adds the GRU and the heads.
        init: Another run, whose weights and statistics this one starts from.
        on_update: Called with a dict of figures after each update. True saves and stops.
        settings: Such as `steps`, `seed` and `self_play`. docs/training.md lists them.
    """
    if on_update is not None and not callable(on_update):
        raise TypeError(f"on_update must be a function of one dict, not {on_update!r}.")
    wrappers = wrappers if callable(wrappers) or isinstance(wrappers, str) else list(wrappers)
    overrides, source = checked_overrides(settings), EnvSource.of(env, env_kwargs, wrappers)
    request = RunRequest(
        name_of(env),
        texts_of(source.kwargs),
        [*map(name_of, wrappers)],
        overrides,
        name_of(network) if network is not None else "",
        os.path.abspath(init) if init else "",
        fingerprints_of(env, source.kwargs, wrappers, network),
    )
    built = names.resolve_network(network) if isinstance(network, str) else network
    folder = RunFolder(out)
    with folder.claimed():
        with _machine.borrowed_torch(overrides.get("device", "cpu")):
            _Training(folder, request, source, built).carry_out(on_update)
        with _machine.borrowed_torch():
            return _result(replace(Run.open(out), folder=folder), source, built)


@dataclass(frozen=True)
class _Training:
    folder: RunFolder
    request: RunRequest
    source: EnvSource
    network: Network | None

    def carry_out(self, on_update: OnUpdate | None) -> None:
        run = self._earlier_run()
        state = run and _saved_state(run)
        if run and state and state["steps"] >= run.settings.steps:
            if not (self.folder.has("score.json") and self.folder.has("latest.pt")):
                publish(run, state)  # A kill may have come between the files of the last save.
            return
        with contextlib.ExitStack() as stack:
            loop = self._resumed(run, state, stack) if run and state else self._new(stack)
            with deferred_signals() as signals, stack.pop_all():
                loop.run(on_update, signals)
                if signals:
                    say(f"Saved at step {loop.steps:,}. The same command resumes.")

    def _earlier_run(self) -> Run | None:
        """The run that this same request has begun in the folder, with any further steps."""
        if not self.folder.has("run.json"):
            return None
        run, overrides = Run.open(self.folder.path), self.request.overrides
        changes = {name: overrides[name] for name in _MAY_CHANGE if name in overrides}
        changes.setdefault("device", "cpu")
        if overrides.get("steps", 0) >= run.settings.steps:
            changes["steps"] = overrides["steps"]
        differences = self.request.differences_from(run.request)
        if others := [name for name in differences if name not in (*changes, *_MAY_CHANGE)]:
            raise FileExistsError(
                f"{self.folder} holds another run: "
                f"{'; '.join(f'{name} is {differences[name]}' for name in others)}. To resume it, "
                "repeat its command, with more steps if you like. For a new run, choose another "
                "folder."
            )
        if changed := self.request.changed_contents(run.request):
            raise FileExistsError(
                f"{self.folder} holds another run: its {' and '.join(changed)} had other code or "
                "values. For a new run, choose another folder. If this is meant to be the same "
                f'run, delete "fingerprints" from {self.folder.path / "run.json"}.'
            )
        settings = replace(run.settings, **changes)
        return replace(run, folder=self.folder, request=self.request, settings=settings)

    def _resumed(
        self, run: Run, state: dict[str, Any], stack: contextlib.ExitStack
    ) -> TrainingLoop:
        _machine.check_device(run.settings.device)
        statistics = Weights.split(state["weights"]["latest"]).statistics
        # If the checkpoint loads, it gives each env its own statistics.
        has_agents = bool(run.blueprint.agents)
        plan = EnvPlan(self.source, run.settings, has_agents, run.blueprints, statistics)
        rewind_logs(self.folder.path, state.get("logs"))
        envs = stack.enter_context(self._envs(plan))
        run.check_spaces(envs)
        loop = self._loop(run, envs, plan, ["as in run.json"])
        loop.resume(state)
        run.write()
        return loop

    def _new(self, stack: contextlib.ExitStack) -> TrainingLoop:
        request, earlier = self.request, Run.open(self.request.init) if self.request.init else None
        if earlier:  # The network is as it was, unless the user says otherwise.
            kept = {name: getattr(earlier.settings, name) for name in _OF_THE_NETWORK}
            request = replace(request, overrides=kept | request.overrides)
        statistics = earlier.weights("latest").statistics if earlier else {}
        plan, envs = self._first_envs(request, statistics, stack)
        if not request.is_doom and (doom := doom_in(envs)):  # Its presets shape the envs.
            stack.close()
            request = replace(request, built_doom=doom)
            plan, envs = self._first_envs(request, statistics, stack)
        settings, seeds = plan.settings, env_seeds(plan.settings.seed, plan.settings.num_envs)
        infos = envs.reset(seed=seeds)[1]
        blueprints = blueprints_of(envs, infos, settings)
        if settings.self_play and sum(len(blueprint.agents) for blueprint in blueprints) < 2:
            raise ValueError(
                f"Self-play needs several agents, and {request.env} has one. Name a PettingZoo "
                "env, or a Doom deathmatch with --kwarg players=2."
            )
        if earlier:
            earlier.check_spaces(envs)
            pairs = zip(earlier.blueprints, blueprints, strict=True)
            blueprints = [replace(theirs, masks=ours.masks) for theirs, ours in pairs]
        kinds = kinds_of(envs, blueprints)
        if any(blueprint.moves_masks for blueprint in blueprints):  # Only a reset shows them.
            stack.close()
            self.folder.forget_logs()
            envs = stack.enter_context(self._envs(plan := replace(plan, blueprints=blueprints)))
            envs.reset(seed=seeds)
        # These depend on the machine, and change a run's draws and rounding, so they are stored.
        settings, workers = choose_settings(request, kinds), envs.num_workers
        threads = _machine.learner_threads(settings, workers, "pixels" in kinds)
        precision = _machine.precision(settings, blueprints, self.network is not None)
        settings = replace(settings, workers=workers, threads=threads, precision=precision)
        given = replace(request, overrides=self.request.overrides)
        run = Run(self.folder, given, settings, blueprints[0], blueprints[1:])
        loop = self._loop(run, envs, plan, presets_for(request, kinds))
        if earlier:
            loop.begin_from(earlier)
        loop.begin(sampled(envs).observations)
        run.write()
        return loop

    def _first_envs(
        self, request: RunRequest, statistics: Any, stack: contextlib.ExitStack
    ) -> tuple[EnvPlan, Envs]:
        """Only a built env shows whether it has several agents."""
        plans = [
            EnvPlan(self.source, choose_settings(request, kinds), bool(kinds), [], statistics)
            for kinds in ([], ["several_agents"])
        ]
        _machine.check_device(plans[0].settings.device)
        self.folder.forget_logs()
        if not request.is_match:
            with contextlib.suppress(SeveralAgents):
                return plans[0], stack.enter_context(self._envs(plans[0]))
        return plans[1], stack.enter_context(self._envs(plans[1]))

    @contextlib.contextmanager
    def _envs(self, plan: EnvPlan) -> Iterator[Envs]:
        envs = plan.for_training(
            autoreset_mode="SameStep",
            max_restarts=plan.settings.max_restarts,
            log_dir=self.folder.path / "logs",
            **_machine.worker_keywords(plan.settings),
        )
        try:
            yield envs
        finally:
            envs.close(timeout=_SECONDS_TO_CLOSE)

    def _loop(self, run: Run, envs: Envs, plan: EnvPlan, presets: list[str]) -> TrainingLoop:
        torch.set_num_threads(run.settings.threads)
        loop = TrainingLoop(run, envs, self.network, plan.keeps_score)
        describe(run, presets, loop.statistics, loop.how_it_plays)
        loop.place.say_if_it_never_replays()
        return loop


def _saved_state(run: Run) -> dict[str, Any] | None:
    """None for a run that was killed before its first save."""
    folder = run.folder
    if folder.has("resume.pt"):
        state = folder.load("resume.pt")
        if not (isinstance(state, dict) and {"steps", "weights", "history"} <= state.keys()):
            raise ValueError(f"{folder.path / 'resume.pt'} is no run's. Restore it from a copy.")
        return _format_1.resume_state(state)
    if folder.has("latest.pt") or folder.has("best.pt"):
        raise FileExistsError(
            f"{folder} has trained weights, but no resume.pt to go on from, and is left as it is. "
            f"To train them further, start a run in another folder with --init {folder}."
        )
    return None


def _result(run: Run, source: EnvSource, network: Network | None) -> TrainResult:
    folder, settings, state = run.folder, run.settings, _saved_state(run)
    assert state
    if folder.has("score.json") and (saved := _saved_score(folder)):
        say(f"{folder} is finished, at step {state['steps']:,}. With more steps it goes on.")
        say(f"Trained: {saved}")
        return TrainResult(state["steps"], saved)
    say(f"Trained to step {state['steps']:,} in {state['seconds']:.0f} s. Scoring it.")
    opponent = AT_RANDOM if settings.self_play else None
    trained = TrainedAgent(run, source, run.team("latest", network), opponent=opponent)
    history, against = state["history"], " against random play" * settings.self_play
    endless = None if history["ended"] or history["curve"] else trained.never_ends()
    with trained.scoring(endless.episodes if endless else settings.score_episodes) as play:
        score = endless or play(settings.score_episodes)
        say(f"Trained{against}: {score}")
        random = play(score.episodes, at_random=True)
        say(f"Random{against}:  {random}")
    draw_curve(run, history["curve"], score.mean_return, random.mean_return)
    try:
        if settings.video_seconds:
            replace(trained, opponent=None).film(folder.path / "agent.mp4", settings.video_seconds)
    except Exception as error:  # The training has succeeded even if this env cannot be drawn here.
        say(f"There is no video: {error}")
    folder.replace(
        "score.json", score_to_json(score, random_mean_return=random.mean_return).encode()
    )
    say(f"Wrote curve.png{', agent.mp4' * folder.has('agent.mp4')} and score.json in {folder}")
    return TrainResult(state["steps"], score)


def _saved_score(folder: RunFolder) -> Score | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        saved = json.loads((folder.path / "score.json").read_bytes())
        del saved["random_mean_return"]
        low, high = (float("nan" if x is None else x) for x in saved["confidence_interval"])
        extras = {name: float("nan" if x is None else x) for name, x in saved["extras"].items()}
        return Score(**saved | {"confidence_interval": (low, high), "extras": extras})
    return None
