"""Holds env-vizdoom-turbo's games in an interpreter that has that package, and no vecenv.

The argument is the workload as JSON. The first line of output is the package's version, once the
games are ready. Each line of input is a number of seconds to play, and is answered with the
transitions made and the time taken. The end of the input closes the games.
"""

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import env_vizdoom_turbo
import numpy as np
import vizdoom

_SAMPLED_BATCHES = 512


def main() -> None:
    # The engines inherit standard output, and must not write among the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    workload = json.loads(sys.argv[1])
    with contextlib.closing(_make(**workload)) as envs:
        _unlink_shared_files(envs)
        _check_native_path(envs, workload)
        envs.reset(seed=0)
        envs.action_space.seed(0)
        batches = itertools.cycle([envs.action_space.sample() for _ in range(_SAMPLED_BATCHES)])
        print(env_vizdoom_turbo.__version__, file=answers)
        for line in sys.stdin:
            print(*_play(envs, batches, float(line)), file=answers)


def _make(config: str, resolution: str, **keywords: Any) -> Any:
    """Its defaults give gray frames of 84x84, resized by area, as DoomEnv's do."""
    keywords |= _like_doom_env(config, resolution)
    return env_vizdoom_turbo.EnvViZDoomTurboVecEnv(config, **keywords)


def _like_doom_env(config: str, resolution: str) -> dict[str, Any]:
    buttons = env_vizdoom_turbo.scenario_buttons(config)
    counts = range(len(buttons) + 1)
    screen = getattr(vizdoom.ScreenResolution, f"RES_{resolution.upper()}")
    return {
        "use_restricted_actions": [c for n in counts for c in itertools.combinations(buttons, n)],
        "game_args": "+movebob 0",
        "vizdoom_config": {"screen_resolution": screen},
        "info_filter": "none",
    }


def _unlink_shared_files(envs: Any) -> None:
    """Running engines no longer need the names, and killed ones would leave them behind."""
    for game in envs._games:
        for path in Path("/dev/shm").glob(f"ViZDoom*{game.get_instance_id()}"):
            path.unlink()


def _check_native_path(envs: Any, workload: dict[str, Any]) -> None:
    """It falls back in silence, and a race against a slower path would flatter vecenv."""
    if workload["resolution"] == "320x240" and envs._native_stepper is None:
        sys.exit("env-vizdoom-turbo is not using its native path at 320x240.")


def _play(envs: Any, batches: Iterator[np.ndarray], seconds: float) -> tuple[int, float]:
    """It has no autoreset, and so no filler steps: every row is a real transition."""
    steps, start = 0, time.perf_counter()
    while True:
        _, _, terminated, truncated, _ = envs.step(next(batches))
        steps += envs.num_envs
        if (ended := terminated | truncated).any():
            envs.reset(options={"reset_mask": ended})
        if (elapsed := time.perf_counter() - start) >= seconds:
            return steps, elapsed


if __name__ == "__main__":
    main()
