"""Finding a scenario's .cfg file, and loading it into a game."""

import hashlib
import io
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import vizdoom

from vecenv._core.literals import decode
from vecenv._core.names import bundled_scenarios
from vecenv.doom._files import find_scenario_wad
from vecenv.doom._variables import as_list, by_name, hint, member

DUELS = ("multi", "multi_duel")
_CIG_BOTS = 7
_CUES = {"basic_audio": "audio", "basic_notifications": "notifications"}
_COMMENT = re.compile(r"(^|\s)#.*")
_WITHOUT_BRACES = str.maketrans("{}", "  ")
_PATH_SETTERS = {
    "doomconfigpath": "set_doom_config_path",
    "doomgamepath": "set_doom_game_path",
    "doomscenariopath": "set_doom_scenario_path",
    "vizdoompath": "set_vizdoom_path",
}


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
    if path.suffix or os.sep in text:
        raise FileNotFoundError(
            f"There is no Doom config file {path}. Pass the path of a .cfg file, or the name of a "
            f"bundled scenario: {', '.join(bundled)}."
        )
    raise ValueError(f"There is no Doom scenario {text!r}. {hint(text, bundled)}")


def config_of(env: str | os.PathLike[str]) -> Path:
    """`find_scenario`, for a name that may begin with "doom/"."""
    name = os.fspath(env)
    is_file = isinstance(env, os.PathLike) or name.lower().endswith(".cfg")
    is_bundled = not is_file or (name.startswith("doom/") and not os.path.exists(name))
    return find_scenario(name.removeprefix("doom/") if is_bundled else name)


def bots_for(config: Path | None, bots: Any) -> Any:
    """How many bots join the match, or None if this is no deathmatch."""
    name = bundled_name(config)
    if name == "cig":
        return _CIG_BOTS if bots is None else bots
    if name in DUELS and not bots:
        raise ValueError(
            f"The Doom scenario {name!r} needs several players, and a game here has one engine. "
            "Pass bots=1 to play it against a bot, or players=2 for a DoomMatch."
        )
    return None if bots == 0 and not isinstance(bots, bool) else bots


def warn_of_missing_cue(config: Path | None, buffers: Collection[str]) -> None:
    name = bundled_name(config)
    if name in _CUES and _CUES[name] not in buffers:
        warnings.warn(
            f"The screen alone cannot solve {name}. For its cue, pass buffers=[{_CUES[name]!r}].",
            stacklevel=3,
        )


def bundled_name(config: Path | None) -> str | None:
    return config.stem if config and config.parent.samefile(vizdoom.scenarios_path) else None


def load_scenario(path: Path) -> vizdoom.DoomGame:
    """A game, not yet started, with the settings of a .cfg file.

    ViZDoom's own loader skips the lines that it cannot read, a first line behind a byte order
    mark among them. Here each setting is applied alone, so that a bad one can be named.
    """
    game = vizdoom.DoomGame()
    for line_number, setting in _settings(decode(path.read_bytes())):
        key, value = _key_of(setting), setting.partition("=")[2]
        setter = _PATH_SETTERS.get(key)
        needs_value = not key.startswith("gameargs")
        value = value.strip().strip("\"'")
        if setter and value:
            getattr(game, setter)(str(path.parent / Path(value.replace("\\", "/")).expanduser()))
        elif (needs_value and not value) or not game.set_config(setting.replace("\xa0", " ")):
            raise ValueError(
                f"{path}, line {line_number}: ViZDoom does not understand "
                f"{' '.join(setting.split())!r}. Correct or remove that setting."
            )
    return game


def common_options(games: Iterable[Any]) -> dict[str, Any]:
    """The options that give any `DoomEnv` the buttons and variables of all these, in one order.

    Args:
        games: Scenarios, each alone or in a pair with a dict of its own options.
    """
    buttons: list[str] = []
    variables: list[str] = []
    for given in games:
        scenario, options = given if isinstance(given, tuple) else (given, {})
        game, own = load_scenario(config_of(scenario)), options.get("buttons")
        chosen = game.get_available_buttons() if own is None else as_list(own)
        buttons += [member(vizdoom.Button, each, "buttons").name for each in chosen]
        chosen = game.get_available_game_variables() * bool(options.get("scenario_variables", True))
        variables += by_name([*chosen, *as_list(options.get("variables"))], "variables")
    return {
        "buttons": [*dict.fromkeys(buttons)],
        "variables": [*dict.fromkeys(variables)],
        "scenario_variables": False,
    }


