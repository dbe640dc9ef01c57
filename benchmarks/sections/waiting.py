"""Envs that wait."""

import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import vecenv
from benchmarks.section import Job, Options, Rows, figure
from vecenv._bench.race import megabytes, race, repeating

_COUNTS = (128, 1024)
_WAIT = 0.05
_SHORTEST, _LONGEST = 0.005, 0.5
_UNEVEN_SECONDS = 10


class Waiting(gymnasium.Env[int, int]):
    """Each step waits between `shortest` and `longest` seconds, and pays how long."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, shortest: float, longest: float) -> None:
        self._range = shortest, longest

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        time.sleep(seconds := self.np_random.uniform(*self._range))
        return 0, seconds, False, False, {}


def jobs(options: Options) -> list[Job]:
    return [*(functools.partial(_even, count) for count in _COUNTS), _uneven]


def _even(count: int, options: Options) -> Rows:
    factory, actions = functools.partial(Waiting, _WAIT, _WAIT), np.zeros(count, int)
    began = time.perf_counter()
    with vecenv.VecEnv([factory] * count, threads=count) as envs:
        envs.reset(seed=0)
        envs.step(actions)
        start = time.perf_counter() - began
        memory = megabytes([os.getpid(), *envs.worker_pids], "Pss")
        bare = [factory() for _ in range(count)]
        with ThreadPoolExecutor(count) as pool:
            contenders = {
                "vecenv": repeating(lambda: len(envs.step(actions)[1])),
                "pool": repeating(lambda: len([*pool.map(Waiting.step, bare, actions)])),
            }
            standings = race(contenders, options.rounds)
    title = f"{count:,} envs that wait {_WAIT * 1000:.0f} ms"
    return {
        f"A step of {title}": figure(1000 * count / standings.rate("vecenv"), "ms"),
        f"Against a plain thread pool's time, {count:,} envs": figure(
            standings.ratio("pool", "vecenv"), "x"
        ),
        f"From nothing to the first step, {count:,} envs": figure(start, "s"),
        f"Memory (PSS) of all processes, {count:,} envs": figure(memory, "MB"),
    }


def _uneven(options: Options) -> Rows:
    """An env's own rate is its steps over the time that they wait."""
    count, batch = _COUNTS[0], 4
    factory = functools.partial(Waiting, _SHORTEST, _LONGEST)
    with vecenv.VecEnv([factory] * count, threads=count) as envs:
        envs.reset(seed=0)
        waited, until = np.zeros(count), np.zeros(count)
        began = time.perf_counter()
        envs.send(np.zeros(count, int))
        while time.perf_counter() < began + _UNEVEN_SECONDS:
            _, seconds, *_, env_ids = envs.recv(batch)
            waited[env_ids] += seconds
            until[env_ids] = time.perf_counter() - began
            envs.send(np.zeros(batch, int), env_ids)
    name = f"recv({batch}) on {count} envs that wait 5 to 500 ms, as a share of their own rates"
    return {name: figure(waited.sum() / until.sum())}
