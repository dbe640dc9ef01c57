"""Short episodes: Doom `basic` x8 under a policy that wins every few steps."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import vecenv
from benchmarks.section import Job, Options, Rows, figure
from benchmarks.sections.sampling import rollouts
from vecenv._bench.race import race
from vecenv.doom import DoomEnv
from vecenv.sampling import Sampler

_ATTACK, _RIGHT, _LEFT = 1, 2, 4
_MONSTER_ROWS = slice(41, 45)
_MONSTER_WIDTH = 5
_AIM_TOLERANCE = 3


class UnpreparedDoomEnv(DoomEnv):
    def _prepare_reset(self, seed: int | None) -> None:
        """Leaves all the work to `reset`."""


def jobs(options: Options) -> list[Job]:
    return [functools.partial(_measure, mode) for mode in ("NextStep", "SameStep")]


def _measure(mode: str, options: Options) -> Rows:
    make = functools.partial(vecenv.make, num_envs=8, frame_skip=4, autoreset_mode=mode)
    with make(DoomEnv) as prepared, make(UnpreparedDoomEnv) as unprepared:
        policy = _sharpshooter()
        contenders = {
            "prepared": rollouts(Sampler(prepared, policy, seed=0)),
            "unprepared": rollouts(Sampler(unprepared, policy, seed=0)),
        }
        standings = race(contenders, options.rounds)
        length = prepared.log().mean_length
    gain = standings.ratio("prepared", "unprepared")
    return {
        f"{mode} autoreset: mean episode": figure(length, "steps"),
        f"{mode} autoreset: with prepared resets": figure(standings.rate("prepared"), "steps/s"),
        f"{mode} autoreset: without": figure(standings.rate("unprepared"), "steps/s"),
        f"{mode} autoreset: gain": figure(gain, "x"),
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
    """The monster is where its rows of the screen differ most from the wall."""
    band = screens[:, 0, _MONSTER_ROWS].mean(1)
    contrast = np.abs(band - np.median(band, 1, keepdims=True)).cumsum(1)
    left_edge = (contrast[:, _MONSTER_WIDTH:] - contrast[:, :-_MONSTER_WIDTH]).argmax(1) + 1
    offset = left_edge + (_MONSTER_WIDTH - band.shape[1]) / 2
    return np.where(abs(offset) <= _AIM_TOLERANCE, _ATTACK, np.where(offset < 0, _LEFT, _RIGHT))