def scenario_digest(scenario: str | os.PathLike[str]) -> str:
    """A short hash of a scenario's settings and its WAD, which tells whether either was edited.

    Comments, layout and paths do not count.

    Args:
        scenario: A bundled scenario's name, or the path of a .cfg file.
    """
    path = config_of(scenario)
    settings = {
        (_key_of(line), *line.partition("=")[2].lower().translate(_WITHOUT_BRACES).split())
        for _, line in _settings(decode(path.read_bytes()))
        if _key_of(line) not in _PATH_SETTERS
    }
    digest = hashlib.sha256(repr(sorted(settings)).encode())
    if wad := load_scenario(path).get_doom_scenario_path():
        digest.update(find_scenario_wad(wad).read_bytes())
    return digest.hexdigest()[:16]


def names_a_map(path: Path) -> bool:
    return any(_key_of(line) == "doommap" for _, line in _settings(decode(path.read_bytes())))


def has_status_bar(path: Path | None) -> bool:
    """A `DoomGame` does not tell, so one that comes without a file counts as having none."""
    lines = [line for _, line in _settings(decode(path.read_bytes()))] if path else []
    is_on = {
        _key_of(line): line.partition("=")[2].strip().lower() in ("true", "1") for line in lines
    }
    return is_on.get("renderhud", False) and not is_on.get("renderminimalhud", False)


def _key_of(setting: str) -> str:
    return setting.partition("=")[0].strip().lower().replace("_", "")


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


# What `vecenv scenarios` tells of ViZDoom's bundled scenarios.

_GOALS = {
    "basic": "Shoot a monster that stands still.",
    "basic_audio": "Shoot a monster that can only be heard.",
    "basic_notifications": "Shoot the one of three monsters that a message names.",
    "cig": "A deathmatch against 7 bots, or between players.",
    "deadly_corridor": "Pass six guards to reach a vest.",
    "deathmatch": "Kill monsters in an arena that has every weapon.",
    "defend_the_center": "Kill monsters that come from all sides, with 26 bullets.",
    "defend_the_line": "Kill monsters that come from the front, and come back stronger.",
    "doom": "The levels of Doom. It needs your own doom.wad.",
    "doom2": "The levels of Doom II. It needs your own doom2.wad.",
    "freedoom1": "The levels of Freedoom, from map=E1M1 to map=E4M9.",
    "freedoom2": "The levels of Freedoom 2, from map=MAP01 to map=MAP32.",
    "health_gathering": "Stay alive on an acid floor by finding medikits.",
    "health_gathering_supreme": "Find medikits in a maze, and avoid poison.",
    "learning": "As basic, with no game variables.",
    "multi": "A small deathmatch. It needs players=N or bots=N.",
    "multi_duel": "A duel with rockets. It needs players=2 or bots=1.",
    "my_way_home": "Find a vest in a maze.",
    "oblige": "The settings for levels that you generate with Oblige.",
    "predict_position": "Hit a walking monster with a single rocket.",
    "rocket_basic": "As basic, with slow rockets.",
    "simpler_basic": "As basic, with plainer walls.",
    "take_cover": "Dodge fireballs for as long as you can.",
}


def describe_scenarios() -> Iterator[tuple[str, str, str, str]]:
    """For each bundled scenario: its ENV, its number of buttons, its time limit in seconds, and its
    goal.
    """
    for name, config in bundled_scenarios().items():
        game = load_scenario(config)
        seconds = game.get_episode_timeout() / vizdoom.DEFAULT_TICRATE
        limit = f"{seconds:,.0f}" if seconds else "none"
        yield f"doom/{name}", str(game.get_available_buttons_size()), limit, _GOALS.get(name, "")
