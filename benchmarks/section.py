"""What a section is made of.

A section is a module of `benchmarks.sections` whose docstring starts with its title. Its
`jobs(options)` lists functions that each run in a new process, take the options, and return
rows by name. Rows are made by `figure`, unless the module has a `report(rows)` of its own.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Rows = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Options:
    rounds: int
    workloads: Sequence[str]
    engines: Sequence[str]

    def picked(self, *workloads: str) -> list[str]:
        return [name for name in workloads if name in self.workloads]


Job = Callable[[Options], Rows]


def figure(
    value: float, unit: str = "", *, at_least: float | None = None, under: float | None = None
) -> dict[str, Any]:
    return {"value": float(value), "unit": unit, "at_least": at_least, "under": under}


def report_figures(rows: Rows) -> str:
    lines = []
    for name, row in rows.items():
        target, met = "", None
        if row["at_least"] is not None:
            target, met = f"at least {row['at_least']:g}", row["value"] >= row["at_least"]
        elif row["under"] is not None:
            target, met = f"under {row['under']:g}", row["value"] < row["under"]
        lines.append([name, f"{number(row['value'])} {row['unit']}".strip(), judged(target, met)])
    return table(["Figure", "Measured", "Target"], lines)


def judged(target: str, met: bool | None) -> str:
    return target if met is None else f"{target}: {'met' if met else '**missed**'}"


def number(value: float) -> str:
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return format(value, ".1f" if abs(value) >= 10 else ".2f" if abs(value) >= 0.1 else ".3f")


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Markdown, padded so that it reads in a terminal too."""
    cells = [header, *lines]
    first, *others = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    return "\n".join(
        f"| {' | '.join([line[0].ljust(first), *map(str.rjust, line[1:], others)])} |"
        for line in cells
    )
