"""What a game's WADs hold: its maps and its palette."""

import re
import struct
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vecenv.doom._names import hint

_HEADER = struct.Struct("<4sII")
_DIRECTORY_ENTRY = struct.Struct("<I4x8s")
_PALETTE_BYTES = 3 * 256
_MAP_IN_FOLDER = re.compile(r"maps/([^/]+)\.(?:wad|map)", re.IGNORECASE)


class _Contents(NamedTuple):
    maps: list[str]
    palette: bytes | None = None
    """Empty for one that is there, but is not read."""
    complete: bool = True
    """False for an archive that may hold more than could be listed."""


class Wads:
    """The game's own WAD, and the scenario's files that are loaded over it."""

    def __init__(self, base: Path, additions: Sequence[Path]) -> None:
        self.paths = [base, *additions]
        self._contents = [*map(_read, self.paths)]
        self._base_maps = self._contents[0].maps
        self._added_maps = [name for contents in self._contents[1:] for name in contents.maps]
        self._complete = all(contents.complete for contents in self._contents)

    @property
    def palette(self) -> bytes | None:
        """The red, green and blue of each colour, if it is certain which file gives them."""
        palettes = [contents.palette for contents in self._contents if contents.palette is not None]
        return (palettes[-1] or None) if palettes and self._complete else None

    def chosen_map(self, name: Any) -> str:
        """A scenario with maps of its own is not played on those of the game beneath it."""
        choices = self._added_maps or self._base_maps
        if not (isinstance(name, str) and name.upper() in choices):
            raise ValueError(f"This scenario has no map {name!r}. {hint(name, choices)}")
        return name.upper()

    def configured_map(self, name: str, is_named: bool) -> str:
        """The map that `doom_map` stands for. The engine would wait for ever for a missing one."""
        maps, wanted = [*self._added_maps, *self._base_maps], name.upper()
        if not self._complete and wanted not in self._added_maps:
            return wanted
        if wanted == "MAP01" and wanted not in maps and "E1M1" in maps:
            wanted = "E1M1"  # ViZDoom's default map has this name in the first Doom.
        if wanted not in maps:
            listed = ", ".join(dict.fromkeys(maps))
            raise ValueError(f"The game has no map {name!r}. Set doom_map to one of {listed}.")
        if self._added_maps and wanted not in self._added_maps:
            if not is_named:
                raise ValueError(
                    f"The .cfg file sets no doom_map, and its scenario has no {wanted}. Set "
                    f"doom_map to one of {', '.join(self._added_maps)}, or to {wanted} to play "
                    "that map of the game beneath it."
                )
            warnings.warn(
                f"The scenario has no map {name!r}, so that of the game beneath it is played. "
                f"For one of its own, set doom_map to one of {', '.join(self._added_maps)}.",
                stacklevel=2,
            )
        return wanted

    def check_unchanged(self, name: str) -> None:
        """If a file has lost its map, the engine plays that of the game beneath, or hangs."""
        for path, contents in zip(self.paths, self._contents, strict=True):
            if name.upper() in contents.maps and name.upper() not in _read(path).maps:
                raise ValueError(
                    f"{path} no longer holds the map {name.upper()}. Put the file back as it was, "
                    "or make the env again."
                )


def _read(path: Path) -> _Contents:
    if path.is_dir():
        return _folder_contents(file.relative_to(path).as_posix() for file in path.rglob("*"))
    with path.open("rb") as file:
        magic, count, offset = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        size = count * _DIRECTORY_ENTRY.size
        if magic in (b"IWAD", b"PWAD") and offset + size <= path.stat().st_size:
            file.seek(offset)
            entries = list(_DIRECTORY_ENTRY.iter_unpack(file.read(size)))
            lumps = [name.partition(b"\0")[0].decode("latin-1").upper() for _, name in entries]
            maps = [lumps[i - 1] for i, name in enumerate(lumps) if name in ("THINGS", "TEXTMAP")]
            if "PLAYPAL" not in lumps:
                return _Contents(maps)
            file.seek(entries[lumps.index("PLAYPAL")][0])
            return _Contents(maps, file.read(_PALETTE_BYTES))
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return _folder_contents(archive.namelist())
    if path.suffix.lower() in (".wad", ".pk3", ".zip"):
        raise ValueError(f"{path} is cut short or is not a WAD file. Copy it again.")
    if magic.startswith(b"7z"):
        return _Contents([], complete=False)
    return _folder_contents([path.name])  # A single lump, such as a DeHackEd patch.


def _folder_contents(names: Iterable[str]) -> _Contents:
    maps, palette, complete = [], None, True
    for name in sorted(map(str.upper, names)):
        if match := _MAP_IN_FOLDER.fullmatch(name):
            maps.append(match[1])
        elif name.endswith(".WAD"):
            complete = False
        elif name.startswith("PLAYPAL"):
            palette = b""
    return _Contents(maps, palette, complete)
