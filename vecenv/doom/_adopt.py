"""Doom games that were not made as a DoomEnv."""

from typing import Any

import gymnasium

from vecenv.doom._actions import can_combine
from vecenv.doom._env import DoomEnv
from vecenv.doom._launch import EngineLauncher
from vecenv.doom._observer import lengthen_audio


def adopt(made: Any) -> gymnasium.Env[Any, Any]:
    """Make one of ViZDoom's own Gymnasium envs leave no files behind, or wrap a raw game.

    The game may have been started, and gets an action space that reaches all of its buttons.
    """
    if not hasattr(made, "unwrapped"):
        combinable = can_combine(made.get_available_buttons())
        return DoomEnv(made, actions="combinations" if combinable else "multibinary")
    is_loose = hasattr(made.unwrapped, "game") and not made.has_wrapper_attr("_launcher")
    return _Confined(made) if is_loose else made


class _Confined(gymnasium.Wrapper[Any, Any, Any, Any]):
    _never_pooled = ("audio",)

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._game = env.get_wrapper_attr("game")
        self._launcher = EngineLauncher(self._game)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if not self._launcher.engine_died():
            with self._launcher.changing_episode():
                return self.env.reset(seed=seed, options=options)
        self._launcher.close()
        self._launcher.settle_map()
        with self._launcher.starting():
            return self.env.reset(seed=seed, options=options)

    def _cover_frames(self, frames: int, outermost_space: Any) -> None:
        """The engine's buffers hold the latest tics, so longer ones tell of the skipped frames."""
        game = self._game
        has_audio = game.is_audio_buffer_enabled()
        if not (has_audio or game.is_notifications_buffer_enabled()):
            return
        game.close()  # If a factory has started it. The next reset starts it again.
        game.set_notifications_buffer_size(game.get_notifications_buffer_size() * frames)
        if has_audio and lengthen_audio(self.unwrapped.observation_space, outermost_space, frames):
            game.set_audio_buffer_size(game.get_audio_buffer_size() * frames)

    def _observation_columns(self) -> tuple[list[str], str]:
        names = [variable.name for variable in self._game.get_available_game_variables()]
        return names, (
            "Each scenario has its own game variables in 'gamevariables'. Give every env the same "
            "list of available_game_variables."
        )

    def get_game_variables(self) -> dict[str, float]:
        if not self._game.is_running():
            raise gymnasium.error.ResetNeeded("Call reset() before get_game_variables().")
        variables = self._game.get_available_game_variables()
        return {variable.name: self._game.get_game_variable(variable) for variable in variables}
