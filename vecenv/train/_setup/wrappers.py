"""The wrappers that the trainer puts around each env. They run in the workers, without torch."""

import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from vecenv._core.masks import MASK, MASK_METHOD, ORIGINS, flatten_mask
from vecenv._core.names import is_standard_atari

TASK_RETURN, TASK_LENGTH = "task_return", "task_length"
SCENARIO_RETURN, GAME_SCORE = "scenario_return", "game_score"
STANDARD_ATARI: dict[str, Any] = {"frameskip": 1, "obs_type": "grayscale"}
"""The emulator's options beneath the standard preprocessing."""
OBSERVATION = "unmasked_observation"
"""This and `MASK` are the keys of a `Masked` env's observations."""
BESIDE_VARIABLES, VARIABLES = "observation_beside_variables", "variables_for_extensions"
"""The keys of a `WithGameVariables` env's observations."""
SHAPING_VARIABLES = (
    *("HEALTH", "AMMO2", "AMMO3", "AMMO5", "AMMO6"),
    *("KILLCOUNT", "DAMAGECOUNT", "POSITION_X", "POSITION_Y"),
)
"""Those of `AutoShaping`, whose module cannot be imported before torch is."""
WITHOUT_MASKS = "To train without masks, set masks=false."
NEEDS_DOOM = (
    "The setting auto_shaping and an extension's game_variables need a Doom game of one agent. "
    "Leave them out. An extension can get other envs' facts as privileged parts of the observation."
)

_RESHAPING_REWARDS = (wrappers.ClipReward, wrappers.NormalizeReward)
_MOMENTS = ("mean", "var", "count")
_ATARI_FPS = 60

Statistics = dict[str, np.ndarray]
"""By "Layer.attribute.moment"."""
Wrapper = gymnasium.Wrapper[Any, Any, Any, Any]


def standard_atari(env_id: str, **options: Any) -> Any:
    """An `AtariEnv` for "atari/<game>" or for Gymnasium's id, unless only the wrappers will do."""
    from vecenv.atari import AtariEnv

    if is_standard_atari(env_id):
        return AtariEnv(env_id.removeprefix("atari/"), **options)
    spec = gymnasium.registry.get(env_id.removeprefix("ale_py:"))
    is_plain = spec and not (spec.max_episode_steps or spec.additional_wrappers)
    if spec and is_plain and spec.entry_point == "ale_py.env:AtariEnv":
        own = {"max_num_frames_per_episode": None, **spec.kwargs, **options}
        own = {name: value for name, value in own.items() if name not in STANDARD_ATARI}
        if own.keys() <= inspect.signature(AtariEnv).parameters.keys():
            return AtariEnv(**own)
    return wrapped_atari(env_id, **options)


def wrapped_atari(env_id: str, frame_skip: int, frame_stack: int = 4, **options: Any) -> Any:
    """The same frames from Gymnasium's wrappers, whose state the checkpoints of some runs hold."""
    if is_standard_atari(env_id):
        raise ValueError(f"atari_wrappers needs an id such as ALE/Pong-v5, and not {env_id}.")
    of_the_wrapper = options.keys() & inspect.signature(wrappers.AtariPreprocessing).parameters
    preprocessing = {name: options.pop(name) for name in of_the_wrapper}
    env = gymnasium.make(env_id, **options | STANDARD_ATARI)
    env = wrappers.AtariPreprocessing(env, frame_skip=frame_skip, **preprocessing)
    env = wrappers.FrameStackObservation(env, frame_stack)
    env.metadata = {**env.metadata, "render_fps": _ATARI_FPS / frame_skip}
    return env


class Scorekeeper(Wrapper):
    """Counts what the task itself pays, beneath the wrappers that reshape it for a learner."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.points, self.agent_steps = 0.0, 0
        """Of this game. The steps are counted from above, as wrappers may skip frames."""
        self.is_playing_on = False
        """While set, a reset leaves the game where it is."""
        self._observation: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Begin a new game, unless it plays on.

        The keywords are spelled out, or Gymnasium's checker above would warn.
        """
        if self.is_playing_on:
            return self._observation, {}
        self.points, self.agent_steps = 0.0, 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        self.points += float(result[1] if isinstance(result[1], float | int) else np.sum(result[1]))
        if extras := getattr(self.unwrapped, "_episode_extras", None):  # Doom shapes its own.
            self.points = extras().get(SCENARIO_RETURN, self.points)
        if self.is_atari:
            self._observation = result[0]
        return result

    @property
    def is_atari(self) -> bool:
        return hasattr(self.unwrapped, "ale")

    def only_lost_a_life(self, terminated: bool, truncated: bool) -> bool:
        ended = terminated and not truncated
        return ended and self.is_atari and not self.unwrapped.ale.game_over()  # type: ignore[attr-defined]


