"""`vecenv eval`: score a trained agent on fresh episodes."""

import argparse
from pathlib import Path
from typing import Any

from vecenv._cli._banners import banners_to_stderr
from vecenv._cli._options import add_agent_options, add_env_options, agent_of
from vecenv._media.encoder import check_video_path

_VIDEO_SECONDS = 20


def add_parser(subparsers: Any) -> None:
    summary = "score a trained agent on fresh episodes"
    parser = subparsers.add_parser("eval", help=summary, description=summary)
    add = parser.add_argument
    add("folder", metavar="RUN", help="the --out folder of vecenv train")
    add("--episodes", type=int, default=100, metavar="N", help="default: 100")
    add("--seed", type=int, metavar="S", help="default: that of the score in training")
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
    with banners_to_stderr():
        trained = agent_of(arguments.folder, arguments)
        if trained.run.settings.self_play and not arguments.against:
            arguments.against = "random"
            trained = trained.against(arguments.against)
        if arguments.against and not arguments.json:
            trained.say_teams()
        score = trained.score(arguments.episodes, arguments.seed)
    against = f" against {arguments.against}" if arguments.against else ""
    line = f"{trained.run.request.env}{against}: {score}"
    print(trained.as_json(score) if arguments.json else line, flush=True)
    if arguments.video:
        with banners_to_stderr():
            trained.film(arguments.video, _VIDEO_SECONDS, arguments.seed)
            print(f"Wrote {arguments.video}")
