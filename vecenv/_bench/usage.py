"""CPU time and memory of a process and its descendants. Where there is no /proc, both are NaN."""

import contextlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from vecenv._base.processes import PARENT, has_proc, stat_of

_PROC = Path("/proc")


def process_tree() -> list[int]:
    """This process and all its descendants."""
    children = defaultdict(list)
    for folder in _PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            children[int(stat_of(folder.name)[PARENT])].append(int(folder.name))
    tree = [os.getpid()]
    for pid in tree:
        tree.extend(children[pid])
    return tree


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time so far, over all threads of those `pids` that still exist."""
    if not has_proc():
        return math.nan
    total = 0.0
    for pid in pids:
        # Linux's id for a process's CPU clock. The ticks in /proc are too coarse for a slice.
        with contextlib.suppress(OSError):
            total += time.clock_gettime((~pid << 3) | 2)
    return total


def megabytes(pids: Iterable[int], kind: str = "Pss") -> float:
    """Resident memory: "Pss" splits a shared page among its users, "Rss" charges it to each."""
    if not has_proc():
        return math.nan
    kilobytes = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            lines = (_PROC / str(pid) / "smaps_rollup").read_text().splitlines()
            kilobytes += sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:"))
    return kilobytes * 1024 / 1e6
