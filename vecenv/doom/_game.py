"""A DoomGame whose engine begins any episode that is asked for, and is replaced if it dies."""

import copy
import difflib
import os
import re
import secrets
import signal
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import vizdoom
from gymnasium.utils.seeding import np_random

from vecenv.doom._files import Wads
from vecenv.doom._launch import ENGINE_ERRORS, EngineLauncher
from vecenv.doom._scenarios import load_scenario, names_a_map

# One ViZDoom demo file for each episode.


@dataclass
class _Recording:
    draft: Path
    start_checksum: int
    action_checksum: int | None = None
    """None until the first step."""


class Demos:
    """The engine writes a demo when the next episode begins, or when it exits.

    A name follows from the episode's seed and actions. So envs can share a folder, no other
    episode's file is overwritten, and an episode that is replayed after a crash is kept once.
    """

    def __init__(self, folder: Any, scenario: str) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"demo_dir is the path of a folder, not {folder!r}.")
        self._folder = Path(folder).expanduser().absolute()
        self._scenario = scenario
        self._recordings: list[_Recording] = []
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._new_draft()
            draft.touch()
            draft.unlink()
        except OSError as error:
            message = f"Cannot write demos in {self._folder}: {error.strerror}. Correct demo_dir"
            raise OSError(error.errno, message) from None

    def begin(self, start: object) -> Path:
        """Begin a recording of the episode that `start` determines, and return the file for the
        engine to write.
        """
        self._recordings.append(_Recording(self._new_draft(), zlib.crc32(repr(start).encode())))
        return self._recordings[-1].draft

    def add_step(self, buttons: list[float], tics: int) -> None:
        recording = self._recordings[-1]
        held = repr(buttons).encode() * tics
        recording.action_checksum = zlib.crc32(held, recording.action_checksum or 0)

    @property
    def current(self) -> Path:
        return self._path_of(self._recordings[-1])

    def collect(self, still_recording: bool) -> None:
        """Name the demos that the engine has written. One without a step is no episode."""
        while len(self._recordings) > still_recording:
            recording = self._recordings.pop(0)
            if recording.action_checksum is None:
                recording.draft.unlink(missing_ok=True)
            elif recording.draft.exists():
                recording.draft.replace(self._path_of(recording))
            else:
                warnings.warn(
                    f"The demo {self._path_of(recording)} was not written. Its engine died, the "
                    "disk is full, or the folder is gone.",
                    stacklevel=2,
                )

    def _new_draft(self) -> Path:
        return self._folder / f".{secrets.token_hex(6)}.draft"

    def _path_of(self, recording: _Recording) -> Path:
        checksums = f"{recording.start_checksum:08x}-{recording.action_checksum:08x}"
        return self._folder / f"{self._scenario}-{checksums}.lmp"


# The game.

_MOST_BOTS = 15
_DEATHMATCH = "-deathmatch +sv_forcerespawn 1 +sv_respawnprotect 1 +sv_spawnfarthest 1"
# Without a number, -host waits for a second player.
_NETWORK_GAME = re.compile(r"(?<!\S)(-join|-host(?!\s+1\b)(\s+\d+)?)(?!\S)", re.IGNORECASE)

_AROUND_AN_OPTION = re.compile(r"^doom|(name|level|id)$")


class Level(NamedTuple):
    skill: int
    map: str


class Start(NamedTuple):
    """All that an episode depends on, besides its actions."""

    seed: int
    level: Level


def next_game_seed(generator: np.random.Generator) -> int:
    return int(generator.integers(2**32))


def coming_game_seed(generator: np.random.Generator, seed: int | None) -> int:
    """The one that `reset(seed=seed)` would draw."""
    return next_game_seed(copy.deepcopy(generator) if seed is None else np_random(seed)[0])


