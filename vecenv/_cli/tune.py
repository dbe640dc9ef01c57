"""`vecenv tune`: the fastest settings for an env on this machine."""

import argparse
import json
from typing import Any

from vecenv._bench.records import plain
from vecenv._bench.tuning import tune
from vecenv._cli._options import add_env_options, banners_to_stderr, env_keywords
from vecenv._core.names import ENV_HELP, resolve_env


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "tune",
        help="find the fastest env count, worker count and recv size",
        description="Time ENV with several env counts, worker counts and recv sizes, within a "
        "time budget, and print the best keywords for vecenv.make.",
    )
    parser.add_argument("env", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--seconds", type=float, default=30, metavar="S", help="default: 30")
    parser.add_argument("--num-envs", type=int, metavar="N", help="keep the env count at N")
    parser.add_argument("--max-envs", type=int, default=1024, metavar="N", help="default: 1024")
    parser.add_argument("--frame-skip", type=int, default=1, metavar="K", help="default: 1")
    add_env_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    with banners_to_stderr():
        tuning = tune(
            resolve_env(arguments.env),
            arguments.num_envs,
            seconds=arguments.seconds,
            max_envs=arguments.max_envs,
            frame_skip=arguments.frame_skip,
            **{name: value for name, value in env_keywords(arguments).items() if value},
        )
    if arguments.json:
        named = plain(tuning.keywords) | (
            {"wrappers": arguments.wrapper} if arguments.wrapper else {}
        )
        trials = [{**trial._asdict(), "note": tuning.notes.get(trial)} for trial in tuning.trials]
        best = {"recv_size": tuning.recv_size, "steps_per_second": tuning.steps_per_second}
        print(json.dumps({"keywords": named, **best, "trials": trials}, indent=2))
        return
    code = {name: repr(value) for name, value in tuning.keywords.items()}
    if arguments.wrapper:
        code["wrappers"] = f"[{', '.join(arguments.wrapper).replace(':', '.')}]"
    keywords = ", ".join(f"{name}={value}" for name, value in code.items())
    print(f"{tuning}\n\nenvs = vecenv.make(env, {keywords})")
    if tuning.recv_size < tuning.keywords["num_envs"]:
        print(f"Step with envs.send(actions, env_ids) and envs.recv({tuning.recv_size}).")
