"""DoomEnv: its options, and the course of an episode."""

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import vizdoom

from vecenv._core.checks import whole_number
from vecenv.doom._actions import DEFAULT_ACTIONS
from vecenv.doom._frames import check_rendering, screen_size
from vecenv.doom._game import Demos, Game, Start, coming_game_seed, next_game_seed
from vecenv.doom._launch import ENGINE_ERRORS
from vecenv.doom._player import DoomPlayer, PlayerOptions
from vecenv.doom._render_engine import RenderEngine
from vecenv.doom._rewards import RewardSettings
from vecenv.doom._scenarios import bots_for, find_scenario, load_scenario, warn_of_missing_cue
from vecenv.doom._spare import Spare

_Step = tuple[Any, float, bool, bool, dict[str, Any]]
_STEPS_FOR_WRAPPERS = 4


class _Ending(NamedTuple):
    """What callers see of the last episode while the engine is already in the next."""

    variables: dict[str, float]
    extras: dict[str, float]


class DoomEnv(RewardSettings, gymnasium.Env[Any, Any]):
    """One game of ViZDoom. docs/doom.md has the details.

    Args:
        scenario: A bundled name such as "basic", a .cfg path, or a `DoomGame` to take over.
        size: The observation's (height, width). None keeps the cropped screen's.
        resolution: The screen that the engine renders, such as "320x240". Default: 160x120.
        crop: Margins (top, bottom, left, right) to remove before resizing.
        color: RGB in place of gray.
        channels_first: (channels, height, width) in place of (height, width, channels).
        frame_stack: How many steps' frames to join along the channels, oldest first.
        normalize: float32 from 0 to 1 in place of uint8.
        buffers: Any of "depth", "labels", "classes", "automap", "gamevariables", "audio" and
            "notifications". The observation becomes a dict of these and "screen".
        actions: "combinations", "single", "multibinary", "groups", "aim", a list of entries, or
            a dict of groups of entries. By default a game with many buttons gets "groups".
        reward_scale: Multiplies the scenario's reward.
        shaping: Reward to add for each unit that a game variable changes, by name: a weight, or
            one for gains and one for losses.
        variables: Game variables to add to the scenario's.
        render_mode: "rgb_array" or None.
        skill: From 1, the easiest, to 5. Also an option of `reset`, for that episode.
        map: A name such as "MAP02". Also an option of `reset`.
        frame_skip: The tics that a step lasts.
        bots: How many bots to fight in a deathmatch. "cig" has 7 unless told otherwise.
        log_variables: Game variables whose last values join each episode's extras.
        demo_dir: A folder for one .lmp file of each episode.
        resize: "area", or "fast" for cheaper frames with slightly other pixels.
        render_resolution: Have `render` show the game in colour on a screen such as "640x480".
        scenario_variables: False leaves out the scenario's own game variables, so that unlike
            scenarios have the same `variables` in the same order.
        buttons: The buttons that actions are made of, so that unlike scenarios have the same
            actions. One that the scenario lacks does nothing, unless `actions` names it.
        dense_horizon: Spend most of the observation's rows near the horizon, where far things are.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": vizdoom.DEFAULT_TICRATE}  # noqa: RUF012
    _never_pooled = ("audio", "classes")
    _refuses_reseeding = True
    _restore_point_every_episode = True  # A replay of earlier ones would record their demos again.
    _not_state = (  # Fixed options, and whatever `reset` makes anew.
        *(
            "game",
            "_game",
            "_render_engine",
            "_new_render_engine",
            "_demos",
            "_is_shared",
            "_prepared",
        ),
        *("_player", "_ending", "_tics_left", "_stacks_agent_steps", "_unrendered"),
        *("_spare", "_twin"),
    )

    def __init__(
        self,
        scenario: str | os.PathLike[str] | vizdoom.DoomGame = "basic",
        *,
        size: tuple[int, int] | None = (84, 84),
        resolution: str | tuple[int, int] | vizdoom.ScreenResolution | None = None,
        crop: tuple[int, int, int, int] | None = None,
        color: bool = False,
        channels_first: bool = True,
        frame_stack: int = 1,
        normalize: bool = False,
        buffers: Iterable[str] = (),
        actions: str | Sequence[Any] | Mapping[str, Sequence[Any]] = DEFAULT_ACTIONS,
        reward_scale: float = 1.0,
        shaping: Mapping[Any, float | tuple[float, float]] | None = None,
        variables: Iterable[str | vizdoom.GameVariable] = (),
        render_mode: str | None = "rgb_array",
        skill: int | None = None,
        map: str | None = None,
        frame_skip: int = 1,
        bots: int | None = None,
        log_variables: Iterable[str | vizdoom.GameVariable] = (),
        demo_dir: str | os.PathLike[str] | None = None,
        resize: str = "area",
        render_resolution: str | tuple[int, int] | None = None,
        scenario_variables: bool = True,
        buttons: Iterable[str | vizdoom.Button] | None = None,
        dense_horizon: bool = False,
    ) -> None:
        options = PlayerOptions.of(locals())
        check_rendering(render_mode, render_resolution)
        self.render_mode, self.render_resolution = render_mode, render_resolution
        self._tics_per_step = whole_number("frame_skip", frame_skip, 1)
        if frame_skip > 1:
            self.metadata = {**self.metadata, "render_fps": vizdoom.DEFAULT_TICRATE / frame_skip}
        config = None
        if not isinstance(scenario, vizdoom.DoomGame):
            config = find_scenario(scenario)
            scenario = load_scenario(config)
        name = config.stem if config else "game"
        self._log_title = f"doom/{name}"
        self._timeout = scenario.get_episode_timeout()
        bots = bots_for(config, bots)

        self._player = player = DoomPlayer(scenario, options, bots, config)
        self.action_space = player.action_space
        self.reward_scale, self.shaping = reward_scale, shaping
        warn_of_missing_cue(config, options.buffers)
        self._demos = None if demo_dir is None else Demos(demo_dir, name)
        self._game = Game(scenario, config, player.observer.configure, bots, self._demos)
        self.observation_space = player.observer.make_space(scenario)

        self._new_render_engine = functools.partial(RenderEngine, self._game, config, bots)
        self._render_engine: RenderEngine | None = None

        self._twin: Game | None = None
        self._spare: Spare[Game] | None = None
        self._tics_left: float = 0
        self._is_shared = config is None
        """Whoever holds the game could see an early reset in it, or change it after one."""
        self._prepared: Start | None = None
        self._ending: _Ending | None = None
        self._stacks_agent_steps = True
        self._unrendered: Any = None
        """What stands for every observation while nothing is rendered."""
        self.skill, self.map = self._game.start(skill, map)

    @functools.cached_property
    def game(self) -> vizdoom.DoomGame:
        """The `DoomGame`, for reading. If its engine dies, `reset` may bring another."""
        self._is_shared = True
        return self._game.doom

    @property
    def _state(self) -> Any:
        return self._player.state

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set the attribute `name` to `value`, as in Gymnasium, where `force` is explained.

        Raises:
            ValueError: It is an option that is fixed when the env is made.
        """
        if name == "skill":
            self._game.checked_level(value, self.map)
        elif name == "map":
            self._game.checked_level(self.skill, value)
        elif name == "render_resolution" and value is not None:
            screen_size(value)
        elif name in inspect.signature(DoomEnv).parameters and not hasattr(self, name):
            raise ValueError(
                f"A DoomEnv's {name} is fixed when it is made, so pass it in env_kwargs. "
                "Only reward_scale, shaping, skill, map and render_resolution can be set later."
            )
        return super().set_wrapper_attr(name, value, force=force)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin an episode, and return its first observation and an empty info.

        Args:
            seed: Seeds the generator from which each episode's game seed comes.
            options: May have a "skill" and a "map" for this one episode.
        """
        level = self._game.level_for(options, self.skill, self.map)
        super().reset(seed=seed)
        start = Start(next_game_seed(self.np_random), level)
        prepared, self._prepared = self._prepared, None
        self._tics_left = 0
        if prepared != start or not self._game.is_alive():
            self._begin_in_engine(start)
        self._begin_in_render_engine(start)
        observation = self._player.begin_episode(self._game.doom)
        self._apply_reward_settings([self._player.rewards])
        self._rewards_changed = False
        self._ending, self._tics_left = None, self._timeout or math.inf
        return observation, {}

    def step(self, action: Any) -> _Step:
        """Hold the `action` for `frame_skip` tics, and return Gymnasium's five values.

        A timeout truncates the episode. Death, the exit and the scenario's script terminate it.

        Raises:
            ValueError: The action is not in the action space.
            gymnasium.error.ResetNeeded: No episode is running.
        """
        # A vector env's frame skip calls `_step_repeated` itself, and bypasses this method.
        return self._step_repeated(action, 1)

    def render(self) -> Any:
        """The whole screen as RGB, before cropping and resizing."""
        if self.render_mode is None:
            return None
        screen = self._player.view()
        return self._render_engine.render(screen) if self._render_engine else screen

    def close(self) -> None:
        """End the game's engine. A later `reset` starts a new one."""
        self._tics_left = 0
        self._game.close()
        if self._spare and self._twin:
            self._spare.take(None)
            self._twin.close()
        if self._render_engine:
            self._render_engine.close()

    def get_game_variables(self) -> dict[str, float]:
        """The scenario's game variables and those added with `variables=`, by name."""
        return dict(self._ending.variables) if self._ending else self._player.game_variables()

    def _read_variables(self, names: tuple[str, ...]) -> list[float]:
        """The values of any game variables.

        A wrapper calls this straight after its `step` or `reset`.
        """
        return self._player.read_variables(names)

    def _render_tics(self, go_on: bool) -> list[np.ndarray]:
        """A picture for each tic since the last call, if that said to `go_on`."""
        screen = self._player.view()
        return self._render_engine.render_tics(screen, go_on) if self._render_engine else [screen]

    def _step_repeated(self, action: Any, repeats: int) -> _Step:
        """Hold an action for `repeats` steps. The engine renders only the last tic."""
        if not self._tics_left:
            raise gymnasium.error.ResetNeeded("No Doom episode is running. Call reset() first.")
        tics = repeats * self._tics_per_step
        if tics > self._tics_left:
            tics = int(self._tics_left)
        if self._spare:
            self._spare.start()
        player, settings, game = self._player, self.__dict__, self._game.doom
        buttons, rewards = player.buttons(action), player.rewards
        if (settings["reward_scale"], settings["shaping"]) != rewards.settings:
            self._apply_reward_settings([rewards])
        if self._unrendered is not None:
            self._game.hold_unrendered(buttons, tics)
            self._tics_left -= tics
            return self._unrendered, 0.0, False, False, {}
        hold = self._game.hold if self._demos else game.make_action
        reward = rewards.pay(hold(buttons, tics))
        if self._render_engine:
            self._render_engine.hold(buttons, tics)
        state = game.get_state()
        self._tics_left = 0 if state is None else self._tics_left - tics
        observation = player.observe(state)
        if self._tics_left:
            return observation, reward, False, False, {}
        info = {"demo": str(self._demos.current)} if self._demos else {}
        terminated = state is None and not _match_ran_out_of_time(game)
        return observation, reward, terminated, not terminated, info

    def _steps_to_render(self) -> int:
        """The last ones of a replay, which fill the stacks of frames. 0 stands for all."""
        if self._demos or self.render_resolution or self._game.doom.is_automap_buffer_enabled():
            return 0  # The automap shows the walls that have been rendered.
        return self._player.observer.frame_stack + _STEPS_FOR_WRAPPERS

    @contextlib.contextmanager
    def _without_rendering(self) -> Iterator[None]:
        """Steps return an old observation and no reward, as the engine tells of neither."""
        self._unrendered = self._player.observe(None)
        try:
            yield
        finally:
            self._unrendered = None

    @property
    def _counters(self) -> list[float]:
        return [self._player.rewards.scenario_return]

    @_counters.setter
    def _counters(self, counters: list[float]) -> None:
        [self._player.rewards.scenario_return] = counters

    def _begin_agent_step(self, max_pool: bool) -> None:
        if self._stacks_agent_steps:
            self._player.begin_agent_step(max_pool)

    def _cover_frames(self, frames: int, outermost_space: Any) -> None:
        """Make sound and text span `frames` steps, since only the last one's observation will be
        kept.
        """
        if self._player.observer.cover_frames(frames, outermost_space):
            self._game.close()
            self._player.observer.size_buffers(self._game.doom)
            self._game.launch(self._game.level)

    @contextlib.contextmanager
    def _as_in_old_checkpoints(self) -> Iterator[None]:
        """Some were saved with a frame in the stack for every skipped one."""
        self._stacks_agent_steps = False
        try:
            with self._player.as_in_old_checkpoints():
                yield
        finally:
            self._stacks_agent_steps = True

    def _observation_columns(self) -> tuple[list[str], str]:
        return self._player.describe_columns()

    def _episode_extras(self) -> dict[str, float]:
        """Figures of the episode that just ended, for the logs."""
        return dict(self._ending.extras) if self._ending else self._player.figures()

    def _expect_reset(self, seed: int | None) -> None:
        """The episode that has just begun will likely be followed by `reset(seed=seed)`."""
        if self._game.gains_by_a_twin and not self._is_shared:
            if not self._spare:
                self._twin = self._game.twin()
                self._spare = Spare(self._twin.begin_in_new_engine, Game.close)
            self._spare.expected = Start(coming_game_seed(self.np_random, seed), self._game.level)

    def _prepare_reset(self, seed: int | None) -> None:
        """Do the engine's part of a coming `reset(seed=seed)`, with no effect that callers see."""
        if self._tics_left or self._state is None or self._is_shared:
            return
        start = Start(coming_game_seed(self.np_random, seed), self._game.level)
        if start == self._prepared:
            return
        self._prepared = None
        # The reset itself will try again, and report a file of bots that has gone bad.
        with contextlib.suppress(*ENGINE_ERRORS, OSError, ValueError):
            self._ending = _Ending(self.get_game_variables(), self._episode_extras())
            self._begin_in_engine(start)
            self._prepared = start

    def _begin_in_engine(self, start: Start) -> None:
        if self._spare and (twin := self._spare.take(None if self._is_shared else start)):
            return self._game.swap_engines(twin)
        earlier = self._game.doom
        try:
            self._game.begin_episode(start)
        finally:
            if vars(self).get("game") is earlier:
                self.game = self._game.doom

    def _begin_in_render_engine(self, start: Start) -> None:
        if self._render_engine and self._render_engine.resolution != self.render_resolution:
            self._render_engine.close()
            self._render_engine = None
        if self.render_resolution is not None:
            self._render_engine = self._render_engine or self._new_render_engine(
                self.render_resolution
            )
            self._render_engine.begin_episode(start)


def _match_ran_out_of_time(game: vizdoom.DoomGame) -> bool:
    died_for_good = game.is_player_dead() and not game.is_multiplayer_game()
    return game.is_episode_timeout_reached() and not died_for_good
