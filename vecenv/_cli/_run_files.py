"""What `plot` and `eval` need of a run's `run.json` and `curve.json`, read without torch."""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vecenv._base.literals import parsed
from vecenv._cli._points import Points

_FORMAT, _VERSION = "vecenv run", 3
_NO_PART_OF_THE_EXPERIMENT = (
    *("seed", "workers", "threads", "device", "nodes", "worker_timeout", "max_restarts"),
    *("save_seconds", "score_episodes", "video_seconds", "env_threads", "eval_steps"),
)
_ARGUMENTS = ("wrappers", "network", "extensions", "init")


@dataclass(frozen=True)
class RunIdentity:
    experiment: dict[str, Any]
    """Runs that differ only in their seed have the same one. What is empty is left out."""
    given: frozenset[str]
    """Those of its keys that the user has chosen, where others follow from presets."""
    seed: int
    tasks: list[str]
    """The names of the training tasks."""


def read_identity(folder: Path) -> RunIdentity | None:
    """None unless the folder is a run of `vecenv train`."""
    file = folder / "run.json"
    if not file.is_file():
        return None
    with _naming(file):
        saved = json.loads(file.read_bytes())
        if saved.get("format") != _FORMAT and "request" not in saved:
            return None  # Sacred, for one, also writes a run.json.
        if saved["version"] <= _VERSION:
            return _identity_in(saved)
    raise ValueError(
        f"{file} is of version {saved['version']}, and this vecenv reads runs up to version "
        f"{_VERSION}. Upgrade vecenv."
    )


def _identity_in(saved: dict[str, Any]) -> RunIdentity:
    request, settings = saved["request"], dict(saved["settings"])
    envs = request["env"] if isinstance(request["env"], list) else [request["env"]]
    arguments = {"env": request["env"]} | {name: request.get(name) for name in _ARGUMENTS}
    for name, value in parsed(request["kwargs"]).items():
        arguments[f"the env's {name}" if name in settings | arguments else name] = value
    for name in (*_NO_PART_OF_THE_EXPERIMENT, *["teams"] * (not settings.get("self_play"))):
        settings.pop(name, None)
    hashes = {k: x for k, x in saved.get("fingerprints", {}).items() if not k.startswith("test[")}
    experiment = arguments | settings | {"code": hashes, "inputs": saved.get("inputs")}
    return RunIdentity(
        {name: value for name, value in experiment.items() if value not in (None, "", [], {})},
        frozenset([*arguments, *request["overrides"]]),
        int(saved["settings"]["seed"]),
        request.get("names", envs)[: len(envs)],
    )


def read_means(file: Path) -> dict[tuple[str, str], dict[str, Points]]:
    """The curve of each figure in a `curve.json`, by part: ("means", ""), ("tasks", name) or
    ("tests", name). Each part has a "return".
    """
    with _naming(file):
        saved = json.loads(file.read_bytes())
        if not isinstance(saved, list):
            raise TypeError("it is no list of points")
        totals = [[float(p[name]) for name in ("episodes", "steps", "seconds")] for p in saved]
        episodes, steps, seconds = np.reshape(totals, (-1, 3)).T
        if not np.isfinite(totals).all():
            raise ValueError("its steps, episodes and seconds must be finite")
        # Points from before a run of format 1 was resumed know only their steps.
        episodes, seconds = np.where(episodes == 0, math.nan, [episodes, seconds])

        def curves_of(means: list[dict[str, float]]) -> dict[str, Points]:
            curves = {}
            for name in dict.fromkeys(["return", *(name for own in means for name in own)]):
                values = np.array([float(own.get(name, math.nan)) for own in means])
                curves[name] = Points(values, episodes, steps, seconds).at(np.isfinite(values))
            return curves

        parts = {("means", ""): curves_of([point["means"] for point in saved])}
        for kind in ("tasks", "tests"):
            for task in dict.fromkeys(task for point in saved for task in point.get(kind, ())):
                parts[kind, task] = curves_of([p.get(kind, {}).get(task, {}) for p in saved])
        return parts


@contextlib.contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except (
        AttributeError,
        KeyError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"{file} is damaged: {reason.rstrip('.')}. Undo the edit, or restore it from a copy."
        ) from None
