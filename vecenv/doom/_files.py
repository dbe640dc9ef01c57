"""The files that a game needs: finding them, reading its WADs, and checking its list of bots."""

import contextlib
import functools
import glob
import io
import os
import re
import shutil
import struct
import subprocess
import tempfile
import warnings
import weakref
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import vizdoom

from vecenv._core import processes
from vecenv._core.literals import decode
from vecenv.doom._variables import hint

# Finding the files that a game names, for an engine that runs in another folder.

_ARGUMENT = re.compile(r'"[^"]*"|\S+')
_FLAG = re.compile(r"[-+][A-Za-z]")
_FLAGS_OF_PATHS = {
    *("-bex", "-deh", "-loadgame", "-playdemo", "-record", "-savedir", "-shotdir"),
    *("+exec", "+logfile"),
}
# ViZDoom splits arguments at spaces, and drops console commands that are too long.
_HARMLESS_PATH = re.compile(r"[\w./+-]{1,80}", re.ASCII)
_SUFFIXES_OF_PATCHES = {"-bex": ".bex", "-deh": ".deh"}
_NAME_AN_UNREADABLE = 'for path; do [ -r "$path" ] || exec printf %s "$path"; done'


class GameFiles:
    """Checks that a game's files exist, and gives them names that hold in any folder.

    Relative paths in its arguments are tried in the working directory, as ViZDoom does, and then
    in `home`, the folder of its .cfg file.
    """

    def __init__(self, game: vizdoom.DoomGame, home: Path | None = None) -> None:
        self._here = Path.cwd()
        self._folders = [self._here, home, vizdoom.install_path, os.environ.get("DOOMWADDIR")]
        self._descriptors: dict[Path, int] = {}
        self._links: dict[Path, Path] = {}
        weakref.finalize(self, _close_all, self._descriptors)

        base = _find_game_wad(game.get_doom_game_path())
        game.set_doom_game_path(str(base))
        additions, self._patches = [], []
        if scenario := game.get_doom_scenario_path():
            additions.append(find_scenario_wad(scenario))
            game.set_doom_scenario_path(str(additions[0]))
        config = game.get_doom_config_path()
        game.set_doom_config_path(os.path.abspath(config) if config else os.devnull)
        for flag, argument in _flagged(game.get_game_args()):
            if flag == "-file":
                additions += self._find(flag, argument)
            elif flag in _SUFFIXES_OF_PATCHES:
                self._patches.append(self._find_patch(flag, argument))
        self.wads = Wads(base, additions)

    def engine_arguments(self, arguments: str) -> str:
        rewritten: list[str] = []
        for flag, argument in _flagged(arguments):
            path = self._here / argument.strip('"')
            if flag == "-file":
                rewritten += map(self.engine_path, self._find(flag, argument))
            elif flag == "+viz_bots_path":
                rewritten.append(BOTS_FILE)  # The copy in the engine's folder.
            elif flag in _FLAGS_OF_PATHS or (path.suffix and os.path.isfile(path)):
                rewritten.append(self.engine_path(path))
            else:
                rewritten.append(argument)
        return " ".join(rewritten)

    def find_bots(self, arguments: str) -> Path | None:
        """The user's list of bots, or None for ViZDoom's own."""
        named = [argument for flag, argument in _flagged(arguments) if flag == "+viz_bots_path"]
        if named:
            return self._find("+viz_bots_path", named[-1])[0]
        return self._here / BOTS_FILE if os.path.isfile(self._here / BOTS_FILE) else None

    def engine_path(self, path: Path) -> str:
        """The path itself if the engine can take it, or else a short way there."""
        path = self._here / path
        if _HARMLESS_PATH.fullmatch(str(path)):
            return str(path)
        anchor = path if path.exists() and not _HARMLESS_PATH.fullmatch(path.name) else path.parent
        return str(self._shortcut_to(anchor) / path.relative_to(anchor))

    def check_readable(self, entrance: Sequence[str]) -> None:
        """The engine skips a file that it cannot read, and then plays another map or game.

        `entrance` is the command through which it starts.
        """
        paths = [*self.wads.paths, *self._patches]
        paths += [inner for path in paths if os.path.isdir(path) for inner in path.rglob("*")]
        for path in paths:
            if not os.path.exists(path):
                raise FileNotFoundError(f"{path} is gone, and a new engine needs it. Put it back.")
            if not os.access(path, os.R_OK):
                raise PermissionError(f"{path} cannot be read. Correct its permissions.")
        if entrance:
            command = [*entrance, "/bin/sh", "-c", _NAME_AN_UNREADABLE, "sh", *map(str, paths)]
            if name := subprocess.run(command, capture_output=True, check=False).stdout:
                raise PermissionError(
                    f"The engines of a match cannot read {os.fsdecode(name)}. In their namespace, "
                    "root has no rights over other users' files. Copy the scenario to a folder of "
                    "your own, or let everyone read it and enter the folders above it."
                )

    def with_links(self, arguments: str, folder: Path) -> str:
        """The arguments with symbolic links in `folder`, for an engine whose user namespace keeps
        it from our descriptors.
        """
        for anchor, descriptor in self._descriptors.items():
            (folder / f"link{descriptor}").symlink_to(anchor)
        return arguments.replace(f"/proc/{os.getpid()}/fd/", "./link")

    def keep_relative_paths(self, game: vizdoom.DoomGame) -> None:
        """Have `game.new_episode("demo.lmp")` and its kin mean the owner's working directory."""
        _translate_path_arguments()
        _FILES_OF_GAMES[game] = self

    def _shortcut_to(self, anchor: Path) -> Path:
        """A descriptor where there is a /proc, since a link would outlive a killed owner."""
        if processes.has_proc():
            if anchor not in self._descriptors:
                self._descriptors[anchor] = os.open(anchor, os.O_RDONLY)
            return Path(f"/proc/{os.getpid()}/fd/{self._descriptors[anchor]}")
        if anchor not in self._links:
            # Not in TMPDIR, whose own path is too long on macOS.
            folder = tempfile.mkdtemp(prefix="vecenv-doom-", dir="/tmp")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self._links[anchor] = Path(folder, "link")
            self._links[anchor].symlink_to(anchor)
        return self._links[anchor]

    def _find_patch(self, flag: str, argument: str) -> Path:
        path = self._here / argument.strip('"')
        for candidate in (path, Path(f"{path}{_SUFFIXES_OF_PATCHES[flag]}")):
            if os.path.isfile(candidate):
                return candidate
        raise FileNotFoundError(
            f"The file {path}, which game_args gives after {flag}, is missing. Put it there, or "
            "give its whole path. A path with spaces needs double quotes."
        )

    def _find(self, flag: str, argument: str) -> list[Path]:
        name = os.path.expanduser(argument.strip('"').replace("\\", "/"))
        for folder in filter(None, self._folders):
            for pattern in (glob.escape(name), glob.escape(f"{name}.wad"), name):
                if found := sorted(glob.glob(pattern, root_dir=folder)):
                    return [Path(folder, match).absolute() for match in found]
        raise FileNotFoundError(
            f"The file {name}, which game_args gives after {flag}, is missing. Put it beside the "
            f".cfg file or in {self._here}, or correct it. A path with spaces needs double quotes."
        )


