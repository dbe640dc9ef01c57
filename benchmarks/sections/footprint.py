"""Start-up and footprint."""

import time
from statistics import median

from benchmarks.section import Job, Options, Rows, figure
from benchmarks.workloads import WORKLOADS
from vecenv._bench.stepper import Stepper
from vecenv._bench.usage import cpu_seconds, megabytes

_IDLE_SECONDS = 2


def jobs(options: Options) -> list[Job]:
    return [_measure]


def _measure(options: Options) -> Rows:
    workload = WORKLOADS["cartpole64"]
    starts = []
    for _ in range(min(options.rounds, 5)):
        began = time.perf_counter()
        with workload.make() as envs:
            envs.reset(seed=0)
            starts.append(time.perf_counter() - began)
    with workload.make() as envs:
        Stepper.after_reset(envs).lock_step()(0.5)
        before = {pid: cpu_seconds([pid]) for pid in envs.worker_pids}
        time.sleep(_IDLE_SECONDS)
        idle = max(cpu_seconds([pid]) - before[pid] for pid in before) / _IDLE_SECONDS
        resident = max(megabytes([pid], "Rss") for pid in before)
    return {
        "64 CartPoles built and reset": figure(median(starts), "s", under=1),
        "Largest of their workers (RSS)": figure(resident, "MB", under=60),
        "Busiest idle worker": figure(100 * idle, "% of a core", under=1),
    }
