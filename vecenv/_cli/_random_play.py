"""Random actions that obey the envs' masks."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

_MASK = "action_mask"


class RandomPlay:
    """It resets `envs`, whose autoreset is NextStep."""

    def __init__(self, envs: Any, seed: int | None) -> None:
        self._envs, self._space = envs, envs.single_action_space
        self._generator = np.random.default_rng(seed)
        envs.unwrapped.action_space.seed(seed)
        self._observations, self._infos = envs.reset(seed=seed)
        self._ended = np.zeros(envs.num_envs, bool)
        self._ignores_masks = False
        self._has_method = envs.unwrapped.call("has_wrapper_attr", "action_masks")[0]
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
        choices = _count_choices(space)
        if self._ignores_masks or not choices:
            return action
        if isinstance(observations, Mapping) and _MASK in observations:
            given = _row(observations[_MASK], env_id)
        elif _MASK in infos and infos[f"_{_MASK}"][env_id]:
            given = _row(infos[_MASK], env_id)
        elif self._has_method and not self._is_joint:
            given = self._envs.unwrapped.call_envs(env_id, "action_masks")[0]
        else:
            return action
        mask = _flat(given, space)
        if len(mask) == choices:
            return self._legal(space, action, iter(mask))
        print(
            f"The mask has {len(mask)} entries, but the actions have {choices} choices, so "
            "random play ignores it. Give it one entry for each.",
            file=sys.stderr,
        )
        self._ignores_masks = True
        return action

    def _legal(self, space: Any, action: Any, mask: Iterator[Any]) -> Any:
        """Draw each choice anew from those that the next entries of `mask` allow."""
        if isinstance(space, spaces.Dict):
            return {key: self._legal(part, action[key], mask) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._legal(*part, mask) for part in zip(space, action, strict=True))
        if not (sizes := _sizes(space)):
            return action
        allowed = [np.flatnonzero(np.fromiter(mask, bool, size)) for size in sizes]
        drawn = [self._generator.choice(each) if each.size else 0 for each in allowed]
        return (np.reshape(drawn, space.shape) + getattr(space, "start", 0)).astype(space.dtype)


def _sizes(space: Space[Any]) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [*map(int, space.nvec.flat)]
    return [2] * math.prod(space.shape) if isinstance(space, spaces.MultiBinary) else []


def _count_choices(space: Space[Any]) -> int:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_count_choices, space.values() if isinstance(space, Mapping) else space))
    return sum(_sizes(space))


def _row(batch: Any, env_id: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(part, env_id) for key, part in batch.items()}
    return tuple(_row(part, env_id) for part in batch) if type(batch) is tuple else batch[env_id]


def _flat(mask: Any, space: Any) -> np.ndarray:
    """Gymnasium's masks are nested as their space is, and sb3-contrib's are flat."""
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        parts = [_flat(mask.get(key), part) for key, part in space.items()]
    elif isinstance(mask, tuple | list):
        inner = space if isinstance(space, spaces.Tuple) and len(space) == len(mask) else None
        parts = [_flat(part, inner and inner[index]) for index, part in enumerate(mask)]
    else:
        parts = [] if mask is None else [np.ravel(mask) != 0]
    return np.concatenate([np.zeros(0, bool), *parts])
