"""From an order to a finished run with its score, curve and video."""

import contextlib
import functools
import json
from dataclasses import replace
from typing import Any

import torch

from vecenv._migrations.runs import upgraded_resume_state
from vecenv.train._learning.collectors import choose_sampling
from vecenv.train._learning.loop import OnUpdate, TrainingLoop, publish
from vecenv.train._learning.shaping import AutoShaping
from vecenv.train._order import Order, StartedEnvs, new_envs, start_envs
from vecenv.train._play import AT_RANDOM, TrainedAgent, check_tests
from vecenv.train._runs.history import Means
from vecenv.train._runs.report import describe, plot_curve, say
from vecenv.train._runs.resume import rewind_logs
from vecenv.train._runs.run import Run, Weights
from vecenv.train._runs.score import (
    Score,
    score_from_json,
    score_over_tasks,
    score_to_json,
    title_of,
)
from vecenv.train._runs.signals import deferred_signals
from vecenv.train._setup.blueprint import Blueprint, Envs, blueprints_of, kinds_of, sampled
from vecenv.train._setup.envs import EnvPlan, doom_layout, env_seeds
from vecenv.train._setup.machine import borrowed_torch, check_device, learner_threads, precision
from vecenv.train._setup.settings import DOOM_SPACE_OPTIONS, choose_settings, presets_for

_MAY_CHANGE = ("worker_timeout", "save_seconds", "device", "replay", "eval_steps")
"""Settings that a resume may give anew, as it is the same run with any of their values."""
_OF_THE_NETWORK = ("recurrent", "hidden_size", "activation", "channels", "normalize_observations")


def carry_out(
    order: Order,
    started: StartedEnvs | None,
    stack: contextlib.ExitStack,
    on_update: OnUpdate | None,
) -> tuple[int, Score]:
    """The steps and the score. `stack` closes the envs, which a new run may have `started`."""
    with borrowed_torch(order.request.overrides.get("device", "cpu")), stack:
        _train(order, started, stack, on_update)
    with borrowed_torch():
        return _result(replace(Run.open(order.folder.path), folder=order.folder), order)


def _train(
    order: Order,
    started: StartedEnvs | None,
    stack: contextlib.ExitStack,
    on_update: OnUpdate | None,
) -> None:
    run = _earlier_run(order)
    state = run and _saved_state(run)
    if run and state and state["steps"] >= run.settings.steps:
        if not (run.folder.has("score.json") and run.folder.has("latest.pt")):
            publish(run, state)  # A kill may have come between the files of the last save.
        return
    check_device(order.request.overrides.get("device", "cpu"))
    if run and state:
        loop = _resumed(order, run, state, stack)
    else:
        run, loop = _new(order, started, stack)
    with deferred_signals() as signals, stack.pop_all():
        loop.run(on_update, functools.partial(_score_tests, run, order), signals)
        if signals:
            say(f"Saved at step {loop.steps:,}. The same command resumes.")


def _earlier_run(order: Order) -> Run | None:
    """The run that this same request has begun in the folder, with any further steps."""
    folder, request = order.folder, order.request
    if not folder.has("run.json"):
        return None
    run, overrides = Run.open(folder.path), request.overrides
    changes = {name: overrides[name] for name in _MAY_CHANGE if name in overrides}
    changes.setdefault("device", "cpu")
    if overrides.get("steps", 0) >= run.settings.steps:
        changes["steps"] = overrides["steps"]
    differences = request.differences_from(run.request)
    if others := [name for name in differences if name not in (*changes, *_MAY_CHANGE)]:
        raise FileExistsError(
            f"{folder} holds another run: "
            f"{'; '.join(f'{name} is {differences[name]}' for name in others)}. To resume it, "
            "repeat its command, with more steps if you like. For a new run, choose another "
            "folder."
        )
    if changed := request.changed_contents(run.request):
        raise FileExistsError(
            f"{folder} holds another run: its {' and '.join(changed)} had other code or "
            "values. For a new run, choose another folder. If this is meant to be the same "
            f'run, delete "fingerprints" from {folder.path / "run.json"}.'
        )
    # The logs know the tasks by the names that they began with.
    request = replace(request, tasks=run.request.tasks, tests=run.request.tests)
    return replace(run, folder=folder, request=request, settings=replace(run.settings, **changes))


