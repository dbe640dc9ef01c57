"""Failures and recovery."""

import dataclasses
import functools
import os
import signal
import threading
import time
from statistics import median

import vecenv
from benchmarks.engines import lock_step
from benchmarks.envs import Free, Sleeping
from benchmarks.section import Job, Options, Rows, figure
from benchmarks.workloads import WORKLOADS
from vecenv._bench.race import race
from vecenv._bench.stepper import Stepper
from vecenv._bench.usage import megabytes

_LONG_RUN_STEPS = 10_000_000


def jobs(options: Options) -> list[Job]:
    costs = [functools.partial(_cost, name) for name in options.picked("cartpole64", "doom")]
    return [_death_reported, _doom_worker_back, *costs, _long_run]


def _death_reported(options: Options) -> Rows:
    # Early in a step the parent watches only the board, and later the pipes too.
    moments = [0.002, 0.1] * min(options.rounds, 5)
    delays = [_seconds_to_report_a_kill(after) for after in moments]
    return {"From a worker's death to `WorkerCrash`, worst": figure(max(delays), "s")}


def _seconds_to_report_a_kill(after: float) -> float:
    killed_at = []

    def kill(pid: int) -> None:
        killed_at.append(time.perf_counter())
        os.kill(pid, signal.SIGKILL)

    with vecenv.make(functools.partial(Sleeping, 0.5), 2, num_workers=2) as envs:
        envs.reset(seed=0)
        threading.Timer(after, kill, [envs.worker_pids[-1]]).start()
        try:
            envs.step([0, 0])
        except vecenv.WorkerCrash:
            return time.perf_counter() - killed_at[0]
    raise RuntimeError("A worker was killed during a step, and the step did not report it.")


def _doom_worker_back(options: Options) -> Rows:
    kills, delays = min(options.rounds, 3), []
    with WORKLOADS["doom"].make(num_workers=2, max_restarts=kills) as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        for _ in range(kills):
            for _ in range(50):
                envs.step(envs.action_space.sample())
            began = time.perf_counter()
            os.kill(envs.worker_pids[0], signal.SIGKILL)
            envs.step(envs.action_space.sample())
            delays.append(time.perf_counter() - began)
    name = "A killed worker with 4 Doom games rebuilt and replayed"
    return {name: figure(median(delays), "s")}


def _cost(name: str, options: Options) -> Rows:
    workload = WORKLOADS[name]
    with lock_step(workload.make()) as off, lock_step(workload.make(max_restarts=3)) as on:
        # A small difference takes more rounds to see.
        standings = race({"off": off, "on": on}, 2 * options.rounds)
    lost = figure(100 * (1 - standings.ratio("on", "off")), "%")
    return {f"Throughput lost to `max_restarts`, {workload.title}": lost}


def _long_run(options: Options) -> Rows:
    workload = dataclasses.replace(WORKLOADS["cartpole64"], env=functools.partial(Free, (4,), 200))
    steps, sizes = 0.0, []
    with workload.make(max_restarts=3) as envs:
        contender = Stepper.after_reset(envs).lock_step()
        while steps < _LONG_RUN_STEPS:
            steps += contender(0.05).steps
            # By then the episode log has filled its window.
            if steps > _LONG_RUN_STEPS / 4:
                sizes.append(megabytes([os.getpid()], "Rss"))
    # Medians, as the journal fills and empties a buffer.
    tenth = len(sizes) // 10
    early, late = median(sizes[:tenth]), median(sizes[-tenth:])
    return {
        "Parent's memory (RSS) with `max_restarts`, at 3 million steps": figure(early, "MB"),
        "Its peak up to 10 million steps": figure(max(sizes), "MB"),
        "Its growth up to 10 million steps": figure(late - early, "MB"),
    }
