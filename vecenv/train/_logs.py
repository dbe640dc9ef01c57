"""Taking a run's logs back to its last save, so that a resume logs no episode a second time."""

import re
import zlib
from pathlib import Path

LogEnds = dict[str, tuple[int, int]]
"""For each log, its size and a checksum of its last bytes."""
_NAMES = {
    "logs": re.compile(r"\d+(\.\d+)?\.monitor\.csv"),
    "tensorboard": re.compile(r"events\.out\.tfevents\.[\d.]+\.vecenv"),
}
_CHECKED_BYTES = 64


def log_ends(folder: Path, subfolder: str = "") -> LogEnds:
    names = [name for name in _logs_in(folder) if name.startswith(subfolder)]
    sizes = {name: (folder / name).stat().st_size for name in names}
    return {name: (size, _checksum(folder / name, size)) for name, size in sizes.items()}


def rewind_logs(folder: Path, ends: LogEnds | None) -> None:
    """Call it before new envs begin their own files. Saves of earlier releases have no `ends`."""
    if ends is None:
        return
    for name in _logs_in(folder):
        path = folder / name
        if name not in ends:
            path.unlink()
            continue
        size, checksum = ends[name]
        # A file that was edited since would be cut in the wrong place.
        if path.stat().st_size > size and _checksum(path, size) == checksum:
            with path.open("r+b") as file:
                file.truncate(size)


def _logs_in(folder: Path) -> list[str]:
    """Only those that the trainer writes."""
    return [
        f"{subfolder}/{path.name}"
        for subfolder, pattern in _NAMES.items()
        for path in (folder / subfolder).glob("*")
        if pattern.fullmatch(path.name)
    ]


def _checksum(path: Path, end: int) -> int:
    with path.open("rb") as file:
        start = file.seek(max(end - _CHECKED_BYTES, 0))
        return zlib.crc32(file.read(end - start))
