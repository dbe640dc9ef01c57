"""`vecenv bench`: vecenv and Gymnasium's two vector envs, against the limit."""

import argparse
import contextlib
import json
import math
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import vecenv
from vecenv._base.system import usable_cores
from vecenv._bench.limit import limit
from vecenv._bench.race import SLICE_SECONDS, race
from vecenv._bench.stepper import Stepper
from vecenv._cli._banners import banners_to_stderr
from vecenv._cli._env import ENV_HELP, resolve_env
from vecenv._vector.make import env_factory

_COLUMNS = {
    "steps/s": ("steps_per_second", ",.0f"),
    "frames/s": ("frames_per_second", ",.0f"),
    "share of limit": ("share", ".2f"),
    "cores busy": ("cores_busy", ".2f"),
    "CPU us/step": ("cpu_us_per_step", ",.1f"),
}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time vecenv, SyncVectorEnv and AsyncVectorEnv on an env",
        description="Step ENV with random actions in vecenv, SyncVectorEnv and AsyncVectorEnv, "
        "and compare each with the limit: the same envs stepped bare, one process per core.",
    )
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--num-envs", type=int, default=8, metavar="N", help="default: 8")
    parser.add_argument("--workers", type=int, metavar="W", help="vecenv's; default: one per core")
    parser.add_argument("--frame-skip", type=int, default=1, metavar="K", help="default: 1")
    parser.add_argument(
        "--seconds", type=float, default=10, metavar="S", help="time spent measuring; default: 10"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.seconds < math.inf:
        raise ValueError(f"--seconds must be a number above 0, not {arguments.seconds}.")
    with banners_to_stderr():
        result = _measure(arguments)
    print(json.dumps(_without_nan(result), indent=2) if arguments.json else _table(result))


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    env, num_envs, frame_skip = resolve_env(arguments.env), arguments.num_envs, arguments.frame_skip
    with contextlib.ExitStack() as stack:
        # vecenv starts first because its errors say best what is wrong with an env.
        ours = stack.enter_context(
            vecenv.make(env, num_envs, num_workers=arguments.workers, frame_skip=frame_skip)
        )
        stepper = Stepper.after_reset(ours)
        factory = env_factory(env, frame_skip=frame_skip)
        contenders = {"limit": stack.enter_context(limit(factory, num_envs))}
        contenders["vecenv"] = stepper.lock_step()
        for peer in (AsyncVectorEnv, SyncVectorEnv):
            try:
                envs = stack.enter_context(contextlib.closing(peer([factory] * num_envs)))
                contenders[peer.__name__] = Stepper.after_reset(envs).lock_step()
            except Exception as error:
                print(f"{peer.__name__} cannot run this env, and is left out: {error!r}")
        rounds = max(1, round(arguments.seconds / (SLICE_SECONDS * len(contenders))))
        standings = race(contenders, rounds, arguments.seconds / (rounds * len(contenders)))
        return {
            "env": arguments.env,
            "num_envs": num_envs,
            "workers": len(ours.worker_pids),
            "frame_skip": frame_skip,
            "cores": usable_cores(),
            "rounds": rounds,
            "engines": {name: standings.figures(name, "limit", frame_skip) for name in contenders},
        }


def _table(result: dict[str, Any]) -> str:
    title = (
        "{env} x{num_envs}, frame skip {frame_skip}, {workers} vecenv workers on {cores} cores, "
        "median of {rounds} rounds"
    )
    rows = {"": list(_COLUMNS)}
    for name, figures in result["engines"].items():
        rows[name] = [format(figures[key], spec) for key, spec in _COLUMNS.values()]
    widths = [max(map(len, column)) + 3 for column in zip(*rows.values(), strict=True)]
    lines = [
        name.ljust(max(map(len, rows))) + "".join(map(str.rjust, cells, widths))
        for name, cells in rows.items()
    ]
    return "\n".join([title.format(**result), *lines])


def _without_nan(value: Any) -> Any:
    """JSON has no NaN, which stands for a figure that this system cannot give."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value
