"""Finished episodes: the statistics behind `log()`, and the monitor files in `log_dir`."""

import collections
import itertools
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vecenv._core.columns import END
from vecenv._core.errors import LogWriteError, ignoring, reraise_interrupt
from vecenv._core.infos import Cells, Part
from vecenv._core.records import Description
from vecenv._engine.pool.settings import Settings

# The files in `log_dir`.


@dataclass
class _Row:
    path: Path
    text: str
    offset: int | None = None
    """Where it belongs, once a write has been tried. A second try then adds no second row."""

    def write(self) -> None:
        """Append all of it or none. No file stays open, as there may be thousands."""
        with open(self.path, "r+b", buffering=0) as file:
            if self.offset is None:
                self.offset = file.seek(0, os.SEEK_END)
            data = self.text.encode()
            file.seek(self.offset)
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(self.offset)
                raise


class MonitorFiles:
    """A file for each env in Stable-Baselines3's monitor format. No earlier file is touched.

    A row that cannot be written waits, so that the step which ended its episode still returns.
    """

    def __init__(self, settings: Settings, description: Description, factories: list[Any]) -> None:
        self.paths: list[Path] = []
        self.unwritten: collections.deque[_Row] = collections.deque()
        if settings.log_dir is None:
            return
        self._folder = Path(settings.log_dir).absolute()
        self._started = time.time()
        header = {"t_start": self._started, "env_id": description.title}
        columns = ",".join(["r", "l", "t", *description.extra_names])
        tops = {}
        for index, factory in enumerate(factories, settings.env_index_offset):
            task = getattr(factory, "_task_name", "")
            own = header | ({"env_id": task, "task": task} if task else {})
            tops[index] = f"#{json.dumps(own | settings.that_decide_results())}\n{columns}\r\n"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._create(tops)
        except OSError as error:
            raise self._unwritable(error, "Free some space, or choose another log_dir") from error

    def add(self, ends: np.ndarray, extras: list[list[float]]) -> None:
        seconds = round(time.time() - self._started, 6)
        for (total_reward, length, env_id, _, _), own in zip(ends.tolist(), extras, strict=True):
            text = ",".join(map(str, [total_reward, length, seconds, *own]))
            self.unwritten.append(_Row(self.paths[env_id], f"{text}\r\n"))
        self.try_to_write()

    def try_to_write(self) -> None:
        with ignoring(LogWriteError):
            self.write()

    def write(self) -> None:
        try:
            while self.unwritten:
                self.unwritten[0].write()
                self.unwritten.popleft()
        except OSError as error:
            advice = (
                "Nothing is lost, and this call has moved no env. Free some space or put the files "
                "back, then repeat it, and the missing rows are written"
            )
            raise self._unwritable(error, advice) from error

    def _create(self, tops: dict[int, str]) -> None:
        """`tops` has the first two lines of each env's file, by its index."""
        for run in itertools.count():
            suffix = f".{run}.monitor.csv" if run else ".monitor.csv"
            try:
                for index, top in tops.items():
                    path = self._folder / f"{index}{suffix}"
                    path.touch(exist_ok=False)
                    self.paths.append(path)
                    _Row(path, top).write()
                return
            except OSError as error:
                while self.paths:
                    self.paths.pop().unlink()
                if not isinstance(error, FileExistsError):
                    raise

    def _unwritable(self, error: OSError, advice: str) -> OSError:
        reraise_interrupt(error)
        message = f"Cannot write episode logs in {self._folder}: {error.strerror}. {advice}"
        return LogWriteError(error.errno, message)


# Finished episodes: the statistics behind `log()`.

_KEPT_EPISODES = 10_000
_MOST_CHUNKS = 1024
_MOST_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class EpisodeStats:
    """The episodes that have finished since the last `log()`.

    Attributes:
        episodes: How many there are.
        mean_return: Over all of them, or NaN if there are none.
        mean_length: Likewise, in agent steps.
        returns: Those of the last 10,000 episodes, in the order in which they ended.
        lengths: Likewise.
        env_ids: The env that played each of them.
        extras: Other figures by name, such as Doom's "kills", each as an array like `returns`.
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
