"""Where rewards and observations lie in shared memory."""

import math
from typing import Any

import numpy as np

from vecenv._engine.protocol.leaves import Tree

_CACHE_LINE = 64


class Layout:
    """The rewards, then `slots` whole batches of observations, with an array per fixed leaf."""

    def __init__(
        self, tree: Tree, reward_shape: tuple[int, ...], num_envs: int, slots: int
    ) -> None:
        self.tree = tree
        self.reward_shape = reward_shape
        self.num_envs = num_envs
        self.slots = slots
        self._first_slot = _aligned(8 * num_envs * math.prod(reward_shape))
        self._arrays: list[tuple[tuple[int, ...], Any, int] | None] = []
        self.batch_bytes = 0
        for leaf in tree.leaves:
            if leaf.fixed:
                shape, dtype = (num_envs, *leaf.shape), np.dtype(leaf.space.dtype)
                # By name, as an unpickled dtype is a copy, which NumPy's shortcuts do not know.
                self._arrays.append((shape, dtype.str, self.batch_bytes))
                self.batch_bytes += _aligned(math.prod(shape) * dtype.itemsize)
            else:
                self._arrays.append(None)
        self.total_bytes = self._first_slot + slots * self.batch_bytes + _CACHE_LINE

    def rewards(self, memory: Any) -> np.ndarray:
        return np.ndarray((self.num_envs, *self.reward_shape), np.float64, memory)

    def start_of(self, slot: int) -> int:
        return self._first_slot + slot * self.batch_bytes

    def columns(self, memory: Any, slot: int) -> list[Any]:
        """New arrays over one slot, with None for each leaf that has no fixed shape."""
        start = self.start_of(slot)
        return [
            None if array is None else np.ndarray(array[0], array[1], memory, start + array[2])
            for array in self._arrays
        ]


def _aligned(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE
