"""Stable-Baselines3."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from benchmarks.engines import sb3_lock_step, subproc_vec_env
from benchmarks.section import Job, Options, Rows, figure
from benchmarks.workloads import WORKLOADS
from vecenv._bench.race import race

_TRAINING_STEPS = {"cartpole64": 32_768, "doom": 4_096}


def jobs(options: Options) -> list[Job]:
    names = options.picked(*_TRAINING_STEPS)
    return [functools.partial(job, name) for job in (_stepping, _training) for name in names]


def _classes() -> dict[str, Callable[..., Any]]:
    from stable_baselines3.common.vec_env import DummyVecEnv

    from vecenv.sb3 import SB3VecEnv

    return {"SubprocVecEnv": subproc_vec_env, "DummyVecEnv": DummyVecEnv, "SB3VecEnv": SB3VecEnv}


def _stepping(name: str, options: Options) -> Rows:
    workload = WORKLOADS[name]
    with contextlib.ExitStack() as stack:
        contenders = {
            title: stack.enter_context(sb3_lock_step(build(workload.factories())))
            for title, build in _classes().items()
        }
        standings = race(contenders, options.rounds)
    return {
        f"SB3VecEnv's steps against {peer}'s, {workload.title}": figure(
            standings.ratio("SB3VecEnv", peer), "x"
        )
        for peer in ("SubprocVecEnv", "DummyVecEnv")
    }


def _training(name: str, options: Options) -> Rows:
    import torch
    from stable_baselines3 import PPO

    from benchmarks.networks import SmallCnnExtractor

    torch.set_num_threads(1)
    workload, steps = WORKLOADS[name], _TRAINING_STEPS[name]
    settings: dict[str, Any] = {"policy": "MlpPolicy", "n_epochs": 4, "batch_size": 256}
    if name == "doom":
        network = {"features_extractor_class": SmallCnnExtractor}
        settings |= {"policy": "CnnPolicy", "policy_kwargs": network}
    # The first optimizer imports much of torch, which the first class should not pay for.
    torch.optim.Adam([torch.zeros(1)]).step()
    workload.factory()().close()
    rows = {}
    for title, build in _classes().items():
        began = time.perf_counter()
        with contextlib.closing(build(workload.factories())) as envs:
            PPO(env=envs, n_steps=32, seed=0, device="cpu", **settings).learn(steps)
        seconds = time.perf_counter() - began
        rows[f"PPO for {steps:,} steps on {title}, {workload.title}"] = figure(seconds, "s")
    return rows
