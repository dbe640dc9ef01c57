"""`vecenv eval`: score trained agents on fresh episodes."""

import argparse
import csv
import dataclasses
import io
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vecenv._cli._options import add_agent_options, add_env_options, agent_of, banners_to_stderr
from vecenv._cli._runs import (
    RunIdentity,
    in_words,
    label_of,
    mean_and_interval,
    read_identity,
    seed_groups,
    settings_apart,
)
from vecenv._media.video import check_video_path

if TYPE_CHECKING:
    from vecenv.train import TrainedAgent

_VIDEO_SECONDS = 20


def add_parser(subparsers: Any) -> None:
    summary = "score a trained agent on fresh episodes, or make a table of many runs"
    parser = subparsers.add_parser("eval", help=summary, description=summary)
    add = parser.add_argument
    add(
        "folders",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="an --out of vecenv train, or a folder of them",
    )
    add("--episodes", type=int, default=100, metavar="N", help="for each task (default: 100)")
    add("--seed", type=int, metavar="S", help="default: that of the score in training")
    add("--video", type=Path, metavar="FILE", help="also record a video, as .mp4, .webm or .gif")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--csv", action="store_true", help="print the table as CSV")
    add_agent_options(parser)
    add_env_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.episodes < 1:
        raise ValueError(f"--episodes must be at least 1, not {arguments.episodes}.")
    folders = _runs_in(arguments.folders)
    is_table = len(folders) > 1 or arguments.csv
    if arguments.video:
        check_video_path(arguments.video)
        if is_table:
            raise ValueError("--video records one run, and makes no table. Run it apart.")
    if is_table:
        _print_table(folders, arguments)
    else:
        _print_score(folders[0], arguments)


def _runs_in(paths: list[Path]) -> list[Path]:
    """Each once. What else a pattern such as runs/* has matched is passed over."""
    runs: dict[Path, Path] = {}
    for path in paths:
        is_run = (path / "run.json").exists()
        inner = sorted(file.parent for file in path.rglob("run.json")) if path.is_dir() else []
        found = [path] if is_run or not path.exists() else [*filter(read_identity, inner)]
        if not found and len(paths) > 1:
            print(f"{path} is no run, and is left out.", file=sys.stderr)
        runs |= {each.resolve(): each for each in found}
    return [*runs.values()] or paths[:1]  # Opening that says why it is none.


def _agent_and_opponent(folder: Path, arguments: argparse.Namespace) -> tuple["TrainedAgent", str]:
    trained = agent_of(str(folder), arguments)
    if trained.run.settings.self_play and not arguments.against:
        return trained.against("random"), "random"
    return trained, arguments.against


def _print_score(folder: Path, arguments: argparse.Namespace) -> None:
    from vecenv.train import score_lines, score_to_json

    with banners_to_stderr():
        trained, opponent = _agent_and_opponent(folder, arguments)
        if opponent and not arguments.json:
            trained.say_teams()
        score = trained.score(arguments.episodes, arguments.seed)
    lines = score_lines(score, f" against {opponent}" if opponent else "")
    print(score_to_json(score) if arguments.json else "\n".join(lines), flush=True)
    if arguments.video:
        with banners_to_stderr():
            shown = trained.only_in(arguments.test) if arguments.test else trained
            shown.record_video(arguments.video, _VIDEO_SECONDS, arguments.seed)
            print(f"Wrote {arguments.video}")


def _print_table(folders: list[Path], arguments: argparse.Namespace) -> None:
    from vecenv.train import json_without_nan

    scored = []
    names: dict[str, str] = {}
    with banners_to_stderr():
        # All are opened first, so that a bad one is reported at once.
        agents = [_agent_and_opponent(folder, arguments)[0] for folder in folders]
        for number, (folder, trained) in enumerate(zip(folders, agents, strict=True), 1):
            print(f"Scoring {folder} ({number} of {len(folders)})")
            identity = read_identity(folder)
            assert identity
            if steps := trained.run.steps_if_unfinished():  # It is no seed of the finished ones.
                experiment = identity.experiment | {"stopped_at": steps}
                identity = dataclasses.replace(identity, experiment=experiment)
            scores = trained.score(arguments.episodes, arguments.seed).tasks
            # One task has one column, however each run has spelt its path.
            tasks = {
                names.setdefault(str(source.task), source.task.name): scores[source.task.name]
                for source in trained.sources
            }
            scored.append(ScoredRun(str(folder), identity, tasks))
    rows = rows_of(scored)
    if arguments.json:
        print(json_without_nan([*map(dataclasses.asdict, rows)]))
    else:
        print(as_csv(rows) if arguments.csv else as_table(rows))