_FILES_OF_GAMES: weakref.WeakKeyDictionary[Any, GameFiles] = weakref.WeakKeyDictionary()


@functools.cache
def _translate_path_arguments() -> None:
    """Patch the DoomGame methods that take paths.

    It patches the class, as a DoomGame takes no attributes. Games that are not ours see no change.
    """

    def translating(method: Any, keyword: str) -> Any:
        @functools.wraps(method)
        def call(game: Any, *arguments: Any, **keywords: Any) -> Any:
            if keyword in keywords:
                arguments = (keywords.pop(keyword), *arguments)
            files = _FILES_OF_GAMES.get(game)
            if files and arguments and arguments[0] and not os.path.isabs(arguments[0]):
                arguments = (files.engine_path(Path(arguments[0]).absolute()), *arguments[1:])
            return method(game, *arguments, **keywords)

        return call

    for name in ("new_episode", "replay_episode", "save", "load"):
        keyword = "recording_file_path" if name == "new_episode" else "file_path"
        setattr(vizdoom.DoomGame, name, translating(getattr(vizdoom.DoomGame, name), keyword))


def _flagged(arguments: str) -> Iterator[tuple[str | None, str]]:
    """Each argument, with the flag whose value it is."""
    flag = None
    for argument in _ARGUMENT.findall(arguments):
        is_flag = _FLAG.match(argument)
        yield None if is_flag else flag, argument
        if is_flag:
            flag = argument.lower()


