"""Checking a batch of actions, and turning it into step commands."""

import math
import pickle
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from vecenv._data.messages import LISTED, TIMED, WHOLE, Command, frame, step_header
from vecenv._data.pickling import dumps_with_code
from vecenv._data.trees import Leaf, Tree, as_array, object_column

_INTEGERS = "bBhHiIlLqQ"
_WORTH_CUTTING_BYTES = 4000


class Actions:
    """A checked batch is a list with one column for each leaf. Columns keep the caller's dtype."""

    def __init__(self, space: Space[Any], shares: list[range]) -> None:
        self.tree = Tree(space)
        sizes = [math.prod(leaf.shape) for leaf in self.tree.leaves]
        self.bytes_per_worker = 8 * len(shares[0]) * sum(sizes)
        """Roughly the most that one worker's actions take."""
        self._shares, self._workers = shares, len(shares)
        self._shape = space.shape or ()
        ready_types = _kept_types(space) if self.tree.is_array else ""
        self._ready_dtypes = {np.dtype(character) for character in ready_types}
        self._headers: dict[Any, bytes] = {}
        """By the slot, dtype and shape of small arrays that passed the checks as they were."""

    def check(self, actions: Any, count: int) -> list[np.ndarray]:
        if (
            type(actions) is np.ndarray
            and actions.dtype in self._ready_dtypes
            and actions.shape == (count, *self._shape)
        ):
            return [actions]
        space = self.tree.space
        if isinstance(space, spaces.Tuple) and _length(actions, "actions") != len(space):
            raise ValueError(
                f"The action space is a Tuple of {len(space)}, so actions must be a tuple of "
                f"{len(space)} batches, not of {len(actions)}."
            )
        return [_column(leaf, leaf.pick(actions, "actions"), count) for leaf in self.tree.leaves]

    def for_all(self, slot: int, actions: Any) -> list[bytes]:
        """Check the actions, and give each worker the command that steps all of its envs."""
        form = (slot, actions.dtype, actions.shape) if type(actions) is np.ndarray else None
        if header := self._headers.get(form):
            return [header + actions.tobytes()] * self._workers
        columns = self.check(actions, self._shares[-1].stop)
        if not self.tree.is_array:
            return [
                self.for_some(slot, share, [c[share.start : share.stop] for c in columns], False)
                for share in self._shares
            ]
        (column,) = columns
        data, character = column.tobytes(), column.dtype.char
        if len(data) <= _WORTH_CUTTING_BYTES:
            header = step_header(len(data), slot, character, WHOLE)
            if column is actions:
                self._headers[form] = header
            return [header + data] * self._workers
        row = len(data) // len(column)
        return [
            step_header(len(share) * row, slot, character, 0)
            + data[share.start * row : share.stop * row]
            for share in self._shares
        ]

    def for_some(
        self, slot: int, env_ids: Sequence[int], columns: list[np.ndarray], timed: bool
    ) -> bytes:
        """The command that steps these envs of one worker."""
        if self.tree.is_array:
            body = columns[0].tobytes() + struct.pack(f"{len(env_ids)}i", *env_ids)
            flags = LISTED | TIMED if timed else LISTED
            return step_header(len(body), slot, columns[0].dtype.char, flags) + body
        characters = "".join([column.dtype.char for column in columns])
        buffers = [dumps_with_code(c) if c.dtype.hasobject else c.tobytes() for c in columns]
        return frame(
            Command.STEP_NESTED, pickle.dumps((slot, [*env_ids], characters, buffers, timed))
        )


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


def _column(leaf: Leaf, batch: Any, count: int) -> np.ndarray:
    label = leaf.label("actions")
    if _length(batch, label) != count:
        raise ValueError(f"{label} must hold {count} actions, one for each env, not {len(batch)}.")
    if not leaf.fixed:
        return object_column(batch)
    expected = f"{label} must be numbers of shape {(count, *leaf.shape)} for {leaf.space}"
    try:
        array = as_array(batch)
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
