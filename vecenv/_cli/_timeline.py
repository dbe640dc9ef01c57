"""Putting a run's episodes on one clock, although a log's `t` may step back or start again."""

import itertools

import numpy as np

from vecenv._cli._monitor import MonitorLog

_CLOCK_STEP = 2.0
"""Seconds by which a system clock may be set back in the ordinary way."""


def end_times(logs: list[MonitorLog]) -> list[np.ndarray]:
    """When each log's episodes ended, in seconds since the run began."""
    origin = min((log.start_time for log in logs if log.start_time is not None), default=0.0)
    sittings = [_sittings(log) for log in logs]
    for log, parts in zip(logs, sittings, strict=True):
        parts[0] += (log.start_time or origin) - origin
    # Envs are resumed together, and no file says when, so the pause counts as none.
    for number in range(1, max(map(len, sittings))):
        resumed = [parts for parts in sittings if len(parts) > number]
        stopped = max(parts[number - 1][-1] for parts in resumed)
        for parts in resumed:
            parts[number] += stopped
    return [np.concatenate(parts) for parts in sittings]


def _sittings(log: MonitorLog) -> list[np.ndarray]:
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
