"""Snapshots."""

import functools
import os
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import psutil

import vecenv
from benchmarks.section import Job, Options, Rows, figure
from vecenv._bench.race import race, random_batches, repeating

_NUM_ENVS = 8
_COPIED = ("CartPole-v1", "Taxi-v4", "HalfCheetah-v5", "ALE/Pong-v5")
_EARLY, _LATE = 10, 900
_DOOM, _DOOM_STEPS = "doom/my_way_home", 400
_HELD = 10_000


def jobs(options: Options) -> list[Job]:
    return [*(functools.partial(_copy, env) for env in _COPIED), _replay, _memory]


def _copy(env: str, options: Options) -> Rows:
    kwargs = {} if env.startswith("ALE/") else {"max_episode_steps": 10 * _LATE}
    with (
        vecenv.make(env, _NUM_ENVS, env_kwargs=kwargs) as stepped,
        vecenv.make(env, _NUM_ENVS, env_kwargs=kwargs, journal=True) as envs,
    ):
        stepped.reset(seed=0)
        batches = random_batches(stepped.single_action_space, _NUM_ENVS)
        contenders = {"step": _cycling(stepped.step, batches)}
        for length, snapshots in _snapshots_at_both_lengths(env, envs, batches).items():
            contenders[f"{length}"] = _cycling(envs.restore, snapshots)
        standings = race(contenders, options.rounds)
    return {
        f"Restoring {env} x{_NUM_ENVS} at step {length}": figure(
            standings.ratio("step", f"{length}"), "steps"
        )
        for length in (_EARLY, _LATE)
    }


def _snapshots_at_both_lengths(env: str, envs: Any, batches: list[Any]) -> dict[int, list[Any]]:
    """Two lists at each length, so that every restore has something to change."""
    observations, found = envs.reset(seed=0)[0], {}
    for t in range(_LATE + 1):
        actions = batches[t % len(batches)]
        if env == "CartPole-v1":  # Random play would not last.
            actions = (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)
        observations = envs.step(actions)[0]
        for length in (_EARLY, _LATE):
            if t + 1 in (length, length + 1):
                found.setdefault(length, []).append(envs.snapshot())
    return found


def _cycling(call: Callable[[Any], Any], arguments: list[Any]) -> Any:
    def work() -> int:
        for argument in arguments[:8]:
            call(argument)
        return len(arguments[:8])

    return repeating(work)


def _replay(options: Options) -> Rows:
    ratios = []
    with vecenv.make(_DOOM, _NUM_ENVS, frame_skip=4, journal=True) as envs:
        batches = random_batches(envs.single_action_space, _NUM_ENVS)

        def play() -> None:
            envs.reset(seed=0)
            for t in range(_DOOM_STEPS):
                envs.step(batches[t % len(batches)])

        play()
        restore = functools.partial(envs.restore, envs.snapshot())
        restore()  # The first is tried in spare workers too.
        for _ in range(min(options.rounds, 5)):
            ratios.append(_seconds(play) / _seconds(restore))
    name = f"Restoring Doom x{_NUM_ENVS} at step {_DOOM_STEPS}, against playing there again"
    return {name: figure(median(ratios), "x as fast")}


def _seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _memory(options: Options) -> Rows:
    with vecenv.make("CartPole-v1", _NUM_ENVS, journal=True) as envs:
        envs.reset(seed=0)
        process, held = psutil.Process(os.getpid()), envs.snapshot()
        before = process.memory_info().rss
        while len(held) < _HELD:
            envs.step(envs.action_space.sample())
            held += envs.snapshot()
        grown = process.memory_info().rss - before
    return {f"Memory (RSS) of {_HELD:,} CartPole snapshots": figure(grown / 1e6, "MB")}
