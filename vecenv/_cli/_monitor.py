"""Reading monitor files, as vecenv and SB3 write them and as spreadsheets save them again."""

import csv
import io
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vecenv._core.literals import decode

_STANDARD_COLUMNS = ("r", "l", "t")
# A spreadsheet cuts the JSON line into cells and doubles its quotes.
_START_TIME = re.compile(r't_start"*\s*:\s*"*(\d+(?:\.\d+)?)')
_OWN_KEY = re.compile(r"\b(autoreset_mode|env_index_offset)\W*:")
_DIGIT_SPACING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{mark}\d*)?")
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True)
class MonitorLog:
    """One env's episodes: their figure, length and end time in seconds since `start_time`."""

    start_time: float | None
    values: np.ndarray
    lengths: np.ndarray
    times: np.ndarray
    ours: bool | None = None
    """Whether vecenv wrote it. None if the line that would tell is gone or cut short."""


def read_monitor(path: Path, column: str = "r", preferred: Iterable[str] = ()) -> MonitorLog:
    """Read the first `preferred` column that there is, or else `column`. Blanks become NaN."""
    data = path.read_bytes()
    text = decode(data) if data else ""  # A new run's file is empty, which bs4 takes for a fault.
    # After a power cut, a file may end in zeros.
    lines = io.StringIO(text.rstrip("\0"), newline="").readlines()
    header = _find_header(lines)
    if header is None:
        if all(line.startswith("#") or "r,l,t".startswith(line) for line in lines):
            return MonitorLog(None, *np.empty((3, 0)))  # Its run has only just begun.
        raise ValueError(f"{path} is not a monitor file: no row names the columns r, l and t.")
    header_index, delimiter, names = header
    column = next((name for name in preferred if name in names), column)
    positions = [_position(name, names, path) for name in (column.strip(), "l", "t")]
    wanted = [names[positions[0]], "l", "t"]
    folded = [name.lower() for name in names]
    top = "".join(lines[:header_index])
    start = latest_start = _start_time(top)
    delays: dict[int, float] = {}
    unfinished_line = None if lines[-1].endswith(("\n", "\r")) else len(lines)
    rows: dict[int, list[str]] = {}
    for number, line in enumerate(lines[header_index + 1 :], header_index + 2):
        cells = _cells(line, delimiter)
        if not any(cells) or [cell.lower() for cell in cells] == folded:
            continue
        if _is_comment(cells):
            latest_start = _start_time(line) or latest_start  # A resumed run may write its own.
            continue
        if any(cells[len(names) :]):
            raise ValueError(
                f"{path}, line {number}: {len(cells)} values under {len(names)} column names. "
                "Correct or delete that row."
            )
        cells += [""] * len(names)
        row = [cells[position] for position in positions]
        if number != unfinished_line or all(_readings(cell) for cell in row):
            rows[number] = row
            delays[number] = latest_start - start if start and latest_start else 0.0
    values, lengths, times = _to_numbers(rows, wanted, delimiter, path).T
    times += list(delays.values())
    if unfinished_line in rows:
        times[-1] = times[-2:].max()  # Its digits may be cut short.
    ours = True if _OWN_KEY.search(top) else False if start is not None and "}" in top else None
    return MonitorLog(start, values, lengths, times, ours)


def _start_time(text: str) -> float | None:
    match = _START_TIME.search(text)
    return float(match[1]) if match else None


def _position(column: str, names: list[str], path: Path) -> int:
    """Case counts only where it has to: agents A and a have a column each."""
    if column in names:
        return names.index(column)
    alike = list(dict.fromkeys(name for name in names if name.lower() == column.lower()))
    if len(alike) != 1:
        choices = ", ".join(alike or filter(None, names))
        raise ValueError(f"{path} has no column {column!r}. Choose from: {choices}.")
    return names.index(alike[0])


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]


def _is_comment(cells: list[str]) -> bool:
    # Not a spreadsheet's error value, such as #N/A.
    return cells[0].startswith(("#{", "# "))


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            names = _cells(line, delimiter)
            if set(_STANDARD_COLUMNS) <= {name.lower() for name in names}:
                return index, delimiter, names
    return None


def _to_numbers(
    rows: dict[int, list[str]], columns: list[str], delimiter: str, path: Path
) -> np.ndarray:
    mark = _decimal_mark(cell for row in rows.values() for cell in row)
    mark = mark or ("." if delimiter == "," else None)
    table = []
    for number, row in rows.items():
        for name, cell in zip(columns, row, strict=True):
            readings = _readings(cell, mark or ".,")
            if not cell and name.lower() not in _STANDARD_COLUMNS:
                readings = {".": math.nan}
            value, *others = readings.values() or [None]
            if value is None or (name in ("l", "t") and not 0 <= value < math.inf):
                raise ValueError(
                    f"{path}, line {number}: cannot read {cell!r} as a value of column {name}. "
                    "Correct or delete that row."
                )
            if others and others[0] != value and not math.isnan(value):
                raise ValueError(
                    f"{path}, line {number}: {cell!r} could be {value:g} or {others[0]:g}. "
                    "Save the file with commas between columns and points in numbers."
                )
            table.append(value)
    return np.array(table, float).reshape(-1, len(columns))


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first number that can be read in one way only."""
    for readings in map(_readings, cells):
        if len(readings) == 1:
            return next(iter(readings))
    return None


def _readings(cell: str, marks: str = ".,") -> dict[str, float]:
    """The cell's value under each decimal mark that fits it."""
    cell = _DIGIT_SPACING.sub("", cell).replace("\u2212", "-")
    cell = {"true": "1", "false": "0"}.get(cell.lower(), cell)
    if cell.startswith("(") and cell.endswith(")"):
        cell = f"-{cell[1:-1]}"
    readings = {}
    for mark in marks:
        group = "," if mark == "." else "."
        if group in cell and not _GROUPED[mark].fullmatch(cell):
            continue
        try:
            readings[mark] = float(cell.replace(group, "").replace(mark, "."))
        except ValueError:
            continue
    return readings
