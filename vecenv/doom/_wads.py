"""The files that a game needs, checked before its engine starts."""

import os
import struct
from pathlib import Path

import vizdoom

_HEADER = struct.Struct("<4sII")
_DIRECTORY_ENTRY = struct.Struct("<8x8s")


def resolve_files(game: vizdoom.DoomGame) -> None:
    """Make the game's paths absolute, since its engine will run in another folder."""
    game.set_doom_game_path(str(_find_game_wad(game.get_doom_game_path())))
    if scenario := game.get_doom_scenario_path():
        if not os.path.isfile(scenario):
            raise FileNotFoundError(
                f"The scenario's WAD {os.path.abspath(scenario)} is missing. "
                "Put it there, or correct doom_scenario_path."
            )
        game.set_doom_scenario_path(os.path.abspath(scenario))
    config = game.get_doom_config_path()
    game.set_doom_config_path(os.path.abspath(config) if config else os.devnull)
    arguments = game.get_game_args().split()
    game.clear_game_args()
    for argument in arguments:
        names_a_file = Path(argument).suffix and os.path.isfile(argument)
        game.add_game_args(os.path.abspath(argument) if names_a_file else argument)


def settle_map(game: vizdoom.DoomGame) -> None:
    """Refuse a map that no WAD holds: the engine would wait for it for ever."""
    if "-file" in game.get_game_args().split():
        return
    maps: list[str] = []
    for path in filter(None, (game.get_doom_scenario_path(), game.get_doom_game_path())):
        found = _maps_in(Path(path))
        if found is None:
            return
        maps += found
    wanted = game.get_doom_map().upper()
    if wanted == "MAP01" and wanted not in maps and "E1M1" in maps:
        game.set_doom_map("E1M1")  # ViZDoom's default map has this name in the first Doom.
    elif wanted not in maps:
        raise ValueError(
            f"The game has no map {game.get_doom_map()!r}. "
            f"Set doom_map to one of {', '.join(dict.fromkeys(maps))}."
        )


def _find_game_wad(configured: str) -> Path:
    names = [Path(configured).name] if configured else ["doom2.wad", "freedoom2.wad"]
    candidates = [Path(configured)] + [
        Path(folder, spelling)
        for name in names
        for folder in (os.curdir, vizdoom.install_path)
        for spelling in (name, name.upper())
    ]
    for candidate in candidates:
        if os.path.isfile(candidate):
            return candidate.absolute()
    raise FileNotFoundError(
        f"The game WAD {names[-1]} is missing. ViZDoom does not include the commercial Doom games: "
        f"put your copy in the working directory or in {vizdoom.install_path}, correct "
        "doom_game_path, or play the free scenarios 'freedoom1' and 'freedoom2'."
    )


def _maps_in(path: Path) -> list[str] | None:
    """The names of a WAD's maps, or None for another kind of archive."""
    if path.suffix.lower() != ".wad":
        return None
    with path.open("rb") as file:
        magic, count, offset = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        size = count * _DIRECTORY_ENTRY.size
        if magic not in (b"IWAD", b"PWAD") or offset + size > path.stat().st_size:
            raise ValueError(f"{path} is cut short or is not a WAD file. Copy it again.")
        file.seek(offset)
        directory = file.read(size)
    lumps = [
        name.partition(b"\0")[0].decode("latin-1").upper()
        for (name,) in _DIRECTORY_ENTRY.iter_unpack(directory)
    ]
    return [lumps[i - 1] for i, name in enumerate(lumps) if name in ("THINGS", "TEXTMAP")]