# The table of many runs: a row for each group of seeds, and a column for each task.

if TYPE_CHECKING:
    from vecenv.train import Score

_BEGINS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


class ScoredRun(NamedTuple):
    folder: str
    identity: RunIdentity
    tasks: dict[str, "Score"]


@dataclass(frozen=True)
class Cell:
    """One task's score over the seeds of a group."""

    env: str
    held_out: bool
    mean_return: float
    confidence_interval: tuple[float, float]
    returns: list[float]
    """Each seed's mean."""


@dataclass(frozen=True)
class Row:
    settings: dict[str, Any]
    seeds: list[int]
    runs: list[str]
    tasks: dict[str, Cell]


def rows_of(runs: list[ScoredRun]) -> list[Row]:
    groups = [
        sorted((runs[at] for at in group), key=lambda run: run.identity.seed)
        for group in seed_groups([run.identity for run in runs])
    ]
    apart = settings_apart([group[0].identity for group in groups])
    return [
        Row(settings, [r.identity.seed for r in group], [r.folder for r in group], _cells(group))
        for settings, group in zip(apart, groups, strict=True)
    ]


def _cells(group: list[ScoredRun]) -> dict[str, Cell]:
    cells = {}
    for task in dict.fromkeys(task for run in group for task in run.tasks):
        scores = [run.tasks[task] for run in group if task in run.tasks]
        returns = [score.mean_return for score in scores]
        mean, low, high = map(float, mean_and_interval(returns))
        cells[task] = Cell(scores[0].env, scores[0].held_out, mean, (low, high), returns)
    return cells


def as_table(rows: list[Row]) -> str:
    from vecenv.train import in_digits

    def text_of(cell: Cell | None, row: Row, column_is_held_out: bool) -> str:
        if cell is None:
            return "-"
        low, high = map(in_digits, cell.confidence_interval)
        text = in_digits(cell.mean_return) + f" ({low} to {high})" * (len(cell.returns) > 1)
        text += ", held out" * (cell.held_out and not column_is_held_out)
        return text + f", of {len(cell.returns)} runs" * (len(cell.returns) < len(row.seeds))

    tasks = {
        task: all(r.tasks[task].held_out for r in rows if task in r.tasks) for task in _tasks(rows)
    }
    labels = [label_of(row.settings) for row in rows]
    table = [
        ["Settings", "Seeds", *(task + " (held out)" * is_held for task, is_held in tasks.items())]
    ]
    for label, row in zip(labels, rows, strict=True):
        if labels.count(label) > 1:  # A seed has come again.
            label = f"{label} ({row.runs[0]})".lstrip()
        cells = [text_of(row.tasks.get(task), row, is_held) for task, is_held in tasks.items()]
        table.append([label or "all alike", " ".join(map(str, row.seeds)), *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
    return "\n".join([*lines, "Mean return over the seeds, with its 95% interval."])


def as_csv(rows: list[Row]) -> str:
    tasks, writer = _tasks(rows), csv.writer(file := io.StringIO(), lineterminator="\n")
    columns = [f"{task} {figure}" for task in tasks for figure in ("mean", "low", "high")]
    writer.writerow(map(_for_a_spreadsheet, [*rows[0].settings, "seeds", *columns]))
    for row in rows:
        values = [*row.settings.values(), " ".join(map(str, row.seeds))]
        for cell in map(row.tasks.get, tasks):
            values += [cell.mean_return, *cell.confidence_interval] if cell else [math.nan] * 3
        writer.writerow(map(_for_a_spreadsheet, values))
    return file.getvalue().removesuffix("\n")


def _tasks(rows: list[Row]) -> list[str]:
    return [*dict.fromkeys(task for row in rows for task in row.tasks)]


def _for_a_spreadsheet(value: Any) -> Any:
    """Text must not be taken for a formula."""
    if type(value) in (int, float):
        return "" if math.isnan(value) else value
    text = in_words(value)
    return f"'{text}" if text.lstrip(" ").startswith(_BEGINS_A_FORMULA) else text
