"""Rollouts made of other rollouts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vecenv._data.trees import interleave, map_leaves, take
from vecenv._rollouts.rollout import Rollout

_BY_STEP = (
    *("actions", "rewards", "terminated", "truncated", "valid", "episode_starts", "extras"),
    *("_timeline", "_final_rows", "states", "_next_states"),
)
"""The fields whose second axis is the env."""


def last_state(rollout: Rollout) -> Any:
    """A copy of the state with which a recurrent policy goes on."""
    states = rollout._next_states
    return None if states is None else map_leaves(lambda leaf: leaf[-1].copy(), states)


def rollout_of_envs(rollout: Rollout, env_ids: range) -> Rollout:
    index = np.s_[:, env_ids.start : env_ids.stop]
    return replace(rollout, **_each_field([rollout], lambda parts: take(parts[0], index)))


def interleave_rollouts(parts: Sequence[Rollout]) -> Rollout:
    """With k parts whose episodes end together, column `env * k + i` is the i-th one's."""
    merged = _each_field(parts, lambda columns: interleave(columns, axis=1))
    rows = merged["_final_rows"]
    within = np.arange(rows.shape[1]) % len(parts)
    merged["_final_rows"] = np.where(rows >= 0, rows * len(parts) + within, -1)
    return replace(parts[0], _finals=interleave([part._finals for part in parts]), **merged)


def _each_field(parts: Sequence[Rollout], merge: Callable[[list[Any]], Any]) -> dict[str, Any]:
    names = [name for name in _BY_STEP if getattr(parts[0], name) is not None]
    return {name: merge([getattr(part, name) for part in parts]) for name in names}
