"""Every setting of a run, and how presets and the user's own combine into them."""

import dataclasses
import difflib
import math
import numbers
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from vecenv._base import literals
from vecenv.train._request import RunRequest
from vecenv.train._sides import Sides, checked_teams

READINGS = ("vector", "image", "channels_first", "channels_last")
_CHOICES = {
    "algo": ("ppo", "a2c"),
    "sampling": ("workers", "central"),
    "activation": ("tanh", "relu"),
    "precision": ("auto", "float32", "bfloat16"),
    "optimizer": ("adam", "muon"),
}
_FRACTIONS = ("gamma", "gae_lambda")
_MAY_BE_ZERO = (
    *("seed", "nodes", "workers", "threads", "max_restarts", "max_episode_steps", "worker_timeout"),
    *("entropy_weight", "value_weight", "save_seconds", "video_seconds", *_FRACTIONS),
)
_MOST = {
    "hidden_size": 16_384,
    "channels": 2048,
    "num_envs": 100_000,
    "threads": 4096,
    "opponents": 1000,
    "opponent_share": 1,
}


@dataclass(frozen=True)
class TrainSettings:
    """docs/training.md says what each one means."""

    algo: str = "ppo"
    steps: int = 100_000
    seed: int = 0
    recurrent: bool = False

    self_play: bool = False
    opponents: int = 10
    opponent_share: float = 0.5
    opponent_steps: int = 10_000
    teams: str | Sides = "auto"

    num_envs: int = 16
    frame_skip: int = 1
    max_episode_steps: int = 0
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """The preset's. The user's own are in the request."""
    preset_env_kwargs: bool = True
    atari_preprocessing: bool = False
    atari_wrappers: bool = False
    """Whether that is done by Gymnasium's wrappers, in place of `AtariEnv`."""
    masks: bool = True
    info_keywords: list[str] = field(default_factory=list)
    max_restarts: int = 100
    replay: bool | str = "auto"
    worker_timeout: float = 0.0
    env_threads: int = 1

    device: str = "cpu"
    sampling: str = "workers"
    compile: bool = True
    precision: str = "auto"
    nodes: int = 0
    workers: int = 0
    threads: int = 0

    read_as: dict[str, str] = field(default_factory=dict)
    hidden_size: int = 64
    activation: str = "tanh"
    channels: int = 16
    initial_std: float = math.exp(-0.5)
    normalize_observations: bool = True
    normalize_returns: bool = True
    clip_rewards: bool = False

    rollout_steps: int = 32
    epochs: int = 4
    minibatch_size: int = 128
    sequence_length: int = 16
    optimizer: str = "adam"
    learning_rate: float = 1e-3
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy_weight: float = 0.01
    anneal_entropy: bool = False
    value_weight: float = 0.5
    max_grad_norm: float = 0.5

    save_seconds: float = 30.0
    score_episodes: int = 100
    video_seconds: float = 20.0


def checked_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    checked = {name: _checked(name, value) for name, value in overrides.items()}
    if "env_kwargs" in checked:  # The way in which `--set` drops the preset's.
        if checked.pop("env_kwargs"):
            raise ValueError(
                "The setting env_kwargs must be {}, to drop the preset's. Give your own with "
                "--kwarg."
            )
        checked["preset_env_kwargs"] = False
    return checked


def checked_settings(stored: Mapping[str, Any]) -> TrainSettings:
    return TrainSettings(**{name: _checked(name, value) for name, value in stored.items()})


def choose_settings(request: RunRequest, kinds: Collection[str] = ()) -> TrainSettings:
    """`kinds` are what the built envs turn out to be. Only `several_agents` is known in time to
    shape the envs.
    """
    overrides, chosen = request.overrides, dict[str, Any](env_kwargs={})
    for table in _tables(request, kinds).values():
        kwargs = chosen["env_kwargs"] | table.get("env_kwargs", {})
        chosen.update({name: table[name] for name in table.keys() - {"like"}}, env_kwargs=kwargs)
    if request.is_doom and "frame_skip" in request.kwargs:  # The two skips would multiply.
        chosen["frame_skip"] = 1
    if request.built_doom:  # The factory has chosen the env's options.
        chosen["env_kwargs"] = {}
        if request.built_doom.skips_frames:
            chosen["frame_skip"] = 1
    if "resolution" in request.kwargs:  # A crop is in the preset's pixels.
        chosen["env_kwargs"].pop("crop", None)
    if overrides.get("device", "cpu") != "cpu":
        chosen["sampling"] = "central"
    if not overrides.get("preset_env_kwargs", True):
        chosen["env_kwargs"] = {}
    return TrainSettings(**(chosen | overrides))


def presets_for(request: RunRequest, kinds: Collection[str]) -> list[str]:
    return [*_tables(request, kinds)]


def preset_caveat(request: RunRequest) -> str | None:
    """What to tell a user whose Doom game has an unmeasured preset, or one that learns little."""
    if not request.is_doom:
        return None
    presets, name = _presets(), request.env.removeprefix("doom/")
    measured = presets["measured"]["matches" if request.is_match else "scenarios"]
    return presets["caveats"].get(name if name in measured else "unmeasured")


def _presets() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text("utf-8"))


def _tables(request: RunRequest, kinds: Collection[str]) -> dict[str, Any]:
    presets, overrides = _presets(), request.overrides
    tables = {kind: presets[kind] for kind in kinds}
    if request.is_doom:
        game = request.built_doom.name if request.built_doom else request.env
        scenarios, lineage = presets["scenarios"], [game.removeprefix("doom/")]
        while like := scenarios.get(lineage[0], {}).get("like"):
            lineage.insert(0, like)
        tables["doom"] = presets["doom"]
        tables |= {f"doom/{name}": scenarios[name] for name in lineage if name in scenarios}
    suits = {
        "match": request.is_match,
        "atari_preprocessing": overrides.get("atari_preprocessing", request.is_plain_atari),
        "a2c": overrides.get("algo") == "a2c",
    }
    if "frame_skip" in request.kwargs:  # It is the same option of an AtariEnv.
        skip = {"frame_skip": request.kwargs["frame_skip"]}
        presets["atari_preprocessing"] |= literals.parsed(skip)
    return tables | {name: presets[name] for name, does in suits.items() if does}


def _checked(name: str, value: Any) -> Any:
    kinds = {each.name: each.type for each in dataclasses.fields(TrainSettings)}
    if name not in kinds:
        guess = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, kinds, 1))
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
    elif name == "info_keywords":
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