def _named_as_in(run: Run, sources: list[Any]) -> list[Any]:
    tasks = [*run.request.tasks, *run.request.tests]
    return [replace(source, task=task) for source, task in zip(sources, tasks, strict=False)]


def _resumed(
    order: Order, run: Run, state: dict[str, Any], stack: contextlib.ExitStack
) -> TrainingLoop:
    statistics = Weights.split(state["weights"]["latest"]).statistics
    # If the checkpoint loads, it gives each env its own statistics.
    sources, has_agents = _named_as_in(run, order.trained), bool(run.blueprint.agents)
    plan = EnvPlan(
        run.request,
        sources,
        run.settings,
        has_agents,
        run.blueprints,
        statistics,
        order.game_variables(run.settings),
    )
    rewind_logs(run.folder.path, state.get("logs"))
    envs = stack.enter_context(plan.for_training(run.folder.path / "logs"))
    run.check_spaces(envs)
    loop = _loop(order, run, StartedEnvs(plan, envs), ["as in run.json"])
    loop.resume(state)
    run.write()
    return loop


def _new(
    order: Order, started: StartedEnvs | None, stack: contextlib.ExitStack
) -> tuple[Run, TrainingLoop]:
    earlier = Run.open(order.request.init) if order.request.init else None
    if earlier:  # The network is as it was, unless the user says otherwise.
        kept = {name: getattr(earlier.settings, name) for name in (*_OF_THE_NETWORK, "privileged")}
        statistics = earlier.weights("latest").statistics
        started = new_envs(order, stack, kept, statistics, _doom_frames_of(earlier))
    plan, envs = started or new_envs(order, stack)
    request, seeds = plan.request, env_seeds(plan.settings.seed, plan.settings.num_envs)
    blueprints = blueprints_of(envs, envs.reset(seed=seeds)[1], plan.settings)
    if plan.settings.self_play and sum(len(blueprint.agents) for blueprint in blueprints) < 2:
        raise ValueError(
            f"Self-play needs several agents, and {request.tasks[0].name} has one. Name a "
            "PettingZoo env, or a Doom deathmatch with --kwarg players=2."
        )
    if earlier:
        blueprints = _as_in(earlier, blueprints, envs)
    kinds = kinds_of(envs, blueprints)
    if any(blueprint.moves_masks for blueprint in blueprints):  # Only a reset shows them.
        stack.close()
        plan, envs = start_envs(order, replace(plan, blueprints=blueprints), stack)
        envs.reset(seed=seeds)
    # These depend on the machine, and change a run's draws and rounding, so they are stored.
    settings, workers = choose_settings(request, kinds), envs.num_workers
    settings = replace(
        settings,
        num_envs=envs.num_envs,
        workers=workers,
        threads=learner_threads(settings, workers, "pixels" in kinds),
        precision=precision(settings, blueprints, order.network is not None),
        sampling=choose_sampling(settings, blueprints, order.network, envs),
    )
    given = replace(request, overrides=order.request.overrides)
    run = Run(order.folder, given, settings, blueprints[0], blueprints[1:])
    check_tests(run, order.tests)
    loop = _loop(order, run, StartedEnvs(plan, envs), presets_for(request, kinds))
    if earlier:
        loop.begin_from(earlier)
    loop.begin(sampled(envs).observations)
    run.write()
    return run, loop


def _doom_frames_of(run: Run) -> dict[str, Any] | None:
    """The options that gave its agent its observations and actions, whatever the presets say."""
    request, settings = run.request, run.settings
    if not request.is_doom:
        return None
    options = settings.env_kwargs | request.stored_options[0]
    if len(request.tasks) > 1:
        options |= doom_layout(request, settings, {})
    tics = settings.frame_skip * options.get("frame_skip", 1)
    return {name: options[name] for name in DOOM_SPACE_OPTIONS if name in options} | {
        "frame_skip": tics
    }


def _as_in(earlier: Run, blueprints: list[Blueprint], envs: Envs) -> list[Blueprint]:
    """The earlier run's networks, with the masks and the privileged parts of these envs."""
    kept = [
        replace(theirs, masks=ours.masks, privileged=ours.privileged)
        for theirs, ours in zip(earlier.blueprints, blueprints, strict=False)
    ] + earlier.blueprints[len(blueprints) :]
    replace(earlier, blueprint=kept[0], other_networks=kept[1:]).check_spaces(envs)
    return kept


