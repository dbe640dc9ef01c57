"""Every setting of a run, and how presets and the user's own combine into them."""

import copy
import dataclasses
import math
import numbers
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from vecenv._core import literals
from vecenv._core.checks import did_you_mean
from vecenv._core.names import bundled_scenarios
from vecenv.train._setup.request import RunRequest
from vecenv.train._setup.teams import Sides, checked_teams

READINGS = ("vector", "image", "channels_first", "channels_last")
_CHOICES = {
    "algo": ("ppo", "a2c"),
    "sampling": ("auto", "workers", "central", "overlap"),
    "activation": ("tanh", "relu"),
    "precision": ("auto", "float32", "bfloat16"),
    "optimizer": ("adam", "muon"),
}
_KINDS = ("several_agents", "turns", "tabular", "continuous", "pixels", "atari", "mujoco", "mpe")
"""The presets that a run gets by what its envs turn out to be."""
DOOM_SPACE_OPTIONS = (
    *("size", "resolution", "crop", "dense_horizon", "resize", "color", "channels_first"),
    *("frame_stack", "normalize", "buffers", "variables", "scenario_variables"),
    *("buttons", "actions"),
)
"""The options that make a Doom agent's observations and actions."""
_FRACTIONS = ("gamma", "gae_lambda")
_MAY_BE_ZERO = (
    *("seed", "nodes", "workers", "threads", "max_restarts", "max_episode_steps", "worker_timeout"),
    *("entropy_weight", "value_weight", "save_seconds", "video_seconds", "eval_steps"),
    *_FRACTIONS,
)
_MOST = {
    "hidden_size": 16_384,
    "channels": 2048,
    "num_envs": 100_000,
    "threads": 4096,
    "opponents": 1000,
    "opponent_share": 1,
}


def _setting(default: Any, meaning: str) -> Any:
    return field(default_factory=lambda: copy.copy(default), metadata={"meaning": meaning})


@dataclass(frozen=True)
class TrainSettings:
    """docs/training.md has more on each one."""

    algo: str = _setting("ppo", "ppo or a2c")
    steps: int = _setting(100_000, "agent steps of all envs together")
    seed: int = _setting(0, "of the envs, the weights and the actions")
    recurrent: bool = _setting(False, "give the agent a GRU")
    preset: str = _setting("", "a preset to borrow, such as doom/basic")

    self_play: bool = _setting(False, "also play against earlier versions")
    opponents: int = _setting(10, "earlier versions that self-play keeps")
    opponent_share: float = _setting(0.5, "share of the envs in which one of them plays")
    opponent_steps: int = _setting(10_000, "steps until the next opponent")
    teams: str | Sides = _setting("auto", "auto, spaces, none, or a list of each team's agents")

    num_envs: int = _setting(16, "envs of all tasks together")
    frame_skip: int = _setting(1, "frames that an action lasts")
    max_episode_steps: int = _setting(0, "truncate episodes after so many steps; 0 for never")
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """The preset's. The user's own are in the request."""
    preset_env_kwargs: bool = _setting(True, "use the preset's env options")
    atari_preprocessing: bool = _setting(False, "make Atari's standard frames")
    atari_wrappers: bool = _setting(False, "make them with Gymnasium's wrappers")
    masks: bool = _setting(True, "obey the env's action masks")
    info_keywords: list[str] = _setting([], "entries of an episode's last info to log")
    max_restarts: int = _setting(100, "crashed envs to heal before the run fails")
    replay: bool | str = _setting("auto", "whether a heal or a resume may play actions again")
    worker_timeout: float = _setting(0.0, "seconds until a stalled env counts as crashed")
    env_threads: int = _setting(1, "envs that a worker runs at once")

    device: str = _setting("cpu", "where the agent learns, such as cuda")
    sampling: str = _setting("auto", "where the policy plays: workers, central or overlap")
    compile: bool = _setting(True, "play the policy compiled, on the CPU")
    precision: str = _setting("auto", "float32 or bfloat16, for learning from images")
    nodes: int = _setting(0, "nodes of a Ray cluster for the envs")
    workers: int = _setting(0, "worker processes; 0 for automatic")
    threads: int = _setting(0, "torch's threads in the learner; 0 for automatic")

    read_as: dict[str, str] = _setting({}, "vector, image, channels_first or channels_last")
    privileged: list[str] = _setting([], "parts of the observation that only extensions see")
    hidden_size: int = _setting(64, "width of the layers")
    activation: str = _setting("tanh", "tanh or relu, in the MLPs")
    channels: int = _setting(16, "width of the first convolution")
    initial_std: float = _setting(math.exp(-0.5), "first spread of continuous actions")
    normalize_observations: bool = _setting(True, "by their running mean and variance")
    normalize_returns: bool = _setting(True, "scale each task's rewards by its returns' spread")
    clip_rewards: bool = _setting(False, "learn from rewards clipped to -1 and 1")
    auto_shaping: bool = _setting(False, "learn from Doom's general shaping too")

    rollout_steps: int = _setting(32, "steps of each env for one update")
    epochs: int = _setting(4, "PPO's passes over a rollout")
    minibatch_size: int = _setting(128, "transitions in one of PPO's gradient steps")
    sequence_length: int = _setting(16, "steps through which the GRU's gradient flows")
    optimizer: str = _setting("adam", "adam or muon")
    learning_rate: float = _setting(1e-3, "it falls linearly to 0")
    gamma: float = _setting(0.99, "the discount")
    gae_lambda: float = _setting(0.95, "of generalised advantage estimation")
    clip: float = _setting(0.2, "PPO's limit on the change of a probability")
    entropy_weight: float = _setting(0.01, "of the entropy in the loss")
    anneal_entropy: bool = _setting(False, "let that fall to 0 with the learning rate")
    value_weight: float = _setting(0.5, "of the critic's error in the loss")
    max_grad_norm: float = _setting(0.5, "the gradient is clipped to this norm")

    save_seconds: float = _setting(30.0, "time between saves")
    eval_steps: int = _setting(0, "steps between scores of the test tasks; 0 for none")
    score_episodes: int = _setting(100, "episodes in a score, for each task")
    video_seconds: float = _setting(20.0, "length of agent.mp4; 0 for no video")


