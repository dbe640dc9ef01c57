"""Dividing a reset, a `send` or a `call` into the commands for each worker."""

import bisect
import copy
import functools
import numbers
import pickle
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vecenv._core.messages import Command, command, result_of
from vecenv._core.records import CallResult, EnvRecord, EnvReset
from vecenv._engine.pool.requests import Request
from vecenv._engine.pool.settings import Settings

# Working out each env's seed and options for an explicit reset.


def plan_resets(
    records: list[EnvRecord], settings: Settings, seed: Any, options: dict[int, Any], as_task: bool
) -> dict[int, EnvReset]:
    """The reset of each env in `options`."""
    per_episode = settings.seeding == "episode"
    shared = _checked(seed) if seed is None or isinstance(seed, numbers.Number) else None
    listed = [None] * len(records)
    if seed is not None and shared is None:
        listed = _checked_list(seed, len(records))
    resets = {}
    for env_id, own_options in options.items():
        record, own_seed, root = records[env_id], listed[env_id], None
        if per_episode:
            root = shared if own_seed is None else own_seed
            if root is None and record.root_seed is None:
                root = secrets.randbits(63)
        elif shared is not None:
            own_seed = shared + settings.env_index_offset + env_id
        if not as_task and record.task is not None:
            both = isinstance(record.task, dict) and isinstance(own_options, dict)
            if both or own_options is None:
                own_options = {**record.task, **own_options} if both else record.task
        resets[env_id] = EnvReset(env_id, own_seed, root, copy.deepcopy(own_options))
    return resets


def _checked_list(seeds: Any, count: int) -> list[Any]:
    if getattr(seeds, "ndim", 1) == 0 or not hasattr(seeds, "__len__"):
        raise TypeError(f"seed must be None, a whole number or a list of them, not {seeds!r}.")
    if len(seeds) != count:
        raise ValueError(f"A list of seeds needs one for each of {count} envs, not {len(seeds)}.")
    return [_checked(seed) for seed in seeds]


def _checked(seed: Any) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"A seed must be a whole number or None, not {seed!r}.")
    if int(seed) < 0:
        raise ValueError(f"A seed must be 0 or more, not {seed}.")
    return int(seed)


# Splitting a `send` into commands.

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


# A `call` or `set_attr` on its way to the envs and back.


class Call:
    """Applies a pickled function to each env. `on_success` gets each position that worked,
    unless it has only read an attribute.
    """

    def __init__(
        self,
        subsets: list[EnvSubset],
        functions: list[bytes],
        on_success: Callable[[int], None] | None,
        expendable: bool,
    ) -> None:
        self._subsets = subsets
        self.requests = [
            Request.to(
                subset.worker,
                command(Command.CALL, subset.env_ids, [functions[i] for i in subset.positions]),
                functools.partial(_report_successes, subset, on_success),
                expendable=expendable,
            )
            for subset in subsets
        ]

    def answered(self) -> bool:
        return all(request.replies for request in self.requests)

    def values(self) -> list[Any]:
        """The results, in the caller's order.

        If any env has raised, the first one's exception is raised.
        """
        results: dict[int, CallResult] = {}
        for subset, request in zip(self._subsets, self.requests, strict=True):
            results.update(zip(subset.positions, request.result, strict=True))
        ordered = [results[position] for position in range(len(results))]
        for result in ordered:
            if result.error:
                raise result.error.unpack()
        return [pickle.loads(result.value) for result in ordered]


def _report_successes(
    subset: EnvSubset, on_success: Callable[[int], None] | None, replies: list[bytes]
) -> None:
    if on_success:
        for position, result in zip(subset.positions, result_of(replies[0]), strict=True):
            if not (result.error or result.only_read):
                on_success(position)
