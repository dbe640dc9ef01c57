"""Training on Doom `basic`: `vecenv train` beside SB3's PPO on SubprocVecEnv."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.monitors import arrival
from benchmarks.section import Job, Options, Rows, number, table

_ENV, _TARGET = "doom/basic", 75
_OURS, _PEER = "vecenv train", "SB3 PPO"
_ROOT = Path(__file__).parents[2]


def jobs(options: Options) -> list[Job]:
    return [measure]


def measure(
    options: Options, seeds: Sequence[int] = (0, 1, 2), settings: Sequence[str] = ()
) -> Rows:
    """A row for each seed. The runs go into the working folder."""
    # So that neither side's first run reads torch from a cold disk.
    _python("-c", "import benchmarks.sb3_ppo")
    rows = {}
    for seed in seeds:
        run, logs = Path(f"vecenv-{seed}"), Path(f"sb3-{seed}")
        train = ["vecenv", "train", _ENV, "--out", run, "--seed", seed]
        train += ["--set", "video_seconds=0", "score_episodes=1", "auto_shaping=false", *settings]
        rows[f"Seed {seed}"] = {
            _OURS: _timed(train, run / "logs"),
            _PEER: _timed(["benchmarks.sb3_ppo", run, logs, _TARGET], logs),
        }
    return rows


def _timed(command: list[Any], logs: Path) -> dict[str, Any]:
    launched = time.time()
    _python("-m", *command)
    end = arrival(logs, _TARGET)
    return {
        "reached": end.reached,
        "seconds": end.time - launched,
        "steps": end.steps,
        "steps_per_second": end.steps / (end.time - launched),
        "seconds_to_first_episode": end.first_episode_time - launched,
    }


def _python(*arguments: Any) -> None:
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=True)


def report(rows: Rows) -> str:
    lines = [
        [
            f"{seed}, {name}",
            number(side["seconds"]) if side["reached"] else "not reached",
            f"{side['steps']:,}",
            number(side["steps_per_second"]),
            number(side["seconds_to_first_episode"]),
        ]
        for seed, row in rows.items()
        for name, side in row.items()
    ]
    header = ["Run", f"Seconds to {_TARGET}", "Steps", "Steps/s", "Seconds to the first episode"]
    both = [row for row in rows.values() if row[_OURS]["reached"] and row[_PEER]["reached"]]
    sooner = [row[_PEER]["seconds"] / row[_OURS]["seconds"] for row in both]
    faster = [
        row[_OURS]["steps_per_second"] / row[_PEER]["steps_per_second"] for row in rows.values()
    ]
    ratios = [
        [
            f"SB3's time to {_TARGET} against vecenv's, where both reached it "
            f"({len(both)} of {len(rows)} seeds)",
            f"{number(median(sooner))} x" if both else "not reached",
        ],
        ["vecenv's steps/s against SB3's", f"{number(median(faster))} x"],
    ]
    return f"{table(header, lines)}\n\n{table(['Ratio', 'Median of the seeds'], ratios)}"
