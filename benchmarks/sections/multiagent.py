"""Multi-agent."""

import contextlib
import functools
import itertools
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete

from benchmarks.section import Job, Options, Rows, figure
from vecenv._bench.limit import limit
from vecenv._bench.race import Contender, race, random_batches, repeating

_NUM_ENVS = 16


class _Bare(gymnasium.Env):
    """Just enough of a Gymnasium env for the limit, which then batches nothing either."""

    observation_space = Discrete(1)

    def __init__(self, factory: Any) -> None:
        self._env = env = factory()
        self.action_space = Dict({agent: env.action_space(agent) for agent in env.possible_agents})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self._env.reset(seed=seed)
        return 0, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._env.step(action)
        return 0, 0.0, not self._env.agents, False, {}


def jobs(options: Options) -> list[Job]:
    return [_measure]


def _measure(options: Options) -> Rows:
    from mpe2 import simple_spread_v4

    from vecenv.multiagent import MultiAgentVecEnv

    factories = [simple_spread_v4.parallel_env] * _NUM_ENVS
    with contextlib.ExitStack() as stack:
        # With same-step autoreset, every row is a real transition on both sides.
        ours = stack.enter_context(MultiAgentVecEnv(factories, autoreset_mode="SameStep"))
        envs = [stack.enter_context(contextlib.closing(factory())) for factory in factories]
        batches = random_batches(ours.joint.single_action_space, _NUM_ENVS)
        contenders = {
            "loop": _plain_loop(envs, batches),
            "vecenv": _batched(ours, batches),
            "limit": stack.enter_context(limit(functools.partial(_Bare, factories[0]), _NUM_ENVS)),
        }
        standings = race(contenders, 2 * options.rounds)
    gain = figure(standings.ratio("vecenv", "loop"), "x")
    return {
        f"MultiAgentVecEnv on simple_spread x{_NUM_ENVS}": figure(
            standings.rate("vecenv"), "env steps/s"
        ),
        "The same against a plain loop that batches nothing": gain,
        "The same as a share of the limit": figure(standings.ratio("vecenv", "limit")),
    }


def _batched(envs: Any, batches: list[dict[str, np.ndarray]]) -> Contender:
    envs.reset(seed=0)
    upcoming = itertools.cycle(batches)

    def step() -> int:
        envs.step(next(upcoming))
        return _NUM_ENVS

    return repeating(step)


def _plain_loop(envs: list[Any], batches: list[dict[str, np.ndarray]]) -> Contender:
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    upcoming = itertools.cycle(
        [
            [{agent: batch[agent][i] for agent in batch} for i in range(_NUM_ENVS)]
            for batch in batches
        ]
    )

    def step() -> int:
        for env, actions in zip(envs, next(upcoming), strict=True):
            env.step(actions)
            if not env.agents:
                env.reset()
        return _NUM_ENVS

    return repeating(step)