def _loop(order: Order, run: Run, started: StartedEnvs, presets: list[str]) -> TrainingLoop:
    torch.set_num_threads(run.settings.threads)
    # It comes last, and so takes whatever the user's own extensions pay for the task's reward.
    shaping = functools.partial(AutoShaping, settings=run.settings, tasks=run.request.tasks)
    extensions = [*order.extensions, *[shaping] * run.settings.auto_shaping]
    loop = TrainingLoop(run, started.envs, order.network, extensions, started.plan)
    describe(run, presets, loop.statistics, loop.how_it_plays)
    loop.env_checkpoints.say_if_it_never_replays()
    return loop


def _saved_state(run: Run) -> dict[str, Any] | None:
    """None for a run that was killed before its first save."""
    folder = run.folder
    if folder.has("resume.pt"):
        state = folder.load("resume.pt")
        if not (isinstance(state, dict) and {"steps", "weights", "history"} <= state.keys()):
            raise ValueError(f"{folder.path / 'resume.pt'} is no run's. Restore it from a copy.")
        return upgraded_resume_state(state)
    if folder.has("latest.pt") or folder.has("best.pt"):
        raise FileExistsError(
            f"{folder} has trained weights, but no resume.pt to go on from, and is left as it is. "
            f"To train them further, start a run in another folder with --init {folder}."
        )
    return None


def _agent(run: Run, order: Order, weights: Weights) -> TrainedAgent:
    team = run.team_with(weights, order.network, "latest.pt")
    opponent = AT_RANDOM if run.settings.self_play else None
    return TrainedAgent(run, _named_as_in(run, order.sources), team, weights.statistics, opponent)


def _score_tests(run: Run, order: Order, weights: Weights) -> dict[str, Means]:
    """Score the test tasks, or the training tasks if the run has no tests."""
    agent = _agent(run, order, weights)
    tests = [source for source in agent.sources if source.number is None]
    score = replace(agent, sources=tests or agent.sources).score(run.settings.score_episodes)
    return {name: own._means for name, own in score.tasks.items()}


def _result(run: Run, order: Order) -> tuple[int, Score]:
    folder, settings, state = run.folder, run.settings, _saved_state(run)
    assert state
    if folder.has("score.json") and (saved := _saved_score(run)):
        say(f"{folder} is finished, at step {state['steps']:,}. With more steps it goes on.")
        say(f"Trained: {saved}")
        return state["steps"], saved
    say(f"Trained to step {state['steps']:,} in {state['seconds']:.0f} s. Scoring it.")
    agent = _agent(run, order, run.weights("latest"))
    score, random = _scores_beside_random_play(
        agent, state["history"]["curve"], state["history"]["ended"]
    )
    plot_curve(run, state["history"]["curve"], score, random)
    try:
        if settings.video_seconds:
            replace(agent, opponent=None).record_video(
                folder.path / "agent.mp4", settings.video_seconds
            )
    except Exception as error:  # The training has succeeded, even if the env cannot render here.
        say(f"There is no video: {error}")
    folder.replace("score.json", score_to_json(score, random).encode())
    say(f"Wrote curve.png{', agent.mp4' * folder.has('agent.mp4')} and score.json in {folder}")
    return state["steps"], score


def _scores_beside_random_play(
    agent: TrainedAgent, curve: list[Any], ended: int
) -> tuple[Score, Score]:
    settings, scores, randoms = agent.run.settings, {}, {}
    against = " against random play" * settings.self_play
    # With several tasks, there are means only once each has ended episodes.
    is_known_to_end = (ended and len(agent.run.request.tasks) == 1) or any(
        p["means"] for p in curve
    )
    for source in agent.sources:
        name, endless = source.task.name, None if is_known_to_end else agent.never_ends(source)
        with agent.scoring(
            source, endless.episodes if endless else settings.score_episodes
        ) as play:
            score = scores[name] = endless or play(settings.score_episodes)
            if len(agent.sources) > 1:
                say(title_of(name, score))
            say(f"Trained{against}: {score}")
            randoms[name] = play(score.episodes, at_random=True)
            say(f"Random{against}:  {randoms[name]}")
    return score_over_tasks(scores), score_over_tasks(randoms)


def _saved_score(run: Run) -> Score | None:
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        score = score_from_json(json.loads((run.folder.path / "score.json").read_bytes()))
        if score.tasks:
            return score
        name = run.request.tasks[0].name  # Earlier releases had one task, and did not name it.
        return score_over_tasks({name: replace(score, env=name)})
    return None
