"""What `train`, `eval` and `watch` share: a run's envs, and films of its agent."""

import argparse
import dataclasses
import inspect
import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gymnasium.wrappers import TimeLimit

import vecenv
from vecenv._base.system import allowed_cores
from vecenv._cli._env import resolve_env, resolve_wrapper
from vecenv._cli._options import assignments, parsed
from vecenv._media.encoder import playback_fps
from vecenv.sampling import Sampler

if TYPE_CHECKING:
    from vecenv.train import Request, Run, Score, Settings

SCORE_SEED = 10_000
_LONGEST_EPISODE = 30_000
_DOOM_SCREEN = "640x480"


def add_agent_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", choices=("latest", "best"), default="latest", help="a run's (default: latest)")
    add("--greedy", action="store_true", help="take the likeliest action, and draw none")


def open_run(folder: Any, arguments: argparse.Namespace) -> "Run":
    """The command's --kwarg and --wrapper come on top of the run's own."""
    from vecenv.train import Run

    run = Run.open(folder)
    request = dataclasses.replace(
        run.request,
        kwargs=run.request.kwargs | assignments(arguments.kwarg, "--kwarg"),
        wrappers=run.request.wrappers + arguments.wrapper,
    )
    return dataclasses.replace(run, request=request)


def make_envs(request: "Request", settings: "Settings", num_envs: int, **keywords: Any) -> Any:
    wrappers = list(map(resolve_wrapper, request.wrappers))
    if limit := settings.max_episode_steps:
        wrappers.append(lambda env: TimeLimit(env, limit))
    make = vecenv.cluster.make if "num_nodes" in keywords else vecenv.make
    return make(
        resolve_env(request.env),
        num_envs,
        env_kwargs=settings.env_kwargs | parsed(request.kwargs),
        wrappers=wrappers,
        frame_skip=settings.frame_skip,
        **keywords,
    )


def score_agent(run: "Run", policy: Any, episodes: int, seed: int) -> "Score":
    """None as the policy plays at random."""
    from vecenv.train import random_policy, score

    limit = run.settings.max_episode_steps or _LONGEST_EPISODE  # A good agent may never lose.
    settings = dataclasses.replace(run.settings, max_episode_steps=limit)
    count = min(settings.num_envs, episodes, 4 * len(allowed_cores()))
    envs = make_envs(run.request, settings, count, max_restarts=settings.max_restarts)
    with _checked(run, envs):
        result = score(envs, policy or random_policy(envs, seed), episodes, seed)
    if not run.settings.max_episode_steps and (cut := result.lengths.count(limit)):
        print(f"{cut} of the episodes were cut off at {limit:,} steps.", file=sys.stderr)
    return result


def envs_to_show(run: "Run", num_envs: int) -> vecenv.VecEnv:
    """A Doom agent keeps its small frames, and is shown large and in colour."""
    env = resolve_env(run.request.env)
    takes_a_mode = isinstance(env, str) or "render_mode" in inspect.signature(env).parameters
    mode = "rgb_array" if takes_a_mode else None
    envs = _checked(run, make_envs(run.request, run.settings, num_envs, render_mode=mode))
    if all(envs.call("has_wrapper_attr", "render_resolution")) and not any(
        envs.get_attr("render_resolution")
    ):
        envs.set_attr("render_resolution", _DOOM_SCREEN)
    return envs


def film(run: "Run", policy: Any, path: Path, seconds: float, seed: int) -> None:
    from vecenv.train import seed_actions

    seed_actions(seed)
    with envs_to_show(run, 1) as envs:
        frames = math.ceil(seconds * playback_fps(envs.metadata, envs.frame_skip))
        with vecenv.VideoRecorder(envs, path, length=frames) as recorder:
            Sampler(recorder, policy, seed=seed).steps(frames)


def as_json(score: "Score", **more: Any) -> str:
    """JSON has no NaN, which is the interval of a single episode."""
    text = json.dumps(dataclasses.asdict(score) | more)
    return json.dumps(json.loads(text, parse_constant=lambda name: None), indent=1)


def _checked(run: "Run", envs: vecenv.VecEnv) -> vecenv.VecEnv:
    try:
        run.check_spaces(envs)
    except BaseException:
        envs.close()
        raise
    return envs
