"""Merging the monitor files of each run into one learning curve."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vecenv._cli._monitor import MonitorLog, read_monitor

_LATER_RUN = re.compile(r"\d+\.(\d+)\.monitor\.csv")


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
    runs: dict[str, set[Path]] = defaultdict(set)
    for path in paths:
        if path.is_file():
            runs[str(path)].add(path)
            continue
        files = sorted(path.rglob("*monitor.csv"), key=lambda file: (file.parent, _run(file)))
        if not files:
            problem = "holds no *monitor.csv file" if path.exists() else "does not exist"
            raise FileNotFoundError(
                f"{path} {problem}. Name the log_dir of a VecEnv or the folder of SB3's Monitor."
            )
        for file in files:
            runs[f"{file.parent} (run {_run(file)})" if _run(file) else str(file.parent)].add(file)
    return [
        _merge(label, [read_monitor(file, column) for file in sorted(files)])
        for label, files in runs.items()
    ]


def _run(file: Path) -> int:
    match = _LATER_RUN.fullmatch(file.name)
    return int(match[1]) if match else 0


def _merge(label: str, logs: list[MonitorLog]) -> Curve:
    origin = min((log.start_time for log in logs if log.start_time is not None), default=0.0)
    seconds = np.concatenate([log.times + ((log.start_time or origin) - origin) for log in logs])
    order = np.argsort(seconds, kind="stable")
    values = np.concatenate([log.values for log in logs])[order]
    steps = np.concatenate([log.lengths for log in logs])[order].cumsum()
    known = np.isfinite(values)
    return Curve(
        label, values[known], np.flatnonzero(known) + 1, steps[known], seconds[order][known]
    )
