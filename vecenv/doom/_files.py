"""Finding the files that a game names, for an engine that runs in another folder."""

import functools
import glob
import os
import re
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import vizdoom

from vecenv._base import processes
from vecenv.doom._bots import BOTS_FILE
from vecenv.doom._wads import Wads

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
            additions.append(_find_scenario_wad(scenario))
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
        """For an engine in `folder` whose user namespace keeps it from our descriptors."""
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
    """On the class, as a DoomGame takes no attributes. Games that are not ours see no change."""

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


def _find_scenario_wad(configured: str) -> Path:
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
