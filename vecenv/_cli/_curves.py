"""Finding the runs and logs in folders, and reading a learning curve from each."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vecenv._cli._monitor import MonitorLog, read_monitor
from vecenv._cli._runs import Points, RunIdentity, read_identity, read_means, recent_means

DEFAULT_WINDOW = 100
_TWO_NUMBERS = re.compile(r"\d+\.(\d+)\.monitor\.csv")
_TASK_COLUMNS = {
    "return": ("r", ("return", "scenario_return", "task_return")),
    "length": ("l", ("length", "task_length")),
}
"""The raw column of a figure, and those that have it without what helps a learner."""

_Segment = dict[str, MonitorLog]
"""The logs that were written at one time, by their file's name."""


@dataclass(frozen=True)
class Curve:
    label: str
    means: Points
    episodes: Points | None = None
    """In the order they ended. `curve.json` has only the means."""
    episodes_in_last_mean: int | None = None
    identity: RunIdentity | None = None
    task: str = ""
    """A run has a curve for each of its tasks, and for each that it scored on the way."""


def load_curves(paths: Iterable[Path], figure: str, window: int | None = None) -> list[Curve]:
    """The curves of each run in or below `paths`. A `window` asks for the monitor files."""
    curves = {
        (curve.label, curve.task): curve
        for path in paths
        for curve in _curves_in(path, figure.strip(), window)
    }
    return list(curves.values())


def _curves_in(path: Path, figure: str, window: int | None) -> Iterator[Curve]:
    if path.is_file():
        yield _merge(str(path), [_read([path], figure)], window)
        return
    files: dict[Path, list[Path]] = defaultdict(list)
    for file in sorted(path.rglob("*monitor.csv")):
        files[file.parent].append(file)
    identities = {
        file.parent: identity
        for file in path.rglob("run.json")
        if (identity := read_identity(file.parent))
    }
    if not (files or identities):
        problem = "holds no *monitor.csv file and no run" if path.exists() else "does not exist"
        raise FileNotFoundError(
            f"{path} {problem}. Name the folder of a run, the log_dir of a VecEnv or the folder of "
            "SB3's Monitor."
        )
    logs_of_runs = {folder: files.pop(folder / "logs", []) for folder in identities}
    for folder in sorted(files.keys() | identities.keys()):
        if folder in identities:
            yield from _of_run(folder, identities[folder], logs_of_runs[folder], figure, window)
        if folder not in files:
            continue
        whole_path = folder.resolve()
        if whole_path.name == "logs" and (identity := read_identity(whole_path.parent)):
            yield from _of_logs(folder, identity, files[folder], figure, window)
        else:
            segments = _segments(folder, _read(files[folder], figure))
            yield from (_merge(label, [logs], window) for label, logs in segments.items())


def _of_run(
    folder: Path, identity: RunIdentity, logs: list[Path], figure: str, window: int | None
) -> list[Curve]:
    file = folder / "curve.json"
    if file.exists() and window is None:
        parts = read_means(file)
        titles = {("means", ""): identity.tasks[0]} if len(identity.tasks) == 1 else {}
        for kind, task in [*parts][1:]:
            is_held_out = task not in identity.tasks
            remark = " (held out)" if is_held_out else " (score)" * (kind == "tests")
            titles[kind, task] = task + remark
        titles, name = titles or {("means", ""): ""}, "length" if figure == "l" else figure
        if having := [part for part in titles if name in parts[part]]:
            return [
                Curve(str(folder), parts[part][name], identity=identity, task=titles[part])
                for part in having
            ]
        if not logs:
            choices = ", ".join(dict.fromkeys(each for own in parts.values() for each in own))
            raise ValueError(f"{file} has no figure {figure!r}. Choose from: {choices}.")
    if file.exists() and not logs:
        raise FileNotFoundError(f"--window needs the monitor files in {folder / 'logs'}. Omit it.")
    return _of_logs(folder, identity, logs, figure, window)


def _of_logs(
    folder: Path, identity: RunIdentity, logs: list[Path], figure: str, window: int | None
) -> list[Curve]:
    """A run deals its envs among its tasks in turn, and each file is named after its env."""
    curves, count = [], len(identity.tasks)
    for number, task in enumerate(identity.tasks):
        own = [log for log in logs if int("0" + re.sub(r"\D.*", "", log.name)) % count == number]
        curve = _merge(str(folder), [*_segments(folder, _read(own, figure)).values()], window)
        means, episodes = (
            points and replace(points, steps=points.steps * count)  # Those of the whole run.
            for points in (curve.means, curve.episodes)
        )
        assert means
        curves.append(replace(curve, means=means, episodes=episodes, identity=identity, task=task))
    return curves


