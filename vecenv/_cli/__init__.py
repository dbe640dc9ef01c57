"""The `vecenv` command. Each subcommand's `add_parser` sets `run`, which takes the arguments."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import gymnasium

from vecenv import __version__

_SUBCOMMANDS = ("train", "eval", "watch", "bench", "tune", "plot", "export", "scenarios")
_USER_ERRORS = (ValueError, TypeError, RuntimeError, OSError, ImportError, gymnasium.error.Error)
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has left (`| head`); without this, the last flush complains too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except _USER_ERRORS as error:
        if arguments.traceback:
            raise
        lines = [f"vecenv {arguments.command}: {error}", *getattr(error, "__notes__", ())]
        print("\n".join(lines), file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vecenv", description="Train, score and watch agents, and measure vector envs."
    )
    parser.add_argument("--version", action="version", version=f"vecenv {__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in _SUBCOMMANDS:
        importlib.import_module(f"{__name__}.{name}").add_parser(subparsers)
    return parser
