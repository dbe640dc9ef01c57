"""The README's chart: each engine's share of the limit, one panel per workload."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.engines import ENGINES
from benchmarks.sections.throughput import COLUMNS
from benchmarks.workloads import WORKLOADS

_WIDEST = 1.55
_OURS, _PYTHON_PEER, _NATIVE_PEER = "#1668c1", "#a9afb7", "#e0a24a"
_COLORS = {"vecenv": _OURS, "first-ready": _OURS, "envpool": _NATIVE_PEER, "ale": _NATIVE_PEER}


def draw(throughput: dict[str, Any], path: Path) -> None:
    rows = {name: throughput["rows"][name] for name in WORKLOADS if name in throughput["rows"]}
    columns = min(len(rows), 2)
    lines = math.ceil(len(rows) / columns)
    chart = Figure(figsize=(9.5, 0.7 + 1.65 * lines), layout="constrained")
    slots = max(len(row.keys() & set(COLUMNS)) for row in rows.values())
    for place, (name, row) in enumerate(rows.items(), 1):
        _panel(chart.add_subplot(lines, columns, place), WORKLOADS[name].title, row, slots)
    chart.suptitle(
        f"Speed as a share of the limit (dashed): the same Python envs stepped bare on "
        f"{throughput['machine']['cores']} cores\nC++ engines run their own versions of the envs",
        fontsize=11,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    chart.savefig(path, dpi=110)


def _panel(axes: Any, title: str, row: dict[str, Any], slots: int) -> None:
    engines = sorted(row.keys() & set(COLUMNS), key=lambda engine: -row[engine]["share"])
    for place, engine in enumerate(engines):
        share = row[engine]["share"]
        axes.barh(place, share, 0.75, color=_COLORS.get(engine, _PYTHON_PEER))
        cut_off = share > _WIDEST - 0.16
        axes.annotate(
            f"{share:.2f}" + " \N{RIGHTWARDS ARROW}" * (share > _WIDEST),
            (min(share, _WIDEST), place),
            (-4 if cut_off else 4, -0.5),
            textcoords="offset points",
            ha="right" if cut_off else "left",
            va="center",
            fontsize=9,
            bbox=None if cut_off else {"color": "white", "pad": 0.5},
        )
    axes.axvline(1, color="#444444", linestyle="--", linewidth=0.8)
    axes.set_yticks(range(len(engines)), [ENGINES[engine].title for engine in engines], fontsize=9)
    axes.set(xlim=(0, _WIDEST), ylim=(slots - 0.5, -0.6), xticks=[])
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_title(f"limit: {row['limit']['steps_per_second']:,.0f} steps/s", loc="right", size=8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
