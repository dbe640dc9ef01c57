"""One episode of one env."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from copy import deepcopy
from typing import Any

import gymnasium

from vecenv._base.checks import check_count, check_seed
from vecenv._data.trees import take
from vecenv._media.animation import Animation
from vecenv._media.encoder import VideoEncoder, playback_fps
from vecenv._rollouts.policy import Policy
from vecenv.sampling._episode import Episode, EpisodeBuilder
from vecenv.sampling._one_env import OneEnvActor, State, check_renders, check_single


def rollout(
    env: gymnasium.Env,
    policy: Policy,
    *,
    max_steps: int | None = None,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
    continue_from: Any = None,
    frames: bool = False,
    video: str | os.PathLike[str] | None = None,
    animate: bool = False,
    speedup: float = 1.0,
) -> Episode:
    """Play `env` until its episode ends, and leave it open.

    Args:
        env: One Gymnasium env.
        policy: The same as for a `Sampler`; it gets batches of one.
        max_steps: Stop after this many steps, and mark the last one truncated.
        seed: For the reset.
        options: For the reset.
        continue_from: Do not reset. Either the `Episode` that `max_steps` cut short, or the
            env's current observation.
        frames: Keep a picture of each observation in `Episode.frames`.
        video: Write those pictures to this `.mp4`, `.webm` or `.gif` file.
        animate: Show them in a window. Q or Esc stops the episode as `max_steps` would.
        speedup: How many times faster than real time the window and the video play.
    """
    check_single(env)
    actor = OneEnvActor(policy, env)
    seed = check_seed(seed)
    if max_steps is not None:
        check_count("max_steps", max_steps)
    if not 0 < speedup < math.inf:
        raise ValueError(f"speedup must be a positive number, not {speedup!r}.")
    if frames or animate or video is not None:
        check_renders(env)
    if continue_from is not None and (seed is not None or options is not None):
        raise ValueError("seed and options are for a reset, which continue_from skips. Drop them.")
    if continue_from is not None and actor.is_recurrent:
        raise ValueError(
            "continue_from would lose a recurrent policy's state. Use an EnvLoop, which keeps it."
        )

    with ExitStack() as stack:
        fps = playback_fps(env.metadata) * speedup
        viewers: list[Callable[[Any], None]] = []
        window = stack.enter_context(closing(Animation("rollout", fps))) if animate else None
        if window is not None:
            viewers.append(window.show)
        if video is not None:
            viewers.append(stack.enter_context(closing(VideoEncoder(video, fps))).write)

        if continue_from is None:
            observation, info = env.reset(
                seed=seed, options=None if options is None else {**options}
            )
        else:
            observation, info = _current_observation(continue_from), {}
        builder = EpisodeBuilder(
            env.observation_space, env.action_space, observation, info, seed=seed
        )
        if frames:
            viewers.append(builder.add_frame)
        _render(env, viewers)

        def step(action: Any, extras: Mapping[str, Any]) -> State:
            observation, reward, terminated, truncated, info = env.step(deepcopy(action))
            _render(env, viewers)
            stopped = len(builder) + 1 == max_steps or (window is not None and window.dismissed)
            truncated = truncated or (stopped and not terminated)
            return State(action, observation, reward, terminated, truncated, info, extras)

        return actor.finish_episode(builder, observation, continue_from is None, step)


def _current_observation(source: Any) -> Any:
    if not isinstance(source, Episode):
        return source
    if source.terminated[-1]:
        raise ValueError("That episode has terminated. Leave out continue_from to begin a new one.")
    return take(source.observations, -1)


def _render(env: gymnasium.Env, viewers: list[Callable[[Any], None]]) -> None:
    if viewers:
        frame: Any = env.render()
        for viewer in viewers:
            viewer(frame)
