"""Many workers and many envs."""

import contextlib
import functools
import itertools
import time
from statistics import median

import numpy as np

import vecenv
from benchmarks.engines import lock_step
from benchmarks.envs import Free, Reporting
from benchmarks.section import Job, Options, Rows, figure
from vecenv._bench.race import race

_WORKER_COUNTS = (2, 4, 8, 16, 32, 64)
_ENV_COUNTS = (64, 256, 1024, 4096)
_ENVS_PER_WORKER = 4
_SLEEP_SECONDS = 0.002
_WARM_UP_STEPS = 300
"""Until the episode log has all its memory."""
_KINDS = {
    "nothing but observations": (False, False),
    "four infos": (True, False),
    "episode ends": (False, True),
    "four infos and episode ends": (True, True),
}


def jobs(options: Options) -> list[Job]:
    return [_results, _workers, _envs]


def _results(options: Options) -> Rows:
    few, many = _WORKER_COUNTS[0], _WORKER_COUNTS[-1]
    count = many * _ENVS_PER_WORKER
    costs: dict[str, list[float]] = {}
    with contextlib.ExitStack() as stack:
        started = {}
        for (kind, flags), workers in itertools.product(_KINDS.items(), (few, many)):
            factory = functools.partial(Reporting, 0, *flags)
            # Forks, or so many workers would not fit into a small machine's memory.
            envs = vecenv.make(factory, count, num_workers=workers, context="fork")
            name = f"Parent's CPU time in `step_wait`, {kind}, {workers} workers"
            started[name] = stack.enter_context(envs)
            envs.reset(seed=0)
            for _ in range(_WARM_UP_STEPS):
                envs.step(np.zeros(count, np.int64))
        for _ in range(options.rounds * 4):
            for name, envs in started.items():
                envs.step_async(np.zeros(count, np.int64))
                time.sleep(0.03)  # Until every worker has answered.
                began = time.process_time()
                envs.step_wait()
                costs.setdefault(name, []).append(1e6 * (time.process_time() - began))
    return {name: figure(median(own), "us") for name, own in costs.items()}


def _workers(options: Options) -> Rows:
    costs = {count: _parent_microseconds(count, options.rounds) for count in _WORKER_COUNTS}
    rows = {
        f"Parent's CPU time per step, {count} workers": figure(cost, "us")
        for count, cost in costs.items()
    }
    cores = _WORKER_COUNTS[-1]
    for milliseconds in (0.1, 1, 10):
        work = 1000 * milliseconds
        name = (
            f"Projection: share of the limit on {cores} cores, "
            f"{milliseconds:g} ms of env time per worker per step"
        )
        rows[name] = figure(work / (work + costs[cores]))
    return rows


def _parent_microseconds(workers: int, rounds: int) -> float:
    actions, costs = np.zeros(workers * _ENVS_PER_WORKER, np.int64), []
    factory = functools.partial(Reporting, _SLEEP_SECONDS, has_infos=True, has_ends=True)
    with vecenv.make(factory, len(actions), num_workers=workers) as envs:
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
