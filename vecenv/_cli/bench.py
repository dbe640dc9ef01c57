"""`vecenv bench`: vecenv and Gymnasium's two vector envs, against the limit."""

import argparse
import dataclasses
import functools
import math
import re
import sys
from pathlib import Path
from typing import Any

from vecenv._bench.benchmark import bench
from vecenv._bench.records import load
from vecenv._bench.reports import check_picture, compare
from vecenv._cli._options import add_env_options, banners_to_stderr, env_keywords
from vecenv._core.names import ENV_HELP, resolve_env


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "bench",
        usage="%(prog)s ENV [options]\n       %(prog)s --compare BEFORE AFTER",
        help="time vecenv, SyncVectorEnv and AsyncVectorEnv on an env",
        description="Step ENV with random actions in vecenv, SyncVectorEnv and AsyncVectorEnv, "
        "and compare each with the limit: the same envs stepped bare, one process per core.",
    )
    add = parser.add_argument
    add("env", nargs="?", metavar="ENV", help=ENV_HELP)
    add_counts = functools.partial(add, action="append", nargs="+", default=[])
    add_counts("--num-envs", metavar="N", help="one or several, as 8 16 or 8,16; default: 8")
    add_counts("--workers", metavar="W", help="vecenv's, one or several; default: one per core")
    add("--threads", type=int, default=1, metavar="T", help="envs that a worker runs at once")
    add("--frame-skip", type=int, default=1, metavar="K", help="default: 1")
    add(
        "--seconds",
        type=float,
        default=10,
        metavar="S",
        help="time spent measuring each pair of counts; default: 10",
    )
    add_env_options(parser)
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", type=Path, metavar="FILE", help="draw the scaling curve to a .png, .svg or .pdf")
    add(
        "--compare",
        nargs=2,
        type=Path,
        metavar=("BEFORE", "AFTER"),
        help="compare two results that were saved from --json, and measure nothing",
    )
    parser.set_defaults(run=functools.partial(run, parser))


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if arguments.compare:
        defaults = vars(parser.parse_args([]))
        if any(
            getattr(arguments, name) != defaults[name] for name in defaults.keys() - {"compare"}
        ):
            parser.error("--compare reads two saved results. Leave out ENV and the other options.")
        print(compare(*map(load, arguments.compare)))
        return
    names = [] if arguments.env is None else [arguments.env]
    num_envs = _counts(parser, "--num-envs", arguments.num_envs, names)
    workers = _counts(parser, "--workers", arguments.workers, names)
    if not names:
        parser.error(f"name the ENV to time: {ENV_HELP}")
    if len(names) > 1:
        parser.error(
            f"there can be one ENV, and counts are whole numbers, but got: {' '.join(names)}"
        )
    if not 0 < arguments.seconds < math.inf:
        raise ValueError(f"--seconds must be a number above 0, not {arguments.seconds}.")
    if arguments.plot:
        check_picture(arguments.plot)
    with banners_to_stderr():
        result = bench(
            resolve_env(names[0]),
            num_envs or 8,
            num_workers=workers or None,
            seconds=arguments.seconds,
            frame_skip=arguments.frame_skip,
            threads=arguments.threads,
            **env_keywords(arguments),
        )
    result = dataclasses.replace(result, env=names[0])
    try:  # First, in case the reader of the table leaves early (`| head`).
        if arguments.plot:
            result.plot(arguments.plot)
            print(f"Wrote {arguments.plot}", file=sys.stderr)
    finally:
        print(result.to_json() if arguments.json else result)


def _counts(
    parser: argparse.ArgumentParser, flag: str, uses: list[list[str]], names: list[str]
) -> list[int]:
    """The counts of the flag's last use. argparse also hands it an ENV that follows, and that is
    added to `names`.
    """
    counts: list[int] = []
    for words in uses:
        counts = []
        for word in words:
            if re.search(r",0\d", word):
                parser.error(f"in {flag} {word}, a comma separates counts. Write 1,024 as 1024.")
            try:
                counts += [int(part) for part in word.removesuffix(",").split(",")]
            except ValueError:
                if not counts:
                    parser.error(f"{flag} takes whole numbers, as in 8 16 or 8,16, not {word!r}")
                names.append(word)
    return counts
