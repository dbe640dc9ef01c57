"""`vecenv train`: the flags of `vecenv.train.train`."""

import argparse
import functools
import gc
import signal
from pathlib import Path
from typing import Any

from vecenv._cli._options import add_env_options
from vecenv._core.literals import assignments, parsed
from vecenv._core.names import ENV_HELP

_SETTINGS_WITH_FLAGS = (
    *("algo", "steps", "seed", "recurrent", "self_play", "preset"),
    *("device", "nodes", "frame_skip", "env_threads"),
)


class _Terminated(BaseException):
    """SIGTERM, after the run has saved."""


class _Help(argparse.Action):
    """Reads the settings only when they are asked for, as every command builds this parser."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        try:
            from vecenv.train import settings_help
        except ModuleNotFoundError as error:
            settings = str(error)
        else:
            settings = f"settings for --set, and their defaults before presets:\n{settings_help()}"
        print(f"{parser.format_help()}\n{settings}")
        parser.exit()


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train",
        help="train an agent with PPO or A2C",
        description="Train an agent on ENV, score it and record a video. Ctrl-C saves and stops, "
        "and the same command then resumes. With more --steps, it goes on.",
        add_help=False,
    )
    add = parser.add_argument
    add("-h", "--help", action=_Help, nargs=0, help="show this and all settings, and exit")
    add(
        "env",
        nargs="+",
        metavar="ENV",
        help=f"{ENV_HELP}. Each is a task, and may have options after commas, as in "
        "doom/freedoom2,map=MAP02",
    )
    add("--out", type=Path, required=True, metavar="RUN", help="the run's folder")
    add_several = functools.partial(add, action="extend", nargs="+", default=[])
    add_several("--test", metavar="ENV", help="tasks that are scored, and never trained on")
    add_several(
        "--extension", metavar="MODULE:CLASS", help="your own rewards, losses or curriculum"
    )
    add("--preset", metavar="NAME", help="borrow a preset, such as doom/basic")
    add("--algo", choices=("ppo", "a2c"), help="default: ppo")
    add("--steps", type=float, metavar="N", help="agent steps, such as 1e6 (default: the preset's)")
    add("--seed", type=int, metavar="S", help="default: 0")
    add("--recurrent", action="store_const", const=True, help="give the agent a GRU")
    add("--self-play", action="store_const", const=True, help="also play its earlier versions")
    add("--network", metavar="MODULE:CLASS", help="your own torch module, beneath the heads")
    add("--init", type=Path, metavar="RUN", help="start from that run's weights and statistics")
    add("--device", metavar="D", help="where the agent learns, such as cuda (default: cpu)")
    add("--nodes", type=int, metavar="N", help="put the envs on N nodes of a Ray cluster")
    add("--frame-skip", type=int, metavar="K", help="default: 4 for Doom, or else 1")
    add(
        "--env-threads", type=int, metavar="N", help="envs that a worker runs at once, if they wait"
    )
    add_several("--set", metavar="NAME=VALUE", help="any setting, such as learning_rate=3e-4")
    add_env_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from vecenv.train import checked_overrides, score_lines, train

    gc.freeze()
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
            test=arguments.test,
            extensions=arguments.extension,
            **settings,
        )
    except _Terminated:
        return 128 + signal.SIGTERM
    finally:
        signal.signal(signal.SIGTERM, earlier)
    print(*score_lines(result.score, f" after {result.steps:,} steps"), sep="\n")
    return 0


def _terminate(*_: object) -> None:
    raise _Terminated
