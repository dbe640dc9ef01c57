"""`vecenv watch`: show or record a grid of envs under a trained agent or random actions."""

import argparse
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

import vecenv
from vecenv._cli._options import add_agent_options, add_env_options, agent_of, env_keywords
from vecenv._core.errors import SeveralAgents
from vecenv._core.masks import (
    MASK,
    MASK_METHOD,
    ORIGINS,
    choice_counts,
    find_mask,
    flatten_mask,
    sample_legal,
)
from vecenv._core.names import ENV_HELP, resolve_env
from vecenv._core.rendering import working_render_mode
from vecenv._media.video import Camera, check_video_path
from vecenv._media.window import Animation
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
    """Doom renders them in a second engine, here on a screen as large as the first one's."""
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


# Random actions that obey the envs' masks.


class RandomPlay:
    """It resets `envs`, whose autoreset is NextStep."""

    def __init__(self, envs: Any, seed: int | None) -> None:
        self._envs, self._space = envs, envs.single_action_space
        self._generator = np.random.default_rng(seed)
        envs.unwrapped.action_space.seed(seed)
        self._observations, self._infos = envs.reset(seed=seed)
        self._ended = np.zeros(envs.num_envs, bool)
        self._has_method = envs.unwrapped.call("has_wrapper_attr", MASK_METHOD)[0]
        self._is_joint = envs.unwrapped.call("has_wrapper_attr", "possible_agents")[0] and (
            isinstance(self._observations, Mapping) and "alive" in self._observations
        )

    def step(self) -> None:
        envs = self._envs
        actions = list(iterate(envs.action_space, envs.action_space.sample()))
        # An env that has ended ignores its action, and need not have a mask.
        for env_id in np.flatnonzero(~self._ended).tolist():
            if not self._is_joint:
                seen = self._observations, self._infos
                actions[env_id] = self._obeying(self._space, actions[env_id], env_id, *seen)
                continue
            for agent, acts in zip(self._space, self._observations["alive"][env_id], strict=True):
                seen = self._observations["agents"][agent], self._infos.get(str(agent), {})
                own = self._space[agent], actions[env_id][agent]
                actions[env_id][agent] = self._obeying(*own, env_id, *seen) if acts else own[1]
        empty: Any = create_empty_array(self._space, envs.num_envs)
        batch = concatenate(self._space, actions, empty)
        self._observations, _, terminated, truncated, self._infos = envs.step(batch)
        self._ended = terminated | truncated

    def _obeying(self, space: Any, action: Any, env_id: int, observations: Any, infos: Any) -> Any:
        if not choice_counts(space):
            return action
        source, mask = find_mask(*(_only_the_mask(each, env_id) for each in (observations, infos)))
        if not source and self._has_method and not self._is_joint:
            source, mask = "method", self._envs.unwrapped.call_envs(env_id, MASK_METHOD)[0]
        if not source:
            return action
        row = flatten_mask(mask, space, ORIGINS[source])
        return sample_legal(space, action, iter(row), self._generator)


def _only_the_mask(batch: Any, env_id: int) -> dict[str, Any]:
    """One env's observation or info, with nothing in it but its mask."""
    has_mask = isinstance(batch, Mapping) and MASK in batch and _has(batch, MASK, env_id)
    return {MASK: _row(batch[MASK], env_id)} if has_mask else {}


def _has(batch: Mapping[Any, Any], key: Any, env_id: int) -> bool:
    """Batched infos say under `_key` which envs gave `key`."""
    return f"_{key}" not in batch or bool(batch[f"_{key}"][env_id])


def _row(batch: Any, env_id: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(part, env_id) for key, part in batch.items() if _has(batch, key, env_id)}
    return tuple(_row(part, env_id) for part in batch) if type(batch) is tuple else batch[env_id]
