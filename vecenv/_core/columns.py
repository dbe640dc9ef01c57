"""The columns of a step: arrays with a row for each env, which workers write and the parent reads.

They lie in shared memory. Without that, each side has its own, and replies carry the rows' bytes.
"""

import math
import mmap
import struct
from typing import Any, NamedTuple

import numpy as np

from vecenv._core.trees import Tree

SCRATCH, FINAL, FIRST_FREE_SLOT = range(3)
"""A slot holds a batch of observations. `SCRATCH` is copied from, and `FINAL` has the last ones of
episodes that a reset followed at once. The others are lent to the caller, or are the journal's.
"""
INFOS, FINAL_INFOS, EXTRAS = TABLES = range(3)
"""The tables. A row of one holds the numbers of a dict, in the way that its `Form` says."""
TABLE_ROW_BYTES = 576

END = np.dtype(
    [
        ("total_reward", "f8"),
        ("length", "i8"),
        ("env_id", "i4"),
        ("terminated", "?"),
        ("truncated", "?"),
    ],
    align=True,
)
"""An episode that ended in the env's latest step. All is zero if none did."""
END_STRUCT = struct.Struct("dqi??0q")

_CACHE_LINE = 64

Rows = slice | list[int]
PipedRows = list[tuple[int, Rows, Any]]
"""For each column that shared memory does not carry: its number, some envs, and their bytes."""


class ColumnSpan(NamedTuple):
    """Where a column lies."""

    shape: tuple[int, ...]
    dtype: Any
    offset: int

    @property
    def bytes(self) -> slice:
        size = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        return slice(self.offset, self.offset + size)

    def array(self, memory: Any, start: int = 0) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, memory, start + self.offset)


class _Allocator:
    """Puts columns one behind the other, each on a cache line of its own."""

    def __init__(self, *rows: int) -> None:
        self._rows, self.end = rows, 0

    def add(self, dtype: Any, shape: tuple[int, ...] = ()) -> ColumnSpan:
        span = ColumnSpan((*self._rows, *shape), dtype, self.end)
        self.end = -(-span.bytes.stop // _CACHE_LINE) * _CACHE_LINE
        return span

    def add_leaves(self, tree: Tree) -> list[ColumnSpan]:
        """A leaf with no fixed shape takes no room."""
        # By name, as an unpickled dtype is a copy, which NumPy's shortcuts do not know.
        return [
            self.add(np.dtype(leaf.space.dtype).str, leaf.shape)
            if leaf.fixed
            else ColumnSpan(self._rows, object, 0)
            for leaf in tree.leaves
        ]


def _leaf_arrays(spans: list[ColumnSpan], memory: Any, start: int = 0) -> list[np.ndarray]:
    return [
        np.empty(span.shape, object) if span.dtype is object else span.array(memory, start)
        for span in spans
    ]


class Layout:
    """Where the columns of `num_envs` envs lie. Only pages that are written take memory."""

    def __init__(
        self, tree: Tree, reward_shape: tuple[int, ...], num_envs: int, slots: int = FIRST_FREE_SLOT
    ) -> None:
        self.tree, self.reward_shape, self.num_envs, self.slots = (
            tree,
            reward_shape,
            num_envs,
            slots,
        )
        allocator, within_slot = _Allocator(num_envs), _Allocator(num_envs)
        self.rewards = allocator.add("f8", reward_shape)
        self.ended = allocator.add("?")
        self.ends = allocator.add(END)
        self.form_ids = [allocator.add("u8") for _ in TABLES]
        self.tables = [allocator.add("u1", (TABLE_ROW_BYTES,)) for _ in TABLES]
        self._leaves = within_slot.add_leaves(tree)
        self._first_slot, self.batch_bytes = allocator.end, within_slot.end
        self.total_bytes = self.start_of(slots) + _CACHE_LINE

    def start_of(self, slot: int) -> int:
        return self._first_slot + slot * self.batch_bytes

    def observations(self, memory: Any, slot: int) -> list[np.ndarray]:
        """New arrays over one slot. A leaf with no fixed shape gets an object array of its own."""
        return _leaf_arrays(self._leaves, memory, self.start_of(slot))

    def private_memory(self) -> mmap.mmap:
        return mmap.mmap(-1, self.total_bytes, mmap.MAP_PRIVATE)


class Columns:
    """Some `rows` of the columns in `memory`."""

    def __init__(self, layout: Layout, memory: Any, rows: slice = slice(None)) -> None:
        self.rewards = layout.rewards.array(memory)[rows]
        self.ended = layout.ended.array(memory)[rows]
        self.ends = layout.ends.array(memory)[rows]
        self.form_ids = [span.array(memory)[rows] for span in layout.form_ids]
        """For each table, the form of each row. It is 0 where the row holds nothing."""
        self.tables = [span.array(memory)[rows] for span in layout.tables]
        self.slots = [
            [column[rows] for column in layout.observations(memory, slot)]
            for slot in range(layout.slots)
        ]
        small = [self.rewards, self.ended, self.ends, *self.form_ids, *self.tables]
        self._small = [*map(_as_bytes, small)]
        self._slot_bytes = [[*map(_as_bytes, slot)] for slot in self.slots]

    def numbered(self, slot: int) -> list[np.ndarray]:
        """Each column, as a row of bytes or an object for each env."""
        return [*self._small, *self._slot_bytes[slot], *self._slot_bytes[FINAL]]

    def store(self, slot: int, piped: PipedRows) -> None:
        columns = self.numbered(slot)
        for number, env_ids, data in piped:
            if type(data) is not bytes:
                columns[number][env_ids] = data
            elif data:  # Of a table only the used part of the rows comes.
                count = env_ids.stop - env_ids.start if type(env_ids) is slice else len(env_ids)
                width = len(data) // count
                columns[number][env_ids, :width] = np.ndarray((count, width), "u1", data)


REWARDS_COLUMN, ENDED_COLUMN, ENDS_COLUMN, FORM_IDS_COLUMN = range(4)
TABLE_COLUMN = FORM_IDS_COLUMN + len(TABLES)
LEAF_COLUMN = TABLE_COLUMN + len(TABLES)
"""Positions in `Columns.numbered`. The last three are each the first of several."""


def _as_bytes(column: np.ndarray) -> np.ndarray:
    if column.dtype.hasobject:
        return column
    return column.reshape(len(column), column[0].size).view("u1")


class Region(NamedTuple):
    """A part of the shared file behind the slots. It replaces any earlier one of its `number`."""

    number: int
    offset: int
    size: int


class TimelineLayout:
    """A rollout's observations and rewards, time-major, each with one row more than `steps`."""

    def __init__(self, batch: Layout, steps: int, num_envs: int) -> None:
        allocator = _Allocator(steps + 1, num_envs)
        self._spans = [*allocator.add_leaves(batch.tree), allocator.add("f8", batch.reward_shape)]
        self.total_bytes = allocator.end

    def columns(self, memory: np.ndarray) -> list[np.ndarray]:
        """One for each leaf, and last the rewards."""
        return _leaf_arrays(self._spans, memory)