class Game:
    """`configure` readies a DoomGame for its start. `bots` is None unless this is a match.

    `wads` are those of the env's first game, whose maps this one must still find.
    """

    doom: vizdoom.DoomGame
    launcher: EngineLauncher

    def __init__(
        self,
        doom: vizdoom.DoomGame,
        config: Path | None,
        configure: Callable[[vizdoom.DoomGame, EngineLauncher], None],
        bots: int | None,
        demos: Demos | None,
        wads: Wads | None = None,
    ) -> None:
        if bots is not None and not _is_whole(bots, 0, _MOST_BOTS):
            raise ValueError(f"bots is a whole number from 0 to {_MOST_BOTS}, not {bots!r}.")
        if bots and demos:
            raise ValueError(
                "ViZDoom plays a demo back without its bots, so it would show another match. "
                "Leave out demo_dir, and record the match with VideoRecorder."
            )
        if bots and doom.is_running():
            raise ValueError(
                "bots needs a DoomGame that is not started. Leave out its init() call."
            )
        self._config, self._configure, self._bots, self._demos = config, configure, bots, demos
        self._first_map: str | None = None
        """The scenario's own choice, which may be a map of the game beneath it."""
        self._take(doom, wads)
        self.level = Level(doom.get_doom_skill(), doom.get_doom_map().upper())
        """What the engine is set to."""

    def checked_level(self, skill: Any, map_name: Any) -> Level:
        if not _is_whole(skill, 1, 5):
            raise ValueError(
                f"There is no skill {skill!r}. The choices are 1 (the easiest), 2, 3, 4 and 5."
            )
        if not (isinstance(map_name, str) and map_name.upper() == self._first_map):
            map_name = self.launcher.wads.chosen_map(map_name)
        return Level(int(skill), map_name.upper())

    def level_for(self, options: Any, skill: int, map_name: str) -> Level:
        """The level that the options of a reset ask for, in place of this skill and map."""
        given = options if isinstance(options, Mapping) else {}
        _refuse_near_misses(given)
        chosen = {name: value for name, value in given.items() if value is not None}
        return self.checked_level(chosen.get("skill", skill), chosen.get("map", map_name))

    def first_level(self, skill: Any, map_name: Any) -> Level:
        """None stands for the scenario's own skill or map."""
        if map_name is None:
            if not self.doom.is_running():
                self.launcher.settle_map(is_named=not self._config or names_a_map(self._config))
            map_name = self._first_map = self.doom.get_doom_map().upper()
        return self.checked_level(self.level.skill if skill is None else skill, map_name)

    def start(self, skill: Any, map_name: Any) -> Level:
        level = self.first_level(skill, map_name)
        if not self.doom.is_running():
            self.launch(level)
        return level

    def begin_episode(self, start: Start) -> None:
        if not self.is_alive():
            self._replace(start.level)
        try:
            self._begin(start)
        except ENGINE_ERRORS:
            self._replace(start.level)
            self._begin(start)

    @property
    def gains_by_a_twin(self) -> bool:
        """Whether each episode takes a new engine, and a thread can start that."""
        return bool(self._bots) and self.launcher.pid is not None

    def twin(self) -> "Game":
        """One with the same settings, which is not started."""
        wads = self.launcher.wads
        return Game(self._reload(), self._config, self._configure, self._bots, None, wads)

    def begin_in_new_engine(self, start: Start) -> "Game":
        """A match with bots repeats from an engine's start, but not from `new_episode`."""
        self.launcher.signal_engine(signal.SIGKILL)  # Asked to quit, it would take its time.
        self.close()
        self.doom.set_seed(start.seed)
        self.launch(start.level)
        for _ in range(self._bots or 0):
            self.doom.send_game_command("addbot")
        return self

    def swap_engines(self, twin: "Game") -> None:
        self.doom, twin.doom = twin.doom, self.doom
        self.launcher, twin.launcher = twin.launcher, self.launcher
        self.level, twin.level = twin.level, self.level

    def hold(self, buttons: list[float], tics: int) -> float:
        """Play some tics, and return the scenario's reward."""
        if not self._demos:
            return self.doom.make_action(buttons, tics)
        self._demos.add_step(buttons, tics)
        return self.launcher.while_recording(self.doom.make_action, buttons, tics)

    def hold_unrendered(self, buttons: list[float], tics: int) -> None:
        self.doom.set_action(buttons)
        self.doom.advance_action(tics, False)

    def is_alive(self) -> bool:
        return not self.launcher.engine_died()

    def launch(self, level: Level, when_ready: Callable[[], object] = lambda: None) -> None:
        """`when_ready` is called with the engine's files in place, just before it starts."""
        self.level = level
        self.doom.set_doom_skill(level.skill)
        self.doom.set_doom_map(level.map)
        try:
            with self.launcher.starting():
                when_ready()
                self.doom.init()
        except vizdoom.ViZDoomErrorException as error:
            if "deathmatch start" in str(error):
                advice = (
                    "is not a deathmatch map. Leave out bots and players, or play one such as 'cig'"
                )
            elif "player 1 start" in str(error):
                advice = "has no start for a single player. If it is a deathmatch map, pass bots=n"
            else:
                raise
            raise ValueError(f"{level.map} of this scenario {advice}.") from error

    def close(self) -> None:
        self.launcher.close()
        if self._demos:
            self._demos.collect(still_recording=False)

    def _reload(self) -> vizdoom.DoomGame:
        assert self._config
        doom = load_scenario(self._config)
        doom.set_available_buttons(self.doom.get_available_buttons())
        return doom

    def _take(self, doom: vizdoom.DoomGame, wads: Wads | None) -> None:
        self.doom = doom
        # The engine's own timeout hides the last frame, so the env counts the tics.
        doom.set_episode_timeout(0)
        if not doom.is_running():
            arguments = doom.get_game_args()
            if network := _NETWORK_GAME.search(arguments):
                raise ValueError(
                    f"{network[0]!r} makes this a game between several engines, and vecenv "
                    "connects those itself. Remove it from game_args, and pass bots=n for "
                    "opponents, or players=n for a DoomMatch."
                )
            # The weapon's sway carries over into the next episode, whose frames would then depend
            # on more than its seed. The game's own arguments come last, so that they prevail.
            rules = "" if self._bots is None else _DEATHMATCH
            doom.set_game_args(f"+movebob 0 {rules} {arguments}")
            doom.set_mode(vizdoom.Mode.PLAYER)
        self.launcher = EngineLauncher(doom, self._config and self._config.parent)
        if wads:
            self.launcher.wads = wads
        self._configure(doom, self.launcher)

    def _replace(self, level: Level) -> None:
        self.close()
        if self._config:  # The old object may be beyond repair.
            self._take(self._reload(), self.launcher.wads)
        self.launch(level)

    def _begin(self, start: Start) -> None:
        if self._bots:
            self.begin_in_new_engine(start)
            return
        with self.launcher.changing_episode():
            if self._demos:
                self.launcher.while_recording(self._new_episode, start, self._demos.begin(start))
                self._demos.collect(still_recording=True)
            else:
                self._new_episode(start, None)

    def _new_episode(self, start: Start, demo: Path | None) -> None:
        if start.level.skill != self.level.skill:
            # On a running game, `set_doom_skill` gives skill 1 whatever is asked.
            self.doom.send_game_command(f"skill {start.level.skill - 1}")
            if demo:  # It notes the skill of the episode before its own.
                self.doom.new_episode()
        if start.level.map != self.level.map:
            self.doom.set_doom_map(start.level.map)
        self.level = start.level
        self.doom.set_seed(start.seed)
        self.doom.new_episode(self.launcher.files.engine_path(demo) if demo else "")


def _refuse_near_misses(options: Mapping[Any, Any]) -> None:
    """Other options may be a wrapper's, such as "kills" or "mask", and are ignored."""
    for key, value in options.items():
        word = _AROUND_AN_OPTION.sub("", re.sub(r"[\W_]", "", str(key).lower()))
        for name in Level._fields:
            # So short a word as "map" is close to many others, so its value must fit too.
            cutoff = 0.66 if name == "map" and isinstance(value, str) else 0.8
            is_close = word[:1] == name[0] and difflib.get_close_matches(word, [name], 1, cutoff)
            if is_close and name not in options:
                raise ValueError(
                    f"reset has no option {key!r}. Did you mean {name!r}? If it is meant for a "
                    "wrapper, have that take it out of the options."
                )


def _is_whole(value: Any, least: int, most: int) -> bool:
    return (
        isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most
    )
