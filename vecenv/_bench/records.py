"""What `bench` finds, and the JSON in which it is saved."""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from vecenv._core.system import usable_cores

# The hardware and the versions that a measurement came from.

_PACKAGES = (
    "vecenv numpy gymnasium vizdoom stable-baselines3 torch envpool ale-py mujoco pufferlib "
    "pettingzoo ray"
)


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    system: str
    versions: dict[str, str]


def this_machine() -> Machine:
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return Machine(_cpu(), usable_cores(), platform.system(), versions)


def _cpu() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


# Measurements and their JSON.

_FORMAT, _VERSION = "vecenv bench", 1

MOSTLY_BLOCKED = 0.5
"""From this share of their time on, envs are said to wait."""

Quartiles = tuple[float, float]
_UNKNOWN = (math.nan, math.nan)


@dataclass(frozen=True)
class Figures:
    """One engine's. The first three are medians of the rounds. NaN stands for unknown."""

    share: float
    steps_per_second: float
    frames_per_second: float
    cores_busy: float
    cpu_us_per_step: float
    share_quartiles: Quartiles = _UNKNOWN
    steps_per_second_quartiles: Quartiles = _UNKNOWN
    frames_per_second_quartiles: Quartiles = _UNKNOWN


@dataclass(frozen=True)
class Arrangement:
    """Every engine's figures for one env count and one count of vecenv's workers."""

    num_envs: int
    workers: int
    rounds: int
    engines: dict[str, Figures]


@dataclass(frozen=True)
class Measurement:
    """Plain data. Older files lack `seconds`, and all of `machine` but the cores."""

    env: str
    frame_skip: int
    env_kwargs: dict[str, Any]
    wrappers: list[str]
    seconds: float | None
    machine: Machine
    layouts: tuple[Arrangement, ...]
    threads: int = 1
    blocked_share: float = math.nan
    """The part of the envs' time in which they waited and needed no core, in the last layout."""


def name_of(value: Any) -> str:
    """Text that is the same in every process, as the `repr` of a function is not."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    head, *rest = repr(value).split(" at 0x")
    return head + "".join(part.lstrip("0123456789abcdef") for part in rest)


def plain(value: Any) -> Any:
    """An env's option as JSON can hold it."""
    if isinstance(value, dict):
        return {name_of(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or value is None or isinstance(value, int) else name_of(value)


def dump(result: Measurement) -> str:
    saved = json.loads(msgspec.json.encode(result))  # NaN becomes null.
    machine, layouts = saved.pop("machine"), saved.pop("layouts")
    only = layouts[0] if len(layouts) == 1 else {}
    header = {"format": _FORMAT, "version": _VERSION}
    return json.dumps(header | saved | machine | only | {"layouts": layouts}, indent=2)


def load(path: str | os.PathLike[str]) -> Measurement:
    advice = "Save a result with: vecenv bench ENV --json > FILE"
    if not os.path.exists(path) or os.path.isdir(path):
        raise FileNotFoundError(f"There is no file {path}. {advice}")
    try:
        # From bytes, json finds the UTF-16 or the BOM of a Windows shell by itself.
        saved = json.loads(Path(path).read_bytes())
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path} is not JSON, or is cut short ({error}). {advice}") from None
    if not isinstance(saved, dict) or not (saved.get("format") == _FORMAT or "engines" in saved):
        raise ValueError(f"{path} is not a result of vecenv bench. {advice}")
    if saved.get("version", _VERSION) != _VERSION:
        raise ValueError(
            f"{path} has version {saved['version']!r} of the format, and this vecenv reads "
            f"version {_VERSION}. Upgrade vecenv."
        )
    try:
        return _measurement(saved)
    except (RecursionError, ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{path} is damaged: {error}. {advice}") from None


def _measurement(saved: dict[str, Any]) -> Measurement:
    """Files from before the format had a version hold one layout, and lack some keys."""
    unknown: dict[str, Any] = {"cpu": "", "system": "", "versions": {}, "seconds": None}
    saved = {**unknown, "env_kwargs": {}, "wrappers": [], "layouts": [saved], **saved}
    figures = {
        name: _with_nan(saved[name]) for name in ("layouts", "blocked_share") if name in saved
    }
    result = msgspec.convert(saved | figures | {"machine": saved}, Measurement)
    if not all("vecenv" in layout.engines for layout in result.layouts):
        raise ValueError("'vecenv' is missing")
    return result


def _with_nan(value: Any) -> Any:
    """JSON has no NaN, so an unknown figure is stored as null."""
    if isinstance(value, dict):
        return {key: _with_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_with_nan, value)]
    return math.nan if value is None else value
