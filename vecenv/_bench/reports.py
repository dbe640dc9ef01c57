"""Measurements as text and as a chart: one alone, two side by side, and a scaling curve."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vecenv._bench.race import ROUNDS_FOR_SPREAD
from vecenv._bench.records import MOSTLY_BLOCKED, Arrangement, Figures, Measurement, Quartiles
from vecenv._core.imports import require

# A measurement as text.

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


# Two measurements side by side.

_COMPARISON_HEADER = ("", "before", "after", "change", "")
_FIGURES = {"steps/s": ("steps_per_second", ",.0f"), "share of limit": ("share", ".2f")}
_NO_SPREAD = "spread unknown"


def compare(before: Measurement, after: Measurement) -> str:
    """A table for each layout that both have, and then whatever makes them unlike."""
    olds, news = ({_counts(each): each for each in side.layouts} for side in (before, after))
    if len(olds) == len(news) == 1:
        pairs = [(before.layouts[0], after.layouts[0])]
        notes = [
            f"Warning: the counts differ: {a}, then {b}." for a in olds for b in news if a != b
        ]
    else:
        pairs = [(olds[counts], news[counts]) for counts in news if counts in olds]
        notes = [
            f"Warning: only one result has {counts}, which is left out."
            for counts in olds | news
            if (counts in olds) != (counts in news)
        ]
    if not pairs:
        raise ValueError(
            f"The results have no counts in common: one has {'; '.join(olds) or 'none'}, and the "
            f"other {'; '.join(news) or 'none'}. Measure again with the same counts."
        )
    tables = [
        f"{title(after)}, {_counts(new)}\n{_comparison_table(old, new)}" for old, new in pairs
    ]
    notes += [f"Warning: {difference}." for difference in _differences(before, after)]
    if any(_NO_SPREAD in table for table in tables):
        notes.append(
            f"The spread is unknown where a result has no quartiles or under {ROUNDS_FOR_SPREAD} "
            "rounds. Measure again, for more seconds."
        )
    return "\n\n".join([*tables, "\n".join(notes)]).rstrip()


def _counts(layout: Arrangement) -> str:
    return f"{layout.num_envs} envs in {layout.workers} workers"


def _comparison_table(before: Arrangement, after: Arrangement) -> str:
    rows = [_COMPARISON_HEADER]
    for label, (key, spec) in _FIGURES.items():
        for name in after.engines:
            if name not in before.engines or (name, key) == ("limit", "share"):
                continue
            sides = before.engines[name], after.engines[name]
            old, new = (getattr(side, key) for side in sides)
            change = new / old - 1 if old else math.nan
            verdict = _verdict(*(getattr(side, f"{key}_quartiles") for side in sides))
            cells = format(old, spec), format(new, spec), f"{change:+.1%}", verdict
            rows.append((f"{name}, {label}", *cells))
    return aligned(rows)


def _verdict(before: Quartiles, after: Quartiles) -> str:
    if any(map(math.isnan, (*before, *after))):
        return _NO_SPREAD
    apart = after[0] > before[1] or after[1] < before[0]
    return "beyond the spread" if apart else "within the spread"


def _differences(before: Measurement, after: Measurement) -> Iterator[str]:
    olds, news = _conditions(before), _conditions(after)
    for name, old in olds.items():
        if old not in (None, "") and news.get(name) not in (None, "", old):
            yield f"{name} differs: {old}, then {news[name]}"
    for label, side in {"first": before, "second": after}.items():
        if not side.machine.cpu:
            yield f"the {label} result does not name its CPU or versions, which may differ"


def _conditions(result: Measurement) -> dict[str, Any]:
    machine = result.machine
    return {
        "the env": result.env,
        "the frame skip": result.frame_skip,
        "the number of threads": result.threads,
        "env_kwargs": result.env_kwargs,
        "the list of wrappers": result.wrappers,
        "the time spent measuring": result.seconds,
        "the CPU": machine.cpu,
        "the number of cores": machine.cores,
        "the system": machine.system,
        **{f"the version of {name}": version for name, version in machine.versions.items()},
    }


# The scaling curve: steps per second against the env count, or else the worker count.

_FORMATS = (".png", ".svg", ".pdf")
_PEERS = {
    "limit": {"color": "#444444", "linestyle": "--"},
    "AsyncVectorEnv": {"color": "#e0a24a"},
    "SyncVectorEnv": {"color": "#a9afb7"},
}


def check_picture(path: str | os.PathLike[str]) -> None:
    """Lets a command fail before it has spent minutes on measuring."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise ValueError(f"The picture needs a format: end {path} with .png, .svg or .pdf.")
    require("matplotlib", "plot")


def plot_scaling(result: Measurement, path: str | os.PathLike[str]) -> None:
    check_picture(path)
    # Without pyplot, no display is ever needed.
    figure = require("matplotlib.figure", "plot").Figure(figsize=(8, 4.5), layout="constrained")
    axes, layouts = (
        figure.add_subplot(ylabel="Steps per second (median and quartiles)"),
        result.layouts,
    )
    if len({layout.num_envs for layout in layouts}) > 1:
        _against_envs(axes, layouts)
    else:
        _against_workers(axes, layouts)
    machine = result.machine
    heading = (
        f"{title(result)}, frame skip {result.frame_skip}\n{machine.cores} cores of {machine.cpu}"
    )
    axes.set_title(heading, parse_math=False, fontsize=10, wrap=True)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def _against_envs(axes: Any, layouts: tuple[Arrangement, ...]) -> None:
    counts = sorted({layout.num_envs for layout in layouts})
    _peers(axes, {layout.num_envs: layout for layout in layouts})
    widest = [layout.workers for layout in layouts if layout.num_envs == counts[-1]]
    shades = require("matplotlib", "plot").colormaps["Blues"]
    for number, workers in enumerate(widest, 1):
        points = {
            layout.num_envs: layout.engines["vecenv"]
            for layout in layouts
            if layout.workers == min(workers, layout.num_envs)
        }
        label = f"vecenv, {workers} worker{'s' * (workers != 1)}"
        _line(axes, label, points, color=shades(0.25 + 0.7 * number / len(widest)))
    axes.set(xscale="log", xlabel="Envs")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()


def _against_workers(axes: Any, layouts: tuple[Arrangement, ...]) -> None:
    by_workers = {layout.workers: layout for layout in layouts}
    _peers(axes, by_workers)
    points = {workers: layout.engines["vecenv"] for workers, layout in by_workers.items()}
    _line(axes, "vecenv", points, color="#1668c1")
    axes.set(xlabel=f"vecenv's workers, for {layouts[0].num_envs} envs", xticks=list(points))


def _peers(axes: Any, layouts: dict[int, Arrangement]) -> None:
    for name, style in _PEERS.items():
        if points := {x: each.engines[name] for x, each in layouts.items() if name in each.engines}:
            _line(axes, name, points, **style)


def _line(axes: Any, label: str, points: dict[int, Figures], **style: Any) -> None:
    medians = [figures.steps_per_second for figures in points.values()]
    lows, highs = zip(*(each.steps_per_second_quartiles for each in points.values()), strict=True)
    axes.plot(list(points), medians, marker="o", markersize=4, label=label, **style)
    axes.fill_between(list(points), lows, highs, color=style["color"], alpha=0.15, linewidth=0)
