"""When a training run reached a return, read from its monitor files whoever wrote them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from vecenv._cli._monitor import read_monitor

COLUMN, EPISODES = "scenario_return", 100


class Arrival(NamedTuple):
    """Times are those of `time.time`. A run that did not arrive is taken at its last episode."""

    reached: bool
    time: float
    steps: int
    first_episode_time: float


def arrival(folder: Path, target: float) -> Arrival:
    """The first moment at which the last `EPISODES` episodes of all envs average `target`."""
    logs = [read_monitor(path, COLUMN) for path in sorted(folder.glob("*monitor.csv"))]
    if not any(log.times.size for log in logs):
        raise RuntimeError(f"No episode has ended in {folder}. Train for more steps.")
    times = np.concatenate([log.start_time + log.times for log in logs])
    order = np.argsort(times, kind="stable")
    totals = np.cumsum([0, *np.concatenate([log.values for log in logs])[order]])
    hits = np.flatnonzero(totals[EPISODES:] - totals[:-EPISODES] >= target * EPISODES)
    played = order[: hits[0] + EPISODES] if hits.size else order
    steps = np.concatenate([log.lengths for log in logs])[played].sum()
    return Arrival(bool(hits.size), float(times[played[-1]]), int(steps), float(times.min()))
