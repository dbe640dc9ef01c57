"""`vecenv watch`: show or record a grid of envs under random actions."""

import argparse
import contextlib
import itertools
import math
from pathlib import Path
from typing import Any

import vecenv
from vecenv._cli._env import ENV_HELP, resolve_env
from vecenv._media.animation import Animation
from vecenv._media.encoder import check_video_path, playback_fps

_VIDEO_SECONDS = 10


def add_parser(subparsers: Any) -> None:
    summary = "show or record a grid of envs that take random actions"
    parser = subparsers.add_parser("watch", help=summary, description=summary)
    add = parser.add_argument
    add("env", metavar="ENV", help=ENV_HELP)
    add("--out", type=Path, metavar="FILE", help="write an .mp4, .webm or .gif; open no window")
    add("--num-envs", type=int, default=4, metavar="N", help="envs in the grid (default: 4)")
    add("--frame-skip", type=int, default=1, metavar="K", help="frames per action (default: 1)")
    add(
        "--seconds",
        type=float,
        metavar="S",
        help=f"playing time (default: {_VIDEO_SECONDS} for a file; a window plays until Q or Esc)",
    )
    add("--speedup", type=float, default=1.0, metavar="X", help="times real time (default: 1)")
    add("--seed", type=int, help="seed of the envs and the actions")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    for name in ("seconds", "speedup"):
        value = getattr(arguments, name)
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name} must be a positive number, not {value:g}.")
    if arguments.out:
        check_video_path(arguments.out)
    env = resolve_env(arguments.env)
    with vecenv.make(
        env,
        arguments.num_envs,
        frame_skip=arguments.frame_skip,
        render_mode="rgb_array" if isinstance(env, str) else None,
    ) as envs:
        if envs.render_mode != "rgb_array":
            raise ValueError(
                f"{arguments.env} has render_mode={envs.render_mode!r}. "
                "To be watched, it must build its env with render_mode='rgb_array'."
            )
        fps = playback_fps(envs.metadata, arguments.frame_skip) * arguments.speedup
        envs.action_space.seed(arguments.seed)
        (_record if arguments.out else _show)(envs, arguments, fps)


def _record(envs: Any, arguments: argparse.Namespace, fps: float) -> None:
    frames = math.ceil((arguments.seconds or _VIDEO_SECONDS) * fps)
    with vecenv.VideoRecorder(envs, arguments.out, length=frames, fps=fps) as recorder:
        recorder.reset(seed=arguments.seed)
        while recorder.recording:
            recorder.step(envs.action_space.sample())
    print(f"Wrote {frames} frames to {arguments.out}")


def _show(envs: Any, arguments: argparse.Namespace, fps: float) -> None:
    frames = range(math.ceil(arguments.seconds * fps)) if arguments.seconds else itertools.count()
    envs.reset(seed=arguments.seed)
    with contextlib.closing(Animation(arguments.env, fps)) as window:
        for _ in frames:
            window.show(envs.render_tiled())
            if window.dismissed:
                break
            envs.step(envs.action_space.sample())
