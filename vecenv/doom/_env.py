"""DoomEnv: episodes, rewards and the engine's life."""

import contextlib
import copy
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import vizdoom
from gymnasium import spaces
from gymnasium.utils import seeding

from vecenv.doom._actions import make_controls
from vecenv.doom._frames import FrameOptions, Frames
from vecenv.doom._launch import ENGINE_ERRORS, Launcher
from vecenv.doom._names import hint
from vecenv.doom._scenarios import find_scenario, load_scenario
from vecenv.doom._screen import configure_screen, to_rgb
from vecenv.doom._variables import Shaping, Variables, finite

_BUFFERS = ("depth", "labels", "automap", "gamevariables")
_Step = tuple[Any, float, bool, bool, dict[str, Any]]


class _Ending(NamedTuple):
    """What callers see of the last episode while the engine is already in the next."""

    variables: dict[str, float]
    extras: dict[str, float]


class DoomEnv(gymnasium.Env[Any, Any]):
    """One single-player game of ViZDoom. docs/doom.md has the details.

    Args:
        scenario: A bundled name such as "basic", a .cfg path, or a `DoomGame` to take over.
        size: The observation's (height, width). None keeps the cropped screen's.
        resolution: The screen that the engine draws, such as "320x240". Default: 160x120.
        crop: Margins (top, bottom, left, right) to remove before resizing.
        color: RGB in place of gray.
        channels_first: (channels, height, width) in place of (height, width, channels).
        frame_stack: How many steps' frames to join along the channels, oldest first.
        normalize: float32 from 0 to 1 in place of uint8.
        buffers: Any of "depth", "labels", "automap" and "gamevariables". The observation
            becomes a dict of these and "screen".
        actions: "combinations", "single", "multibinary" or a list of button lists.
        reward_scale: Multiplies the scenario's reward.
        shaping: Reward to add for each unit that a game variable rises, by name.
        variables: Game variables to add to the scenario's.
        render_mode: "rgb_array" or None.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": vizdoom.DEFAULT_TICRATE}  # noqa: RUF012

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
        actions: str | Sequence[Sequence[Any]] = "combinations",
        reward_scale: float = 1.0,
        shaping: Mapping[Any, float] | None = None,
        variables: Iterable[str | vizdoom.GameVariable] = (),
        render_mode: str | None = "rgb_array",
    ) -> None:
        if render_mode not in ("rgb_array", None):
            raise ValueError(
                f"render_mode is 'rgb_array' or None, not {render_mode!r}. For a window, use "
                "VecEnv.show() or gymnasium.wrappers.HumanRendering."
            )
        self.render_mode = render_mode
        self._config = None
        if not isinstance(scenario, vizdoom.DoomGame):
            self._config = find_scenario(scenario)
            scenario = load_scenario(self._config)
        game = self._game = scenario

        controls = make_controls(actions, game.get_available_buttons())
        self.action_space = controls.space
        self._buttons = controls.buttons
        self._reward_scale = finite(reward_scale, "reward_scale")
        self._shaping = None if shaping is None else Shaping(shaping)
        self._variables = Variables(game, _as_list(variables))
        options = FrameOptions(size, crop, color, channels_first, frame_stack, normalize)
        self._set_up_observations(_as_list(buffers), resolution, options)

        # The engine's own timeout hides the last frame, so the tics are counted here.
        self._timeout = game.get_episode_timeout()
        self._tics_left: float = 0
        self._state: Any = None
        self._scenario_return = 0.0
        self._prepared_seed: int | None = None
        self._ending: _Ending | None = None
        self._launcher = Launcher(game)
        if game.is_running():
            game.set_episode_timeout(0)
        else:
            self._start_engine()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        game_seed = _draw_game_seed(self.np_random)
        prepared, self._prepared_seed = self._prepared_seed, None
        self._tics_left = 0
        if self._launcher.engine_died():
            self._replace_engine()
            prepared = None
        if prepared != game_seed:
            try:
                self._new_episode(game_seed)
            except ENGINE_ERRORS:
                self._replace_engine()
                self._new_episode(game_seed)
        state = self._game.get_state()
        if state is None:
            raise RuntimeError(
                "The Doom episode ended before its first frame. Lower episode_start_time."
            )
        self._state, self._ending = state, None
        self._tics_left = self._timeout or math.inf
        self._scenario_return = 0.0
        self._variables.begin_episode(self._game)
        if self._shaping:
            self._shaping.begin_episode(self._game)
        for frames in (self._screen, *self._other_frames.values()):
            frames.forget()
        return self._observe(), {}

    def step(self, action: Any) -> _Step:
        return self._step_repeated(action, 1)

    def render(self) -> Any:
        """The whole screen as RGB, before cropping and resizing."""
        if self.render_mode is None:
            return None
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset() before render().")
        return to_rgb(self._state.screen_buffer, self._screen_format)

    def close(self) -> None:
        self._tics_left = 0
        self._game.close()

    def get_game_variables(self) -> dict[str, float]:
        """The scenario's game variables and those added with `variables=`, by name."""
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset() before get_game_variables().")
        return dict(self._ending.variables) if self._ending else self._variables.read()

    def _step_repeated(self, action: Any, repeats: int) -> _Step:
        """Hold an action for `repeats` tics, of which the engine draws only the last."""
        if not self._tics_left:
            raise gymnasium.error.ResetNeeded("No Doom episode is running. Call reset() first.")
        if repeats > self._tics_left:
            repeats = int(self._tics_left)
        reward = self._game.make_action(self._buttons(action), repeats)
        state = self._game.get_state()
        if state is None:
            self._tics_left = 0
        else:
            self._tics_left -= repeats
            self._state = state
        self._scenario_return += reward
        reward *= self._reward_scale
        if self._shaping:
            reward += self._shaping.reward()
        terminated = state is None
        return self._observe(), reward, terminated, not (terminated or self._tics_left), {}

    def _episode_extras(self) -> dict[str, float]:
        """Figures of the episode that just ended, for the logs."""
        if self._ending:
            return dict(self._ending.extras)
        kills = self._game.get_game_variable(vizdoom.GameVariable.KILLCOUNT)
        return {"kills": kills, "scenario_return": self._scenario_return}

    def _prepare_reset(self, seed: int | None) -> None:
        """Do the engine's part of a coming `reset(seed=seed)`, with no effect that callers see."""
        # Whoever gave us a game could see an early reset in it, or change it after one.
        if self._tics_left or self._state is None or self._config is None:
            return
        generator = copy.deepcopy(self.np_random) if seed is None else seeding.np_random(seed)[0]
        game_seed = _draw_game_seed(generator)
        if game_seed == self._prepared_seed:
            return
        self._prepared_seed = None
        with contextlib.suppress(*ENGINE_ERRORS):  # The reset itself replaces a dead engine.
            self._ending = _Ending(self.get_game_variables(), self._episode_extras())
            self._new_episode(game_seed)
            self._prepared_seed = game_seed

    def _set_up_observations(
        self, buffers: list[str], resolution: Any, options: FrameOptions
    ) -> None:
        for name in buffers:
            if name not in _BUFFERS:
                raise ValueError(f"buffers has the unknown name {name!r}. {hint(name, _BUFFERS)}")
        images = [name for name in buffers if name != "gamevariables"]
        self._screen_settings = (resolution, options.color, images)
        configure_screen(self._game, *self._screen_settings)
        self._screen_format = self._game.get_screen_format().name
        size = (self._game.get_screen_height(), self._game.get_screen_width())
        self._screen = Frames("screen", size, self._screen_format, options)
        self._other_frames = {n: Frames(n, size, self._screen_format, options) for n in images}
        parts: dict[str, Any] = {name: frames.space for name, frames in self._other_frames.items()}
        if "gamevariables" in buffers:
            if not self._variables.names:
                raise ValueError(
                    "buffers asks for 'gamevariables', and this scenario lists none. "
                    "Add some, as in variables=['HEALTH']."
                )
            limit = float(np.finfo(np.float32).max) / 2
            shape = (len(self._variables.names),)
            parts["gamevariables"] = spaces.Box(-limit, limit, shape, np.float32)
        self._buffers = tuple(parts)
        self.observation_space = (
            spaces.Dict({"screen": self._screen.space, **parts}) if parts else self._screen.space
        )

    def _observe(self) -> Any:
        screen = self._screen.observe(self._state.screen_buffer)
        if not self._buffers:
            return screen
        observation = {"screen": screen}
        for name, frames in self._other_frames.items():
            observation[name] = frames.observe(getattr(self._state, f"{name}_buffer"))
        if "gamevariables" in self._buffers:
            values = list(self._variables.read().values())
            observation["gamevariables"] = np.array(values, np.float32)
        return observation

    def _start_engine(self) -> None:
        self._game.set_episode_timeout(0)
        self._game.set_mode(vizdoom.Mode.PLAYER)
        with self._launcher.starting():
            self._game.init()

    def _replace_engine(self) -> None:
        self._game.close()
        if self._config:  # The old object may be beyond repair.
            self._game = load_scenario(self._config)
            configure_screen(self._game, *self._screen_settings)
            self._launcher = Launcher(self._game)
        self._start_engine()

    def _new_episode(self, game_seed: int) -> None:
        self._game.set_seed(game_seed)
        with self._launcher.changing_episode():
            self._game.new_episode()


def _draw_game_seed(generator: np.random.Generator) -> int:
    return int(generator.integers(2**32))


def _as_list(names: Any) -> list[Any]:
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
