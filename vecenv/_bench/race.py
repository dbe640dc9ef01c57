"""Comparing speeds on a machine whose own speed drifts: contenders take turns in short slices."""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median, quantiles
from typing import Any, NamedTuple

import numpy as np
import psutil
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from vecenv._core.processes import has_proc

# CPU time and memory of a process and its descendants. Where there is no /proc, both are NaN.


def process_tree() -> list[int]:
    """This process and all its descendants."""
    return [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time so far, over all threads of those `pids` that still exist."""
    if not has_proc():
        return math.nan
    total = 0.0
    for pid in pids:
        # Linux's id for a process's CPU clock. The ticks in /proc are too coarse for a slice.
        with contextlib.suppress(OSError):
            total += time.clock_gettime((~pid << 3) | 2)
    return total


def megabytes(pids: Iterable[int], kind: str = "Pss") -> float:
    """Resident memory: "Pss" splits a shared page among its users, "Rss" charges it to each."""
    if not has_proc():
        return math.nan
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += getattr(psutil.Process(pid).memory_full_info(), kind.lower())
    return total / 1e6


# The race.

SLICE_SECONDS = 0.3
ROUNDS_FOR_SPREAD = 4


class Slice(NamedTuple):
    """The real transitions that a contender made in one turn, and how long it took."""

    steps: float
    seconds: float

    @property
    def rate(self) -> float:
        return self.steps / self.seconds


def combined(slices: list[Slice]) -> Slice:
    """One slice for parts that worked side by side.

    Their rates add up, even if one ran over its time.
    """
    longest = max(turn.seconds for turn in slices)
    return Slice(sum(turn.rate for turn in slices) * longest, longest)


Contender = Callable[[float], Slice]
"""Works for about the given seconds, and leaves its processes idle when it returns."""


@dataclass(frozen=True)
class Standings:
    """Each contender's slices, one per round, and the CPU time spent in all of them."""

    slices: dict[str, list[Slice]]
    cpu_seconds: dict[str, float]

    def rate(self, name: str) -> float:
        return median(turn.rate for turn in self.slices[name])

    def ratios(self, name: str, baseline: str) -> list[float]:
        rounds = zip(self.slices[name], self.slices[baseline], strict=True)
        return [ours.rate / theirs.rate for ours, theirs in rounds if theirs.steps]

    def ratio(self, name: str, baseline: str) -> float:
        """The median of the per-round ratios, in which a slow minute cancels out."""
        return median(self.ratios(name, baseline) or [math.nan])

    def figures(self, name: str, baseline: str, frame_skip: int) -> dict[str, float]:
        steps = sum(turn.steps for turn in self.slices[name])
        seconds = sum(turn.seconds for turn in self.slices[name])
        return {
            "share": self.ratio(name, baseline),
            "steps_per_second": self.rate(name),
            "frames_per_second": self.rate(name) * frame_skip,
            "cores_busy": self.cpu_seconds[name] / seconds,
            "cpu_us_per_step": 1e6 * self.cpu_seconds[name] / steps if steps else math.nan,
        }


def quartiles(rounds: list[float]) -> tuple[float, float]:
    """The first and the third. NaN for so few rounds that they would understate the spread."""
    if len(rounds) < ROUNDS_FOR_SPREAD:
        return math.nan, math.nan
    low, _, high = quantiles(rounds)
    return low, high


def race(
    contenders: Mapping[str, Contender], rounds: int, slice_seconds: float = SLICE_SECONDS
) -> Standings:
    """Warm every contender up, then give each one slice per round."""
    for contender in contenders.values():
        contender(slice_seconds / 2)
    tree = process_tree()
    names = list(contenders)
    standings = Standings({name: [] for name in names}, dict.fromkeys(names, 0.0))
    for _ in range(rounds):
        for name in names:
            cpu_before = cpu_seconds(tree)
            standings.slices[name].append(contenders[name](slice_seconds))
            standings.cpu_seconds[name] += cpu_seconds(tree) - cpu_before
        # So that nobody always inherits the same neighbour's caches and spinning threads.
        names.reverse()
    return standings


def repeating(work: Callable[[], float]) -> Contender:
    """A contender that calls `work`, which returns the transitions it made, at least once."""

    def contender(seconds: float) -> Slice:
        clock = time.perf_counter
        start = clock()
        steps = work()
        while (elapsed := clock() - start) < seconds:
            steps += work()
        return Slice(steps, elapsed)

    return contender


# Driving a vector env with random actions, at next to no cost of the driver's own.

_SAMPLED_BATCHES = 512


def random_batches(space: Space, rows: int, seed: int = 0) -> list[Any]:
    """Batches of actions to cycle through: drawing one costs more than a cheap env's step."""
    batched = batch_space(space, rows)
    batched.seed(seed)
    return [batched.sample() for _ in range(_SAMPLED_BATCHES)]


class Stepper:
    """Makes contenders of a freshly reset vector env with next-step autoreset.

    The filler step after an episode's end is not counted. During a slice the flags are only
    copied; they are counted after the clock has stopped.
    """

    def __init__(self, envs: Any, num_envs: int, action_space: Space) -> None:
        self._envs = envs
        self._num_envs = num_envs
        self._action_space = action_space
        self._filler_due = np.zeros(num_envs, bool)

    @classmethod
    def after_reset(cls, envs: Any) -> "Stepper":
        envs.reset(seed=0)
        return cls(envs, envs.num_envs, envs.single_action_space)

    def lock_step(self) -> Contender:
        batches = self._batches(self._num_envs)

        def contender(seconds: float) -> Slice:
            step, clock = self._envs.step, time.perf_counter
            terminations, truncations = bytearray(), bytearray()
            start = clock()
            for actions in batches:
                # The observation is held through the next step, as in any real loop.
                _observations, _, terminated, truncated, _ = step(actions)
                terminations += terminated.tobytes()
                truncations += truncated.tobytes()
                if (elapsed := clock() - start) >= seconds:
                    break
            env_ids = np.arange(len(terminations)) % self._num_envs
            return Slice(self._real_steps(env_ids, terminations, truncations), elapsed)

        return contender

    def first_ready(self, batch_size: int) -> Contender:
        """Keeps every env in flight and answers `batch_size` at a time, with `send` and `recv`."""
        openings, batches = self._batches(self._num_envs), self._batches(batch_size)

        def contender(seconds: float) -> Slice:
            send, recv, clock = self._envs.send, self._envs.recv, time.perf_counter
            terminations, truncations, env_ids = bytearray(), bytearray(), []
            in_flight = self._num_envs
            start = clock()
            send(next(openings))
            while in_flight:
                _observations, _, terminated, truncated, _, ready = recv(min(batch_size, in_flight))
                if in_flight == self._num_envs and clock() - start < seconds:
                    send(next(batches), ready)
                else:
                    in_flight -= len(ready)
                terminations += terminated.tobytes()
                truncations += truncated.tobytes()
                env_ids.append(ready)
            elapsed = clock() - start
            steps = self._real_steps(np.concatenate(env_ids), terminations, truncations)
            return Slice(steps, elapsed)

        return contender

    def _batches(self, rows: int) -> Iterator[Any]:
        return itertools.cycle(random_batches(self._action_space, rows))

    def _real_steps(
        self, env_ids: np.ndarray, terminations: bytearray, truncations: bytearray
    ) -> int:
        ended = np.frombuffer(terminations, bool) | np.frombuffer(truncations, bool)
        fillers = self._filler_due.sum() + ended.sum()
        self._filler_due[env_ids] = ended  # of an env's rows, the last one stays
        return int(len(ended) - fillers + self._filler_due.sum())
