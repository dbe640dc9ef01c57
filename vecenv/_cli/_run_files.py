"""What `plot` needs of a run's `run.json` and `curve.json`. `vecenv.train` would import torch."""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vecenv._cli._points import Points

_FORMAT, _VERSION = "vecenv run", 2
_NO_PART_OF_THE_EXPERIMENT = (
    *("seed", "workers", "threads", "device", "nodes", "worker_timeout", "max_restarts"),
    *("save_seconds", "score_episodes", "video_seconds", "env_threads"),
)


@dataclass(frozen=True)
class RunIdentity:
    """Runs that differ only in their seed have the same `experiment`."""

    experiment: str
    seed: int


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
            request = saved["request"] | {"overrides": None}  # The settings hold them too.
            request["fingerprints"] = saved.get("fingerprints", {})
            settings = saved["settings"] | dict.fromkeys(_NO_PART_OF_THE_EXPERIMENT)
            if not settings.get("self_play"):  # Only then do they change what is learned.
                settings["teams"] = None
            experiment = json.dumps([request, settings, saved.get("inputs")], sort_keys=True)
            return RunIdentity(experiment, int(saved["settings"]["seed"]))
    raise ValueError(
        f"{file} is of version {saved['version']}, and this vecenv reads runs up to version "
        f"{_VERSION}. Upgrade vecenv."
    )


def read_means(file: Path) -> dict[str, Points]:
    """The curve of each figure in a `curve.json`. There is always a "return"."""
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
        curves = {}
        for name in dict.fromkeys(["return", *(name for p in saved for name in p["means"])]):
            values = np.array([float(point["means"].get(name, math.nan)) for point in saved])
            curves[name] = Points(values, episodes, steps, seconds).at(np.isfinite(values))
        return curves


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
