"""Failures and recovery."""

import dataclasses
import functools
import os
import signal
import threading
import time
from statistics import median
from unittest import mock

import vecenv
from benchmarks.engines import lock_step
from benchmarks.envs import Free, Sleeping
from benchmarks.section import Job, Options, Rows, figure
from benchmarks.workloads import WORKLOADS
from vecenv._bench.race import Stepper, megabytes, process_tree, race
from vecenv._recovery import frozen_copies

_PAIRS = 8
_LONG_RUN_STEPS = 10_000_000
_COPIES_IN_AN_HOUR = int(3600 / frozen_copies.SHORTEST_INTERVAL)


def jobs(options: Options) -> list[Job]:
    names = options.picked("cartpole64", "halfcheetah", "pong", "doom")
    costs = [functools.partial(_cost, name) for name in names]
    return [_death_reported, _doom_worker_back, _atari_worker_back, *costs, _long_run, _many_copies]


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


def _atari_worker_back(options: Options) -> Rows:
    kills = min(options.rounds, 7)
    delays: dict[bool, list[float]] = {False: [], True: []}
    with WORKLOADS["pong"].make(num_workers=2, max_restarts=2 * kills + 1) as envs:
        play = Stepper.after_reset(envs).lock_step()
        for number in range(kills):
            for with_its_copy, seconds in delays.items():
                # The kills are spread evenly over the time between two copies.
                play((2 + (number + 0.5) / kills) * frozen_copies.SHORTEST_INTERVAL)
                worker, began = envs.worker_pids[0], time.perf_counter()
                if with_its_copy:
                    os.killpg(os.getpgid(worker), signal.SIGKILL)
                else:
                    os.kill(worker, signal.SIGKILL)
                envs.step(envs.action_space.sample())
                seconds.append(time.perf_counter() - began)
    name = "A killed worker with 4 Atari games"
    return {
        f"{name} back from its frozen copy": figure(median(delays[False]), "s"),
        f"{name} back from its frozen copy, worst": figure(max(delays[False]), "s"),
        f"{name} rebuilt and replayed": figure(median(delays[True]), "s"),
    }


def _cost(name: str, options: Options) -> Rows:
    workload = WORKLOADS[name]
    ratios = []
    # Equal processes differ by a few percent, so there are several pairs of them.
    for _ in range(_PAIRS):
        with lock_step(workload.make()) as off, lock_step(workload.make(max_restarts=3)) as on:
            # Each slice pays for one frozen copy.
            standings = race(
                {"off": off, "on": on}, options.rounds, frozen_copies.SHORTEST_INTERVAL
            )
        ratios += standings.ratios("on", "off")
    lost = figure(100 * (1 - median(ratios)), "%")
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


def _many_copies(options: Options) -> Rows:
    """An hour's worth in a few minutes, with one at every step."""
    sizes = []
    with (
        mock.patch.multiple(frozen_copies, SHORTEST_INTERVAL=0, _INTERVAL_PER_FORK=0),
        WORKLOADS["pong"].make(num_workers=2, max_restarts=3) as envs,
    ):
        envs.reset(seed=0)
        for step in range(_COPIES_IN_AN_HOUR):
            envs.step(envs.action_space.sample())
            if step % 50 == 0:
                sizes.append(megabytes(process_tree()))
    tenth = len(sizes) // 10
    early, late = median(sizes[tenth : 2 * tenth]), median(sizes[-tenth:])
    return {
        "Memory (PSS) of all processes with `max_restarts`, ALE/Pong-v5 x8": figure(early, "MB"),
        f"Its growth up to {_COPIES_IN_AN_HOUR:,} frozen copies a worker": figure(
            late - early, "MB"
        ),
    }
