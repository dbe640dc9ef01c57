"""Frame skip."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import gymnasium
import numpy as np

from vecenv._base.masks import is_mask_leaf
from vecenv._data.trees import Tree

Step = Callable[[Any], tuple[Any, ...]]


def skipping_step(env: Any, frames: int, max_pool: bool) -> Step:
    """`env.step`, repeated `frames` times or until the episode ends, with the rewards summed."""
    if frames > 1 and env.has_wrapper_attr("_cover_frames"):
        env.get_wrapper_attr("_cover_frames")(frames, env.observation_space)
    if hasattr(type(env), "_step_repeated") and not overrides_step(type(env)):
        if frames == 1:
            return env.step
        if not max_pool:
            step_repeated = env._step_repeated  # Checkpoints hold a digest of this closure.
            return lambda action: step_repeated(action, frames)
    step = env.step if frames == 1 else _repeating(env, frames, max_pool)
    begin_agent_step = getattr(env.unwrapped, "_begin_agent_step", None)
    if begin_agent_step is None or env.has_wrapper_attr("_skips_for_engine"):
        return step

    def agent_step(action: Any) -> tuple[Any, ...]:
        begin_agent_step(max_pool and frames > 1)
        return step(action)

    return agent_step


def _repeating(env: Any, frames: int, max_pool: bool) -> Step:
    tree = Tree(env.observation_space)
    if max_pool and not any(isinstance(leaf.space, gymnasium.spaces.Box) for leaf in tree.leaves):
        raise ValueError(f"max_pool needs Box observations, but the space is {tree.space}.")
    unpooled = (
        env.get_wrapper_attr("_never_pooled") if env.has_wrapper_attr("_never_pooled") else ()
    )

    def step(action: Any) -> tuple[Any, ...]:
        total: Any = 0.0
        previous = None
        for remaining in range(frames - 1, -1, -1):
            # The env may edit its action, and may draw every frame into one buffer.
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


def overrides_step(kind: type) -> bool:
    """Whether a subclass has a `step` of its own, which the native skip would bypass."""
    owner = next(base for base in kind.__mro__ if {"step", "_step_repeated"} & vars(base).keys())
    return "_step_repeated" not in vars(owner)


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
        self._step = skipping_step(env, frames, max_pool)

    def step(self, action: Any) -> Any:
        return self._step(action)
