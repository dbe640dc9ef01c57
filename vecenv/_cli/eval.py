"""`vecenv eval`: score a trained agent on fresh episodes."""

import argparse
from pathlib import Path
from typing import Any

from vecenv._cli._banners import banners_to_stderr
from vecenv._cli._options import add_env_options
from vecenv._cli._trained import (
    SCORE_SEED,
    add_agent_options,
    as_json,
    film,
    open_run,
    score_agent,
)
from vecenv._media.encoder import check_video_path

_VIDEO_SECONDS = 20


def add_parser(subparsers: Any) -> None:
    summary = "score a trained agent on fresh episodes"
    parser = subparsers.add_parser("eval", help=summary, description=summary)
    add = parser.add_argument
    add("folder", metavar="RUN", help="the --out folder of vecenv train")
    add("--episodes", type=int, default=100, metavar="N", help="default: 100")
    add("--seed", type=int, default=SCORE_SEED, metavar="S", help=f"default: {SCORE_SEED}")
    add("--video", type=Path, metavar="FILE", help="also film it, as .mp4, .webm or .gif")
    add("--json", action="store_true", help="print JSON instead of a line")
    add_agent_options(parser)
    add_env_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.episodes < 1:
        raise ValueError(f"--episodes must be at least 1, not {arguments.episodes}.")
    if arguments.video:
        check_video_path(arguments.video)
    from vecenv.train import load_policy

    saved = open_run(arguments.folder, arguments)
    policy = load_policy(saved.folder, arguments.weights, greedy=arguments.greedy)
    with banners_to_stderr():
        result = score_agent(saved, policy, arguments.episodes, arguments.seed)
    print(as_json(result) if arguments.json else f"{saved.request.env}: {result}", flush=True)
    if arguments.video:
        with banners_to_stderr():
            film(saved, policy, arguments.video, _VIDEO_SECONDS, arguments.seed)
            print(f"Wrote {arguments.video}")
