"""`vecenv.multiagent.make`: a MultiAgentVecEnv from a factory or a Doom scenario's name."""

from collections.abc import Callable, Iterable
from typing import Any

from vecenv._base.checks import whole_number
from vecenv._vector.make import make_factory
from vecenv.multiagent._vec_env import MultiAgentVecEnv


def make(
    env: Any,
    num_envs: int,
    *,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Iterable[Callable[[Any], Any]] = (),
    render_mode: str | None = None,
    **keywords: Any,
) -> MultiAgentVecEnv:
    """`vecenv.make` for a PettingZoo factory, or a Doom scenario with `players` in `env_kwargs`.

    `keywords` go to `MultiAgentVecEnv`, which skips frames outside the `wrappers`.
    """
    factory = make_factory(env, env_kwargs=env_kwargs, wrappers=wrappers, render_mode=render_mode)
    return MultiAgentVecEnv([factory] * whole_number("num_envs", num_envs, 1), **keywords)
