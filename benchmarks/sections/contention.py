"""Busy machines: vecenv's speed against AsyncVectorEnv's."""

import contextlib
import functools
import itertools
import multiprocessing
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from benchmarks.engines import async_vector_env, lock_step
from benchmarks.section import Job, Options, Rows, figure
from benchmarks.workloads import WORKLOADS, Workload
from vecenv._bench.race import Contender, Slice, race, random_batches, repeating
from vecenv._core.system import usable_cores

_ROLLOUT_STEPS = 32
_BUSY_LOOP = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(99999))"

# What a process of `_two_runs` keeps between calls.
_running = contextlib.ExitStack()
_contenders: dict[str, Contender] = {}


def jobs(options: Options) -> list[Job]:
    return [
        functools.partial(_measure, case, name)
        for case in _CASES
        for name in options.picked("cartpole8", "doom")
    ]


def _measure(case: str, name: str, options: Options) -> Rows:
    workload = WORKLOADS[name]
    with _CASES[case](workload) as contenders:
        ratio = race(contenders, options.rounds).ratio("vecenv", "async")
    return {f"{case}, {workload.title}": figure(ratio, "x")}


@contextlib.contextmanager
def _both(workload: Workload, **keywords: Any) -> Iterator[dict[str, Contender]]:
    with async_vector_env(workload) as theirs, lock_step(workload.make(**keywords)) as ours:
        yield {"async": theirs, "vecenv": ours}


@contextlib.contextmanager
def _two_runs(workload: Workload) -> Iterator[dict[str, Contender]]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:

        def in_both(*call: Any) -> list[Any]:
            return [future.result() for future in [first.submit(*call), second.submit(*call)]]

        def together(engine: str, seconds: float) -> Slice:
            return Slice(
                seconds * sum(turn.rate for turn in in_both(_turn, engine, seconds)), seconds
            )

        try:
            in_both(_open_run, workload)
            yield {engine: functools.partial(together, engine) for engine in ("async", "vecenv")}
        finally:
            in_both(_close_run)


def _open_run(workload: Workload) -> None:
    _contenders.update(_running.enter_context(_both(workload)))


def _turn(engine: str, seconds: float) -> Slice:
    return _contenders[engine](seconds)


def _close_run() -> None:
    _running.close()


@contextlib.contextmanager
def _with_strangers(workload: Workload) -> Iterator[dict[str, Contender]]:
    with _both(workload) as contenders, contextlib.ExitStack() as stack:
        for _ in range(usable_cores()):
            stranger = stack.enter_context(subprocess.Popen([sys.executable, "-c", _BUSY_LOOP]))
            stack.callback(stranger.kill)
        yield contenders


@contextlib.contextmanager
def _with_learner(workload: Workload) -> Iterator[dict[str, Contender]]:
    theirs = AsyncVectorEnv(workload.factories(), context="fork")
    with contextlib.closing(theirs), workload.make() as ours:
        yield {"async": _training_loop(theirs), "vecenv": _training_loop(ours)}


def _training_loop(envs: Any) -> Contender:
    import torch

    torch.set_num_threads(usable_cores())
    weights = torch.rand(512, 512)
    batches = itertools.cycle(random_batches(envs.single_action_space, envs.num_envs))
    envs.reset(seed=0)

    def rollout_and_update() -> int:
        fillers = 0
        for actions in itertools.islice(batches, _ROLLOUT_STEPS):
            _, _, terminated, truncated, _ = envs.step(actions)
            fillers += int((terminated | truncated).sum())
        for _ in range(4 * usable_cores()):
            torch.mm(weights, weights)
        return _ROLLOUT_STEPS * envs.num_envs - fillers

    return repeating(rollout_and_update)


_CASES: dict[str, Any] = {
    "One worker per env": lambda workload: _both(workload, num_workers=workload.num_envs),
    "Two runs at once": _two_runs,
    "A learner on every core between rollouts": _with_learner,
    "A busy stranger on every core": _with_strangers,
}
