"""The envs that `send` started and `recv` has not returned yet."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from vecenv._engine.protocol.infos import info_rows
from vecenv._engine.protocol.messages import Report

_SECONDS_PER_REPLY = 0.0005


class Flights:
    def __init__(self, shares: list[range]) -> None:
        self.env_ids: set[int] = set()
        self.landed: collections.deque[int] = collections.deque()
        """Envs whose results wait for `recv`, in order of arrival."""
        self.infos: dict[int, dict[Any, Any]] = {}
        self.ends: dict[int, tuple[Any, ...]] = {}
        self.worker_of = [worker for worker, share in enumerate(shares) for _ in share]
        self._step_seconds: list[float | None] = [None] * len(shares)

    def plan(self, env_ids: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        """Split a `send` into commands: (worker, positions in `env_ids`).

        Each command is answered on its own. Slow envs get one each, so that none waits for its
        neighbour. Fast ones share a command, which would otherwise cost more than their step.
        """
        by_worker: dict[int, list[int]] = {}
        for position, env_id in enumerate(env_ids):
            by_worker.setdefault(self.worker_of[env_id], []).append(position)
        for worker, positions in by_worker.items():
            seconds = self._step_seconds[worker]
            size = max(int(_SECONDS_PER_REPLY / seconds), 1) if seconds else 1
            for start in range(0, len(positions), size):
                yield worker, positions[start : start + size]

    def land(self, env_ids: list[int], report: Report) -> None:
        worker = self.worker_of[env_ids[0]]
        seconds = report.seconds / len(env_ids)
        self._step_seconds[worker] = 0.9 * (self._step_seconds[worker] or seconds) + 0.1 * seconds
        if report.infos:
            self.infos.update(info_rows([report.infos]))
        for end in report.ends:
            self.ends[end[0]] = end
        self.landed.extend(env_ids)

    def take(self, count: int) -> tuple[list[int], list[tuple[int, Any]], list[tuple[Any, ...]]]:
        """The first `count` envs to land, with their infos and ends numbered by row."""
        env_ids = [self.landed.popleft() for _ in range(count)]
        self.env_ids.difference_update(env_ids)
        infos, ends = [], []
        if self.infos or self.ends:
            for row, env_id in enumerate(env_ids):
                if env_id in self.infos:
                    infos.append((row, self.infos.pop(env_id)))
                if env_id in self.ends:
                    ends.append((row, *self.ends.pop(env_id)[1:]))
        return env_ids, infos, ends

    def clear(self) -> None:
        for collection in (self.env_ids, self.landed, self.infos, self.ends):
            collection.clear()
