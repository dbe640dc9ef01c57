"""`vecenv plot`: draw learning curves from runs and monitor files."""

import argparse
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vecenv._cli._curves import DEFAULT_WINDOW, Curve, load_curves
from vecenv._cli._runs import label_of, mean_and_interval, seed_groups, settings_apart
from vecenv._core.imports import require

# Joining the curves of runs that differ only in their seed.


@dataclass(frozen=True)
class Band:
    """The mean over the seeds, and the ends of its 95% interval."""

    positions: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def band_of(group: list[Curve], x: str) -> Band | None:
    """The runs' mean and its interval.

    It covers only the stretch where every run has a value, as the mean would jump where one begins
    or ends.
    """
    lines = [(getattr(curve.means, x), curve.means.values) for curve in group]
    lines = [(xs[np.isfinite(xs)], ys[np.isfinite(xs)]) for xs, ys in lines]
    if len(lines) < 2 or not all(xs.size for xs, _ in lines):
        return None
    first, last = max(xs[0] for xs, _ in lines), min(xs[-1] for xs, _ in lines)
    if first > last:
        return None
    positions = np.unique(np.concatenate([xs for xs, _ in lines]).clip(first, last))
    values = np.array([np.interp(positions, xs, ys) for xs, ys in lines])
    return Band(positions, *mean_and_interval(values))


# The command.

_X_LABELS = {"steps": "Agent steps", "episodes": "Episodes", "seconds": "Seconds"}
_Y_LABELS = {"return": "Return", "r": "Return", "length": "Episode length", "l": "Episode length"}
_MOST_DOTS = 5000


def add_parser(subparsers: Any) -> None:
    summary = "draw learning curves from runs, or monitor files of vecenv or Stable-Baselines3"
    parser = subparsers.add_parser("plot", help=summary, description=summary)
    add = parser.add_argument
    add(
        "log_dirs",
        nargs="+",
        type=Path,
        metavar="RUN|LOG_DIR",
        help="a folder of runs or logs, or one monitor file",
    )
    add(
        "--out",
        type=Path,
        default=Path("curves.png"),
        metavar="FILE",
        help="a .png, .svg or .pdf (default: curves.png)",
    )
    add("--x", choices=_X_LABELS, default="steps", help="the horizontal axis (default: steps)")
    add(
        "--y",
        default="return",
        metavar="FIGURE",
        help="return (default), length, an extra such as kills, or the raw column r",
    )
    add(
        "--window",
        type=int,
        metavar="N",
        help=f"the most episodes in a mean, from the monitor files (default: {DEFAULT_WINDOW})",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.window is not None and arguments.window < 1:
        raise ValueError(f"--window must be at least 1, not {arguments.window}.")
    if not arguments.out.suffix:
        raise ValueError(f"--out needs a format: end {arguments.out} with .png, .svg or .pdf.")
    curves = load_curves(arguments.log_dirs, arguments.y, arguments.window)
    if len({curve.label for curve in curves}) == len(curves):  # They share one panel.
        curves = [replace(curve, task="") for curve in curves]
    for curve in curves:
        print(_summary(curve, arguments.y))
    curves = [curve for curve in curves if curve.means.values.size]
    if not curves:
        raise ValueError("There is nothing to draw. Try again once an episode has ended.")
    figure = _plot(curves, arguments.x, arguments.y, arguments.window or DEFAULT_WINDOW)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.out, dpi=130)
    print(f"Wrote {arguments.out}")


def _summary(curve: Curve, figure: str) -> str:
    means, count = curve.means, curve.episodes_in_last_mean
    label = f"{curve.label}, {curve.task}" if curve.task else curve.label
    if not means.values.size:
        return f"{label}: no episodes" + (" in its curve yet" if count is None else "")
    totals = [
        form.format(total[-1])
        for form, total in [
            ("{:,.0f} episodes", means.episodes),
            ("{:,.0f} steps", means.steps),
            ("{:,.1f} s", means.seconds),
        ]
        if math.isfinite(total[-1])
    ]
    if count is None and curve.identity and len(curve.identity.tasks) > 1:
        totals[-1] += " for all tasks"
    recent = f"the last {count}" if count else "recent episodes"
    return f"{label}: {', '.join(totals)}; mean {figure} of {recent}: {means.values[-1]:.6g}"


