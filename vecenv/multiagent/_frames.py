"""What a ParallelEnv answers, and several of its steps merged into one. Runs in workers.

Checkpoints name `Frame` by this module, and hold digests of the functions that `skipping_play`
returns. So these names are part of the stored format.
"""

import copy
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecenv._core.hooks import repeats_natively
from vecenv._core.trees import Tree
from vecenv._engine.worker.skipping import max_pooled


class Frame(NamedTuple):
    """The result of `ParallelEnv.step`: five dicts, keyed by agent."""

    observations: dict[Any, Any]
    rewards: dict[Any, Any]
    terminated: dict[Any, Any]
    truncated: dict[Any, Any]
    infos: dict[Any, Any]

    def ends(self, agent: Any) -> bool:
        return bool(self.terminated.get(agent) or self.truncated.get(agent))


def skipping_play(env: Any, frames: int, max_pool: bool) -> Callable[[dict[Any, Any]], Frame]:
    """A function that holds the current agents' actions for `frames` steps of `env`."""
    inner = getattr(env, "unwrapped", env)
    if frames > 1 and hasattr(type(inner), "_cover_frames"):
        inner._cover_frames(frames, env.observation_space)
    if repeats_natively(type(env)) and not max_pool:
        return lambda actions: Frame(*env._step_repeated(actions, frames))
    play_frames = _frame_by_frame(env, frames, max_pool, getattr(inner, "_never_pooled", ()))
    if not hasattr(type(inner), "_begin_agent_step"):
        return play_frames

    def agent_step(actions: dict[Any, Any]) -> Frame:
        inner._begin_agent_step(max_pool and frames > 1)
        return play_frames(actions)

    return agent_step


def _frame_by_frame(
    env: Any, frames: int, max_pool: bool, unpooled: Collection[str]
) -> Callable[[dict[Any, Any]], Frame]:
    pooled = None
    if max_pool:
        pooled = {agent: Tree(env.observation_space(agent)) for agent in env.possible_agents}
        leaves = [leaf for tree in pooled.values() for leaf in tree.leaves]
        if not any(isinstance(leaf.space, spaces.Box) for leaf in leaves):
            raise ValueError("max_pool needs Box observations, and no agent has any.")
    if frames == 1:
        return functools.partial(play, env)
    return functools.partial(play_repeated, env, frames=frames, pooled=pooled, unpooled=unpooled)


def play(env: Any, actions: dict[Any, Any]) -> Frame:
    result = env.step(actions)
    if len(result) != len(Frame._fields):
        raise TypeError(
            f"step() returned {len(result)} values, but must return five dicts: observations, "
            "rewards, terminations, truncations and infos. Update the env to the current API."
        )
    return Frame(*result)


def play_repeated(
    env: Any,
    actions: dict[Any, Any],
    frames: int,
    pooled: dict[Any, Tree] | None,
    unpooled: Collection[str] = (),
) -> Frame:
    """Repeat `actions`, one for each current agent. `pooled` has their spaces, for `max_pool`.

    An agent that leaves keeps the results of its last frame. The skip stops early when an agent
    joins or starts a new life, because nobody has chosen an action for it yet.
    """
    merged = Frame({}, {}, {}, {}, {})
    previous: dict[Any, Any] = {}
    playing = list(actions)
    for remaining in reversed(range(frames)):
        # The env may edit its actions, and may write every frame into the same arrays and dicts.
        frame = play(env, {agent: _own(actions[agent]) for agent in playing})
        for agent, reward in frame.rewards.items():
            merged.rewards[agent] = merged.rewards.get(agent, 0.0) + as_number(agent, reward)
        gone = actions.keys() - set(playing) - set(env.agents)
        left = set(playing).difference(env.agents)
        for kept, latest in zip(merged, frame, strict=True):
            if kept is not merged.rewards:
                kept.update({key: value for key, value in latest.items() if key not in gone})
                kept.update({agent: copy.deepcopy(latest[agent]) for agent in left & latest.keys()})
        for agent in left - frame.observations.keys():
            merged.observations.pop(agent, None)
            previous.pop(agent, None)
        newcomer = any(agent not in playing or frame.ends(agent) for agent in env.agents)
        playing = list(env.agents)
        if newcomer or not playing or not remaining:
            break
        if pooled:
            previous |= {agent: copy.deepcopy(frame.observations[agent]) for agent in playing}
    if pooled:
        for agent, older in previous.items():
            newer = merged.observations[agent]
            merged.observations[agent] = _pool(pooled[agent], older, newer, unpooled)
    return merged


def as_number(agent: Any, reward: Any) -> float:
    try:
        return float(reward if isinstance(reward, float | int) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise TypeError(f"The reward of {agent!r} must be one number, not {reward!r}.") from None


def _own(action: Any) -> Any:
    return action if isinstance(action, np.generic) else copy.deepcopy(action)


def _pool(tree: Tree, older: Any, newer: Any, unpooled: Collection[str]) -> Any:
    observation = max_pooled(tree, older, newer, unpooled)
    # `action_masks()` also finds a mask that the space does not list.
    return newer | observation if isinstance(newer, dict) else observation
