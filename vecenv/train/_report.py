"""Telling how a run goes: what was built, the progress line, TensorBoard and the curve."""

import io
import math
import shutil
import sys
import time
from collections.abc import Iterable
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from vecenv.train._blueprint import MASK_SOURCES
from vecenv.train._history import RATING
from vecenv.train._run import Run
from vecenv.train._score import in_digits
from vecenv.train._settings import preset_caveat
from vecenv.train._sides import has_teams, sides_in_words, sides_of

_EVENTS_VERSION = "brain.Event:2"


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def describe(run: Run, presets: list[str], statistics: Iterable[str], how_it_plays: str) -> None:
    request, settings = run.request, run.settings
    memory = ", with a GRU" * settings.recurrent
    skip = f", frame skip {settings.frame_skip}" * (settings.frame_skip > 1)
    wrappers = sorted({name.partition(".")[0] for name in statistics})
    _say_labelled({"Training": [f"{settings.algo.upper()}{memory} on {request.env}{skip}"]})
    for blueprint in run.blueprints:
        own_inputs = [f"{request.network} gets the observations as they are"]
        _say_labelled(
            {
                "Network": [f"for {', '.join(blueprint.agents)}"] * bool(blueprint.agents),
                "Inputs": own_inputs if request.network else [*map(str, blueprint.inputs)],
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
        "Presets": [", ".join(presets) or "none", *filter(None, [preset_caveat(request)])],
        "Saved too": [f"the running statistics of {name}" for name in wrappers],
        "Policy": [how_it_plays],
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
        self._run, self._first_step, self._began = run, first_step, time.monotonic()
        self._events = f"tensorboard/events.out.tfevents.{time.time():017.6f}.vecenv"
        self._is_terminal = sys.stderr.isatty()
        self._line, self._shown_at, self._is_shown = "", -math.inf, True
        # With this, a running TensorBoard drops what it has read beyond the last save.
        restart = Event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._write(Event(file_version=_EVENTS_VERSION), restart)

    def show(self, steps: int, means: dict[str, float], losses: dict[str, float]) -> dict[str, Any]:
        """Return the figures under the names that they have in TensorBoard."""
        now = time.monotonic()
        rate = (steps - self._first_step) / (now - self._began)
        groups = {"episode": means, "train": {**losses, "steps_per_second": rate}}
        figures = {f"{group}/{name}": x for group in groups for name, x in groups[group].items()}
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
        self._write(Event(step=steps, summary=Summary(value=values)))
        text = "".join(f"  {name} {in_digits(value)}" for name, value in means.items())
        self._line = f"{steps:,}/{self._run.settings.steps:,} steps  {rate:,.0f} steps/s{text}"
        self._is_shown = False
        if now - self._shown_at >= (0.25 if self._is_terminal else 10):
            self._print()
        return {"steps": steps} | figures

    def close(self) -> None:
        if not self._is_shown:
            self._print()
        if self._is_terminal:
            say("")

    def _write(self, *events: Any) -> None:
        """At once, since TensorBoard's own thread would hide a full disk."""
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


def draw_curve(run: Run, curve: list[dict[str, Any]], score: float, random_score: float) -> None:
    """Of self-play it draws the rating, as the returns of a zero-sum game stay at zero."""
    from matplotlib.figure import Figure

    name, meaning = ("return", "Mean of recent training episodes")
    if run.settings.self_play:
        name, meaning = RATING, "Elo against earlier versions"
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    steps = "Env steps" if run.blueprint.agents else "Agent steps"
    axes: Any = figure.add_subplot(xlabel=steps, ylabel=name.capitalize())
    points = [(each["steps"], each["means"].get(name, math.nan)) for each in curve]
    if points:
        axes.plot(*zip(*points, strict=True), label=meaning)
    if run.settings.self_play:
        axes.axhline(0, color="gray", linestyle="--", label="The first weights")
    else:
        axes.axhline(score, color="C1", linestyle=":", label="Final score")
        axes.axhline(random_score, color="gray", linestyle="--", label="Random play")
    axes.set_xlim(left=0)
    axes.set_title(run.request.env, parse_math=False)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend()
    figure.savefig(picture := io.BytesIO(), dpi=130)
    run.folder.replace("curve.png", picture.getvalue())
