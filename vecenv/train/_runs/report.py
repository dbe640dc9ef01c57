"""Telling how a run goes: what was built, the progress line, TensorBoard and the curve."""

import io
import math
import re
import shutil
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from vecenv.train._runs.history import RATING, History, Means
from vecenv.train._runs.run import Run
from vecenv.train._runs.score import Score, in_digits
from vecenv.train._setup.blueprint import MASK_SOURCES
from vecenv.train._setup.request import task_of_each_env
from vecenv.train._setup.spaces import name_of_leaf
from vecenv.train._setup.teams import has_teams, sides_in_words, sides_of

_EVENTS_VERSION = "brain.Event:2"
_SAMPLING = {
    "workers": "the workers play while the learner learns",
    "central": "it takes turns with the learner",
    "overlap": "it plays while the envs step and the learner learns",
}
_SHAPING = [
    "adds what health and ammunition prove to be worth, and at first pays for damage, kills",
    "and travel. Scores are the scenario's own. --set auto_shaping=false turns it off.",
]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def describe(run: Run, presets: list[str], statistics: Iterable[str], how_it_plays: str) -> None:
    request, settings = run.request, run.settings
    memory = ", with a GRU" * settings.recurrent
    skip = f", frame skip {settings.frame_skip}" * (settings.frame_skip > 1)
    wrappers = sorted({name.partition(".")[0] for name in statistics if "/" not in name})
    _say_labelled({"Training": [f"{settings.algo.upper()}{memory} on {request.title}{skip}"]})
    counts = np.bincount(task_of_each_env(settings.num_envs, len(request.tasks))).tolist()
    tasks = [
        f"{t.name}, in {_counted(n, 'env')}" for t, n in zip(request.tasks, counts, strict=True)
    ]
    _say_labelled({"Tasks": tasks * (len(tasks) > 1), "Held out": [t.name for t in request.tests]})
    for blueprint in run.blueprints:
        own_inputs = [f"{request.network} gets the observations as they are"]
        _say_labelled(
            {
                "Network": [f"for {', '.join(blueprint.agents)}"] * bool(blueprint.agents),
                "Inputs": own_inputs if request.network else [*map(str, blueprint.inputs)],
                "Hidden": [
                    f"{name_of_leaf('observation', path)} is privileged: only extensions see it"
                    for path in blueprint.privileged
                ],
                "Actions": [*map(str, blueprint.outputs)],
                "Masks": [MASK_SOURCES[blueprint.masks] if settings.masks else "turned off"],
            }
        )
    opponents = (
        f"in {settings.opponent_share:.0%} of the envs against one of up to {settings.opponents} "
        f"earlier versions; {'frags decide' if request.is_match else 'the return decides'} who wins"
    )
    sides = sides_of([blueprint.agents for blueprint in run.blueprints], settings.teams)
    lines = {
        "Teams": [sides_in_words(sides)] * (settings.self_play or has_teams(sides)),
        "Self-play": [opponents] * settings.self_play,
        "Extended": [f"by {', '.join(name.strip('<>') for name in request.extensions)}"]
        * bool(request.extensions),
        "Presets": [", ".join(presets) or "none"],
        "Shaping": _SHAPING * settings.auto_shaping,
        "Saved too": [f"the running statistics of {name}" for name in wrappers],
        "Policy": [f"{how_it_plays.rstrip('.')}; {_SAMPLING[settings.sampling]}"],
        "Machine": [
            f"{settings.num_envs} envs in {_counted(settings.workers, 'worker')}; the learner on "
            f"{settings.device} with {_counted(settings.threads, 'thread')}"
        ],
    }
    _say_labelled(lines)


def _say_labelled(lines: dict[str, list[str]]) -> None:
    for label, texts in lines.items():
        for number, text in enumerate(texts):
            say(f"{'' if number else label + ':':<11}{text}")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