def keeping_score(env: Any) -> Any:
    """Put a `Scorekeeper` around the task, which may lie beneath the factory's own wrappers."""
    if not isinstance(env, gymnasium.Env) or env.has_wrapper_attr("reward_space"):
        return env  # The user's wrappers say what such rewards are worth.
    is_atari = hasattr(env.unwrapped, "ale")
    above = [
        layer
        for layer in _wrappers_of(env)
        if isinstance(layer, _RESHAPING_REWARDS)
        or (is_atari and not type(layer).__module__.startswith("vecenv"))
    ]
    if not above:
        return Scorekeeper(env)
    above[-1].env = Scorekeeper(above[-1].env)
    return env


class _AboveTheScorekeeper(Wrapper):
    def __init__(self, env: Any) -> None:
        keeper = next((each for each in _wrappers_of(env) if type(each) is Scorekeeper), None)
        self._keeper = keeper or Scorekeeper(env)
        super().__init__(env if keeper else self._keeper)


class ReportsTheTask(_AboveTheScorekeeper):
    """Adds the task's own return and length to the last info, in training.

    They are NaN if a lost life ends the episode, and its game goes on.
    """

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        keeper = self._keeper
        keeper.agent_steps += 1
        if terminated or truncated:
            figures = {TASK_RETURN: keeper.points, TASK_LENGTH: keeper.agent_steps}
            if keeper.only_lost_a_life(terminated, truncated) and not self._has_one_life_a_game():
                figures = dict.fromkeys(figures, math.nan)
            info = {**info, **figures}
        return observation, reward, terminated, truncated, info

    def running_statistics(self) -> Statistics:
        return {
            f"{name}.{moment}": np.asarray(getattr(holder, moment), np.float64)
            for name, holder in _holders_of_statistics(self.env)
            for moment in _MOMENTS
        }

    def _has_one_life_a_game(self) -> bool:
        """`AtariEnv` and Gymnasium's wrapper then begin a new game, so none would be reported."""
        layers = [
            each for each in _wrappers_of(self.env) if isinstance(each, wrappers.AtariPreprocessing)
        ]
        return any(
            getattr(each, "terminal_on_life_loss", False) for each in (*layers, self.unwrapped)
        )


class PlaysTheTask(_AboveTheScorekeeper):
    """Pays the task's own rewards and plays whole games, for scores and videos."""

    _paid = 0.0

    def reset(self, **keywords: Any) -> Any:
        self._paid = 0.0
        # Or the EpisodicLifeEnv of SB3 and CleanRL would play on in a game that was cut off.
        if self.has_wrapper_attr("was_real_done"):
            self.set_wrapper_attr("was_real_done", True)
        return self.env.reset(**keywords)

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, info = self.env.step(action)
        if self._keeper.only_lost_a_life(terminated, truncated):
            self._keeper.is_playing_on = True
            observation, terminated = self.env.reset()[0], False
            self._keeper.is_playing_on = False
        reward, self._paid = self._keeper.points - self._paid, self._keeper.points
        return observation, reward, terminated, truncated, info


def with_statistics(env: Any, statistics: Statistics, frozen: bool) -> Any:
    """Give wrappers such as `NormalizeObservation` what they had learned in training."""
    for name, holder in _holders_of_statistics(env):
        if np.shape(statistics.get(f"{name}.mean", ())) == np.shape(holder.mean):
            for moment in _MOMENTS:
                if (value := statistics.get(f"{name}.{moment}")) is not None:
                    dtype = np.result_type(getattr(holder, moment), np.float32)
                    setattr(holder, moment, value.astype(dtype) if value.ndim else value.item())
    for layer in _wrappers_of(env):
        if frozen and statistics and hasattr(type(layer), "update_running_mean"):
            layer.update_running_mean = False
    return env


def pooled_by_task(each_envs: list[Statistics], num_tasks: int) -> Statistics:
    """Pool the statistics over all envs, and under "<number>/..." for each of several tasks."""
    result = pooled(each_envs)
    for number in range(num_tasks if num_tasks > 1 else 0):
        own = pooled(each_envs[number::num_tasks])
        result |= {f"{number}/{name}": value for name, value in own.items()}
    return result


def statistics_of_task(statistics: Statistics, number: int | None) -> Statistics:
    """A task that was not trained on gets those of all envs."""
    prefix = f"{number}/"
    own = {
        name.removeprefix(prefix): x for name, x in statistics.items() if name.startswith(prefix)
    }
    return {name: value for name, value in statistics.items() if "/" not in name} | own


