"""The files in `log_dir`."""

import collections
import itertools
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vecenv._base.errors import LogWriteError, ignoring, reraise_interrupt
from vecenv._data.records import Description
from vecenv._engine.pool.settings import Settings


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