class Progress:
    """One line that is rewritten in a terminal, and a line now and then in a log."""

    def __init__(self, run: Run, first_step: int) -> None:
        self._run = run
        self._events = f"tensorboard/events.out.tfevents.{time.time():017.6f}.vecenv"
        self._is_terminal = sys.stderr.isatty()
        self._line, self._shown_at, self._is_shown = "", -math.inf, True
        # With this, a running TensorBoard drops what it has read beyond the last save.
        restart = Event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._write(Event(file_version=_EVENTS_VERSION), restart)

    def show(self, steps: int, figures: Means, history: History, tests: dict[str, Means]) -> None:
        """`figures` go to TensorBoard."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
        self._write(Event(step=steps, summary=Summary(value=values)))
        if tests:
            line = f"Test at step {steps:,}:{_in_a_row(_returns_of(tests))}"
            say(f"\r{line}\x1b[K" if self._is_terminal else line)
        means = history.means
        if len(history.task_means) > 1:
            rating = {RATING: means[RATING]} if RATING in means else {}
            means = rating | _returns_of(history.task_means)
        rate = f"{figures['train/steps_per_second']:,.0f} steps/s"
        self._line = f"{steps:,}/{self._run.settings.steps:,} steps  {rate}{_in_a_row(means)}"
        self._is_shown = False
        if time.monotonic() - self._shown_at >= (0.25 if self._is_terminal else 10):
            self._print()

    def close(self) -> None:
        if not self._is_shown:
            self._print()
        if self._is_terminal:
            say("")

    def _write(self, *events: Any) -> None:
        """Write events at once, since TensorBoard's own thread would hide a full disk."""
        writer = RecordWriter(records := io.BytesIO())
        for event in events:
            event.wall_time = time.time()
            writer.write(event.SerializeToString())
        self._run.folder.append(self._events, records.getvalue())

    def _print(self) -> None:
        fitting = self._line[: shutil.get_terminal_size().columns - 1]
        text = f"\r{fitting}\x1b[K" if self._is_terminal else f"{self._line}\n"
        print(text, end="", file=sys.stderr, flush=True)
        self._shown_at, self._is_shown = time.monotonic(), True


def _in_a_row(means: Means) -> str:
    return "".join(f"  {name} {in_digits(value)}" for name, value in means.items())


def _returns_of(by_task: dict[str, Means]) -> Means:
    """The tasks' returns for the progress line.

    Their names lose the folder or env that all begin with.
    """
    first, *others = by_task
    ends = [found.end() for found in re.finditer("[/,]", first)] if others else []
    cut = max([0, *(end for end in ends if all(task[:end] == first[:end] for task in others))])
    return {task[cut:]: means["return"] for task, means in by_task.items() if "return" in means}


def plot_curve(run: Run, curve: list[dict[str, Any]], score: Score, random: Score) -> None:
    """A panel for each task. Self-play has one of the rating, as zero-sum returns stay at 0."""
    from matplotlib.figure import Figure

    tasks = [run.request.title] if run.settings.self_play else [*score.tasks]
    columns = math.ceil(math.sqrt(len(tasks)))
    rows = math.ceil(len(tasks) / columns)
    size = (8, 4.5) if len(tasks) == 1 else (4.5 * columns, 3.2 * rows)
    figure = Figure(figsize=size, layout="constrained")
    steps = "Env steps" if run.blueprint.agents else "Agent steps"
    for number, task in enumerate(tasks, 1):
        axes: Any = figure.add_subplot(rows, columns, number, xlabel=steps)
        if run.settings.self_play:
            ratings = [point["means"] for point in curve]
            _plot_line(axes, curve, ratings, RATING, label="Elo against earlier versions")
            axes.axhline(0, color="gray", linestyle="--", label="The first weights")
        else:
            _plot_task(axes, curve, task, score.tasks[task], random.tasks[task])
        axes.set_xlim(0, run.settings.steps * 1.02 if not curve else curve[-1]["steps"] * 1.02)
        axes.set_ylabel("Rating" if run.settings.self_play else "Return")
        is_test = task in score.tasks and score.tasks[task].held_out
        axes.set_title(task + " (held out)" * is_test, parse_math=False, fontsize="medium")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize="small")
    figure.savefig(picture := io.BytesIO(), dpi=130)
    run.folder.replace("curve.png", picture.getvalue())


def _plot_task(axes: Any, curve: list[Any], task: str, score: Score, random: Score) -> None:
    if not score.held_out:
        means = [point["tasks"][task] if "tasks" in point else point["means"] for point in curve]
        _plot_line(axes, curve, means, "return", label="Mean of recent training episodes")
    tests = [point.get("tests", {}).get(task, {}) for point in curve]
    _plot_line(axes, curve, tests, "return", label="Score", color="C2", marker="o")
    axes.axhline(score.mean_return, color="C1", linestyle=":", label="Final score")
    axes.axhline(random.mean_return, color="gray", linestyle="--", label="Random play")


def _plot_line(axes: Any, curve: list[Any], means: list[Means], name: str, **style: Any) -> None:
    pairs = zip(curve, means, strict=True)
    if points := [(point["steps"], own[name]) for point, own in pairs if name in own]:
        axes.plot(*zip(*points, strict=True), **style)
