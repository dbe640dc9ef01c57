"""Slow resets: short episodes of Doom `basic`, and games that start engines for each episode."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

import vecenv
from benchmarks.section import Job, Options, Rows, figure
from benchmarks.sections.sampling import rollouts
from vecenv._bench.race import race, random_batches
from vecenv.doom import DoomEnv, DoomMatch
from vecenv.multiagent import MultiAgentVecEnv
from vecenv.sampling import Sampler, WorkerSampler

_ATTACK, _RIGHT, _LEFT = 1, 2, 4
_MONSTER_ROWS = slice(40, 46)
_MONSTER_WIDTH = 5
_AIM_TOLERANCE = 3
_FRAME_SKIP, _STEPS_IN_A_MINUTE = 4, 525


class UnpreparedDoomEnv(DoomEnv):
    def _prepare_reset(self, seed: int | None) -> None:
        """Leaves all the work to `reset`."""


class UnexpectingDoomEnv(DoomEnv):
    def _expect_reset(self, seed: int | None) -> None:
        """Starts no engine ahead."""


class UnexpectingMatch(DoomMatch):
    def _expect_reset(self, seed: int | None) -> None:
        """Starts no engine ahead."""


def jobs(options: Options) -> list[Job]:
    return [_measure, _measure_spares]


def _measure_spares(options: Options) -> Rows:
    """A turn is one whole episode, so that no engine starts during the other side's turn."""
    rows = {}
    for title, make, kinds in (
        ("a player with 7 bots", _bot_games, (DoomEnv, UnexpectingDoomEnv)),
        ("a duel", _duels, (DoomMatch, UnexpectingMatch)),
    ):
        for count, cores in ((1, "with a core to spare"), (2, "on every core")):
            with contextlib.ExitStack() as stack:
                contenders = {}
                for name, kind in zip(("ahead", "plain"), kinds, strict=True):
                    envs = stack.enter_context(make(kind, count))
                    sampler = WorkerSampler(envs, _random_player(envs))
                    contenders[name] = rollouts(sampler, _STEPS_IN_A_MINUTE)
                gain = race(contenders, -(-options.rounds // 2)).ratio("ahead", "plain")
            rows[f"Gain from starting engines ahead, {title} {cores}"] = figure(gain, "x")
    return rows


def _random_player(envs: vecenv.VecEnv) -> Callable[[Any], Any]:
    """Plays one game, as each worker has one. A match's actions are a dict by agent."""
    actions, calls = random_batches(envs.single_action_space, 1), itertools.count()
    return lambda _: actions[next(calls) % len(actions)]


def _bot_games(kind: type[DoomEnv], count: int) -> vecenv.VecEnv:
    def make_env() -> gymnasium.Env:
        return TimeLimit(kind("cig", frame_skip=_FRAME_SKIP), _STEPS_IN_A_MINUTE)

    return vecenv.make(make_env, count, num_workers=count, autoreset_mode="SameStep")


def _duels(kind: type[DoomMatch], count: int) -> vecenv.VecEnv:
    tics = _FRAME_SKIP * _STEPS_IN_A_MINUTE
    make_env = functools.partial(kind, "cig", episode_timeout=tics, frame_skip=_FRAME_SKIP)
    return MultiAgentVecEnv([make_env] * count, num_workers=count, autoreset_mode="SameStep").joint


def _measure(options: Options) -> Rows:
    make = functools.partial(vecenv.make, num_envs=8, frame_skip=4)
    with (
        make(DoomEnv) as prepared,
        make(UnpreparedDoomEnv) as unprepared,
        make(DoomEnv, autoreset_mode="SameStep") as same_step,
    ):
        policy = _sharpshooter()
        engines = {
            "With prepared resets": prepared,
            "Without": unprepared,
            "With same-step autoreset": same_step,
        }
        contenders = {name: rollouts(Sampler(envs, policy)) for name, envs in engines.items()}
        standings = race(contenders, options.rounds)
        length = prepared.log().mean_length
    return {
        "Mean episode": figure(length, "steps"),
        **{name: figure(standings.rate(name), "steps/s") for name in engines},
        "Gain from prepared resets": figure(
            standings.ratio("With prepared resets", "Without"), "x"
        ),
    }


def _sharpshooter() -> Callable[[np.ndarray], Any]:
    """Pays for a CNN's forward pass, but aims by rule, so that it needs no trained weights."""
    import torch

    from benchmarks.networks import FEATURES, small_cnn

    torch.set_num_threads(1)
    network = torch.nn.Sequential(small_cnn(), torch.nn.Linear(FEATURES, 8))

    def policy(screens: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            torch.multinomial(network(torch.from_numpy(screens) / 255).softmax(1), 1)
        return _aim(screens)

    return policy


def _aim(screens: np.ndarray) -> np.ndarray:
    """The monster is where its rows of the screen have the sharpest edges."""
    band = screens[:, 0, _MONSTER_ROWS].astype(np.float32)
    contrast = np.abs(np.diff(band, prepend=band[..., :1])).mean(1).cumsum(1)
    left_edge = (contrast[:, _MONSTER_WIDTH:] - contrast[:, :-_MONSTER_WIDTH]).argmax(1) + 1
    offset = left_edge + (_MONSTER_WIDTH - band.shape[2]) / 2
    return np.where(abs(offset) <= _AIM_TOLERANCE, _ATTACK, np.where(offset < 0, _LEFT, _RIGHT))
