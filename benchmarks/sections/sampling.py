"""Sampling, and overlap of inference with stepping."""

import functools
import time
from typing import Any

import numpy as np

from benchmarks.engines import lock_step
from benchmarks.envs import Computing
from benchmarks.section import Job, Options, Rows, figure
from benchmarks.workloads import WORKLOADS, Workload
from vecenv._bench.race import Contender, race, random_batches, repeating
from vecenv.sampling import Sampler, WorkerSampler

_ROLLOUT_STEPS = 32
_STEADY = Workload("envs of 1 ms x16", functools.partial(Computing, 0.001, 0.001), 16)


def jobs(options: Options) -> list[Job]:
    shares = [functools.partial(_share, name) for name in options.picked("cartpole64", "doom")]
    overlapped = [_STEADY, *(WORKLOADS[name] for name in options.picked("doom"))]
    return [*shares, *(functools.partial(_overlap, workload) for workload in overlapped)]


def rollouts(sampler: Sampler | WorkerSampler, steps: int = _ROLLOUT_STEPS) -> Contender:
    return repeating(lambda: int(sampler.steps(steps).valid.sum()))


def random_policy(envs: Any, seconds_per_row: float = 0) -> Any:
    """Hands out actions drawn beforehand, after waiting without a core as for a GPU."""
    batches, calls = random_batches(envs.single_action_space, envs.num_envs), [0]

    def policy(observations: np.ndarray) -> np.ndarray:
        if seconds_per_row:
            time.sleep(seconds_per_row * len(observations))
        calls[0] += 1
        return batches[calls[0] % len(batches)][: len(observations)]

    return policy


def _share(name: str, options: Options) -> Rows:
    workload = WORKLOADS[name]
    with lock_step(workload.make()) as bare, workload.make() as envs:
        sampled = rollouts(Sampler(envs, random_policy(envs)))
        standings = race({"bare": bare, "sampled": sampled}, options.rounds)
    share = figure(standings.ratio("sampled", "bare"))
    return {f"`Sampler.steps` as a share of bare stepping, {workload.title}": share}


def _overlap(workload: Workload, options: Options) -> Rows:
    with workload.make() as plain, workload.make() as halved:
        alone = race({"envs": rollouts(Sampler(plain, random_policy(plain)))}, rounds=3)
        policy = random_policy(plain, seconds_per_row=1 / alone.rate("envs"))
        contenders = {
            "in turn": rollouts(Sampler(plain, policy)),
            "overlap": rollouts(Sampler(halved, policy, overlap=True)),
        }
        gain = race(contenders, options.rounds).ratio("overlap", "in turn")
    return {f"Gain from `overlap=True`, {workload.title}": figure(gain, "x")}
