"""Finished episodes: the statistics behind `log()`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.columns import END
from vecenv._data.infos import Cells, Part
from vecenv._engine.pool.monitor import MonitorFiles

_KEPT_EPISODES = 10_000
_MOST_CHUNKS = 1024
_MOST_BYTES = 1 << 20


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


class _Episodes(NamedTuple):
    """The last few of them, and sums over all."""

    ends: np.ndarray
    extras: dict[str, np.ndarray]
    number: int
    return_sum: float
    length_sum: int

    @staticmethod
    def of(records: bytes, extras: dict[str, np.ndarray]) -> "_Episodes":
        ends = np.frombuffer(records, END)
        ends = ends[ends["length"] > 0]
        with np.errstate(all="ignore"):  # Returns may be infinite.
            sums = float(ends["total_reward"].sum()), int(ends["length"].sum())
        return _Episodes(ends, extras, len(ends), *sums)


class EpisodeLog:
    """`take` may come from any thread or signal handler, even during a step.

    Python switches to those only at calls and loops, so the chunks are exchanged between two.
    """

    def __init__(self, files: MonitorFiles, extra_names: list[str]) -> None:
        self._files, self._extra_names = files, extra_names
        self.writes_files = bool(files.paths)
        self.latest_extras: dict[int, list[float]] = {}
        """Of each env's last episode, by `extra_names`, whether or not `take` has returned it."""
        self._chunks: list[bytes | _Episodes] = []
        self._bytes = 0

    def add(self, records: bytes, extras: Sequence[Part] = ()) -> None:
        """`records` are of the type `END`. Without `extras`, some may be empty."""
        chunk = self._with_extras(records, extras) if extras or self.writes_files else records
        self._chunks.append(chunk)
        self._bytes += len(records)
        if self._bytes > _MOST_BYTES or len(self._chunks) > _MOST_CHUNKS:
            chunks, self._bytes = self._chunks, 0
            joined = _joined(chunks)
            if self._chunks is chunks:
                self._chunks = [joined]

    def take(self) -> EpisodeStats:
        chunks, self._chunks = self._chunks, []
        ends, extras, count, return_sum, length_sum = _joined(chunks)
        return EpisodeStats(
            count,
            return_sum / count if count else math.nan,
            length_sum / count if count else math.nan,
            _frozen(ends["total_reward"], np.float64),
            _frozen(ends["length"], np.int64),
            _frozen(ends["env_id"], np.int64),
            {name: _frozen(column, np.float64) for name, column in extras.items()},
        )

    def _with_extras(self, records: bytes, extras: Sequence[Part]) -> _Episodes:
        episodes = _Episodes.of(records, {})
        missing = np.full(episodes.number, math.nan)
        for rows, figures in extras:
            for name, value in figures.items():
                if name not in episodes.extras:
                    episodes.extras[name] = missing.copy()
                episodes.extras[name][rows] = value.array[rows] if type(value) is Cells else value
        columns = [episodes.extras.get(name, missing) for name in self._extra_names]
        table = np.reshape(columns, (len(columns), len(missing))).T.tolist()
        self.latest_extras.update(zip(episodes.ends["env_id"].tolist(), table, strict=True))
        if self.writes_files:
            self._files.add(episodes.ends, table)
        return episodes


def _joined(chunks: list[bytes | _Episodes]) -> _Episodes:
    parts: list[Any] = []
    for is_raw, run in itertools.groupby([b"", *chunks], lambda chunk: type(chunk) is bytes):
        alike: list[Any] = [*run]
        parts += [_Episodes.of(b"".join(alike), {})] if is_raw else alike
    names = dict.fromkeys(name for part in parts for name in part.extras)
    extras = {
        name: np.concatenate([p.extras.get(name, np.full(len(p.ends), math.nan)) for p in parts])
        for name in names
    }
    ends, _, numbers, returns, lengths = zip(*parts, strict=True)
    return _Episodes(
        np.frombuffer(b"".join(ends), END)[-_KEPT_EPISODES:],
        {name: column[-_KEPT_EPISODES:] for name, column in extras.items()},
        *map(sum, (numbers, returns, lengths)),
    )


def _frozen(values: Any, dtype: Any) -> np.ndarray:
    array = np.array(values, dtype)
    array.flags.writeable = False
    return array
