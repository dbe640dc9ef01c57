"""Writing a worker's observations and rewards where the parent reads them."""

import copy
import functools
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv._data.layout import Layout
from vecenv._data.records import PipedRows
from vecenv._data.trees import Leaf, Tree
from vecenv._engine.worker.env import ManagedEnv


class BatchWriter:
    """A worker's `rows` of the batches in `memory`, which the parent can see if it is `shared`."""

    def __init__(self, layout: Layout, memory: Any, rows: slice, shared: bool) -> None:
        self.tree: Tree = layout.tree
        self.is_flat = self.tree.is_array and len(self.tree.leaves[0].shape) == 1
        self._layout, self._shared = layout, shared
        self.reward_array = layout.rewards(memory)[rows]
        # A memoryview stores one number several times as fast as an array does.
        self.rewards: Any = self.reward_array if layout.reward_shape else self.reward_array.data
        self.slots = [
            [column[rows] for column in layout.columns(memory, slot)]
            for slot in range(layout.slots)
        ]
        self._pairs = [list(zip(self.tree.leaves, own, strict=True)) for own in self.slots]
        self._piped = [i for i, leaf in enumerate(self.tree.leaves) if not (shared and leaf.fixed)]
        self.needs_pipe = bool(self._piped) or not shared

    @staticmethod
    def in_private(layout: Layout, rows: int, slots: int, shared: bool) -> "BatchWriter":
        """One that writes where nobody reads."""
        own = Layout(layout.tree, layout.reward_shape, rows, slots)
        return BatchWriter(
            own, mmap.mmap(-1, own.total_bytes, mmap.MAP_PRIVATE), slice(None), shared
        )

    @functools.cached_property
    def private(self) -> "BatchWriter":
        return self.in_private(self._layout, len(self.reward_array), slots=1, shared=True)

    def write(self, slot: int, row: int, observation: Any) -> None:
        for leaf, column in self._pairs[slot]:
            part = leaf.pick(observation, "observation") if leaf.path else observation
            if not leaf.fixed:
                part = copy.deepcopy(part)
            elif not (
                type(part) is np.ndarray and part.dtype == column.dtype and part.shape == leaf.shape
            ):
                part = conform(leaf, part)
            column[row] = part

    def copy(self, slot: int, second_slot: int) -> None:
        for column, second in zip(self.slots[slot], self.slots[second_slot]):  # noqa: B905
            second[...] = column

    def piped(self, slot: int, envs: Sequence[ManagedEnv]) -> PipedRows:
        rows = [env.row for env in envs]
        return PipedRows(
            [env.env_id for env in envs],
            {number: self.slots[slot][number][rows] for number in self._piped},
            None if self._shared else self.reward_array[rows],
        )


def conform(leaf: Leaf, value: Any) -> np.ndarray:
    """`value` as an array that fits the leaf without broadcasting or losing its fractions."""
    array = np.asarray(value)
    dtype = np.dtype(leaf.space.dtype)
    if array.shape != leaf.shape:
        raise ValueError(
            f"{leaf.label('observation')} has shape {array.shape}, but its space {leaf.space} "
            f"has shape {leaf.shape}. Make the env and its observation_space agree."
        )
    if array.dtype == dtype or np.can_cast(array.dtype, dtype, "same_kind"):
        return array
    if array.dtype.kind in "iu" and np.array_equal(array.astype(dtype), array):
        return array
    raise TypeError(
        f"{leaf.label('observation')} has dtype {array.dtype}, but its space {leaf.space} holds "
        f"{dtype}. Convert it in the env, or change the observation_space."
    )
