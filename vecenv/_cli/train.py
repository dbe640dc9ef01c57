"""`vecenv train`: the flags of `vecenv.train.train`."""

import argparse
import gc
import signal
from pathlib import Path
from typing import Any

from vecenv._base.literals import parsed
from vecenv._base.names import ENV_HELP
from vecenv._cli._options import add_env_options, assignments

_SETTINGS_WITH_FLAGS = (
    *("algo", "steps", "seed", "recurrent", "self_play"),
    *("device", "nodes", "frame_skip", "env_threads"),
)


class _Terminated(BaseException):
    """SIGTERM, after the run has saved."""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train",
        help="train an agent with PPO or A2C",
        description="Train an agent on ENV, score it and film it. Ctrl-C saves and stops, and the "
        "same command then resumes. With more --steps, it goes on.",
    )
    add = parser.add_argument
    add("env", metavar="ENV", help=ENV_HELP)
    add("--out", type=Path, required=True, metavar="RUN", help="the run's folder")
    add("--algo", choices=("ppo", "a2c"), help="default: ppo")
    add("--steps", type=float, metavar="N", help="agent steps, such as 1e6 (default: the preset's)")
    add("--seed", type=int, metavar="S", help="default: 0")
    add("--recurrent", action="store_const", const=True, help="give the agent a GRU")
    add("--self-play", action="store_const", const=True, help="also play its earlier versions")
    add("--network", metavar="MODULE:CLASS", help="your own torch module, beneath the heads")
    add("--init", type=Path, metavar="RUN", help="start from that run's weights and statistics")
    add("--device", metavar="D", help="such as cuda, where the policy then runs (default: cpu)")
    add("--nodes", type=int, metavar="N", help="put the envs on N nodes of a Ray cluster")
    add("--frame-skip", type=int, metavar="K", help="default: 4 for Doom, or else 1")
    add(
        "--env-threads", type=int, metavar="N", help="envs that a worker runs at once, if they wait"
    )
    add(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME=VALUE",
        help="any setting, such as learning_rate=3e-4",
    )
    add_env_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    gc.disable()  # Torch's objects live for ever, and each collection would walk them all.
    try:
        from vecenv.train import checked_overrides, train
    finally:
        gc.freeze()
        gc.enable()

    flags = {name: getattr(arguments, name) for name in _SETTINGS_WITH_FLAGS}
    settings = {name: value for name, value in flags.items() if value is not None}
    settings = checked_overrides(settings | parsed(assignments(arguments.set, "--set")))
    earlier = signal.signal(signal.SIGTERM, _terminate)
    try:
        result = train(
            arguments.env,
            arguments.out,
            env_kwargs=parsed(assignments(arguments.kwarg, "--kwarg")),
            wrappers=arguments.wrapper,
            network=arguments.network,
            init=arguments.init,
            **settings,
        )
    except _Terminated:
        return 128 + signal.SIGTERM
    finally:
        signal.signal(signal.SIGTERM, earlier)
    print(f"{arguments.env} after {result.steps:,} steps: {result.score}")
    return 0


def _terminate(*_: object) -> None:
    raise _Terminated
