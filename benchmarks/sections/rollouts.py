"""Rollouts in the workers."""

import contextlib
import functools
import time
from statistics import linear_regression, median
from typing import Any

import numpy as np

import vecenv
from benchmarks.envs import Free
from benchmarks.section import Job, Options, Rows, figure
from benchmarks.sections.sampling import random_policy, rollouts
from benchmarks.workloads import WORKLOADS, Workload
from vecenv._bench.limit import limit
from vecenv._bench.race import megabytes, process_tree, race
from vecenv.sampling import Sampler, WorkerSampler

_STEPS = 64
_ENVS_PER_WORKER = 4
_WEIGHTS = np.zeros(250_000, np.float32)


def jobs(options: Options) -> list[Job]:
    picked = options.picked("cartpole8", "cartpole64", "halfcheetah", "hopper", "pong", "doom")
    shares = [functools.partial(_shares, WORKLOADS[name]) for name in picked]
    return [*shares, *[_with_a_network] * len(options.picked("doom")), _memory, _parents_cost]


def _shares(workload: Workload, options: Options) -> Rows:
    with contextlib.ExitStack() as stack:
        contenders = {"limit": stack.enter_context(limit(workload.factory(), workload.num_envs))}
        for kind in (Sampler, WorkerSampler):
            envs = stack.enter_context(workload.make())
            contenders[kind.__name__] = rollouts(kind(envs, random_policy(envs)), _STEPS)
        standings = race(contenders, options.rounds)
    return {
        f"`{name}` as a share of the limit, {workload.title}": figure(
            standings.ratio(name, "limit")
        )
        for name in ("Sampler", "WorkerSampler")
    }


def _with_a_network(options: Options) -> Rows:
    import torch

    from benchmarks.networks import SmallPolicy
    from vecenv.torch import TorchPolicy, compile_policy

    torch.set_num_threads(1)
    network, doom = SmallPolicy(8), WORKLOADS["doom"]
    with doom.make() as first, doom.make() as second, doom.make() as third:
        compiled = compile_policy(network, first.reset()[0], required=True)
        contenders = {
            "compiled": rollouts(WorkerSampler(first, compiled), _STEPS),
            "workers": rollouts(WorkerSampler(second, TorchPolicy(network)), _STEPS),
            "central": rollouts(Sampler(third, TorchPolicy(network)), _STEPS),
        }
        standings = race(contenders, options.rounds)
    return {
        f"`WorkerSampler` against `Sampler` with a small CNN, {doom.title}": figure(
            standings.ratio("workers", "central"), "x"
        ),
        "Further gain from `compile_policy`": figure(standings.ratio("compiled", "workers"), "x"),
    }


class _Idle:
    def set_weights(self, weights: np.ndarray) -> None:
        self.weights = weights

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return np.zeros(len(observations), np.int64)


def _train(sampler: WorkerSampler, count: int) -> Any:
    """A training loop with nothing to learn. It holds each rollout while the next is played."""
    for _ in range(count):
        sampler.set_weights(_WEIGHTS)
        sampler.steps_async(_STEPS)
        rollout = sampler.steps_wait()
    return rollout


def _memory(options: Options) -> Rows:
    with vecenv.make(functools.partial(Free, (84, 84)), 8, max_restarts=1) as envs:
        sampler = WorkerSampler(envs, _Idle())
        _train(sampler, 100)
        before = megabytes(process_tree())
        _train(sampler, 1000)
        after = megabytes(process_tree())
    return {
        "Memory over all processes (PSS), after 100 rollouts": figure(before, "MB"),
        "The same after 1,000 more": figure(after, "MB"),
    }


def _parents_cost(options: Options) -> Rows:
    costs = {workers: _parents_seconds(workers, options.rounds) for workers in (4, 16, 64)}
    rows = {
        f"Parent's CPU time per rollout, {workers} workers": figure(1e3 * seconds, "ms")
        for workers, seconds in costs.items()
    }
    slope, fixed = linear_regression(list(costs), list(costs.values()))
    for cores in (64, 1024):
        for milliseconds in (0.1, 1):
            work = milliseconds / 1e3 * _STEPS * _ENVS_PER_WORKER
            name = f"Projection: share of the limit on {cores:,} cores, {milliseconds:g} ms a step"
            rows[name] = figure(work / (work + fixed + slope * cores))
    return rows


def _parents_seconds(workers: int, rounds: int) -> float:
    factory, costs = functools.partial(Free, episode_steps=100), []
    with vecenv.make(factory, workers * _ENVS_PER_WORKER, num_workers=workers) as envs:
        sampler = WorkerSampler(envs, _Idle())
        _train(sampler, 2)
        for _ in range(rounds):
            began = time.process_time()
            _train(sampler, 5)
            costs.append((time.process_time() - began) / 5)
    return median(costs)