def _read(files: list[Path], figure: str) -> _Segment:
    column, preferred = _TASK_COLUMNS.get(figure, (figure, ()))
    return {file.name: read_monitor(file, column, preferred) for file in files}


def _segments(folder: Path, logs: _Segment) -> dict[str, _Segment]:
    """A name's second number is the run if vecenv wrote the file, and the env if baselines did."""
    numbers = {name: int(match[1]) for name in logs if (match := _TWO_NUMBERS.fullmatch(name))}
    # For files that have lost their first line. vecenv never writes a run number of 0.
    baselines = any(number == 0 or logs[name].ours is False for name, number in numbers.items())
    first_is_ours = any(log.ours and name not in numbers for name, log in logs.items())
    runs: dict[tuple[int, str], _Segment] = defaultdict(dict)
    for name, log in logs.items():
        foreign = log.ours is False or (log.ours is None and baselines and name in numbers)
        run = 0 if foreign else numbers.get(name, 0)
        note = f" (run {run})" if run else " (other logs)" if foreign and first_is_ours else ""
        runs[run, note][name] = log
    return {f"{folder}{note}": runs[run, note] for run, note in sorted(runs)}


def _merge(label: str, segments: list[_Segment], window: int | None) -> Curve:
    """Each segment resumes the one before it, and the pause counts as no time."""
    env_ids: dict[str, int] = {}
    tables, stopped = [np.empty((4, 0))], 0.0
    for segment in segments:
        times = [stopped + each for each in end_times([*segment.values()])]
        stopped = np.concatenate(times).max(initial=stopped)
        for (name, log), seconds in zip(segment.items(), times, strict=True):
            env = name.partition(".")[0] if len(segments) > 1 else name
            ids = np.full(len(seconds), env_ids.setdefault(env, len(env_ids)))
            tables.append(np.array([seconds, log.values, log.lengths, ids]))
    table = np.concatenate(tables, axis=1)
    seconds, values, lengths, ids = table[:, np.argsort(table[0], kind="stable")]
    known = np.isfinite(values)
    episodes = Points(values, np.arange(1, len(values) + 1), lengths.cumsum(), seconds).at(known)
    means = recent_means(episodes, ids[known], window or DEFAULT_WINDOW)
    return Curve(label, means.points, episodes, means.episodes_in_last)


# Putting a run's episodes on one clock, although a log's `t` may step back or start again.

_CLOCK_STEP = 2.0
"""Seconds by which a system clock may be set back in the ordinary way."""


def end_times(logs: list[MonitorLog]) -> list[np.ndarray]:
    """When each log's episodes ended, in seconds since the run began."""
    origin = min((log.start_time for log in logs if log.start_time is not None), default=0.0)
    segments = [_rows_by_start(log) for log in logs]
    for log, parts in zip(logs, segments, strict=True):
        parts[0] += (log.start_time or origin) - origin
    # Envs are resumed together, and no file says when, so the pause counts as none.
    for number in range(1, max(map(len, segments))):
        resumed = [parts for parts in segments if len(parts) > number]
        stopped = max(parts[number - 1][-1] for parts in resumed)
        for parts in resumed:
            parts[number] += stopped
    return [np.concatenate(parts) for parts in segments]


def _rows_by_start(log: MonitorLog) -> list[np.ndarray]:
    """The log's times, cut where it was resumed, and levelled where its clock was set back."""
    times, drops = log.times, -np.diff(log.times, prepend=0.0)
    # After a resume, `t` is nearer to 0 than to where it was, or as small as one episode's time.
    afresh = (times < drops) | ((drops > _CLOCK_STEP) & (times < -2 * drops.min(initial=0)))
    if (log.ours and afresh.any()) or _was_sorted(log):  # vecenv resumes no file.
        return [times.copy()]
    cuts = [0, *np.flatnonzero(afresh), len(times)]
    return [np.maximum.accumulate(times[start:end]) for start, end in itertools.pairwise(cuts)]


def _was_sorted(log: MonitorLog) -> bool:
    """Whether a spreadsheet has reordered the rows, so that only `t` knows their order."""
    backward = np.count_nonzero(np.diff(log.times) < 0)
    if backward < 3:
        return False
    changes = [np.sign(np.diff(c[np.isfinite(c)])) for c in (log.values, log.lengths)]
    by_a_column = any(len(set(signs) - {0}) == 1 for signs in changes)
    return bool(by_a_column or backward > 0.4 * len(log.times))
