"""Atari as people train on it: gray, pooled and stacked frames of 84x84."""

import difflib
import math
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from vecenv._core.checks import check_fraction, did_you_mean, whole_number
from vecenv._core.frames import AreaResize, kernel, resizer
from vecenv._core.imports import require

if TYPE_CHECKING:
    import ale_py
else:
    ale_py = require("ale_py", "atari")

__all__ = ["AtariEnv"]

_FRAMES_PER_SECOND = 60
_NO_OPTIONS = ("self", "__class__", "unknown")
_IN_GYMNASIUM = {
    "frameskip": "frame_skip",
    "obs_type": "grayscale_obs",
    "max_episode_steps": "max_num_frames_per_episode",
}
_FLAGS = (
    "terminal_on_life_loss",
    "grayscale_obs",
    "grayscale_newaxis",
    "scale_obs",
    "full_action_space",
    "continuous",
)


class AtariEnv(ale_py.env.AtariEnv):
    """One Atari game, with the standard preprocessing built in.

    Its results are those of Gymnasium's wrappers, bit for bit:
    `FrameStackObservation(AtariPreprocessing(gymnasium.make("ALE/GAME-v5", frameskip=1)), 4)`.

    Args:
        game: A name such as "Breakout", "SpaceInvaders" or "space_invaders".
        frame_stack: How many steps' frames an observation holds, oldest first.
        noop_max: Each game begins with from 1 to this many frames of no action. 0 turns that off.
        frame_skip: The frames that a step lasts. The last two are max-pooled.
        screen_size: The side of a frame, or its (width, height).
        terminal_on_life_loss: Whether losing a life ends the episode. A reset begins a new game.
        grayscale_obs: False gives RGB, with the channels last.
        grayscale_newaxis: Whether gray frames have a last axis of size 1.
        scale_obs: float32 from 0 to 1 in place of uint8.
        mode: The game's variation.
        difficulty: The position of the console's difficulty switches.
        repeat_action_probability: The chance that a frame repeats the action before it.
        full_action_space: All 18 actions, and not only those that the game uses.
        continuous: Actions are the joystick's radius and angle, and the button. Needs `noop_max=0`.
        continuous_action_threshold: How far those must go to count.
        max_num_frames_per_episode: After so many frames a game is truncated.
        **unknown: Any other keyword is refused, with the name of the closest option.
        render_mode: "rgb_array" renders the whole screen in colour. "human" opens a window.

    Raises:
        TypeError: There is no such option.
        ValueError: There is no such game, or an option is out of range.

    >>> env = AtariEnv("Pong")
    >>> observation, info = env.reset(seed=0)
    >>> observation.shape
    (4, 84, 84)
    """

    def __init__(
        self,
        game: str,
        *,
        frame_stack: int = 4,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int | tuple[int, int] = 84,
        terminal_on_life_loss: bool = False,
        grayscale_obs: bool = True,
        grayscale_newaxis: bool = False,
        scale_obs: bool = False,
        mode: int | None = None,
        difficulty: int | None = None,
        repeat_action_probability: float = 0.25,
        full_action_space: bool = False,
        continuous: bool = False,
        continuous_action_threshold: float = 0.5,
        max_num_frames_per_episode: int | None = 108_000,
        render_mode: str | None = "rgb_array",
        **unknown: Any,
    ) -> None:
        options = {name: x for name, x in locals().items() if name not in _NO_OPTIONS}
        _check_options(options, unknown)
        depth = whole_number("frame_stack", frame_stack, 1)
        self.noop_max = whole_number("noop_max", noop_max, 0)
        self.frame_skip = whole_number("frame_skip", frame_skip, 1)
        self.screen_size = width, height = _checked_size(screen_size)
        self.terminal_on_life_loss, self.scale_obs = terminal_on_life_loss, scale_obs
        self.grayscale_obs = grayscale_obs
        rom = find_game(game)
        super().__init__(
            rom,
            mode,
            difficulty,
            "ram",  # The cheapest, as nobody sees it.
            1,
            repeat_action_probability,
            full_action_space,
            continuous,
            continuous_action_threshold,
            max_num_frames_per_episode,
            render_mode,  # type: ignore[arg-type]
        )
        if noop_max and (continuous or self.get_action_meanings()[0] != "NOOP"):
            raise ValueError(
                f"These actions of {game} have no no-op to begin with. Pass noop_max=0."
            )
        EzPickle.__init__(self, **options)
        self.spec = EnvSpec(f"atari/{_title(rom)}", "vecenv.atari:AtariEnv", kwargs=options)
        self.metadata = {**self.metadata, "render_fps": _FRAMES_PER_SECOND / frame_skip}

        colors = () if grayscale_obs else (3,)
        screen = (*self.ale.getScreenDims(), *colors)
        self._grays = np.full(256, -1, np.int16)
        """The palette, as far as the emulator has shown it. The kernel looks it up far sooner."""
        self._resizing = AreaResize(screen, (height, width))
        self._pooled, self._older = np.zeros(screen, np.uint8), np.zeros(screen, np.uint8)
        shape = (depth, height, width, *(colors or (1,) * grayscale_newaxis))
        self._stack = np.zeros(shape, np.uint8)
        high, dtype = (1, np.float32) if scale_obs else (255, np.uint8)
        self.observation_space = gymnasium.spaces.Box(0, high, shape, dtype)
        self._lives, self._score = 0, 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        """Begin a new game, play its no-ops, and return the observation and the info.

        `seed` and `options` are as for any Gymnasium env. A seed reloads the ROM, which is slow.
        """
        _, info = super().reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, self.noop_max + 1) if self.noop_max else 0):
            self.ale.act(self._action_set[0], 1.0)
            if self.ale.game_over():
                _, info = super().reset(seed=seed, options=options)
        info.update(self._get_info())
        self._lives, self._score = self.ale.lives(), 0.0
        self._read_screen(self._pooled)
        self._older.fill(0)
        resizer(self._resizing)(self._pooled, self._stack[-1])
        self._stack[:-1] = self._stack[-1]
        return self._observation(), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Any]:
        """Hold an action for `frame_skip` frames, or until the episode ends."""
        ale, reward, terminated, truncated = self.ale, 0.0, False, False
        pressed = None if self.continuous else self._action_set[action]
        for frames_left in range(self.frame_skip - 1, -1, -1):
            reward += super().step(action)[1] if pressed is None else ale.act(pressed, 1.0)
            if ale.game_over():
                terminated, truncated = ale.game_over(with_truncation=False), ale.game_truncated()
            if self.terminal_on_life_loss:
                lives, self._lives = self._lives, ale.lives()
                terminated = terminated or self._lives < lives
            if terminated or truncated:  # Gymnasium shows the screens that it has read by then.
                break
            if frames_left < 2:
                self._read_screen(self._older if frames_left else self._pooled)
        self._score += reward
        self._stack[:-1] = self._stack[1:]
        resizer(self._resizing)(self._older, self._stack[-1], self._pooled)
        return self._observation(), reward, terminated, truncated, self._get_info()

    def render(self) -> np.ndarray | None:
        """The whole screen in colour."""
        return super().render() if self.render_mode else None

    def _read_screen(self, screen: np.ndarray) -> None:
        if not self.grayscale_obs:
            self.ale.getScreenRGB(screen)
            return
        numbers, fast = self.ale.getScreen(), kernel()
        if not (fast and fast.look_up(self._grays, numbers, screen, screen.shape[1])):
            self.ale.getScreenGrayscale(screen)
            if fast:
                self._grays[numbers] = screen

    def _observation(self) -> np.ndarray:
        return (
            np.divide(self._stack, 255, dtype=np.float32) if self.scale_obs else self._stack.copy()
        )

    def _cover_frames(self, frames: int, outermost_space: Any) -> None:
        """A vector env is about to repeat each action so often."""
        if self.frame_skip > 1:
            raise ValueError(
                f"An AtariEnv skips {self.frame_skip} frames by itself, and frame_skip={frames} "
                "would multiply that. Leave it out, or give it to the env: "
                f"env_kwargs={{'frame_skip': {frames}}} in Python, and --kwarg frame_skip={frames} "
                "in a command."
            )

    def _episode_extras(self) -> dict[str, float]:
        """Wrappers may clip the rewards, and an episode may end while its game goes on."""
        return {"game_score": self._score if self.ale.game_over() else math.nan}


