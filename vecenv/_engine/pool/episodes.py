"""Finished episodes: the statistics behind `log()`, and the files in `log_dir`."""

import collections
import itertools
import json
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

_KEPT_EPISODES = 10_000


@dataclass(frozen=True, eq=False)
class EpisodeStats:
    """The episodes that finished since the last `log()`. Lengths count agent steps.

    The count and the means cover all of them (the means are NaN for none). The arrays hold the
    last 10,000, and `extras` maps names such as Doom's "kills" to arrays like them.
    """

    episodes: int
    mean_return: float
    mean_length: float
    returns: np.ndarray = field(repr=False)
    lengths: np.ndarray = field(repr=False)
    env_ids: np.ndarray = field(repr=False)
    extras: Mapping[str, np.ndarray] = field(repr=False)


class EpisodeLog:
    def __init__(self, files: "MonitorFiles | None") -> None:
        self._files = files
        self._kept: collections.deque[tuple[Any, ...]] = collections.deque(maxlen=_KEPT_EPISODES)
        self._count, self._return_sum, self._length_sum = 0, 0.0, 0

    def add(self, env_id: int, total: float, length: int, extras: Any) -> None:
        self._kept.append((env_id, total, length, extras))
        self._count += 1
        self._return_sum += total
        self._length_sum += length
        if self._files:
            self._files.append(env_id, total, length, extras or {})

    def take(self) -> EpisodeStats:
        env_ids, returns, lengths, extras = (
            zip(*self._kept, strict=True) if self._kept else [()] * 4
        )
        names = dict.fromkeys(name for figures in extras if figures for name in figures)
        stats = EpisodeStats(
            self._count,
            self._return_sum / self._count if self._count else math.nan,
            self._length_sum / self._count if self._count else math.nan,
            _frozen(returns, np.float64),
            _frozen(lengths, np.int64),
            _frozen(env_ids, np.int64),
            {
                name: _frozen([(row or {}).get(name, math.nan) for row in extras], np.float64)
                for name in names
            },
        )
        self._kept.clear()
        self._count, self._return_sum, self._length_sum = 0, 0.0, 0
        return stats


def joined_stats(parts: list[EpisodeStats], first_env_ids: list[int]) -> EpisodeStats:
    """The statistics of several pools, whose envs are numbered from `first_env_ids` on."""
    busy = [part for part in parts if part.episodes]
    count = sum(part.episodes for part in busy)
    names = dict.fromkeys(name for part in parts for name in part.extras)

    def join(arrays: list[np.ndarray], dtype: Any) -> np.ndarray:
        return _frozen(np.concatenate(arrays)[-_KEPT_EPISODES:], dtype)

    def extra(part: EpisodeStats, name: str) -> np.ndarray:
        return part.extras.get(name, np.full(len(part.returns), math.nan))

    return EpisodeStats(
        count,
        sum(part.mean_return * part.episodes for part in busy) / count if count else math.nan,
        sum(part.mean_length * part.episodes for part in busy) / count if count else math.nan,
        join([part.returns for part in parts], np.float64),
        join([part.lengths for part in parts], np.int64),
        join([p.env_ids + first for p, first in zip(parts, first_env_ids, strict=True)], np.int64),
        {name: join([extra(part, name) for part in parts], np.float64) for name in names},
    )


def _frozen(values: Any, dtype: Any) -> np.ndarray:
    array = np.array(values, dtype)
    array.flags.writeable = False
    return array


class MonitorFiles:
    """A file for each env in Stable-Baselines3's monitor format. No earlier file is touched."""

    def __init__(
        self, folder: Any, indices: range, header: dict[str, Any], extra_names: list[str]
    ) -> None:
        self._folder = Path(folder).absolute()
        self._extra_names = extra_names
        self._started = time.time()
        columns = ",".join(["r", "l", "t", *extra_names])
        top = f"#{json.dumps({'t_start': self._started, **header})}\n{columns}\r\n"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._paths = self._create(indices, top)
        except OSError as error:
            raise self._unwritable(error) from error

    def append(self, env_id: int, total: float, length: int, extras: dict[str, float]) -> None:
        figures = [total, length, round(time.time() - self._started, 6)]
        figures += [extras.get(name, math.nan) for name in self._extra_names]
        try:
            _append_whole(self._paths[env_id], ",".join(map(str, figures)) + "\r\n")
        except OSError as error:
            raise self._unwritable(error) from error

    def _create(self, indices: range, top: str) -> list[Path]:
        for run in itertools.count():
            suffix = f".{run}.monitor.csv" if run else ".monitor.csv"
            created: list[Path] = []
            try:
                for index in indices:
                    path = self._folder / f"{index}{suffix}"
                    path.touch(exist_ok=False)
                    created.append(path)
                    _append_whole(path, top)
            except OSError as error:
                for path in created:
                    path.unlink()
                if not isinstance(error, FileExistsError):
                    raise
            else:
                break
        return created

    def _unwritable(self, error: OSError) -> OSError:
        return OSError(
            error.errno,
            f"Cannot write episode logs in {self._folder}: {error.strerror}. Earlier rows are "
            "whole. Free some space, or choose another log_dir",
        )


def _append_whole(path: Path, text: str) -> None:
    """Append all of `text` or none. No file stays open, as there may be thousands."""
    data = text.encode()
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        written = os.write(descriptor, data)
        if written < len(data):
            size_before = os.fstat(descriptor).st_size - written
            try:
                while written < len(data):
                    written += os.write(descriptor, data[written:])
            except OSError:
                os.ftruncate(descriptor, size_before)
                raise
    finally:
        os.close(descriptor)
