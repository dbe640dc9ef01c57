"""`vecenv train`: PPO or A2C on any env, and then its score, curve and video."""

import argparse
import functools
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vecenv._cli._env import ENV_HELP
from vecenv._cli._options import add_env_options, assignments, parsed
from vecenv._cli._trained import SCORE_SEED, as_json, film, make_envs, score_agent

if TYPE_CHECKING:
    from vecenv.train import Run

_SETTINGS_WITH_FLAGS = ("algo", "steps", "seed", "recurrent", "device", "nodes", "frame_skip")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train",
        help="train an agent with PPO or A2C",
        description="Train an agent on ENV, score it and film it. Ctrl-C saves and stops, and the "
        "same command then resumes.",
    )
    add = parser.add_argument
    add("env", metavar="ENV", help=ENV_HELP)
    add("--out", type=Path, required=True, metavar="RUN", help="the run's folder")
    add("--algo", choices=("ppo", "a2c"), help="default: ppo")
    add("--steps", type=float, metavar="N", help="agent steps, such as 1e6 (default: the preset's)")
    add("--seed", type=int, metavar="S", help="default: 0")
    add("--recurrent", action="store_const", const=True, help="give the agent a GRU")
    add("--device", metavar="D", help="such as cuda, where the policy then runs (default: cpu)")
    add("--nodes", type=int, metavar="N", help="put the envs on N nodes of a Ray cluster")
    add("--frame-skip", type=int, metavar="K", help="default: 4 for Doom, or else 1")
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
    from vecenv.train import Request, draw_curve, train

    began = time.monotonic()
    flags = {name: getattr(arguments, name) for name in _SETTINGS_WITH_FLAGS}
    overrides = {name: value for name, value in flags.items() if value is not None}
    overrides |= parsed(assignments(arguments.set, "--set"))
    is_file = arguments.env.lower().endswith(".cfg") and os.path.isfile(arguments.env)
    env = os.path.abspath(arguments.env) if is_file else arguments.env
    request = Request(env, assignments(arguments.kwarg, "--kwarg"), arguments.wrapper, overrides)

    outcome = train(arguments.out, request, functools.partial(make_envs, request))
    seconds = time.monotonic() - began
    if outcome.stopped_by:
        print(f"Saved at step {outcome.steps:,}. The same command resumes.")
        return 128 + outcome.stopped_by
    print(f"Trained to step {outcome.steps:,}. This command has taken {seconds:.0f} s.", flush=True)
    if not outcome.curve:
        print(
            "No episode has ended, so there is no score. Train for longer or, if this env's "
            "episodes never end, with --set max_episode_steps=N."
        )
        return 0
    draw_curve(outcome.run, outcome.curve, _score_beside_random_play(outcome.run))
    filmed = outcome.run.settings.video_seconds > 0 and _try_to_film(outcome.run)
    print(f"Wrote curve.png{', agent.mp4' * filmed} and score.json in {arguments.out}")
    return 0


def _score_beside_random_play(run: "Run") -> float:
    from vecenv.train import load_policy

    trained = score_agent(run, load_policy(run.folder), run.settings.score_episodes, SCORE_SEED)
    print(f"Trained: {trained}", flush=True)
    random = score_agent(run, None, trained.episodes, SCORE_SEED)
    print(f"Random:  {random}", flush=True)
    run.replace_file("score.json", as_json(trained, random_mean_return=random.mean_return).encode())
    return random.mean_return


def _try_to_film(run: "Run") -> bool:
    """The training has succeeded even if this env cannot be drawn here."""
    from vecenv.train import load_policy

    path, seconds = run.folder / "agent.mp4", run.settings.video_seconds
    try:
        film(run, load_policy(run.folder), path, seconds, SCORE_SEED)
    except Exception as error:
        print(f"There is no video: {error}", file=sys.stderr)
        return False
    return True
