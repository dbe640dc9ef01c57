"""`vecenv plot`: draw learning curves from monitor files."""

import argparse
from pathlib import Path
from typing import Any

from vecenv._base.extras import require
from vecenv._cli._curves import Curve, load_curves

_X_LABELS = {"steps": "Agent steps", "episodes": "Episodes", "seconds": "Seconds"}
_Y_LABELS = {"r": "Return", "l": "Episode length"}
_MOST_DOTS = 5000


def add_parser(subparsers: Any) -> None:
    summary = "draw learning curves from the monitor files of vecenv or Stable-Baselines3"
    parser = subparsers.add_parser("plot", help=summary, description=summary)
    add = parser.add_argument
    add("log_dirs", nargs="+", type=Path, metavar="LOG_DIR", help="a folder of logs, or one file")
    add(
        "--out",
        type=Path,
        default=Path("curves.png"),
        metavar="FILE",
        help="a .png, .svg or .pdf (default: curves.png)",
    )
    add("--x", choices=_X_LABELS, default="steps", help="the horizontal axis (default: steps)")
    add("--y", default="r", metavar="COLUMN", help="r (default), l, or an extra such as kills")
    add("--window", type=int, default=100, metavar="N", help="episodes per mean (default: 100)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.window < 1:
        raise ValueError(f"--window must be at least 1, not {arguments.window}.")
    if not arguments.out.suffix:
        raise ValueError(f"--out needs a format: end {arguments.out} with .png, .svg or .pdf.")
    curves = load_curves(arguments.log_dirs, arguments.y)
    for curve in curves:
        print(_summary(curve, arguments.y, arguments.window))
    curves = [curve for curve in curves if curve.values.size]
    if not curves:
        raise ValueError("There is nothing to draw. Try again once an episode has ended.")
    figure = _draw(curves, arguments.x, arguments.y, arguments.window)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.out, dpi=130)
    print(f"Wrote {arguments.out}")


def _summary(curve: Curve, column: str, window: int) -> str:
    if not curve.values.size:
        return f"{curve.label}: no episodes"
    last = curve.values[-window:]
    return (
        f"{curve.label}: {curve.episodes[-1]:,} episodes, {curve.steps[-1]:,.0f} steps, "
        f"{curve.seconds[-1]:,.1f} s; mean {column} of the last {len(last)}: {last.mean():.6g}"
    )


def _draw(curves: list[Curve], x: str, y: str, window: int) -> Any:
    # Without pyplot, no display is ever needed.
    figure = require("matplotlib.figure", "plot").Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot()
    lines = []
    for curve in curves:
        positions = getattr(curve, x)
        (line,) = axes.plot(positions, curve.moving_mean(window), linewidth=2, zorder=3)
        dots = slice(None, None, len(positions) // _MOST_DOTS + 1)
        axes.scatter(
            positions[dots], curve.values[dots], s=8, alpha=0.25, color=line.get_color(), lw=0
        )
        lines.append(line)
    axes.set_xlabel(_X_LABELS[x])
    axes.set_ylabel(_literal(f"{_Y_LABELS.get(y, y)} (line: mean of {window} episodes)"))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(lines, [_literal(curve.label) for curve in curves])
    return figure


def _literal(text: str) -> str:
    """Matplotlib takes what stands between dollar signs for a formula."""
    return text.replace("$", r"\$")
