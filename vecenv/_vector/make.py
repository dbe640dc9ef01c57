"""`vecenv.make`: a VecEnv from a name."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from vecenv._core.checks import whole_number
from vecenv._core.names import (
    is_doom,
    is_standard_atari,
    names_a_factory,
    resolve_env,
    with_registering_module,
)
from vecenv._vector.factories import Recipe, doom_env
from vecenv._vector.vec_env import VecEnv


def make(
    env: str | os.PathLike[str] | Callable[..., Any],
    num_envs: int,
    *,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Iterable[Callable[[Any], Any]] = (),
    render_mode: str | None = None,
    **keywords: Any,
) -> VecEnv:
    """Run several copies of an env in worker processes.

    Args:
        env: A Gymnasium id, "doom/<scenario>", a .cfg path, "atari/<game>", or a factory or its
            "module:name".
        num_envs: How many copies.
        env_kwargs: Options of each env.
        wrappers: Functions from env to env, innermost first. Frames are skipped inside them.
        render_mode: Passed to each env. Pictures need "rgb_array".
        keywords: Passed to `VecEnv`, such as `frame_skip`, `autoreset_mode` and `max_restarts`.

    Returns:
        A `VecEnv`, which you must close.

    >>> with make("CartPole-v1", 4) as envs:
    ...     observations, infos = envs.reset(seed=0)
    >>> observations.shape
    (4, 4)
    """
    return VecEnv(
        factories_for(env, num_envs, env_kwargs, wrappers, render_mode, keywords), **keywords
    )


def factories_for(
    env: Any,
    num_envs: int,
    env_kwargs: dict[str, Any] | None,
    wrappers: Iterable[Callable[[Any], Any]],
    render_mode: str | None,
    keywords: dict[str, Any],
) -> list[Callable[[], Any]]:
    """What `make` gives to a vector env that takes these `keywords`."""
    count = whole_number("num_envs", num_envs, 1)
    if unknown := sorted(keywords.keys() - inspect.signature(VecEnv).parameters.keys()):
        example = ", ".join(f"{name!r}: ..." for name in unknown)
        raise TypeError(
            f"make() has no keyword {unknown[0]!r}. If it is meant for each env, pass "
            f"env_kwargs={{{example}}}. VecEnv's own keywords are "
            f"{', '.join(list(inspect.signature(VecEnv).parameters)[1:])}."
        )
    wrappers = tuple(wrappers)
    factory = make_factory(
        env,
        env_kwargs=env_kwargs,
        wrappers=wrappers,
        render_mode=render_mode,
        # Without wrappers the worker's own skip is in the right place.
        frame_skip=keywords.get("frame_skip", 1) if wrappers else 1,
        max_pool=keywords.get("max_pool", False),
    )
    return [factory] * count


def make_factory(
    env: Any,
    *,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Iterable[Callable[[Any], Any]] = (),
    render_mode: str | None = None,
    frame_skip: int = 1,
    max_pool: bool = False,
    task: str = "",
) -> Callable[[], Any]:
    """A function that builds one env as `make` does. With several, a `VecEnv` mixes unlike envs.

    Args:
        env: As for `make`, and so are `env_kwargs`, `wrappers` and `render_mode`.
        frame_skip: Skips frames inside `wrappers`, in place of the vector env's own skip.
        max_pool: Pools the last two of those frames.
        task: A name for the first line of the env's monitor file.
    """
    options = dict(env_kwargs or {})
    if render_mode is not None:
        options["render_mode"] = render_mode
    wrappers = tuple(wrappers)
    for wrapper in wrappers:
        if not callable(wrapper):
            raise TypeError(f"A wrapper must be a function from env to env, not {wrapper!r}.")
    build = functools.partial(_constructor(env), **options)
    return Recipe(build, wrappers, whole_number("frame_skip", frame_skip, 1), max_pool, task)


def _constructor(env: Any) -> Callable[..., Any]:
    if isinstance(env, EnvSpec):
        return functools.partial(gymnasium.make, env)
    if not isinstance(env, str | os.PathLike):
        if isinstance(env, gymnasium.Env) or not callable(env):
            raise TypeError(
                f"make() got a {type(env).__name__}, but envs are built in their workers. Pass an "
                'id, "doom/<scenario>", a .cfg path, or a function that makes an env.'
            )
        return env
    name = os.fspath(env)
    if isinstance(env, os.PathLike) or is_doom(name):
        from vecenv.doom import config_of

        return functools.partial(doom_env, config_of(env))
    if is_standard_atari(name):
        from vecenv.atari import AtariEnv, find_game

        return functools.partial(AtariEnv, find_game(name.removeprefix("atari/")))
    if names_a_factory(name):
        return _constructor(resolve_env(name))
    return functools.partial(gymnasium.make, name if ":" in name else with_registering_module(name))
