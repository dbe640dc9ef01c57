"""Many workers and many envs."""

import contextlib
import functools
import itertools
import time
from statistics import median

import numpy as np

import vecenv
from benchmarks.engines import lock_step
from benchmarks.envs import Free, Sleeping
from benchmarks.section import Job, Options, Rows, figure
from vecenv._bench.race import race

_WORKER_COUNTS = (2, 4, 8, 16, 32, 64)
_ENV_COUNTS = (64, 256, 1024, 4096)
_SLEEP_SECONDS = 0.005
_PROJECTED_CORES = 64


def jobs(options: Options) -> list[Job]:
    return [_workers, _envs]


def _workers(options: Options) -> Rows:
    costs = {count: _parent_microseconds(count, options.rounds) for count in _WORKER_COUNTS}
    rows = {
        f"Parent's CPU time per step, {count} workers": figure(cost, "us")
        for count, cost in costs.items()
    }
    # The median of the pairwise slopes: with a core per worker the parent polls, and a fitted
    # line would let that one high point flatten the slope.
    slope = median((costs[b] - costs[a]) / (b - a) for a, b in itertools.combinations(costs, 2))
    fixed = max(0, median(cost - slope * count for count, cost in costs.items()))
    rows["Parent's CPU time per worker per step (slope)"] = figure(slope, "us")
    for milliseconds in (0.1, 1, 10):
        work = 1000 * milliseconds
        name = (
            f"Projection: share of the limit on {_PROJECTED_CORES} cores, "
            f"{milliseconds:g} ms of env time per worker per step"
        )
        rows[name] = figure(work / (work + fixed + slope * _PROJECTED_CORES))
    return rows


def _parent_microseconds(workers: int, rounds: int) -> float:
    actions, costs = np.zeros(workers, np.int64), []
    factory = functools.partial(Sleeping, _SLEEP_SECONDS)
    with vecenv.make(factory, workers, num_workers=workers) as envs:
        envs.reset(seed=0)
        for _ in range(rounds):
            began = time.process_time()
            for _ in range(20):
                envs.step(actions)
            costs.append(1e6 * (time.process_time() - began) / 20)
    return median(costs)


def _envs(options: Options) -> Rows:
    with contextlib.ExitStack() as stack:
        contenders = {
            f"{count:,}": stack.enter_context(lock_step(vecenv.make(Free, count)))
            for count in _ENV_COUNTS
        }
        standings = race(contenders, options.rounds)
    fewest, *_, most = contenders
    rows = {
        f"Time per env step with {count} envs that do nothing": figure(
            1e6 / standings.rate(count), "us"
        )
        for count in contenders
    }
    growth = figure(standings.ratio(fewest, most), "x")
    return rows | {f"Time per env step with {most} envs against {fewest}": growth}