def find_game(name: str) -> str:
    """The emulator's name for a game, however its words are joined and capitalised."""
    roms = {
        spec.kwargs["game"].replace("_", ""): spec.kwargs["game"]
        for spec in gymnasium.registry.values()
        if spec.namespace == "ALE" and spec.entry_point == "ale_py.env:AtariEnv"
    }
    plain = "".join(filter(str.isalnum, str(name).removeprefix("ALE/").removesuffix("-v5"))).lower()
    if plain not in roms:
        close = [
            _title(roms[each])
            for each in difflib.get_close_matches(plain.partition("noframeskip")[0], roms, 1)
        ]
        hint = f"Did you mean {close[0]}?" if close else "Names are such as Pong or SpaceInvaders."
        raise ValueError(f"There is no Atari game {name!r}. {hint}")
    return str(roms[plain])


def _check_options(options: dict[str, Any], unknown: dict[str, Any]) -> None:
    for name in unknown:
        hint = did_you_mean(_IN_GYMNASIUM.get(name, name), options)
        hint = hint or f"It has {', '.join(options)}."
        raise TypeError(f"AtariEnv has no option {name!r}. {hint}")
    for name in _FLAGS:
        if options[name] not in (True, False):
            raise ValueError(f"{name} is True or False, not {options[name]!r}.")
    check_fraction("repeat_action_probability", options["repeat_action_probability"])
    if (frames := options["max_num_frames_per_episode"]) is not None:
        whole_number("max_num_frames_per_episode", frames, 0)


def _title(rom: str) -> str:
    return rom.title().replace("_", "")


def _checked_size(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"screen_size is one side or (width, height), not {size!r}.")
    return whole_number("screen_size", sides[0], 1), whole_number("screen_size", sides[1], 1)
