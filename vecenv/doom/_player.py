"""One player's side of a game: what it sees, presses and earns."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import vizdoom

from vecenv.doom._actions import make_controls, replace_buttons
from vecenv.doom._frames import FrameOptions
from vecenv.doom._observer import Observer
from vecenv.doom._rewards import Rewards
from vecenv.doom._scenarios import has_status_bar
from vecenv.doom._variables import COUNTS, Variables, as_list, by_name

_KILLS = {"kills": vizdoom.GameVariable.KILLCOUNT}
_MATCH_FIGURES = {
    "frags": vizdoom.GameVariable.FRAGCOUNT,
    "deaths": vizdoom.GameVariable.DEATHCOUNT,
}


class PlayerOptions(NamedTuple):
    """The options of a DoomEnv or a DoomMatch that concern one player."""

    frames: FrameOptions
    resolution: Any
    buffers: Any
    buttons: Any
    actions: Any
    variables: Any
    scenario_variables: bool
    log_variables: Any
    frame_skip: int

    @staticmethod
    def of(options: Mapping[str, Any]) -> "PlayerOptions":
        """Each field, and each of `FrameOptions`, is the option of the same name."""
        frames = FrameOptions(**{name: options[name] for name in FrameOptions.__annotations__})
        lists = {name: as_list(options[name]) for name in ("buffers", "variables", "log_variables")}
        if options["buttons"] is not None:
            lists["buttons"] = as_list(options["buttons"])
        values = {**options, **lists, "frames": frames}
        return PlayerOptions(*(values[name] for name in PlayerOptions._fields))


class DoomPlayer:
    """`opponents` counts bots and other players. It is None unless this is a deathmatch."""

    def __init__(
        self,
        game: vizdoom.DoomGame,
        options: PlayerOptions,
        opponents: int | None,
        config: Path | None,
    ) -> None:
        own_buttons = game.get_available_buttons()
        if options.buttons is not None:
            replace_buttons(game, options.buttons)
        controls = make_controls(options.actions, game, own_buttons)
        self.action_space, self.buttons = controls.space, controls.buttons
        self.rewards = Rewards(game, has_opponents=bool(opponents))
        if not isinstance(options.scenario_variables, bool | np.bool_):
            raise ValueError(
                f"scenario_variables is True or False, not {options.scenario_variables!r}. "
                "Names go in variables."
            )
        chosen = by_name(options.variables, "variables")
        with_scenarios = by_name(game.get_available_game_variables(), "variables") | chosen
        self.variables = Variables(with_scenarios if options.scenario_variables else chosen)
        self._old_variables = Variables(with_scenarios, keep_early_frags=True)
        self._counts = Variables(COUNTS)
        self._logged = Variables(
            _KILLS
            | (_MATCH_FIGURES if opponents is not None else {})
            | by_name(options.log_variables, "log_variables")
        )
        self.observer = Observer(
            options.buffers,
            options.resolution,
            options.frames,
            self.variables,
            options.frame_skip,
            options.frames.dense_horizon and has_status_bar(config),
        )
        self.state: Any = None
        """The latest one that the engine rendered."""
        self._steps_in_agent_step: int | None = None
        """None unless a vector env has said that an agent step begins."""

    def begin_episode(self, game: vizdoom.DoomGame) -> Any:
        """The first observation."""
        state = game.get_state()
        if state is None:
            raise RuntimeError(
                "The Doom episode ended before its first frame. Lower episode_start_time."
            )
        self.state, self._steps_in_agent_step = state, None
        for part in (self.variables, self._old_variables, self._counts, self._logged, self.rewards):
            part.begin_episode(game)
        self.observer.forget()
        return self.observer.observe(state)

    def end_episode(self) -> None:
        """Stop reading an engine that is about to be closed."""
        self.state = None
        self.rewards.end_episode()

    def observe(self, state: Any) -> Any:
        """`state` is None once the engine has ended the episode, and the last frame stands in."""
        if state is not None:
            self.state = state
        if (earlier_steps := self._steps_in_agent_step) is not None:
            self._steps_in_agent_step = earlier_steps + 1
        return self.observer.observe(self.state, bool(earlier_steps), state is None)

    def begin_agent_step(self, max_pool: bool) -> None:
        """The steps from here to the next call are one to the agent, and stack one frame."""
        self.observer.close_step(max_pool)
        self._steps_in_agent_step = 0

    @contextlib.contextmanager
    def as_in_old_checkpoints(self) -> Iterator[None]:
        """They have the scenario's variables first, and count the frags before the first frame."""
        if self._old_variables.names.keys() == self.variables.names.keys():
            self.observer.variables = self._old_variables
        try:
            yield
        finally:
            self.observer.variables = self.variables

    def describe_columns(self) -> tuple[list[str], str]:
        """The names of the numbers in "gamevariables", and how to get the same in every env."""
        return self.observer.columns, (
            "Each scenario puts its own game variables first in 'gamevariables'. Give every env "
            "scenario_variables=False and the same list of variables."
        )

    def view(self) -> np.ndarray:
        """The whole screen as RGB."""
        if self.state is None:
            raise gymnasium.error.ResetNeeded("Call reset() before render().")
        return self.observer.screen.to_rgb(self.state.screen_buffer)

    def game_variables(self) -> dict[str, float]:
        if self.state is None:
            raise gymnasium.error.ResetNeeded("Call reset() before get_game_variables().")
        return self.variables.read()

    def read_variables(self, names: tuple[str, ...]) -> list[float]:
        """Any of the game's, whether or not the options have named them."""
        return [self._counts.value_of(*named) for named in _variables_named(names)]

    def figures(self) -> dict[str, float]:
        """The episode so far, for the logs."""
        started = self.state is not None
        figures = self._logged.read() if started else dict.fromkeys(self._logged.names, 0.0)
        kills = figures.pop("kills")
        return {"kills": kills, "scenario_return": self.rewards.scenario_return, **figures}


@functools.cache
def _variables_named(names: tuple[str, ...]) -> list[tuple[str, vizdoom.GameVariable]]:
    return [item for name in names for item in by_name([name], "game_variables").items()]
