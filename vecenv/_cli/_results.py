"""The table of many runs: a row for each group of seeds, and a column for each task."""

import csv
import io
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from vecenv._cli._groups import in_words, label_of, mean_and_interval, seed_groups, settings_apart
from vecenv._cli._run_files import RunIdentity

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
