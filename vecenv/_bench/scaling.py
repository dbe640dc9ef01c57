"""The scaling curve: steps per second against the env count, or else the worker count."""

import os
from pathlib import Path
from typing import Any

from vecenv._base.extras import require
from vecenv._bench.records import Arrangement, Figures, Measurement
from vecenv._bench.tables import title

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


def draw(result: Measurement, path: str | os.PathLike[str]) -> None:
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
    for place, workers in enumerate(widest, 1):
        points = {
            layout.num_envs: layout.engines["vecenv"]
            for layout in layouts
            if layout.workers == min(workers, layout.num_envs)
        }
        label = f"vecenv, {workers} worker{'s' * (workers != 1)}"
        _line(axes, label, points, color=shades(0.25 + 0.7 * place / len(widest)))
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
