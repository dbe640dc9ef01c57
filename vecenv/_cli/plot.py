"""`vecenv plot`: draw learning curves from runs and monitor files."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np

from vecenv._base.extras import require
from vecenv._cli._bands import Band, band_of, seed_groups
from vecenv._cli._curves import DEFAULT_WINDOW, Curve, load_curves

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
    for curve in curves:
        print(_summary(curve, arguments.y))
    curves = [curve for curve in curves if curve.means.values.size]
    if not curves:
        raise ValueError("There is nothing to draw. Try again once an episode has ended.")
    figure = _draw(curves, arguments.x, arguments.y, arguments.window or DEFAULT_WINDOW)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.out, dpi=130)
    print(f"Wrote {arguments.out}")


def _summary(curve: Curve, figure: str) -> str:
    means, count = curve.means, curve.episodes_in_last_mean
    if not means.values.size:
        return f"{curve.label}: no episodes" + (" in its curve yet" if count is None else "")
    totals = [
        form.format(total[-1])
        for form, total in [
            ("{:,.0f} episodes", means.episodes),
            ("{:,.0f} steps", means.steps),
            ("{:,.1f} s", means.seconds),
        ]
        if math.isfinite(total[-1])
    ]
    recent = f"the last {count}" if count else "recent episodes"
    return f"{curve.label}: {', '.join(totals)}; mean {figure} of {recent}: {means.values[-1]:.6g}"


def _draw(curves: list[Curve], x: str, y: str, window: int) -> Any:
    # Without pyplot, no display is ever needed.
    figure = require("matplotlib.figure", "plot").Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot()
    legend = {}
    for group in seed_groups(curves):
        if band := band_of(group, x):
            label = (
                f"{group[0].label} and {len(group) - 1} more: mean of {len(group)} seeds, "
                "band from lowest to highest"
            )
            legend[label] = _draw_seeds(axes, group, band, x)
        else:
            legend |= {curve.label: _draw_run(axes, curve, x) for curve in group}
    axes.set_xlabel(_X_LABELS[x])
    axes.set_ylabel(_literal(f"{_Y_LABELS.get(y, y)} (line: mean of up to {window} episodes)"))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend([*legend.values()], [*map(_literal, legend)], fontsize="small")
    return figure


def _draw_run(axes: Any, curve: Curve, x: str) -> Any:
    line = _draw_line(axes, getattr(curve.means, x), curve.means.values)
    if curve.episodes:
        dots = curve.episodes.at(np.s_[:: len(curve.episodes.values) // _MOST_DOTS + 1])
        axes.scatter(getattr(dots, x), dots.values, s=8, alpha=0.25, color=line.get_color(), lw=0)
    return line


def _draw_seeds(axes: Any, group: list[Curve], band: Band, x: str) -> Any:
    line = _draw_line(axes, band.positions, band.mean)
    colour = line.get_color()
    area = axes.fill_between(
        band.positions, band.lowest, band.highest, color=colour, alpha=0.2, lw=0
    )
    for curve in group:  # They show what the longer runs did beyond the mean.
        axes.plot(getattr(curve.means, x), curve.means.values, color=colour, alpha=0.5, lw=0.6)
    return area, line


def _draw_line(axes: Any, positions: np.ndarray, values: np.ndarray) -> Any:
    marker = "o" if len(values) == 1 else ""
    return axes.plot(positions, values, linewidth=2, marker=marker, zorder=3)[0]


def _literal(text: str) -> str:
    """Matplotlib takes what stands between dollar signs for a formula."""
    return text.replace("$", r"\$")
