"""A second engine that plays along, only to be looked at."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import vizdoom

from vecenv._core.imports import load_cv2
from vecenv.doom._frames import configure_screen, screen_size
from vecenv.doom._game import Game, Start
from vecenv.doom._launch import EngineLauncher
from vecenv.doom._scenarios import load_scenario

_SIGNS_OF_LIFE = [
    vizdoom.GameVariable.__members__[name] for name in ("POSITION_X", "POSITION_Y", "HEALTH")
]


class RenderEngine:
    """A game's course does not depend on its screen, so the same start and buttons repeat it."""

    def __init__(
        self, original: Game, config: Path | None, bots: int | None, resolution: Any
    ) -> None:
        self.resolution, self._original = resolution, original
        self._picture: np.ndarray | None = None
        """None while no engine follows the original's episode."""
        self._tics: list[np.ndarray | None] | None = None
        """The pictures since the last `render_tics`. None while they are not kept."""
        self._game = None
        if config:  # A DoomGame that was given to us cannot be copied.
            wads = original.launcher.wads
            self._game = Game(load_scenario(config), config, self._configure, bots, None, wads)
            self._game.launch(original.level)

    def render(self, own_screen: np.ndarray) -> np.ndarray:
        if self._picture is None:
            return load_cv2().resize(own_screen, screen_size(self.resolution))
        return self._picture.copy()

    def render_tics(self, own_screen: np.ndarray, go_on: bool) -> list[np.ndarray]:
        pictures, self._tics = self._tics or [self._picture], [] if go_on else None
        return [self.render(own_screen) if each is None else each for each in pictures]

    def begin_episode(self, start: Start) -> None:
        if self._game:
            self._game.begin_episode(start)
            self._look(self._game.doom)

    def hold(self, buttons: list[float], tics: int) -> None:
        if self._game and self._picture is not None:
            if self._tics is None:
                self._game.hold(buttons, tics)
            else:
                self._tics += self._pictures_while_holding(self._game, buttons, tics)
            self._look(self._game.doom)
        elif self._tics is not None:
            self._tics += [None] * tics

    def close(self) -> None:
        if self._game:
            self._game.close()

    def _configure(self, game: vizdoom.DoomGame, launcher: EngineLauncher) -> None:
        game.set_available_buttons(self._original.doom.get_available_buttons())
        configure_screen(game, self.resolution, color=True, palette=None, buffers=())

    def _pictures_while_holding(
        self, game: Game, buttons: list[float], tics: int
    ) -> Iterator[np.ndarray]:
        for _ in range(tics):
            game.hold(buttons, 1)
            if not (state := game.doom.get_state()):
                return
            yield state.screen_buffer

    def _look(self, ours: vizdoom.DoomGame) -> None:
        theirs = self._original.doom
        if any(ours.get_game_variable(v) != theirs.get_game_variable(v) for v in _SIGNS_OF_LIFE):
            self._picture = None
            warnings.warn(
                "The game has been changed behind DoomEnv's back, so render_resolution cannot "
                "follow it. For the rest of this episode, render() enlarges the agent's screen.",
                stacklevel=2,
            )
        elif state := ours.get_state():
            self._picture = state.screen_buffer
