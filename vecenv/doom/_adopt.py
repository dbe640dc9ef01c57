"""Doom games that were not made as a DoomEnv."""

from typing import Any

import gymnasium

from vecenv.doom._actions import can_combine
from vecenv.doom._env import DoomEnv
from vecenv.doom._launch import Launcher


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
    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._game = env.get_wrapper_attr("game")
        self._launcher = Launcher(self._game)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if not self._launcher.engine_died():
            with self._launcher.changing_episode():
                return self.env.reset(seed=seed, options=options)
        self._game.close()
        with self._launcher.starting():
            return self.env.reset(seed=seed, options=options)

    def get_game_variables(self) -> dict[str, float]:
        if not self._game.is_running():
            raise gymnasium.error.ResetNeeded("Call reset() before get_game_variables().")
        variables = self._game.get_available_game_variables()
        return {variable.name: self._game.get_game_variable(variable) for variable in variables}
