"""The part of `make` that runs in workers. It joins the engine to Doom, which it never imports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium

from vecenv._engine.worker.skipping import FrameSkip


def adapt(env: Any) -> Any:
    """Wrap a raw DoomGame, and give ViZDoom's own envs a private folder."""
    inner = getattr(env, "unwrapped", env)
    if not any(base.__module__.startswith("vizdoom") for base in type(inner).__mro__):
        return env
    from vecenv.doom import adopt

    return adopt(env)


def doom_env(scenario: Any, **options: Any) -> Any:
    from vecenv import doom

    return (doom.DoomMatch if "players" in options else doom.DoomEnv)(scenario, **options)


@dataclass(frozen=True)
class Recipe:
    """A factory that skips frames inside the user's wrappers."""

    build: Callable[[], Any]
    wrappers: Sequence[Callable[[Any], Any]]
    frame_skip: int
    max_pool: bool
    _task_name: str = ""
    """For the env's monitor file."""

    def __call__(self) -> Any:
        env = self.build()
        if self.wrappers or self.frame_skip > 1:
            env = adapt(env)
        if self.frame_skip > 1 and isinstance(env, gymnasium.Env):  # Or else the worker skips.
            env = FrameSkip(env, self.frame_skip, self.max_pool)
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env
