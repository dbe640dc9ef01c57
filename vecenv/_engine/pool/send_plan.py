"""Splitting a `send` into commands."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

_SECONDS_PER_REPLY = 0.003
_TIME_EVERY = 16


@dataclass(slots=True)
class EnvSubset:
    """Some envs of one worker, and their positions in the caller's list."""

    worker: int
    env_ids: list[int]
    positions: Sequence[int]


class SendPlanner:
    """Each command is answered on its own. Slow envs get one each, so that none waits for its
    neighbour. Fast ones share a command, which would otherwise cost more than their step.
    """

    def __init__(self, shares: list[range], has_threads: bool) -> None:
        self._has_threads = has_threads
        self._worker_of = [worker for worker, share in enumerate(shares) for _ in share]
        self._step_seconds = [0.0] * len(shares)
        self._sizes = [1] * len(shares)
        self._sends = 0

    def split(self, env_ids: Sequence[int], whole: bool = False) -> list[EnvSubset]:
        """The envs of each command. With `whole`, one command for each worker concerned."""
        workers = [*map(self._worker_of.__getitem__, env_ids)]
        if workers and len(workers) == workers.count(workers[0]) <= self._sizes[workers[0]]:
            return [EnvSubset(workers[0], [*env_ids], range(len(workers)))]  # As `recv` gave them.
        order = sorted(range(len(workers)), key=workers.__getitem__)
        workers.sort()
        subsets, start = [], 0
        while start < len(workers):
            worker = workers[start]
            stop = bisect.bisect(workers, worker, start)
            positions = order[start : stop if whole else min(stop, start + self._sizes[worker])]
            subsets.append(EnvSubset(worker, [*map(env_ids.__getitem__, positions)], positions))
            start += len(positions)
        return subsets

    def wants_times(self) -> bool:
        """Whether this `send` should ask how long its steps take, which lengthens the replies."""
        self._sends += 1
        is_due = self._sends % _TIME_EVERY == 0 or 0.0 in self._step_seconds
        return is_due and not self._has_threads

    def note_time(self, worker: int, step_seconds: float) -> None:
        if step_seconds and not self._has_threads:
            mean = 0.9 * (self._step_seconds[worker] or step_seconds) + 0.1 * step_seconds
            self._step_seconds[worker] = mean
            self._sizes[worker] = max(int(_SECONDS_PER_REPLY / mean), 1)
