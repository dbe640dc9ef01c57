"""Where rewards and observations lie in shared memory."""

import math
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.trees import Tree

_CACHE_LINE = 64
SCRATCH = 0
"""The slot that is copied from. The others are lent to the caller, or are the journal's."""


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    offset: int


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
        self._arrays: list[_Array | None] = []
        self.batch_bytes = 0
        for leaf in tree.leaves:
            if leaf.fixed:
                shape, dtype = (num_envs, *leaf.shape), np.dtype(leaf.space.dtype)
                # By name, as an unpickled dtype is a copy, which NumPy's shortcuts do not know.
                self._arrays.append(_Array(shape, dtype.str, self.batch_bytes))
                self.batch_bytes += _aligned(math.prod(shape) * dtype.itemsize)
            else:
                self._arrays.append(None)
        self.total_bytes = self._first_slot + slots * self.batch_bytes + _CACHE_LINE

    def rewards(self, memory: Any) -> np.ndarray:
        return np.ndarray((self.num_envs, *self.reward_shape), np.float64, memory)

    def start_of(self, slot: int) -> int:
        return self._first_slot + slot * self.batch_bytes

    def columns(self, memory: Any, slot: int) -> list[np.ndarray]:
        """New arrays over one slot. A leaf with no fixed shape gets an object array of its own."""
        start = self.start_of(slot)
        return [
            np.ndarray(array.shape, array.dtype, memory, start + array.offset)
            if array
            else np.empty(self.num_envs, object)
            for array in self._arrays
        ]


class Region(NamedTuple):
    """A part of the shared file behind the slots. It replaces any earlier one of its `number`."""

    number: int
    offset: int
    size: int


class TimelineLayout:
    """A rollout's observations and rewards, time-major, each with one row more than `steps`."""

    def __init__(self, batch: Layout, steps: int, num_envs: int) -> None:
        self._shape = (steps + 1, num_envs)
        self._flat = Layout(batch.tree, batch.reward_shape, math.prod(self._shape), 1)
        self.total_bytes = self._flat.total_bytes

    def columns(self, memory: np.ndarray) -> list[np.ndarray]:
        """One for each leaf, as `Layout.columns` has, and last the rewards."""
        columns = [*self._flat.columns(memory, 0), self._flat.rewards(memory)]
        return [column.reshape(self._shape + column.shape[1:]) for column in columns]


def _aligned(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE
