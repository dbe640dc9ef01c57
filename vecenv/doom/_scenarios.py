"""Finding a scenario's .cfg file, and loading it into a game."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

import vizdoom

from vecenv._base.text import decode
from vecenv.doom._names import hint

_MULTIPLAYER = ("cig", "multi", "multi_duel")
_COMMENT = re.compile(r"(^|\s)#.*")
_PATH_SETTERS = {
    "doomconfigpath": "set_doom_config_path",
    "doomgamepath": "set_doom_game_path",
    "doomscenariopath": "set_doom_scenario_path",
    "vizdoompath": "set_vizdoom_path",
}


def bundled_scenarios() -> dict[str, Path]:
    """ViZDoom's single-player scenarios, by name."""
    paths = sorted(Path(vizdoom.scenarios_path).absolute().glob("*.cfg"))
    return {path.stem: path for path in paths if path.stem not in _MULTIPLAYER}


def find_scenario(name_or_path: str | os.PathLike[str]) -> Path:
    """The absolute path of a bundled scenario's .cfg file, or of the user's own."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(
            f"A Doom scenario is a name such as 'basic' or a .cfg path, not {name_or_path!r}."
        )
    text = os.fspath(name_or_path)
    path = Path(text).expanduser().absolute()
    bundled = bundled_scenarios()
    if text in bundled:
        return bundled[text]
    if path.suffix.lower() == ".wad":
        raise ValueError(
            f"{text} is a WAD. Pass a .cfg file with the line 'doom_scenario_path = {path.name}'."
        )
    if path.is_file():
        return path
    name = text.removesuffix(".cfg")
    if name in bundled:
        return bundled[name]
    if name in _MULTIPLAYER:
        raise ValueError(
            f"The Doom scenario {name!r} needs several players. "
            f"The single-player ones are {', '.join(bundled)}."
        )
    if path.suffix or os.sep in text:
        raise FileNotFoundError(
            f"There is no Doom config file {path}. Pass the path of a .cfg file, or the name of a "
            f"bundled scenario: {', '.join(bundled)}."
        )
    raise ValueError(f"There is no Doom scenario {text!r}. {hint(text, bundled)}")


def load_scenario(path: Path) -> vizdoom.DoomGame:
    """A game, not yet started, with the settings of a .cfg file.

    ViZDoom's own loader skips the lines that it cannot read, a first line behind a byte order
    mark among them. Here each setting is applied alone, so that a bad one can be named.
    """
    game = vizdoom.DoomGame()
    for line_number, setting in _settings(decode(path.read_bytes())):
        key, _, value = setting.partition("=")
        setter = _PATH_SETTERS.get(key.strip().lower().replace("_", ""))
        value = value.strip().strip("\"'")
        if setter and value:
            getattr(game, setter)(str(path.parent / Path(value.replace("\\", "/")).expanduser()))
        elif not value or not game.set_config(setting.replace("\N{NO-BREAK SPACE}", " ")):
            raise ValueError(
                f"{path}, line {line_number}: ViZDoom does not understand "
                f"{' '.join(setting.split())!r}. Correct or remove that setting."
            )
    return game


def _settings(text: str) -> Iterator[tuple[int, str]]:
    """Each setting and the line where it starts. A list in braces may span lines."""
    start, setting = 0, ""
    for number, raw_line in enumerate(io.StringIO(text, newline=None), 1):
        line = _COMMENT.sub("", raw_line).strip()
        if not line:
            continue
        in_list = "{" in setting and "}" not in setting
        if setting and (in_list or line.startswith("{")):
            setting += f"\n{line}"
            continue
        if setting:
            yield start, setting
        start, setting = number, line
    if setting:
        yield start, setting
