"""`vecenv watch`: show or record a grid of envs under a trained agent or random actions."""

import argparse
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium

import vecenv
from vecenv._base.drawing import working_render_mode
from vecenv._base.errors import SeveralAgents
from vecenv._base.names import ENV_HELP, resolve_env
from vecenv._cli._options import add_agent_options, add_env_options, agent_of, env_keywords
from vecenv._cli._random_play import RandomPlay
from vecenv._media.animation import Animation
from vecenv._media.camera import Camera
from vecenv._media.encoder import check_video_path
from vecenv.multiagent import MultiAgentVecEnv

_VIDEO_SECONDS = 10
_Begin = Callable[[Any, argparse.Namespace], Callable[[], Any]]
"""Resets the envs, and returns what takes one step."""


def add_parser(subparsers: Any) -> None:
    summary = "show or record a trained agent, or random play"
    parser = subparsers.add_parser("watch", help=summary, description=summary)
    add = parser.add_argument
    add("env", metavar="RUN|ENV", help=f"the folder of a run, or {ENV_HELP}")
    add("--out", type=Path, metavar="FILE", help="write an .mp4, .webm or .gif; open no window")
    add(
        "--num-envs",
        type=int,
        metavar="N",
        help="envs in the grid (default: 4, or for a run one for each task)",
    )
    add("--frame-skip", type=int, metavar="K", help="frames per action (default: 1, or the run's)")
    add(
        "--seconds",
        type=float,
        metavar="S",
        help=f"playing time (default: {_VIDEO_SECONDS} for a file; a window plays until Q or Esc)",
    )
    add("--speedup", type=float, default=1.0, metavar="X", help="times real time (default: 1)")
    add("--seed", type=int, help="seed of the envs and the actions")
    add_agent_options(parser)
    add_env_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    for name in ("seconds", "speedup"):
        value = getattr(arguments, name)
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name} must be a positive number, not {value:g}.")
    if arguments.out:
        check_video_path(arguments.out)
    trained = Path(arguments.env, "run.json").exists() and agent_of(arguments.env, arguments)
    for flag in ("against", "test"):
        if getattr(arguments, flag) and not trained:
            raise ValueError(f"--{flag} needs a run, and {arguments.env} has no run.json.")
    if trained and arguments.test:
        trained = trained.only_in(arguments.test)
    with _envs_of_run(trained, arguments) if trained else _envs_for_random_play(arguments) as envs:
        begin = functools.partial(_agent, trained, envs) if trained else _random
        stepped = envs.joint if isinstance(envs, MultiAgentVecEnv) else envs
        fps = Camera(stepped, every_tic=True).fps * arguments.speedup
        (_record if arguments.out else _show)(stepped, arguments, fps, begin)


def _envs_of_run(trained: Any, arguments: argparse.Namespace) -> Any:
    keywords = {} if arguments.frame_skip is None else {"frame_skip": arguments.frame_skip}
    return trained.envs_to_show(arguments.num_envs, **keywords)


def _envs_for_random_play(arguments: argparse.Namespace) -> Any:
    env, keywords = resolve_env(arguments.env), env_keywords(arguments)
    keywords["frame_skip"] = 1 if arguments.frame_skip is None else arguments.frame_skip

    def make(mode: str | None, count: int = 1) -> Any:
        with contextlib.suppress(SeveralAgents):
            return vecenv.make(env, count, render_mode=mode, **keywords)
        return vecenv.multiagent.make(env, count, render_mode=mode, **keywords)

    try:
        mode = working_render_mode(arguments.env, make)
        envs = make(mode, 4 if arguments.num_envs is None else arguments.num_envs)
    except gymnasium.error.Error as error:
        if Path(arguments.env).is_dir():
            error.add_note(f"The folder {arguments.env} is no run either: it has no run.json.")
        raise
    _show_skipped_tics(envs, keywords)
    return envs


def _show_skipped_tics(envs: Any, keywords: dict[str, Any]) -> None:
    """Doom draws them in a second engine, here on a screen as large as the first one's."""
    options = keywords["env_kwargs"]
    skips = keywords["frame_skip"] * options.get("frame_skip", 1) > 1
    is_doom = all(envs.call("has_wrapper_attr", "render_resolution"))
    if is_doom and skips and "render_resolution" not in options:
        envs.set_attr("render_resolution", [options.get("resolution", "160x120")] * envs.num_envs)


def _random(envs: Any, arguments: argparse.Namespace) -> Callable[[], Any]:
    return RandomPlay(envs, arguments.seed).step


def _agent(trained: Any, envs: Any, stepped: Any, arguments: argparse.Namespace) -> Any:
    sampler = trained.sampler(envs, stepped, arguments.seed)
    return lambda: sampler.steps(1)


def _record(envs: Any, arguments: argparse.Namespace, fps: float, begin: _Begin) -> None:
    frames = math.ceil((arguments.seconds or _VIDEO_SECONDS) * fps)
    with vecenv.VideoRecorder(
        envs, arguments.out, length=frames, fps=fps, every_tic=True
    ) as recorder:
        step = begin(recorder, arguments)
        while recorder.recording:
            step()
    print(f"Wrote {frames} frames to {arguments.out}")


def _show(envs: Any, arguments: argparse.Namespace, fps: float, begin: _Begin) -> None:
    frames = math.ceil(arguments.seconds * fps) if arguments.seconds else None
    step, camera = begin(envs, arguments), Camera(envs, every_tic=True)

    def pictures() -> Iterator[Any]:
        while True:
            yield from camera.pictures([*range(envs.num_envs)])
            step()

    with contextlib.closing(Animation(arguments.env, fps)) as window:
        for picture in itertools.islice(pictures(), frames):
            window.show(picture)
            if window.dismissed:
                break
