"""Merging the monitor files of each run into one learning curve."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vecenv._cli._monitor import MonitorLog, read_monitor
from vecenv._cli._timeline import end_times

_TWO_NUMBERS = re.compile(r"\d+\.(\d+)\.monitor\.csv")


@dataclass(frozen=True)
class Curve:
    """A run's episodes in the order they ended, with the run's totals at each."""

    label: str
    values: np.ndarray
    episodes: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray

    def moving_mean(self, window: int) -> np.ndarray:
        totals = np.concatenate([[0.0], np.cumsum(self.values)])
        ends = np.arange(1, len(totals))
        starts = np.maximum(ends - window, 0)
        return (totals[ends] - totals[starts]) / (ends - starts)


def load_curves(paths: Iterable[Path], column: str) -> list[Curve]:
    """One curve for each run in or below `paths`, which are folders or single files."""
    runs: dict[str, list[MonitorLog]] = {}
    for path in paths:
        if path.is_file():
            runs[str(path)] = [read_monitor(path, column)]
            continue
        files = sorted(path.rglob("*monitor.csv"), key=lambda file: (file.parent, file.name))
        if not files:
            problem = "holds no *monitor.csv file" if path.exists() else "does not exist"
            raise FileNotFoundError(
                f"{path} {problem}. Name the log_dir of a VecEnv or the folder of SB3's Monitor."
            )
        for folder, group in itertools.groupby(files, lambda file: file.parent):
            runs |= _runs(folder, {file.name: read_monitor(file, column) for file in group})
    return [_merge(label, logs) for label, logs in runs.items()]


def _runs(folder: Path, logs: dict[str, MonitorLog]) -> dict[str, list[MonitorLog]]:
    """A name's second number is the run if vecenv wrote the file, and the env if baselines did."""
    numbers = {name: int(match[1]) for name in logs if (match := _TWO_NUMBERS.fullmatch(name))}
    # For files that have lost their first line. vecenv never writes a run number of 0.
    baselines = any(number == 0 or logs[name].ours is False for name, number in numbers.items())
    first_is_ours = any(log.ours and name not in numbers for name, log in logs.items())
    runs = defaultdict(list)
    for name, log in logs.items():
        foreign = log.ours is False or (log.ours is None and baselines and name in numbers)
        run = 0 if foreign else numbers.get(name, 0)
        note = f" (run {run})" if run else " (other logs)" if foreign and first_is_ours else ""
        runs[run, note].append(log)
    return {f"{folder}{note}": runs[run, note] for run, note in sorted(runs)}


def _merge(label: str, logs: list[MonitorLog]) -> Curve:
    seconds = np.concatenate(end_times(logs))
    order = np.argsort(seconds, kind="stable")
    values = np.concatenate([log.values for log in logs])[order]
    steps = np.concatenate([log.lengths for log in logs])[order].cumsum()
    known = np.isfinite(values)
    return Curve(
        label, values[known], np.flatnonzero(known) + 1, steps[known], seconds[order][known]
    )
