"""What `bench` finds, and the JSON in which it is saved."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vecenv._bench.machine import Machine

_FORMAT, _VERSION = "vecenv bench", 1

MOSTLY_BLOCKED = 0.5
"""From this share of their time on, envs are said to wait."""

Quartiles = tuple[float, float]
_UNKNOWN = (math.nan, math.nan)


class Figures(NamedTuple):
    """One engine's. The first three are medians of the rounds. NaN stands for unknown."""

    share: float
    steps_per_second: float
    frames_per_second: float
    cores_busy: float
    cpu_us_per_step: float
    share_quartiles: Quartiles
    steps_per_second_quartiles: Quartiles
    frames_per_second_quartiles: Quartiles


class Arrangement(NamedTuple):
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
    saved = _for_json(vars(result))
    machine, layouts = saved.pop("machine"), saved.pop("layouts")
    only = layouts[0] if len(layouts) == 1 else {}  # Scripts read its keys at the top.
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
    except (OverflowError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}. {advice}") from None


def _for_json(value: Any) -> Any:
    """JSON has no NaN."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _measurement(saved: dict[str, Any]) -> Measurement:
    unknown: dict[str, Any] = {"cpu": "", "system": "", "versions": {}, "seconds": None}
    unknown["blocked_share"] = None
    saved = {**unknown, "env_kwargs": {}, "wrappers": [], "threads": 1, "layouts": [saved], **saved}
    machine = Machine(
        _field(saved, "cpu", str),
        _field(saved, "cores", int),
        _field(saved, "system", str),
        _field(saved, "versions", dict),
    )
    return Measurement(
        _field(saved, "env", str),
        _field(saved, "frame_skip", int),
        _field(saved, "env_kwargs", dict),
        _field(saved, "wrappers", list),
        _field(saved, "seconds", int | float | None),
        machine,
        tuple(map(_layout, _field(saved, "layouts", list))),
        _field(saved, "threads", int),
        _number(saved, "blocked_share"),
    )


def _layout(saved: Any) -> Arrangement:
    engines = _field(saved, "engines", dict)
    _field(engines, "vecenv", dict)
    return Arrangement(
        _field(saved, "num_envs", int),
        _field(saved, "workers", int),
        _field(saved, "rounds", int),
        {name: _figures(_field(engines, name, dict)) for name in engines},
    )


def _number(owner: dict[str, Any], name: str) -> float:
    value = _field(owner, name, int | float | None)
    return math.nan if value is None else float(value)


def _figures(saved: dict[str, Any]) -> Figures:
    figures: dict[str, Any] = {}
    for name in Figures._fields:
        if not name.endswith("_quartiles"):
            figures[name] = _number(saved, name)
        elif name not in saved:
            figures[name] = _UNKNOWN
        elif len(pair := _field(saved, name, list)) == 2:
            figures[name] = tuple(_number({name: value}, name) for value in pair)
        else:
            raise ValueError(f"{name!r} is not a pair of numbers")
    return Figures(**figures)


def _field(owner: Any, name: str, kind: Any) -> Any:
    if not isinstance(owner, dict) or name not in owner:
        raise ValueError(f"{name!r} is missing")
    if not isinstance(owner[name], kind):
        raise ValueError(f"{name!r} cannot be {owner[name]!r:.40}")
    return owner[name]