def _plot(curves: list[Curve], x: str, y: str, window: int) -> Any:
    tasks = [*dict.fromkeys(curve.task for curve in curves)]
    columns = math.ceil(math.sqrt(len(tasks)))
    rows = math.ceil(len(tasks) / columns)
    size = (8, 4.5) if len(tasks) == 1 else (4.5 * columns, 3.2 * rows + 1)
    # Without pyplot, no display is ever needed.
    figure = require("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    panels = {task: figure.add_subplot(rows, columns, at) for at, task in enumerate(tasks, 1)}
    legend, has_bands = {}, False
    for number, (label, runs) in enumerate(labelled_groups(curves).items()):
        for task, axes in panels.items():
            group = [curve for curve in curves if curve.label in runs and curve.task == task]
            if band := band_of(group, x):
                legend[label], has_bands = _plot_seeds(axes, group, band, x, f"C{number}"), True
            else:
                for curve in group:
                    legend.setdefault(label, _plot_run(axes, curve, x, f"C{number}"))
    for task, axes in panels.items():
        axes.set_title(_literal(task), fontsize="medium")
        axes.set_xlabel(_X_LABELS[x])
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    name = f"{_Y_LABELS.get(y, y)} (line: mean of up to {window} episodes)"
    figure.supylabel(_literal(name), fontsize="medium")
    title = "Mean over the seeds, with its 95% interval" if has_bands else None
    style = {"fontsize": "small", "title_fontsize": "small", "frameon": False}
    figure.legend(
        [*legend.values()],
        [*map(_literal, legend)],
        loc="outside lower center",
        title=title,
        **style,
    )
    return figure


def labelled_groups(curves: list[Curve]) -> dict[str, list[str]]:
    """The labels of the curves in each group of seeds, by what sets the group apart."""
    identities = {curve.label: curve.identity for curve in curves}
    runs = [*identities]
    groups = [[runs[at] for at in group] for group in seed_groups([*identities.values()])]
    known = {group[0]: identity for group in groups if (identity := identities[group[0]])}
    settings = dict(zip(known, map(label_of, settings_apart([*known.values()])), strict=True))
    labelled: dict[str, list[str]] = {}
    for group in groups:
        folders = group[0] + f" and {len(group) - 1} more" * (len(group) > 1)
        label = settings.get(group[0])
        if not label or [*settings.values()].count(label) > 1:
            label = f"{label}, {folders}" if label else folders
        labelled[label + f" ({len(group)} seeds)" * (len(group) > 1)] = group
    return labelled


def _plot_run(axes: Any, curve: Curve, x: str, colour: str) -> Any:
    if curve.episodes:
        dots = curve.episodes.at(np.s_[:: len(curve.episodes.values) // _MOST_DOTS + 1])
        axes.scatter(getattr(dots, x), dots.values, s=8, alpha=0.25, color=colour, lw=0)
    return _plot_line(axes, getattr(curve.means, x), curve.means.values, colour)


def _plot_seeds(axes: Any, group: list[Curve], band: Band, x: str, colour: str) -> Any:
    line = _plot_line(axes, band.positions, band.mean, colour)
    for curve in group:  # They show what the longer runs did beyond the mean.
        axes.plot(getattr(curve.means, x), curve.means.values, color=colour, alpha=0.5, lw=0.6)
    # The interval of a few seeds can be far wider than the curves, which it should not flatten.
    limits = axes.dataLim.frozen()
    area = axes.fill_between(band.positions, band.low, band.high, color=colour, alpha=0.2, lw=0)
    axes.dataLim.set(limits)
    axes.margins(y=0.15)
    return area, line


def _plot_line(axes: Any, positions: np.ndarray, values: np.ndarray, colour: str) -> Any:
    marker = "o" if len(values) == 1 else ""
    return axes.plot(positions, values, color=colour, linewidth=2, marker=marker, zorder=3)[0]


def _literal(text: str) -> str:
    """Matplotlib takes what stands between dollar signs for a formula."""
    return text.replace("$", r"\$")
