"""A measurement as text."""

import math
from collections.abc import Sequence

from vecenv._bench.records import MOSTLY_BLOCKED, Arrangement, Figures, Measurement

_HEADER = (
    "",
    "steps/s",
    "frames/s",
    "share of limit",
    "cores busy",
    "CPU us/step",
    "steps/s quartiles",
)


def tables(result: Measurement) -> str:
    return "\n\n".join([*(_table(result, layout) for layout in result.layouts), *_advice(result)])


def _advice(result: Measurement) -> list[str]:
    if not result.blocked_share >= MOSTLY_BLOCKED:
        return []
    layout = result.layouts[-1]
    each = math.ceil(layout.num_envs / max(layout.workers, 1))
    finding = f"The envs wait, and need no core, for {result.blocked_share:.0%} of their time."
    if result.threads < each:
        return [f"{finding} With --threads {each}, a worker's envs would wait side by side."]
    means = " and --threads" * (result.threads == 1)
    return [f"{finding} With more envs{means}, more would wait side by side."]


def title(result: Measurement) -> str:
    options = [f"{name}={value!r}" for name, value in result.env_kwargs.items()]
    options += [wrapper.rpartition(":")[2] for wrapper in result.wrappers]
    return f"{result.env} ({', '.join(options)})" if options else result.env


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, and the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, cells, others)] for name, *cells in rows)
    return "\n".join("   ".join(line).rstrip() for line in lines)


def _table(result: Measurement, layout: Arrangement) -> str:
    threads = f" of {result.threads} threads" * (result.threads > 1)
    heading = (
        f"{title(result)} x{layout.num_envs}, frame skip {result.frame_skip}, {layout.workers} "
        f"vecenv workers{threads} on {result.machine.cores} cores, "
        f"median of {layout.rounds} rounds"
    )
    rows = [[name, *_cells(figures)] for name, figures in layout.engines.items()]
    return f"{heading}\n{aligned([_HEADER, *rows])}"


def _cells(figures: Figures) -> list[str]:
    low, high = figures.steps_per_second_quartiles
    return [
        f"{figures.steps_per_second:,.0f}",
        f"{figures.frames_per_second:,.0f}",
        f"{figures.share:.2f}",
        f"{figures.cores_busy:.2f}",
        f"{figures.cpu_us_per_step:,.1f}",
        "-" if math.isnan(low) else f"{low:,.0f} to {high:,.0f}",
    ]
