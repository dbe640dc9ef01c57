"""Ray."""

import contextlib
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np
import psutil

from benchmarks.engines import lock_step
from benchmarks.envs import Free
from benchmarks.section import Job, Options, Rows, figure
from benchmarks.sections.sampling import rollouts
from benchmarks.workloads import WORKLOADS
from vecenv._bench.race import Stepper, race, repeating
from vecenv._core.system import usable_cores
from vecenv.sampling import Sampler

_ROLLOUT_STEPS = 64
_NODES, _CORES_PER_NODE, _ENVS_PER_CORE = 16, 64, 4
_BYTES_PER_SECOND = 25e9 / 8


def jobs(options: Options) -> list[Job]:
    return [_measure]


@contextlib.contextmanager
def _two_nodes() -> Iterator[None]:
    """The driver's node has no CPUs to give, so that all traffic crosses the loopback device."""
    import ray
    from ray.cluster_utils import Cluster

    from vecenv.cluster._runtime import NO_TPU, loopback_only

    with loopback_only():
        cluster = Cluster()
        try:
            for cpus in (0, usable_cores()):
                cluster.add_node(num_cpus=cpus, resources=NO_TPU, include_dashboard=False)
            ray.init(address=cluster.address, logging_level="ERROR")
            yield
        finally:
            ray.shutdown()
            cluster.shutdown()


def _measure(options: Options) -> Rows:
    from vecenv.cluster import RaySampler, RayVecEnv

    doom = WORKLOADS["doom"]
    with _two_nodes(), lock_step(doom.make()) as local, doom.make() as envs:
        with RayVecEnv([Free] * usable_cores()) as remote:
            seconds, driver_seconds, fixed_bytes = _step_costs(remote, options.rounds)
        with RayVecEnv(doom.factories()) as remote:
            *_, doom_bytes = _step_costs(remote, options.rounds)
            contenders = {"local": local, "ray": Stepper.after_reset(remote).lock_step()}
            stepping = race(contenders, options.rounds)
        with RaySampler(doom.factories(), _random_buttons) as sampler:
            contenders = {
                "local": rollouts(Sampler(envs, _random_buttons), _ROLLOUT_STEPS),
                "ray": repeating(
                    lambda: sum(int(p.rollout.valid.sum()) for p in sampler.steps(_ROLLOUT_STEPS))
                ),
            }
            sampling = race(contenders, options.rounds)

    cores = _NODES * _CORES_PER_NODE
    working = _ENVS_PER_CORE * usable_cores() / stepping.rate("local")
    env_bytes = (doom_bytes - fixed_bytes) / doom.num_envs
    moving = cores * _ENVS_PER_CORE * env_bytes / _BYTES_PER_SECOND
    lock_step_seconds = working + seconds + (_NODES - 1) * driver_seconds + moving
    share = sampling.ratio("ray", "local")
    projected = f"Projection: Doom on {cores:,} cores"
    return {
        f"RaySampler as a share of a local Sampler, {doom.title}": figure(share),
        f"RayVecEnv as a share of a local VecEnv, {doom.title}": figure(
            stepping.ratio("ray", "local")
        ),
        "RayVecEnv: time per step, envs that do nothing": figure(1e3 * seconds, "ms"),
        "RayVecEnv: driver's CPU time per node per step": figure(1e3 * driver_seconds, "ms"),
        "RayVecEnv: bytes per node per step, envs that do nothing": figure(fixed_bytes, "bytes"),
        f"RayVecEnv: bytes per step, {doom.title}": figure(doom_bytes, "bytes"),
        f"{projected}, RayVecEnv": figure(cores * _ENVS_PER_CORE / lock_step_seconds, "steps/s"),
        f"{projected}, RaySampler": figure(
            cores * _ENVS_PER_CORE / (working / min(share, 1) + moving), "steps/s"
        ),
        f"{projected}, with no cost of transport": figure(
            cores * _ENVS_PER_CORE / working, "steps/s"
        ),
    }


def _random_buttons(observations: np.ndarray) -> np.ndarray:
    return np.random.randint(8, size=len(observations))


def _step_costs(envs: Any, rounds: int, steps: int = 50) -> list[float]:
    """Wall time, the driver's CPU time and bytes on the wire, for one step."""

    def counters() -> np.ndarray:
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        return np.array([time.perf_counter(), time.process_time(), sent])

    envs.reset(seed=0)
    actions, costs = np.zeros(envs.num_envs, np.int64), []
    for _ in range(rounds):
        before = counters()
        for _ in range(steps):
            envs.step(actions)
        costs.append((counters() - before) / steps)
    return [median(column) for column in zip(*costs, strict=True)]
