"""A worker's footprint."""

import time

from benchmarks.section import Job, Options, Rows, figure
from benchmarks.workloads import WORKLOADS
from vecenv._bench.race import Stepper, cpu_seconds, megabytes

_IDLE_SECONDS = 2


def jobs(options: Options) -> list[Job]:
    return [_measure]


def _measure(options: Options) -> Rows:
    workload = WORKLOADS["cartpole64"]
    with workload.make() as envs:
        Stepper.after_reset(envs).lock_step()(0.5)
        before = {pid: cpu_seconds([pid]) for pid in envs.worker_pids}
        time.sleep(_IDLE_SECONDS)
        idle = max(cpu_seconds([pid]) - before[pid] for pid in before) / _IDLE_SECONDS
        resident = max(megabytes([pid], "Rss") for pid in before)
    return {
        f"Largest worker (RSS), {workload.title}": figure(resident, "MB"),
        "Busiest idle worker": figure(100 * idle, "% of a core"),
    }
