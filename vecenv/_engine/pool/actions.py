"""Turning a batch of actions into step commands."""

import math
import pickle
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from vecenv._data.actions import ActionChecker
from vecenv._data.layout import SCRATCH
from vecenv._data.messages import (
    ENV_ID,
    FULL_BATCH,
    LISTED,
    SECOND_SLOT,
    Command,
    frame,
    step_header,
)
from vecenv._data.pickling import dumps_with_code

_WORTH_CUTTING_BYTES = 4000


class Actions:
    def __init__(self, space: Space[Any], shares: list[range]) -> None:
        checker = ActionChecker(space)
        self.tree, self.check = checker.tree, checker.check
        sizes = [math.prod(leaf.shape) for leaf in self.tree.leaves]
        self.bytes_per_worker = 8 * len(shares[0]) * sum(sizes)
        """Roughly the most that one worker's actions take."""
        self._shares, self._workers = shares, len(shares)
        self._headers: dict[Any, bytes] = {}
        """By slot, flags, dtype and shape, for small arrays that passed the checks unchanged."""

    def for_all(self, slot: int, actions: Any, second_slot: int = 0) -> list[bytes]:
        """Check the actions, and give each worker the command that steps all of its envs."""
        flags = second_slot * SECOND_SLOT
        form = (slot, flags, actions.dtype, actions.shape) if type(actions) is np.ndarray else None
        if header := self._headers.get(form):
            return [header + actions.tobytes()] * self._workers
        columns = self.check(actions, self._shares[-1].stop)
        if not self.tree.is_array:
            return [
                self.for_some(slot, share, [c[share.start : share.stop] for c in columns], flags)
                for share in self._shares
            ]
        (column,) = columns
        data, character = column.tobytes(), column.dtype.char
        if len(data) <= _WORTH_CUTTING_BYTES:
            header = step_header(len(data), slot, character, flags | FULL_BATCH)
            if column is actions:
                self._headers[form] = header
            return [header + data] * self._workers
        row = len(data) // len(column)
        return [
            step_header(len(share) * row, slot, character, flags)
            + data[share.start * row : share.stop * row]
            for share in self._shares
        ]

    def for_some(
        self, slot: int, env_ids: Sequence[int], columns: list[np.ndarray], flags: int
    ) -> bytes:
        """The command that steps these envs of one worker."""
        if self.tree.is_array:
            body = columns[0].tobytes() + struct.pack(f"{len(env_ids)}i", *env_ids)
            return step_header(len(body), slot, columns[0].dtype.char, flags | LISTED) + body
        return frame(Command.STEP_NESTED, _pickled(slot, env_ids, columns, flags))

    def for_one(self, env_id: int, columns: list[np.ndarray]) -> bytes:
        """The command that steps an env on its thread, whatever the others are doing."""
        return frame(
            Command.STEP_ALONE, ENV_ID.pack(env_id) + _pickled(SCRATCH, [env_id], columns, 0)
        )


def _pickled(slot: int, env_ids: Sequence[int], columns: list[np.ndarray], flags: int) -> bytes:
    characters = "".join([column.dtype.char for column in columns])
    buffers = [dumps_with_code(c) if c.dtype.hasobject else c.tobytes() for c in columns]
    return pickle.dumps((slot, [*env_ids], characters, buffers, flags))
