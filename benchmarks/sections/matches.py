"""Doom matches: 4 duels on `cig`, 4 tics a step, gray frames of 84x84."""

import contextlib
import functools
import itertools
import operator
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import vecenv
from benchmarks.engines import lock_step
from benchmarks.section import Job, Options, Rows, figure
from vecenv._bench.race import Contender, race, random_batches, repeating
from vecenv.doom import DoomEnv, DoomMatch
from vecenv.doom._lockstep import Held
from vecenv.multiagent import MultiAgentVecEnv

_SCENARIO = "cig"
_DUELS, _PLAYERS, _FRAME_SKIP = 4, 2, 4
_RESETS = 7


class ThreadedMatch(DoomMatch):
    """The same engines, each stepped from a thread of its own. Such a match does not repeat."""

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        first = super().reset(seed, options)
        self._threads = ThreadPoolExecutor(_PLAYERS)
        self._match.hold = self._hold_at_once
        return first

    def _hold_at_once(self, buttons: dict[str, list[float]], tics: int) -> Held:
        """Threads that do not meet after each tic drift apart, and end in a deadlock."""
        engines = self._match.engines
        for name, engine in engines.items():
            engine.set_action(buttons[name])
        for tic in range(1, tics + 1):
            advance = operator.methodcaller("advance_action", 1, tic == tics)
            list(self._threads.map(advance, engines.values()))
        rewards = {name: engine.get_last_reward() for name, engine in engines.items()}
        return Held(rewards, map_ended=False)


def jobs(options: Options) -> list[Job]:
    return [_measure_steps, _measure_resets]


def _measure_steps(options: Options) -> Rows:
    with contextlib.ExitStack() as stack:
        alone = vecenv.make(
            f"doom/{_SCENARIO}", _DUELS * _PLAYERS, frame_skip=_FRAME_SKIP, env_kwargs={"bots": 1}
        )
        contenders = {"bot": stack.enter_context(lock_step(alone))}
        for name, kind in (("duel", DoomMatch), ("threads", ThreadedMatch)):
            factories = [functools.partial(kind, _SCENARIO, _PLAYERS)] * _DUELS
            envs = stack.enter_context(
                MultiAgentVecEnv(factories, frame_skip=_FRAME_SKIP, worker_timeout=60)
            )
            contenders[name] = _duelling(envs)
        standings = race(contenders, options.rounds)
    return {
        "Duels": figure(standings.rate("duel"), "agent steps/s"),
        "The same against as many players with a bot each": figure(
            standings.ratio("duel", "bot"), "x"
        ),
        "The same against a thread for each engine": figure(
            standings.ratio("duel", "threads"), "x"
        ),
    }


def _duelling(envs: MultiAgentVecEnv) -> Contender:
    envs.reset(seed=0)
    upcoming = itertools.cycle(random_batches(envs.joint.single_action_space, _DUELS))

    def step() -> int:
        envs.step(next(upcoming))
        return _DUELS * _PLAYERS

    return repeating(step)


def _measure_resets(options: Options) -> Rows:
    kinds = {
        "Reset of a duel": functools.partial(DoomMatch, _SCENARIO, _PLAYERS),
        "Reset of a player with a bot": functools.partial(DoomEnv, _SCENARIO, bots=1),
    }
    rows = {}
    for name, make in kinds.items():
        with contextlib.closing(make()) as env:
            rows[name] = figure(statistics.median(_reset_seconds(env) for _ in range(_RESETS)), "s")
    return rows


def _reset_seconds(env: Any) -> float:
    began = time.perf_counter()
    env.reset()
    return time.perf_counter() - began
