"""Reading runs for `plot` and `eval` without torch, and grouping those that differ only in seed."""

import contextlib
import json
import math
import os
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vecenv._core.literals import parsed
from vecenv._core.recent import recent_count
from vecenv._run_json import NotARunError, blaming, read_run_json
from vecenv.sampling import Evaluation

# A figure along a run, and its mean over recent episodes.

_MOST_MEANS = 2000


@dataclass(frozen=True)
class Points:
    """The values of a figure, with the run's totals at each."""

    values: np.ndarray
    episodes: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray

    def at(self, rows: np.ndarray | slice) -> "Points":
        return Points(self.values[rows], self.episodes[rows], self.steps[rows], self.seconds[rows])


class RecentMeans(NamedTuple):
    points: Points
    episodes_in_last: int


def recent_means(episodes: Points, env_ids: np.ndarray, window: int) -> RecentMeans:
    """Means of about `window` episodes at most, chosen as in training.

    They begin when each env has ended an episode.
    """
    rows_of_envs = [np.flatnonzero(env_ids == env_id) for env_id in np.unique(env_ids)]
    if not rows_of_envs:
        return RecentMeans(episodes, 0)
    share = math.ceil(window / len(rows_of_envs))
    first, last = max(rows[0] for rows in rows_of_envs), len(env_ids) - 1
    positions = np.unique(np.linspace(first, last, _MOST_MEANS).round().astype(int))
    ended = np.array([np.searchsorted(rows, positions, side="right") for rows in rows_of_envs])
    rows_by_env = np.concatenate(rows_of_envs)
    offsets = np.cumsum([0, *map(len, rows_of_envs[:-1])])
    lengths, means = np.diff(episodes.steps, prepend=0), []
    for position, counts in zip(positions, ended.T, strict=True):
        ages = np.arange(min(share, counts.min()))
        latest = rows_by_env[(offsets + counts - 1)[:, None] - ages]
        counted = latest[:, : recent_count(lengths[latest], episodes.steps[position])]
        means.append(episodes.values[counted].mean())
    there = episodes.at(positions)
    points = Points(np.array(means), there.episodes, there.steps, there.seconds)
    return RecentMeans(points, counted.size)


# What `plot` and `eval` need of a run's `run.json` and `curve.json`, read without torch.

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
    with contextlib.suppress(NotARunError):
        return read_run_json(file, _identity_in) if file.is_file() else None
    return None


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
    with blaming(file):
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


# Grouping runs that differ only in their seed, and naming what sets each group apart.


def seed_groups(identities: Sequence[RunIdentity | None]) -> list[list[int]]:
    """Group the runs that differ only in their seed, as lists of positions.

    A seed that comes again is no further evidence, and so begins another group.
    """
    groups: dict[Any, list[int]] = {}
    seen: Counter[Any] = Counter()
    for position, identity in enumerate(identities):
        key: Any = position
        if identity:
            experiment = repr(sorted(identity.experiment.items()))
            seen[experiment, identity.seed] += 1
            key = experiment, seen[experiment, identity.seed]
        groups.setdefault(key, []).append(position)
    return [*groups.values()]


def settings_apart(identities: Sequence[RunIdentity]) -> list[dict[str, Any]]:
    """For each run, its values of the settings that differ among the runs.

    That is what the users have chosen. What follows from presets comes in only where it is needed.
    """
    experiments = [identity.experiment for identity in identities]

    def kinds(names: list[str]) -> int:
        return len({repr([own.get(name) for name in names]) for own in experiments})

    names = [*dict.fromkeys(name for own in experiments for name in own)]
    given = {name for identity in identities for name in identity.given}
    chosen = [name for name in names if name in given and kinds([name]) > 1]
    for name in names:
        if kinds([*chosen, name]) > kinds(chosen):
            chosen.append(name)
    return [{name: _shown(name, own.get(name)) for name in chosen} for own in experiments]


def label_of(settings: dict[str, Any]) -> str:
    words = (f"{name}={in_words(value)}" for name, value in settings.items())
    return ", ".join("finished" if each == "stopped_at=none" else each for each in words)


def in_words(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return " + ".join(value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _shown(name: str, value: Any) -> Any:
    if name in ("code", "inputs") and value:  # They are long, and only tell groups apart.
        return f"#{zlib.crc32(repr(value).encode()):08x}"
    if isinstance(value, list):
        return [_shown(name, each) for each in value]
    if isinstance(value, str):
        is_described = value.startswith("<") and value.endswith(">")
        return value[1:-1] if is_described else value.removeprefix(os.getcwd() + os.sep)
    return value


def mean_and_interval(values: Any) -> tuple[Any, Any, Any]:
    """The mean over the first axis, and the ends of its 95% interval, or NaN for one seed."""
    seeds = Evaluation(np.asarray(values, float), np.zeros(len(values)))
    return seeds.mean, *seeds.confidence_interval
