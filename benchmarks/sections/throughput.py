"""Throughput."""

import contextlib
import functools
import importlib
import time
from collections.abc import Callable, Sequence

from benchmarks.engines import ENGINES
from benchmarks.section import Job, Options, Rows, number, table
from benchmarks.workloads import WORKLOADS
from vecenv._bench.race import megabytes, process_tree, race

COLUMNS = ("sync", "async", "subproc", "pufferlib", "envpool", "ale", "vecenv", "first-ready")
_DETAILS = {
    "Steps per second": "steps_per_second",
    "Frames per second": "frames_per_second",
    "CPU time per step over all processes, in microseconds": "cpu_us_per_step",
    "Seconds from the constructor to the end of the first reset": "start_seconds",
    "Memory added over all processes (PSS), in MB": "megabytes",
}


def jobs(options: Options) -> list[Job]:
    return [functools.partial(_measure, name) for name in options.workloads]


def _measure(name: str, options: Options) -> Rows:
    workload = WORKLOADS[name]
    engines = {
        key: engine
        for key, engine in ENGINES.items()
        if key in (*options.engines, "limit") and engine.can_run(workload)
    }
    # So that the first engine to start is not charged for the env's imports.
    workload.factory()().close()
    contenders, costs = {}, {}
    with contextlib.ExitStack() as stack:
        for key, engine in engines.items():
            importlib.import_module(engine.package)
            memory_before, began = megabytes(process_tree()), time.perf_counter()
            contenders[key] = stack.enter_context(engine.start(workload))
            costs[key] = {"start_seconds": time.perf_counter() - began}
            contenders[key](0.05)  # buffers count only once they are touched
            costs[key]["megabytes"] = megabytes(process_tree()) - memory_before
        standings = race(contenders, options.rounds)
    frames = workload.frame_skip * workload.inner_frames
    return {name: {key: standings.figures(key, "limit", frames) | costs[key] for key in engines}}


def report(rows: Rows) -> str:
    rows = {name: rows[name] for name in WORKLOADS if name in rows}
    engines = [key for key in COLUMNS if any(key in row for row in rows.values())]
    parts = ["Share of the limit:", table(*_grid(rows, engines, "share", "{:.2f}".format))]
    for caption, key in _DETAILS.items():
        # Elsewhere a frame is a step.
        skipping = {name: row for name, row in rows.items() if _skips_frames(name)}
        if shown := skipping if key == "frames_per_second" else rows:
            parts += [f"{caption}:", table(*_grid(shown, [*engines, "limit"], key, number))]
    return "\n\n".join(parts)


def _skips_frames(name: str) -> bool:
    return WORKLOADS[name].frame_skip * WORKLOADS[name].inner_frames > 1


def _grid(
    rows: Rows, engines: Sequence[str], key: str, show: Callable[[float], str]
) -> tuple[list[str], list[list[str]]]:
    header = ["Workload", *(ENGINES[engine].title for engine in engines)]
    lines = [
        [WORKLOADS[name].title, *(show(row[e][key]) if e in row else "" for e in engines)]
        for name, row in rows.items()
    ]
    return header, lines
