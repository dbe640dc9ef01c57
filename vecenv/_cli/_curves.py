"""Finding the runs and logs in folders, and reading a learning curve from each."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vecenv._cli._monitor import MonitorLog, read_monitor
from vecenv._cli._points import Points, recent_means
from vecenv._cli._run_files import RunIdentity, read_identity, read_means
from vecenv._cli._timeline import end_times

DEFAULT_WINDOW = 100
_TWO_NUMBERS = re.compile(r"\d+\.(\d+)\.monitor\.csv")
_TASK_COLUMNS = {
    "return": ("r", ("return", "scenario_return", "task_return")),
    "length": ("l", ("length", "task_length")),
}
"""The raw column of a figure, and those that have it without what helps a learner."""

_Sitting = dict[str, MonitorLog]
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
            sittings = _sittings(folder, _read(files[folder], figure))
            yield from (_merge(label, [logs], window) for label, logs in sittings.items())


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
        curve = _merge(str(folder), [*_sittings(folder, _read(own, figure)).values()], window)
        means, episodes = (
            points and replace(points, steps=points.steps * count)  # Those of the whole run.
            for points in (curve.means, curve.episodes)
        )
        assert means
        curves.append(replace(curve, means=means, episodes=episodes, identity=identity, task=task))
    return curves


def _read(files: list[Path], figure: str) -> _Sitting:
    column, preferred = _TASK_COLUMNS.get(figure, (figure, ()))
    return {file.name: read_monitor(file, column, preferred) for file in files}


def _sittings(folder: Path, logs: _Sitting) -> dict[str, _Sitting]:
    """A name's second number is the run if vecenv wrote the file, and the env if baselines did."""
    numbers = {name: int(match[1]) for name in logs if (match := _TWO_NUMBERS.fullmatch(name))}
    # For files that have lost their first line. vecenv never writes a run number of 0.
    baselines = any(number == 0 or logs[name].ours is False for name, number in numbers.items())
    first_is_ours = any(log.ours and name not in numbers for name, log in logs.items())
    runs: dict[tuple[int, str], _Sitting] = defaultdict(dict)
    for name, log in logs.items():
        foreign = log.ours is False or (log.ours is None and baselines and name in numbers)
        run = 0 if foreign else numbers.get(name, 0)
        note = f" (run {run})" if run else " (other logs)" if foreign and first_is_ours else ""
        runs[run, note][name] = log
    return {f"{folder}{note}": runs[run, note] for run, note in sorted(runs)}


def _merge(label: str, sittings: list[_Sitting], window: int | None) -> Curve:
    """Each sitting resumes the one before it, and the pause counts as no time."""
    env_ids: dict[str, int] = {}
    tables, stopped = [np.empty((4, 0))], 0.0
    for sitting in sittings:
        times = [stopped + each for each in end_times([*sitting.values()])]
        stopped = np.concatenate(times).max(initial=stopped)
        for (name, log), seconds in zip(sitting.items(), times, strict=True):
            env = name.partition(".")[0] if len(sittings) > 1 else name
            ids = np.full(len(seconds), env_ids.setdefault(env, len(env_ids)))
            tables.append(np.array([seconds, log.values, log.lengths, ids]))
    table = np.concatenate(tables, axis=1)
    seconds, values, lengths, ids = table[:, np.argsort(table[0], kind="stable")]
    known = np.isfinite(values)
    episodes = Points(values, np.arange(1, len(values) + 1), lengths.cumsum(), seconds).at(known)
    means = recent_means(episodes, ids[known], window or DEFAULT_WINDOW)
    return Curve(label, means.points, episodes, means.episodes_in_last)
