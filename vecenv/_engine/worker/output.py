"""A worker's rows of the columns, as the stepping loop writes them."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv._core.columns import (
    END_STRUCT,
    ENDED_COLUMN,
    ENDS_COLUMN,
    EXTRAS,
    FINAL,
    FINAL_INFOS,
    FORM_IDS_COLUMN,
    INFOS,
    LEAF_COLUMN,
    REWARDS_COLUMN,
    TABLE_COLUMN,
    TABLES,
    Columns,
    Layout,
    PipedRows,
)
from vecenv._core.trees import Leaf, Tree
from vecenv._engine.worker.env import ManagedEnv


class Slot:
    """Room for the observations of a worker's envs, with a column for each leaf."""

    def __init__(self, tree: Tree, columns: list[np.ndarray], count: int) -> None:
        self.columns = columns
        pairs = [*zip(tree.leaves, columns, strict=True)]
        self._checked = [_CheckedRow(pairs, row) for row in range(count)]
        self.targets: list[Any] = self._checked
        """`targets[row][:] = observation` writes a row, if it does not raise.

        Flat arrays get memoryviews, which compare shape and dtype themselves and are far quicker.
        """
        if tree.is_array and len(tree.leaves[0].shape) == 1:
            self.targets = [row.data for row in columns[0]]

    def write(self, row: int, observation: Any) -> None:
        self._checked[row][:] = observation

    def convert(self, row: int, observation: Any) -> None:
        """`write` for an observation that its target has refused, and for this env's later ones."""
        self.targets[row] = self._checked[row]
        try:
            self.write(row, observation)
        except Exception as error:
            error.__suppress_context__ = True  # That is only the first refusal.
            raise


class _CheckedRow:
    __slots__ = ("_pairs", "_row")

    def __init__(self, pairs: list[tuple[Leaf, np.ndarray]], row: int) -> None:
        self._pairs, self._row = pairs, row

    def __setitem__(self, whole: slice, observation: Any) -> None:
        for leaf, column in self._pairs:
            part = leaf.pick(observation, "observation") if leaf.path else observation
            if not leaf.fixed:
                part = copy.deepcopy(part)
            elif not (
                type(part) is np.ndarray
                and part.shape == leaf.shape
                and (part.dtype is column.dtype or _converts(part.dtype, column.dtype))
            ):
                part = conform(leaf, part)
            column[self._row] = part


