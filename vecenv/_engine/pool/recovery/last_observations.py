"""The journal's copy of each env's last observation."""

import copy
from typing import Any

import numpy as np

from vecenv._engine.pool.buffers import Buffers


class LastObservations:
    """A copy, because the caller may edit its batch, and a dying worker may half write one.

    In a step of all envs the workers make it, side by side. They fill the `spare` slot, which
    changes places with the other one when the step is accepted.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._slot, self.spare = buffers.journal_slot, buffers.spare_journal_slot

    def note_step(self, slot: int) -> None:
        if self.spare:
            self._slot, self.spare = self.spare, self._slot
        else:
            self.note_rows(slot, slice(None))

    def note_rows(self, slot: int, rows: Any) -> None:
        if self._slot:
            for kept, column in zip(self._columns, self._buffers.slots[slot], strict=True):
                kept[rows] = copy.deepcopy(column[rows]) if kept.dtype.hasobject else column[rows]

    def copy_to(self, slot: int) -> None:
        for kept, column in zip(self._columns, self._buffers.slots[slot], strict=True):
            column[:] = copy.deepcopy(kept)

    def of(self, env_id: int) -> list[Any]:
        return [copy.deepcopy(kept[env_id]) for kept in self._columns]

    def put(self, env_id: int, parts: list[Any]) -> None:
        for kept, part in zip(self._columns, parts, strict=True):
            kept[env_id] = part

    @property
    def _columns(self) -> list[np.ndarray]:
        return self._buffers.slots[self._slot]
