"""`vecenv eval`: score trained agents on fresh episodes."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vecenv._cli._banners import banners_to_stderr
from vecenv._cli._options import add_agent_options, add_env_options, agent_of
from vecenv._cli._results import ScoredRun, as_csv, as_table, rows_of
from vecenv._cli._run_files import read_identity
from vecenv._media.encoder import check_video_path

if TYPE_CHECKING:
    from vecenv.train import TrainedAgent

_VIDEO_SECONDS = 20


def add_parser(subparsers: Any) -> None:
    summary = "score a trained agent on fresh episodes, or make a table of many runs"
    parser = subparsers.add_parser("eval", help=summary, description=summary)
    add = parser.add_argument
    add(
        "folders",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="an --out of vecenv train, or a folder of them",
    )
    add("--episodes", type=int, default=100, metavar="N", help="for each task (default: 100)")
    add("--seed", type=int, metavar="S", help="default: that of the score in training")
    add("--video", type=Path, metavar="FILE", help="also film it, as .mp4, .webm or .gif")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--csv", action="store_true", help="print the table as CSV")
    add_agent_options(parser)
    add_env_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.episodes < 1:
        raise ValueError(f"--episodes must be at least 1, not {arguments.episodes}.")
    folders = _runs_in(arguments.folders)
    is_table = len(folders) > 1 or arguments.csv
    if arguments.video:
        check_video_path(arguments.video)
        if is_table:
            raise ValueError("--video films one run, and makes no table. Run it apart.")
    if is_table:
        _print_table(folders, arguments)
    else:
        _print_score(folders[0], arguments)


def _runs_in(paths: list[Path]) -> list[Path]:
    """Each once. What else a pattern such as runs/* has matched is passed over."""
    runs: dict[Path, Path] = {}
    for path in paths:
        is_run = (path / "run.json").exists()
        inner = sorted(file.parent for file in path.rglob("run.json")) if path.is_dir() else []
        found = [path] if is_run or not path.exists() else [*filter(read_identity, inner)]
        if not found and len(paths) > 1:
            print(f"{path} is no run, and is left out.", file=sys.stderr)
        runs |= {each.resolve(): each for each in found}
    return [*runs.values()] or paths[:1]  # Opening that says why it is none.


def _agent_and_opponent(folder: Path, arguments: argparse.Namespace) -> tuple["TrainedAgent", str]:
    trained = agent_of(str(folder), arguments)
    if trained.run.settings.self_play and not arguments.against:
        return trained.against("random"), "random"
    return trained, arguments.against


def _print_score(folder: Path, arguments: argparse.Namespace) -> None:
    from vecenv.train import score_lines, score_to_json

    with banners_to_stderr():
        trained, opponent = _agent_and_opponent(folder, arguments)
        if opponent and not arguments.json:
            trained.say_teams()
        score = trained.score(arguments.episodes, arguments.seed)
    lines = score_lines(score, f" against {opponent}" if opponent else "")
    print(score_to_json(score) if arguments.json else "\n".join(lines), flush=True)
    if arguments.video:
        with banners_to_stderr():
            shown = trained.only_in(arguments.test) if arguments.test else trained
            shown.film(arguments.video, _VIDEO_SECONDS, arguments.seed)
            print(f"Wrote {arguments.video}")


def _print_table(folders: list[Path], arguments: argparse.Namespace) -> None:
    from vecenv.train import json_without_nan

    scored = []
    names: dict[str, str] = {}
    with banners_to_stderr():
        # All are opened first, so that a bad one is reported at once.
        agents = [_agent_and_opponent(folder, arguments)[0] for folder in folders]
        for number, (folder, trained) in enumerate(zip(folders, agents, strict=True), 1):
            print(f"Scoring {folder} ({number} of {len(folders)})")
            identity = read_identity(folder)
            assert identity
            if steps := trained.run.steps_if_unfinished():  # It is no seed of the finished ones.
                experiment = identity.experiment | {"stopped_at": steps}
                identity = dataclasses.replace(identity, experiment=experiment)
            scores = trained.score(arguments.episodes, arguments.seed).tasks
            # One task has one column, however each run has spelt its path.
            tasks = {
                names.setdefault(str(source.task), source.task.name): scores[source.task.name]
                for source in trained.sources
            }
            scored.append(ScoredRun(str(folder), identity, tasks))
    rows = rows_of(scored)
    if arguments.json:
        print(json_without_nan([*map(dataclasses.asdict, rows)]))
    else:
        print(as_csv(rows) if arguments.csv else as_table(rows))