class RowWriter:
    """A worker's `rows` of the columns in `memory`, which the parent can see if it is `shared`.

    A memoryview stores one number several times as fast as an array does, so it has those too.
    """

    def __init__(self, layout: Layout, memory: Any, rows: slice, shared: bool) -> None:
        self.tree: Tree = layout.tree
        self._layout, self._shared = layout, shared
        self.columns = columns = Columns(layout, memory, rows)
        self._count = len(columns.ended)
        self.rewards: Any = columns.rewards if layout.reward_shape else columns.rewards.data
        self.ended: Any = columns.ended.data
        self.ends = columns.ends.view("u1").data
        self.form_ids = [ids.data for ids in columns.form_ids]
        self.tables = [table.reshape(-1).data for table in columns.tables]
        self.slots = [Slot(self.tree, own, self._count) for own in columns.slots]
        self.needs_clearing = True
        """Whether any row may hold an end or an info."""
        self._info_form_ids = self.form_ids[INFOS]
        self._no_forms = _zeros_like(self._info_form_ids)
        of_ends = self.ends, self.form_ids[FINAL_INFOS], self.form_ids[EXTRAS], self.ended
        self._of_ends = [(column, _zeros_like(column)) for column in of_ends]
        leaves = enumerate(self.tree.leaves, LEAF_COLUMN)
        self._piped_leaves = [number for number, leaf in leaves if not (shared and leaf.fixed)]
        self.needs_pipe = bool(self._piped_leaves) or not shared

    @staticmethod
    def in_private(layout: Layout, rows: int, shared: bool) -> "RowWriter":
        """One that writes where nobody reads."""
        own = Layout(layout.tree, layout.reward_shape, rows, layout.slots)
        return RowWriter(own, own.private_memory(), slice(None), shared)

    @functools.cached_property
    def private(self) -> "RowWriter":
        return self.in_private(self._layout, self._count, shared=True)

    def write_end(self, row: int, *end: Any) -> None:
        """`end` has the fields of `END`."""
        # First, so that whatever a dying worker leaves is cleared.
        self.needs_clearing = self.ended[row] = True
        END_STRUCT.pack_into(self.ends, row * END_STRUCT.size, *end)

    def clear(self, envs: Sequence[ManagedEnv]) -> None:
        """Empty these envs' rows of what only some steps write."""
        if len(envs) < self._count:
            for env in envs:
                self._clear_row(env.row)
            return
        self._info_form_ids[:] = self._no_forms
        if 1 in self.ended.tobytes():
            for column, zeros in self._of_ends:
                column[:] = zeros
        self.needs_clearing = False

    def _clear_row(self, row: int) -> None:
        self._info_form_ids[row] = 0
        if self.ended[row]:
            END_STRUCT.pack_into(self.ends, row * END_STRUCT.size, 0.0, 0, 0, False, False)
            self.form_ids[FINAL_INFOS][row] = self.form_ids[EXTRAS][row] = 0
            self.ended[row] = False

    def copy(self, slot: int, second_slot: int) -> None:
        for column, second in zip(self.slots[slot].columns, self.slots[second_slot].columns):  # noqa: B905
            second[...] = column

    def piped_observations(self, slot: int, first_env: int) -> PipedRows:
        """What the parent cannot see of this slot."""
        return self._pipe(slot, self._piped_leaves, first_env, None)

    def piped_step(
        self, slot: int, first_env: int, rows: list[int] | None, width: int, with_finals: bool
    ) -> PipedRows:
        """What the parent cannot see of a step in these rows. Tables are cut to `width` bytes."""
        numbers = [*self._piped_leaves]
        if self._shared:
            return self._pipe(slot, numbers, first_env, rows)
        numbers += [REWARDS_COLUMN, ENDED_COLUMN, ENDS_COLUMN]
        if width:  # The parent may hold the ids of an earlier worker.
            numbers += [TABLE_COLUMN + INFOS]
        numbers += [FORM_IDS_COLUMN + table for table in TABLES]
        piped = self._pipe(slot, numbers, first_env, rows, width)
        if ended := [row for row in rows or range(self._count) if self.ended[row]]:
            numbers = [TABLE_COLUMN + EXTRAS, TABLE_COLUMN + FINAL_INFOS]
            if with_finals:
                leaves = enumerate(self.tree.leaves, LEAF_COLUMN + len(self.tree.leaves))
                numbers += [number for number, leaf in leaves if leaf.fixed]
            piped += self._pipe(FINAL, numbers, first_env, ended, width)
        return piped

    def _pipe(
        self, slot: int, numbers: Sequence[int], first: int, rows: list[int] | None, width: int = 0
    ) -> PipedRows:
        columns, piped = self.columns.numbered(slot), PipedRows()
        env_ids = [first + row for row in rows] if rows else slice(first, first + self._count)
        for number in numbers:
            column = columns[number][rows] if rows else columns[number]
            if TABLE_COLUMN <= number < LEAF_COLUMN:
                column = column[:, :width]
            piped.append((number, env_ids, column if column.dtype.hasobject else column.tobytes()))
        return piped


def _zeros_like(view: memoryview) -> memoryview:
    return np.zeros_like(view).data


@functools.cache
def _converts(dtype: np.dtype[Any], to: np.dtype[Any]) -> bool:
    return bool(np.can_cast(dtype, to, "same_kind"))


def conform(leaf: Leaf, value: Any) -> np.ndarray:
    """`value` as an array that fits the leaf without broadcasting or losing its fractions."""
    array = np.asarray(value)
    dtype = np.dtype(leaf.space.dtype)
    if array.shape != leaf.shape:
        raise ValueError(
            f"{leaf.label('observation')} has shape {array.shape}, but its space {leaf.space} "
            f"has shape {leaf.shape}. Make the env and its observation_space agree."
        )
    if _converts(array.dtype, dtype):
        return array
    if array.dtype.kind in "iu" and np.array_equal(array.astype(dtype), array):
        return array
    raise TypeError(
        f"{leaf.label('observation')} has dtype {array.dtype}, but its space {leaf.space} holds "
        f"{dtype}. Convert it in the env, or change the observation_space."
    )