def settings_help() -> str:
    """A line for each setting that a user can give."""
    defaults, lines = TrainSettings(), []
    for each in dataclasses.fields(TrainSettings):
        if each.metadata:
            value = getattr(defaults, each.name)
            text = f"{value:g}" if type(value) is float else str(value).lower()
            lines.append(f"  {f'{each.name}={text}':<29}{each.metadata['meaning']}")
    return "\n".join(lines)


def checked_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    if "env_kwargs" in overrides:
        raise ValueError(
            "env_kwargs is no setting. Give the env's options with --kwarg, or drop the preset's "
            "with --set preset_env_kwargs=false."
        )
    return {name: _checked(name, value) for name, value in overrides.items()}


def checked_settings(stored: Mapping[str, Any]) -> TrainSettings:
    return TrainSettings(**{name: _checked(name, value) for name, value in stored.items()})


def choose_settings(request: RunRequest, kinds: Collection[str] = ()) -> TrainSettings:
    """`kinds` are what the built envs turn out to be. Only `several_agents` is known in time to
    shape the envs.
    """
    overrides, chosen = request.overrides, dict[str, Any](env_kwargs={})
    for table in _tables(request, kinds).values():
        kwargs = chosen["env_kwargs"] | table.get("env_kwargs", {})
        chosen.update(table, env_kwargs=kwargs)
    if request.is_doom:
        _yield_to_the_user(chosen, request)
    settings, num_tasks = TrainSettings(**(chosen | overrides)), len(request.tasks)
    if "num_envs" not in overrides:
        return dataclasses.replace(
            settings, num_envs=-(-settings.num_envs // num_tasks) * num_tasks
        )
    if settings.num_envs < num_tasks:
        raise ValueError(
            f"Each of the {num_tasks} tasks needs an env, and num_envs is {settings.num_envs}. "
            "Raise it."
        )
    return settings


def _yield_to_the_user(chosen: dict[str, Any], request: RunRequest) -> None:
    """Take out of Doom's presets whatever would clash with the user's own choices."""
    options, kwargs = request.options_by_task, chosen["env_kwargs"]
    given = {name for own in options for name in own}
    if "resolution" in given:  # A crop is in the preset's pixels.
        kwargs.pop("crop", None)
    if given & {"size", "crop"}:
        kwargs.pop("dense_horizon", None)
    if request.inherited_frames:
        kwargs = {name: value for name, value in kwargs.items() if name not in DOOM_SPACE_OPTIONS}
        kwargs |= request.inherited_frames
        chosen["frame_skip"] = kwargs.pop("frame_skip")
    keeps_options = request.overrides.get("preset_env_kwargs", True)
    if not keeps_options or "shaping" in given | kwargs.keys():
        chosen["auto_shaping"] = False
    if request.built_doom or not keeps_options:  # A factory has chosen the env's options.
        kwargs = {}
    if "frame_skip" in given:  # Two skips multiply.
        if not (request.built_doom or all("frame_skip" in own for own in options)):
            kwargs["frame_skip"] = chosen["frame_skip"]
        chosen["frame_skip"] = 1
    if request.built_doom and request.built_doom.skips_frames:
        chosen["frame_skip"] = 1
    chosen["env_kwargs"] = kwargs


def presets_for(request: RunRequest, kinds: Collection[str]) -> list[str]:
    return [*_tables(request, kinds)]


def check_preset_suits(request: RunRequest) -> None:
    """Refuse Doom's presets for other envs.

    Call it once the envs are built, as a factory may turn out to make Doom games.
    """
    if not request.is_doom and (name := request.overrides.get("preset", "")) not in ("", *_KINDS):
        raise ValueError(
            f"The preset {name} is Doom's, and {request.title} is no Doom game. Leave it out, or "
            f"borrow one of {', '.join(_KINDS)}."
        )


def _presets() -> dict[str, Any]:
    return tomllib.loads(
        resources.files("vecenv.train").joinpath("presets.toml").read_text("utf-8")
    )


def _tables(request: RunRequest, kinds: Collection[str]) -> dict[str, Any]:
    presets, overrides = _presets(), request.overrides
    tables = {kind: presets[kind] for kind in kinds}
    borrowed = _preset_named(overrides["preset"]) if overrides.get("preset") else ""
    if borrowed in _KINDS:
        tables[borrowed] = presets[borrowed]
    if request.is_doom:
        scenario = borrowed.partition("/")[2] if borrowed not in ("", *_KINDS) else request.scenario
        tables |= {name: presets[name] for name in ["doom", *["match"] * request.is_match]}
        if scenario in presets["scenarios"]:
            tables[f"doom/{scenario}"] = presets["scenarios"][scenario]
    suits = {
        "atari_preprocessing": overrides.get("atari_preprocessing", request.is_plain_atari),
        "a2c": overrides.get("algo") == "a2c",
    }
    if skip := request.options_by_task[0].get("frame_skip"):  # An AtariEnv has the same option.
        presets["atari_preprocessing"] |= literals.parsed({"frame_skip": skip})
    return tables | {name: presets[name] for name, does in suits.items() if does}


def _checked(name: str, value: Any) -> Any:
    kinds = {each.name: each.type for each in dataclasses.fields(TrainSettings)}
    if name not in kinds:
        guess = f" {did_you_mean(name, kinds)}".rstrip()
        raise ValueError(
            f"There is no setting {name!r}.{guess} An option of the env goes in --kwarg, or in "
            f"env_kwargs. The settings are {', '.join(kinds)}."
        )
    kind, given = kinds[name], value
    if kind in (int, float):
        return _checked_number(
            name, 0 if name == "worker_timeout" and value is None else value, kind
        )
    if name == "teams":
        return checked_teams(value)
    if name in _CHOICES:
        wanted, fits = " or ".join(_CHOICES[name]), value in _CHOICES[name]
    elif name == "replay":
        wanted, fits = "true, false or auto", type(value) is bool or value == "auto"
    elif name in ("info_keywords", "privileged"):
        value = [*value] if isinstance(value, list | tuple) else [value]
        wanted, fits = "a name or a list of names", all(type(each) is str for each in value)
    elif name == "read_as":
        value = value if isinstance(value, dict) else {"observation": value}
        wanted = f"one of {', '.join(READINGS)}, or a dict from inputs to those"
        fits = all(type(key) is str and how in READINGS for key, how in value.items())
    elif name == "env_kwargs":
        wanted, fits = "a dict", isinstance(value, dict)
    else:
        value = str(value) if name == "device" and hasattr(value, "type") else value
        wanted, fits = "true or false" if kind is bool else "text", type(value) is kind
    if not fits:
        raise ValueError(f"The setting {name} must be {wanted}, not {given!r}.")
    return value


def _preset_named(name: str) -> str:
    choices = [*_KINDS, "doom", *(f"doom/{scenario}" for scenario in _presets()["scenarios"])]
    for candidate in (name, f"doom/{name}"):
        if candidate in choices:
            return candidate
    if name.removeprefix("doom/") in bundled_scenarios():
        return "doom"  # Most scenarios need nothing beyond the recipe.
    raise ValueError(f"There is no preset {name!r}. The presets are {', '.join(choices)}.")


def _checked_number(name: str, value: Any, kind: Any) -> Any:
    most = 1 if name in _FRACTIONS else _MOST.get(name, 2**53)
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and 0 <= float(value) <= most
        and (float(value) > 0 or name in _MAY_BE_ZERO)
        and (kind is float or value == math.floor(value))
    ):
        return kind(value)
    limits = "0 or more" if name in _MAY_BE_ZERO else "above 0"
    if name in _FRACTIONS:
        limits = "from 0 to 1"
    elif name in _MOST:
        limits += f", and at most {most:,}"
    wanted = f"a {'whole ' * (kind is int)}number {limits}"
    raise ValueError(f"The setting {name} must be {wanted}, not {value!r}.")
