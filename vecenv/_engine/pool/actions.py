"""Checking a batch of actions, and turning it into step commands."""

import copy
import math
import pickle
import struct
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Space, spaces

from vecenv._engine.protocol.leaves import Leaf, Tree
from vecenv._engine.protocol.messages import LISTED, TIMED, WHOLE, Command, frame, step_header

_INTEGERS = "bBhHiIlLqQ"
_WORTH_CUTTING_BYTES = 4000


class Actions:
    """A checked batch is a list with one column for each leaf. Columns keep the caller's dtype."""

    def __init__(self, space: Space[Any], shares: list[range]) -> None:
        self.tree = Tree(space)
        self._shares = shares
        self._shape = space.shape or ()
        self._ready_types = _kept_types(space) if self.tree.is_array else ""
        self._whole_headers: dict[Any, bytes] = {}

    def bytes_per_worker(self) -> int:
        """Roughly the most that one worker's actions take."""
        return 8 * len(self._shares[0]) * sum(math.prod(leaf.shape) for leaf in self.tree.leaves)

    def check(self, actions: Any, count: int) -> list[Any]:
        if (
            type(actions) is np.ndarray
            and actions.shape == (count, *self._shape)
            and actions.dtype.char in self._ready_types
            and actions.dtype.isnative
        ):
            return [actions]
        space = self.tree.space
        if isinstance(space, spaces.Tuple) and _length(actions, "actions") != len(space):
            raise ValueError(
                f"The action space is a Tuple of {len(space)}, so actions must be a tuple of "
                f"{len(space)} batches, not of {len(actions)}."
            )
        return [_column(leaf, leaf.pick(actions, "actions"), count) for leaf in self.tree.leaves]

    def for_all(self, slot: int, actions: Any) -> tuple[list[bytes], list[Any]]:
        """The command for each worker that steps all of its envs, and the checked batch."""
        # A batch of a kind that has passed the check before needs none.
        key = (slot, actions.dtype, actions.shape) if type(actions) is np.ndarray else None
        if header := self._whole_headers.get(key):
            return [header + actions.tobytes()] * len(self._shares), [actions]
        columns = self.check(actions, self._shares[-1].stop)
        return self._commands(slot, columns), columns

    def for_some(
        self, slot: int, env_ids: list[int], columns: list[Any], rows: list[int], timed: bool
    ) -> bytes:
        """The command that steps these envs of one worker, with these `rows` of a batch."""
        if not self.tree.is_array:
            return self._nested(slot, env_ids, take(columns, rows), timed)
        column = columns[0]
        if len(rows) < len(column):
            column = column.take(rows, 0)
        body = column.tobytes() + struct.pack(f"{len(env_ids)}i", *env_ids)
        flags = LISTED | TIMED if timed else LISTED
        return step_header(len(body), slot, column.dtype.char, flags) + body

    def _nested(self, slot: int, env_ids: Any, columns: list[Any], timed: bool) -> bytes:
        packed = [
            (ord(column.dtype.char), column.tobytes()) if leaf.fixed else cloudpickle.dumps(column)
            for leaf, column in zip(self.tree.leaves, columns, strict=True)
        ]
        return frame(Command.STEP_NESTED, pickle.dumps((slot, list(env_ids), packed, timed)))

    def _commands(self, slot: int, columns: list[Any]) -> list[bytes]:
        if not self.tree.is_array:
            return [
                self._nested(slot, share, take(columns, slice(share.start, share.stop)), False)
                for share in self._shares
            ]
        column = columns[0]
        data, character = column.tobytes(), column.dtype.char
        if len(data) <= _WORTH_CUTTING_BYTES:
            header = step_header(len(data), slot, character, WHOLE)
            self._whole_headers[slot, column.dtype, column.shape] = header
            return [header + data] * len(self._shares)
        row = len(data) // len(column)
        return [
            step_header(len(share) * row, slot, character, 0)
            + data[share.start * row : share.stop * row]
            for share in self._shares
        ]


def copied(columns: Sequence[Any]) -> list[Any]:
    return [c.copy() if isinstance(c, np.ndarray) else copy.deepcopy(c) for c in columns]


def take(columns: Sequence[Any], rows: Any) -> list[Any]:
    """Some rows of each column. `rows` is a slice or a sequence of numbers."""
    if isinstance(rows, slice):
        return [column[rows] for column in columns]
    return [
        column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]
        for column in columns
    ]


def _kept_types(space: Space[Any]) -> str:
    if isinstance(space, spaces.Box):
        return f"?{_INTEGERS}efdg"
    return f"?{_INTEGERS}" if isinstance(space, spaces.MultiBinary) else _INTEGERS


def _length(batch: Any, label: str) -> int:
    try:
        return len(batch)
    except TypeError:
        raise TypeError(
            f"{label} must be a batch with one action for each env, not the single value {batch!r}."
        ) from None


def _column(leaf: Leaf, batch: Any, count: int) -> Any:
    label = leaf.label("actions")
    if _length(batch, label) != count:
        raise ValueError(f"{label} must hold {count} actions, one for each env, not {len(batch)}.")
    if not leaf.fixed:
        return list(batch)
    if hasattr(batch, "detach"):  # A torch tensor.
        batch = batch.detach().cpu().numpy()
    expected = f"{label} must be numbers of shape {(count, *leaf.shape)} for {leaf.space}"
    try:
        array = np.asarray(batch)
        if array.dtype.hasobject:
            array = np.array(array.tolist())
    except ValueError:
        raise ValueError(f"{expected}, but its rows differ in shape.") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{expected}, but it holds {array.dtype}.")
    if array.shape != (count, *leaf.shape):
        raise ValueError(f"{expected}, but it has shape {array.shape}.")
    if array.dtype.char in _kept_types(leaf.space):
        return array.astype(array.dtype.char, copy=False)  # In this machine's byte order.
    with np.errstate(invalid="ignore"):
        whole = array.astype(leaf.space.dtype)
    if (whole != array).any():
        wrong = tuple(np.argwhere(whole != array)[0])
        raise ValueError(
            f"{label}[{wrong[0]}] holds {array[wrong]}, but {leaf.space} takes whole numbers."
        )
    return whole
