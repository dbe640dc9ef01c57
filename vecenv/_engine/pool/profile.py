"""Where the time went."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

import numpy as np

from vecenv._core.messages import Command, command, result_of
from vecenv._core.records import WorkerTimes
from vecenv._engine.pool.requests import Request, Requests

_MOSTLY = 0.5
_CLEAR_SECONDS = 0.05
"""The system counts CPU time in hundredths of a second."""


@dataclass(frozen=True)
class WorkerProfile:
    """One worker's seconds. The figures add up to the profile's `seconds`."""

    env_ids: range
    steps: float
    resets: float
    transport: float
    """Reading commands and writing infos, and idling while the parent does its part of that."""
    waiting: float
    """Idle while the parent waited for a slower worker."""
    caller: float
    """Idle while the caller's own code ran."""
    policy: float = 0.0
    """In a `WorkerSampler`'s policy."""
    blocked: float = 0.0
    """The part of `steps` and `resets` in which the envs needed no core, at the least."""


@dataclass(frozen=True)
class Profile:
    """Seconds since the first reset, or since the last `profile()`. It prints as a table."""

    seconds: float
    caller: float
    """In the caller's own code, between calls."""
    waiting: float
    """Inside calls, waiting for the workers."""
    transport: float
    """Inside calls, sending commands, and assembling results with their infos."""
    workers: tuple[WorkerProfile, ...]
    threads: int = 1
    """How many of a worker's envs could run at once."""
    wrappers: Mapping[str, float] = field(default_factory=dict)
    """After `profile(wrappers=True)`: the seconds of all envs' steps in the own code of each
    wrapper, by its class, from the outermost one in. The env itself comes last.
    """

    def __str__(self) -> str:
        def line(label: str, *figures: float | None) -> str:
            cells = ["-" if x is None else f"{x / (self.seconds or 1):.1%}" for x in figures]
            cells = cells[: len(columns)]
            return f"{label:<28}" + "".join(f"{cell:>11}" for cell in cells)

        columns = ["env steps", "resets", "transport", "waiting", "your code"]
        columns += ["policy"] * any(worker.policy for worker in self.workers)
        lines = [f"{f'Share of {self.seconds:.3f} s':<28}" + "".join(f"{c:>11}" for c in columns)]
        for number, w in enumerate(self.workers):
            label = f"worker {number} (envs {w.env_ids[0]}-{w.env_ids[-1]})"
            lines.append(line(label, w.steps, w.resets, w.transport, w.waiting, w.caller, w.policy))
        lines.append(line("caller", None, None, self.transport, self.waiting, self.caller, None))
        return "\n".join([*lines, *self._wrapper_lines(), *self._advice()])

    __repr__ = __str__

    @property
    def blocked_share(self) -> float:
        """The share of the envs' time in which they waited for something, and did not compute."""
        in_envs = sum(worker.steps + worker.resets for worker in self.workers)
        return sum(worker.blocked for worker in self.workers) / in_envs if in_envs else 0.0

    def _wrapper_lines(self) -> list[str]:
        if not (total := sum(self.wrappers.values())):
            return []
        width = max(28, *(len(name) + 1 for name in self.wrappers))
        rows = [f"{name:<{width}}{own / total:>11.1%}" for name, own in self.wrappers.items()]
        return ["", f"{'Share of the env steps':<{width}}{'own code':>11}", *rows]

    def _advice(self) -> list[str]:
        most = max(len(worker.env_ids) for worker in self.workers)
        blocked = sum(worker.blocked for worker in self.workers)
        if self.blocked_share < _MOSTLY or blocked < _CLEAR_SECONDS:
            return []
        finding = f"The envs wait, and need no core, for {self.blocked_share:.0%} of their time."
        if self.threads < most:
            return ["", f"{finding} With threads={most}, a worker's envs would wait side by side."]
        means = " and threads" * (self.threads == 1)
        return ["", f"{finding} With more envs{means}, more would wait side by side."]


class Profiler:
    def __init__(self, shares: list[range], threads: int) -> None:
        self._threads = threads
        self.in_calls = self.waiting = 0.0
        self._shares = shares
        self._since: float | None = None
        self._worker_times = np.zeros((len(shares), len(WorkerTimes._fields) - 1))
        self._layers = collections.Counter[str]()

    def start(self, now: float) -> None:
        self._since = self._since or now

    def take(self, requests: Requests, times_layers: bool) -> Profile:
        now, message = perf_counter(), command(Command.PROFILE, times_layers)
        requests.submit(
            Request.to(worker, message, partial(self._add, worker), expendable=True)
            for worker in range(len(self._shares))
        )
        requests.wait()
        seconds = now - (self._since or now)
        caller, transport = (
            max(seconds - self.in_calls, 0.0),
            max(self.in_calls - self.waiting, 0.0),
        )
        rows = []
        for env_ids, times in zip(self._shares, self._worker_times.tolist(), strict=True):
            steps, resets, own_transport, policy, on_cores = times
            blocked = max(steps + resets - on_cores, 0.0) if on_cores >= 0 else 0.0
            # Work fills the parent's wait first. With `send`, more overlaps the caller's time.
            idle = max(seconds - steps - resets - own_transport - policy, 0.0)
            for_caller = min(idle, caller)
            for_parent = min(idle - for_caller, transport)
            for_others = idle - for_caller - for_parent
            own_transport += for_parent
            rows.append(
                WorkerProfile(
                    env_ids, steps, resets, own_transport, for_others, for_caller, policy, blocked
                )
            )
        layers, self._layers = dict(self._layers), collections.Counter()
        profile = Profile(
            seconds, caller, self.waiting, transport, tuple(rows), self._threads, layers
        )
        self._since = perf_counter()
        self.in_calls = self.waiting = self._worker_times[:] = 0.0
        return profile

    def _add(self, worker: int, replies: list[bytes]) -> None:
        *times, layers = result_of(replies[0])
        self._worker_times[worker] += times
        self._layers.update(layers)
