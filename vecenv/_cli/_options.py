"""What several commands share: flags, and keeping standard output for the result."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vecenv._core.literals import assignments, parsed
from vecenv._core.names import resolve_wrapper

# Flags that several commands take: `--kwarg` and `--wrapper`, and those of a trained agent.

if TYPE_CHECKING:
    from vecenv.train import TrainedAgent


def add_agent_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", choices=("latest", "best"), default="latest", help="a run's (default: latest)")
    add("--greedy", action="store_true", help="take the likeliest action, and sample none")
    add(
        "--against",
        metavar="random|RUN",
        help="who takes the other side: random play, another run, or a .pt file of a run",
    )
    add(
        "--test",
        action="extend",
        nargs="+",
        default=[],
        metavar="ENV",
        help="play these tasks too, each with options of its own after commas",
    )


def agent_of(folder: str, arguments: argparse.Namespace) -> "TrainedAgent":
    """The command's --kwarg and --wrapper come on top of the run's own."""
    from vecenv.train import TrainedAgent

    kwargs = parsed(assignments(arguments.kwarg, "--kwarg"))
    agent = TrainedAgent.of(
        folder, arguments.weights, arguments.greedy, kwargs, arguments.wrapper, arguments.test
    )
    return agent.against(arguments.against) if arguments.against else agent


def add_env_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kwarg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of each env, such as skill=3 or size=[60,80]; may be repeated",
    )
    parser.add_argument(
        "--wrapper",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="wraps each env; may be repeated, innermost first",
    )


def env_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `vecenv.make` for these two options."""
    return {
        "env_kwargs": parsed(assignments(arguments.kwarg, "--kwarg")),
        "wrappers": list(map(resolve_wrapper, arguments.wrapper)),
    }


# Keeping standard output for a command's result.

_STDOUT, _STDERR = 1, 2


@contextlib.contextmanager
def banners_to_stderr() -> Iterator[None]:
    """Divert what envs print, from Python or C, here and in every process started meanwhile."""
    sys.stdout.flush()
    original = os.dup(_STDOUT)
    try:
        os.dup2(_STDERR, _STDOUT)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, _STDOUT)
        os.close(original)
