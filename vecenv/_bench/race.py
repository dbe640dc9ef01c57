"""Comparing speeds on a machine whose own speed drifts: contenders take turns in short slices."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median, quantiles
from typing import NamedTuple

from vecenv._bench.usage import cpu_seconds, process_tree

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
    """Of parts that worked side by side. Rates add up, whichever ran over its time."""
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
