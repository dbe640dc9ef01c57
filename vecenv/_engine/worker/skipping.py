"""Frame skip."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import gymnasium
import numpy as np

from vecenv._core.hooks import EnvHooks
from vecenv._core.masks import is_mask_leaf
from vecenv._core.trees import Tree

Step = Callable[[Any], tuple[Any, ...]]


def skipping_step(env: Any, hooks: EnvHooks, frames: int, max_pool: bool) -> Step:
    """`env.step`, repeated `frames` times or until the episode ends, with the rewards summed.

    Checkpoints hold a digest of the closure that a `FrameSkip` gets from here. So the names of the
    inner functions, and the classes of what they hold, are part of the stored format.
    """
    if frames > 1 and hooks.cover_frames:
        hooks.cover_frames(frames, env.observation_space)
    if step_repeated := hooks.step_repeated:
        if frames == 1:
            return env.step
        if not max_pool:
            return lambda action: step_repeated(action, frames)
    step = env.step if frames == 1 else _repeating(env, frames, max_pool, hooks.never_pooled)
    begin_agent_step = hooks.begin_agent_step
    if begin_agent_step is None or hooks.skips_for_engine:
        return step

    def agent_step(action: Any) -> tuple[Any, ...]:
        begin_agent_step(max_pool and frames > 1)
        return step(action)

    return agent_step


def _repeating(env: Any, frames: int, max_pool: bool, unpooled: Collection[str]) -> Step:
    tree = Tree(env.observation_space)
    if max_pool and not any(isinstance(leaf.space, gymnasium.spaces.Box) for leaf in tree.leaves):
        raise ValueError(f"max_pool needs Box observations, but the space is {tree.space}.")

    def step(action: Any) -> tuple[Any, ...]:
        total: Any = 0.0
        previous = None
        for remaining in range(frames - 1, -1, -1):
            # The env may edit its action, and may render every frame into one buffer.
            own = action.copy() if type(action) is np.ndarray else action
            observation, reward, terminated, truncated, info = env.step(own)
            total = total + (np.asarray(reward, float) if _is_vector(reward) else float(reward))
            if terminated or truncated or not remaining:
                break
            if max_pool:
                previous = copy.deepcopy(observation)
        if previous is not None:
            observation = max_pooled(tree, previous, observation, unpooled)
        return observation, total, terminated, truncated, info

    return step


def _is_vector(reward: Any) -> bool:
    return isinstance(reward, list | tuple | np.ndarray)


def max_pooled(tree: Tree, older: Any, newer: Any, unpooled: Collection[str] = ()) -> Any:
    """Masks are those of `newer`, because what `older` allowed may no longer be legal."""
    parts = []
    for leaf in tree.leaves:
        part = leaf.pick(newer, "observation")
        if (
            isinstance(leaf.space, gymnasium.spaces.Box)
            and not is_mask_leaf(leaf.path)
            and not any(key in unpooled for key in leaf.path)
        ):
            part = np.maximum(leaf.pick(older, "observation"), part)
        parts.append(part)
    return tree.join(parts)


class FrameSkip(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The engine's frame skip, placed inside other wrappers. The worker then adds none."""

    _skips_for_engine = True

    def __init__(self, env: gymnasium.Env[Any, Any], frames: int, max_pool: bool) -> None:
        super().__init__(env)
        self._step = skipping_step(env, EnvHooks.of(env), frames, max_pool)

    def step(self, action: Any) -> Any:
        return self._step(action)
