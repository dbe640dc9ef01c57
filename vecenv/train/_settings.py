"""Every setting of a run, and how presets and the command line combine into them."""

import dataclasses
import difflib
import math
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

_CHOICES = {"algo": ("ppo", "a2c"), "sampling": ("workers", "central")}
_FRACTIONS = ("gamma", "gae_lambda")
_MAY_BE_ZERO = (
    *("seed", "nodes", "workers", "threads", "max_restarts", "max_episode_steps"),
    *("entropy_weight", "value_weight", "save_seconds", "video_seconds", *_FRACTIONS),
)


@dataclass(frozen=True)
class Request:
    """What the command asked for. `kwargs` holds each value as it was typed."""

    env: str
    kwargs: dict[str, str]
    wrappers: list[str]
    overrides: dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """docs/training.md says what each one means."""

    algo: str = "ppo"
    steps: int = 100_000
    seed: int = 0
    recurrent: bool = False

    num_envs: int = 16
    frame_skip: int = 1
    max_episode_steps: int = 0
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    max_restarts: int = 100

    device: str = "cpu"
    sampling: str = "workers"
    nodes: int = 0
    workers: int = 0
    threads: int = 0

    hidden_size: int = 64
    channels: int = 16
    normalize_observations: bool = True
    normalize_returns: bool = True

    rollout_steps: int = 32
    epochs: int = 4
    minibatch_size: int = 128
    sequence_length: int = 16
    learning_rate: float = 1e-3
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy_weight: float = 0.0
    value_weight: float = 0.5
    max_grad_norm: float = 0.5

    save_seconds: float = 30.0
    score_episodes: int = 100
    video_seconds: float = 20.0


def checked_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _checked(name, value) for name, value in overrides.items()}


def choose_settings(request: Request, kinds: Collection[str] = ()) -> Settings:
    """`kinds` are those of the env's spaces. Their presets hold nothing that shapes the envs."""
    presets = tomllib.loads(
        resources.files(__package__).joinpath("presets.toml").read_text("utf-8")
    )
    env, overrides = request.env, request.overrides
    chosen: dict[str, Any] = {"env_kwargs": {}}

    def apply(table: Mapping[str, Any]) -> None:
        if "like" in table:
            apply(presets["scenarios"][table["like"]])
        kwargs = chosen["env_kwargs"] | table.get("env_kwargs", {})
        chosen.update({name: table[name] for name in table.keys() - {"like"}}, env_kwargs=kwargs)

    for kind in kinds:
        apply(presets[kind])
    if env.startswith("doom/") or env.lower().endswith(".cfg") or "vecenv/Doom" in env:
        apply(presets["doom"])
        apply(presets["scenarios"].get(env.removeprefix("doom/"), {}))
        if "frame_skip" in request.kwargs:  # The two skips would multiply.
            chosen["frame_skip"] = 1
        if "resolution" in request.kwargs:  # A crop is in the preset's pixels.
            chosen["env_kwargs"].pop("crop", None)
    if overrides.get("recurrent", chosen.get("recurrent")):
        apply(presets["recurrent"])
    if overrides.get("algo") == "a2c":
        apply(presets["a2c"])
    if overrides.get("device", "cpu") != "cpu":
        chosen["sampling"] = "central"
    return Settings(**(chosen | overrides))


def _checked(name: str, value: Any) -> Any:
    kinds = {each.name: each.type for each in dataclasses.fields(Settings)}
    if name not in kinds:
        guess = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, kinds, 1))
        raise ValueError(
            f"There is no setting {name!r}.{guess} An option of the env goes in --kwarg. "
            f"The settings are {', '.join(kinds)}."
        )
    kind = kinds[name]
    if kind in (int, float):
        least = "0 or more" if name in _MAY_BE_ZERO else "above 0"
        wanted = (
            f"a {'whole ' * (kind is int)}number {'from 0 to 1' if name in _FRACTIONS else least}"
        )
        fits = (
            type(value) in (int, float)
            and 0 <= value <= (1 if name in _FRACTIONS else 2**53)
            and (value > 0 or name in _MAY_BE_ZERO)
            and (kind is float or value == math.floor(value))
        )
        value = kind(value) if fits else value
    elif name in _CHOICES:
        wanted, fits = " or ".join(_CHOICES[name]), value in _CHOICES[name]
    elif name == "env_kwargs":
        wanted, fits = "{}, to drop the preset's (give your own with --kwarg)", value == {}
    else:
        wanted, fits = "true or false" if kind is bool else "text", type(value) is kind
    if not fits:
        raise ValueError(f"The setting {name} must be {wanted}, not {value!r}.")
    return value
