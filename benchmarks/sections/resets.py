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
_MONSTER_ROWS = slice(40, 46)
_MONSTER_WIDTH = 5
_AIM_TOLERANCE = 3


class UnpreparedDoomEnv(DoomEnv):
    def _prepare_reset(self, seed: int | None) -> None:
        """Leaves all the work to `reset`."""


def jobs(options: Options) -> list[Job]:
    return [_measure]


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