def pooled(each_envs: list[Statistics]) -> Statistics:
    """The moments of all that they have seen. The count is one env's share, as each gets it."""
    result: Statistics = {}
    for name in (key.removesuffix(".mean") for key in each_envs[0] if key.endswith(".mean")):
        key = f"{name}.mean"
        alike = [e for e in each_envs if key in e and e[key].shape == each_envs[0][key].shape]
        means, variances, counts = (np.array([e[f"{name}.{m}"] for e in alike]) for m in _MOMENTS)
        shares = counts / counts.sum() if counts.sum() else np.full(len(counts), 1 / len(counts))
        mean = np.tensordot(shares, means, 1)
        variance = np.tensordot(shares, variances + (means - mean) ** 2, 1)
        moments = map(np.asarray, (mean, variance, counts.mean()))
        result |= {f"{name}.{m}": value for m, value in zip(_MOMENTS, moments, strict=True)}
    return result


class Masked(Wrapper):
    """Moves the mask from the info or `action_masks()` into the observation, where rollouts and
    policies find it. `choices` is how many there are in all.
    """

    def __init__(self, env: Any, source: str, choices: int) -> None:
        super().__init__(env)
        self._source, self._choices = source, choices
        self.observation_space = masked_space(env.observation_space, choices)

    def reset(self, **keywords: Any) -> Any:
        observation, info = self.env.reset(**keywords)
        return self._with_mask(observation, info, is_last=False), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        masked = self._with_mask(observation, info, terminated or truncated)
        return masked, reward, terminated, truncated, info

    def _with_mask(self, observation: Any, info: Any, is_last: bool) -> dict[str, Any]:
        if is_last:
            given, origin = None, None
        elif self._source == "info":
            given, origin = info.get(MASK), ORIGINS["info"]
        else:
            given, origin = self.get_wrapper_attr(MASK_METHOD)(), ORIGINS["method"]
        return with_mask(observation, given, self.action_space, self._choices, origin)


def masked_space(space: Any, choices: int) -> spaces.Dict:
    return spaces.Dict({OBSERVATION: space, MASK: spaces.MultiBinary(choices)})


class WithGameVariables(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Puts Doom's variables beside the observation, outside all wrappers of the user's."""

    def __init__(self, env: Any, names: tuple[str, ...]) -> None:
        if not hasattr(env.unwrapped, "_read_variables"):
            raise TypeError(NEEDS_DOOM)
        super().__init__(env)
        self._names, values = names, spaces.Box(-np.inf, np.inf, (len(names),), np.float32)
        self.observation_space = spaces.Dict(
            {BESIDE_VARIABLES: env.observation_space, VARIABLES: values}
        )

    def observation(self, observation: Any) -> dict[str, Any]:
        values = self.unwrapped._read_variables(self._names)  # type: ignore[attr-defined]
        return {BESIDE_VARIABLES: observation, VARIABLES: np.array(values, np.float32)}


def own_part(observations: Any, keys: tuple[str, ...] = (BESIDE_VARIABLES, OBSERVATION)) -> Any:
    """What the env itself gives, beneath the trainer's wrappers. It takes a space too."""
    for key in keys:
        if isinstance(observations, Mapping) and key in observations.keys():  # noqa: SIM118
            observations = observations[key]
    return observations


def with_mask(observation: Any, given: Any, actions: Any, choices: int, origin: str | None) -> Any:
    """Join an observation and its checked mask.

    Without an `origin` no move follows, and the env need not have given one.
    """
    if origin is None:
        return {OBSERVATION: observation, MASK: np.ones(choices, np.int8)}
    try:
        mask = flatten_mask(given, actions, origin)
    except ValueError as error:
        raise ValueError(f"{error} {WITHOUT_MASKS}") from None
    if given is None or not np.count_nonzero(mask):
        raise ValueError(
            f"{origin} must say at every step which of the {choices} choices are legal, and allow "
            f"at least one, but it is {given!r:.200}. {WITHOUT_MASKS}"
        )
    return {OBSERVATION: observation, MASK: mask.astype(np.int8)}


def _wrappers_of(env: Any) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _holders_of_statistics(env: Any) -> Iterator[tuple[str, Any]]:
    """Whatever has a `mean`, a `var` and a `count`: a wrapper, or one of its attributes."""
    seen: list[str] = []
    for layer in reversed([*_wrappers_of(env)]):
        name = type(layer).__name__
        name, seen = name + "'" * seen.count(name), [*seen, name]
        for attribute, holder in [("self", layer), *vars(layer).items()]:
            has_moments = set(_MOMENTS) <= getattr(holder, "__dict__", {}).keys()
            if has_moments and holder is not layer.env:
                yield f"{name}.{attribute}", holder
