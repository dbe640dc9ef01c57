"""What a section is made of.

A section is a module of `benchmarks.sections` whose docstring starts with its title. Its
`jobs(options)` lists functions that each run in a new process, take the options, and return
rows by name. Rows are made by `figure`, unless the module has a `report(rows)` of its own.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Rows = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Options:
    rounds: int
    workloads: Sequence[str]
    engines: Sequence[str]
    turbo_python: str | None = None
    measured: Collection[str] = ()
    """The rows of the section that the JSON file already has from this machine."""

    def picked(self, *workloads: str) -> list[str]:
        return [name for name in workloads if name in self.workloads]


Job = Callable[[Options], Rows]


def figure(value: float, unit: str = "") -> dict[str, Any]:
    return {"value": float(value), "unit": unit}


def report_figures(rows: Rows) -> str:
    lines = [[name, f"{number(row['value'])} {row['unit']}".strip()] for name, row in rows.items()]
    return table(["Figure", "Measured"], lines)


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
