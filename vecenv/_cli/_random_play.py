"""Random actions that obey the envs' masks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from vecenv._base.masks import (
    MASK,
    MASK_METHOD,
    ORIGINS,
    choice_counts,
    draw_legal,
    find_mask,
    flatten_mask,
)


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
        return draw_legal(space, action, iter(row), self._generator)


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
