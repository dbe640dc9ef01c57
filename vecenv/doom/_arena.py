"""What all the matches of one DoomMatch have in common: scenario, players, limits and network."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import vizdoom

from vecenv._core.checks import whole_number
from vecenv.doom._files import Wads
from vecenv.doom._game import Game, Start, next_game_seed
from vecenv.doom._launch import EngineLauncher
from vecenv.doom._lobby import MissedNapError, Network, open_network
from vecenv.doom._lockstep import Lockstep
from vecenv.doom._scenarios import DUELS, bundled_name, load_scenario

_TICS_IN_MINUTE = 60 * vizdoom.DEFAULT_TICRATE
_DEFAULT_TICS = 2 * _TICS_IN_MINUTE
_LIMIT = re.compile(r"(?<!\S)\+(timelimit|fraglimit)\s+(\d*\.?\d+)", re.IGNORECASE)
_NETWORK_FLAG = re.compile(r"(?<!\S)-(host|join|port|dup|netmode)(?!\S)", re.IGNORECASE)

Configure = Callable[[vizdoom.DoomGame, EngineLauncher], None]


class Arena:
    """The engine renders and counts nothing as it ends a map, so the env applies the limits."""

    def __init__(
        self, config: Path, names: Sequence[str], bots: int, timeout: Any, network: Any
    ) -> None:
        self._config, self._names, self._bots = config, names, bots
        doom = load_scenario(config)
        if flag := _NETWORK_FLAG.search(doom.get_game_args()):
            raise ValueError(
                f"A DoomMatch connects its engines itself. Remove {flag[0]} from the game_args "
                f"of {config}."
            )
        limits = {name.lower(): float(n) for name, n in _LIMIT.findall(doom.get_game_args())}
        self.frag_limit = limits.get("fraglimit") or math.inf
        self.tics: float
        if timeout is None:
            own = doom.get_episode_timeout(), round(limits.get("timelimit", 0) * _TICS_IN_MINUTE)
            self.tics = min(filter(None, own), default=_DEFAULT_TICS)
        else:
            self.tics = whole_number("episode_timeout", timeout, 0) or math.inf
        self._wads: Wads | None = None
        self._network_name = network
        self._free_networks: list[Network] = [open_network(network)]
        self._matches: dict[Lockstep, Network] = {}

    def new_game(self, doom: vizdoom.DoomGame, configure: Configure) -> Game:
        """One that is not started."""
        doom.set_game_args(_LIMIT.sub("", doom.get_game_args()))
        if bundled_name(self._config) in DUELS and len(self._names) + self._bots > 2:
            # The engine crashes if it seeks the farthest start while someone stands on each.
            doom.add_game_args("+sv_spawnfarthest 0")
        game = Game(doom, self._config, configure, self._bots, None, self._wads)
        self._wads = game.launcher.wads
        return game

    def begin(self, start: Start, buttons: list[vizdoom.Button], configure: Configure) -> Lockstep:
        """Start engines for a match, beside any that run. Only new ones are known to repeat."""
        try:
            network = self._free_networks.pop()
        except IndexError:
            network = open_network(self._network_name)
        try:
            self._matches[match := self._begin_in(network, start, buttons, configure)] = network
        except BaseException:
            self._free_networks.append(network)
            raise
        return match

    def end(self, match: Lockstep) -> None:
        match.close()
        self._free_networks.append(self._matches.pop(match))

    def close(self) -> None:
        for match in [*self._matches]:
            self.end(match)
        while self._free_networks:
            self._free_networks.pop().close()

    def _begin_in(
        self, network: Network, start: Start, buttons: list[vizdoom.Button], configure: Configure
    ) -> Lockstep:
        # The script of `multi` arms only each player's first life.
        needs_first_lives = bundled_name(self._config) == "multi" and len(self._names) == 2
        while True:
            games = [self.new_game(self._load(buttons), configure) for _ in self._names]
            try:
                match = Lockstep(games, self._names, start, self._bots, network)
            except MissedNapError:
                continue
            if not (needs_first_lives and match.began_with_death):
                return match
            match.close()
            start = start._replace(seed=next_game_seed(np.random.default_rng(start.seed)))

    def _load(self, buttons: list[vizdoom.Button]) -> vizdoom.DoomGame:
        doom = load_scenario(self._config)
        doom.set_available_buttons(buttons)
        return doom