def _close_all(descriptors: dict[Path, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


def find_scenario_wad(configured: str) -> Path:
    for candidate in (configured, f"{configured}.wad"):
        if os.path.isfile(candidate):
            return Path(candidate).absolute()
    raise FileNotFoundError(
        f"The scenario's WAD {os.path.abspath(configured)} is missing. "
        "Put it there, or correct doom_scenario_path."
    )


def _find_game_wad(configured: str) -> Path:
    names = [Path(configured).name] if configured else ["doom2.wad", "freedoom2.wad"]
    candidates = [configured] + [
        os.path.join(folder, spelling)
        for name in names
        for folder in (os.curdir, vizdoom.install_path)
        for spelling in (name, name.upper())
    ]
    for candidate in candidates:
        for path in (candidate, f"{candidate}.wad"):
            if os.path.isfile(path):
                return Path(path).absolute()
    raise FileNotFoundError(
        f"The game WAD {names[-1]} is missing. ViZDoom does not include the commercial Doom games: "
        f"put your copy in the working directory or in {vizdoom.install_path}, correct "
        "doom_game_path, or play the free scenarios 'freedoom1' and 'freedoom2'."
    )


# What a game's WADs hold: its maps and its palette.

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
        """Raise if a file has lost the map `name`.

        The engine would play that of the game beneath, or hang.
        """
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


# The user's list of bots, in a form that the engine can read.

BOTS_FILE = "bots.cfg"
_COMMENT_OR_WORD = re.compile(
    r'(?://|;)[^\n]*|/\*.*?(?:\*/|\Z)|("(?:\\"|[^"])*"|[{}|=]|(?:(?!//|/\*)[^\0- {}|=;"])+)',
    re.DOTALL,
)
_ENGINE_COMPLAINT = re.compile(rf'Script error, "(?:\./)?{BOTS_FILE}" line (\d+):\s*(.*)')
_MOST_BYTES_OF_A_BOT = 440  # The engine adds some settings, and has room for 512.
_ADVICE = (
    'Write each bot like { name "Ada L" aiming 50 }, with whole numbers for its skills and // '
    "before a comment, and save the file as UTF-8."
)


@contextlib.contextmanager
def bots_copied(path: Path, folder: Path) -> Iterator[None]:
    """Surround the start of an engine in `folder`, which is when it reads its bots."""
    text = io.StringIO(decode(path.read_bytes()), newline=None).read().replace("\xa0", " ")
    _check(text, path)
    (folder / BOTS_FILE).write_text(text, "utf-8")
    try:
        yield
    except vizdoom.ViZDoomErrorException as error:
        if complaint := _ENGINE_COMPLAINT.search(str(error)):
            raise _refusal(path, int(complaint[1]), complaint[2].rstrip(".")) from error
        raise


def _check(text: str, path: Path) -> None:
    """Refuse what the engine would not complain of, but misread or crash on."""
    starts = []
    words: list[str] = []
    for found in _COMMENT_OR_WORD.finditer(text):
        if found[1] == "{":
            starts.append(text.count("\n", 0, found.start()) + 1)
            words = []
        elif found[1] == "}" and starts:
            if fault := _fault_of_bot(words):
                raise _refusal(path, starts[-1], f"This bot {fault}")
        elif found[1]:
            words.append(found[1].strip('"'))
    if not starts:
        raise ValueError(f"{path} lists no bots. {_ADVICE} Or remove it to play ViZDoom's own.")


def _fault_of_bot(words: list[str]) -> str | None:
    if "=" in words:
        return "has an = sign"
    if "name" not in map(str.lower, words[::2]):
        return "has no name"
    if len(words) % 2:
        return "has a setting with no value, or a value with spaces and no quotes"
    if len(" ".join(words).encode()) > _MOST_BYTES_OF_A_BOT:
        return f"has over {_MOST_BYTES_OF_A_BOT} bytes of settings"
    return None


def _refusal(path: Path, line: int, reason: str) -> ValueError:
    return ValueError(
        f"{path}, line {line}: ViZDoom cannot use this list of bots. {reason}. {_ADVICE}"
    )
