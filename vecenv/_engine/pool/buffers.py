"""The parent's side of shared memory: slots for steps, and areas for rollouts and weights."""

import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vecenv._core import system
from vecenv._core.columns import FIRST_FREE_SLOT, SCRATCH, Columns, Layout, Region
from vecenv._core.errors import ignoring
from vecenv._core.trees import Tree, to_batch
from vecenv._engine.pool.settings import Settings

# The parent's side of shared memory: which slot a step fills, and how the caller gets it.

_LENT_SLOTS = 4
_WORTH_LENDING_BYTES = 32 * 1024
_SPACE_COPIES = 4  # A batched Box holds two bounds and two masks.


class Buffers:
    """Small batches are copied out. Large ones are lent, and reused once nothing refers to them."""

    def __init__(
        self,
        tree: Tree,
        reward_shape: tuple[int, ...],
        num_envs: int,
        fd: int | None,
        settings: Settings,
    ) -> None:
        batch_bytes = Layout(tree, reward_shape, num_envs).batch_bytes
        self.lends = settings.copy and fd is not None and batch_bytes >= _WORTH_LENDING_BYTES
        callers = FIRST_FREE_SLOT + _LENT_SLOTS * self.lends
        has_spare = settings.journal and fd is not None and all(leaf.fixed for leaf in tree.leaves)
        # Both are 0 where there is none.
        self.journal_slot = callers if settings.journal else 0
        self.spare_journal_slot = callers + 1 if has_spare else 0
        self.layout = Layout(tree, reward_shape, num_envs, callers + settings.journal + has_spare)
        _check_memory(self.layout)
        self.memory: Any
        if fd is None:
            self.memory = self.layout.private_memory()
        else:
            os.ftruncate(fd, self.layout.total_bytes)
            self.memory = mmap.mmap(fd, self.layout.total_bytes)
        self._tree = tree
        self.copies = settings.copy
        self.columns = Columns(self.layout, self.memory)
        self.slots = self.columns.slots
        self._lent = range(FIRST_FREE_SLOT, callers)
        self._loans: dict[int, list[Callable[[], Any]]] = {slot: [] for slot in self._lent}
        lenders.add(self)

    def free_slot(self) -> int:
        for slot, loans in self._loans.items():
            for loan in loans:
                if loan() is not None:
                    break
            else:
                return slot
        return SCRATCH

    def hand_out(self, slot: int) -> Any:
        """The slot as a batch of observations for the caller."""
        if self._tree.is_array:
            batch = self.slots[slot][0]
            if slot not in self._lent:
                return batch.copy() if self.copies else batch
            # Every view, memoryview and tensor made from this array keeps it alive.
            batch = np.ndarray(batch.shape, batch.dtype, self.memory, self.layout.start_of(slot))
            self._loans[slot] = [weakref.ref(batch)]
            return batch
        parts = [to_batch(own) for own in self.slots[slot]]
        fixed = [number for number, leaf in enumerate(self._tree.leaves) if leaf.fixed]
        if is_lent := slot in self._lent:
            arrays = self.layout.observations(self.memory, slot)
            self._loans[slot] = [weakref.ref(arrays[number]) for number in fixed]
        for number in fixed if self.copies else ():
            parts[number] = arrays[number] if is_lent else parts[number].copy()
        return self._tree.join(parts)

    def copy_rows(self, slot: int, env_ids: np.ndarray) -> Any:
        if self._tree.is_array:
            return self.slots[slot][0].take(env_ids, 0)
        return self._tree.join([to_batch(column[env_ids]) for column in self.slots[slot]])

    def retire_loans(self) -> None:
        self._loans = {
            slot: loans
            for slot, loans in self._loans.items()
            if all(loan() is None for loan in loans)
        }

    def release(self) -> None:
        """Drop this side's hold on the memory. Arrays that the caller kept stay valid."""
        self.memory, self.slots, self._loans = None, [], {}
        vars(self).pop("columns", None)


def _check_memory(layout: Layout) -> None:
    needed = layout.total_bytes + _SPACE_COPIES * layout.batch_bytes
    available = system.total_memory()
    if needed > available:
        raise MemoryError(
            f"One batch of {layout.num_envs} observations takes {layout.batch_bytes / 1e9:.2f} GB. "
            f"With its buffers and its space that is {needed / 1e9:.1f} GB, and this machine has "
            f"{available / 1e9:.1f} GB. Use fewer envs or smaller observations."
        )


def _before_fork() -> None:
    # A fork shares the caller's lent arrays, and this process cannot see when it drops them.
    for lender in list(lenders):
        lender.retire_loans()


lenders: weakref.WeakSet[Any] = weakref.WeakSet()
os.register_at_fork(before=_before_fork)


# Shared memory for rollouts and weights, behind the slots in the same file.

_WEIGHTS, _SCRATCH, *_LENT = range(6)


class Timeline(NamedTuple):
    region: Region
    memory: np.ndarray
    lent: bool
    """If not, the next rollout overwrites it."""


class Areas:
    """A rollout's area is lent to the caller, and used again once nothing refers to it."""

    def __init__(self, fd: int, used_bytes: int) -> None:
        self._fd, self._end = fd, used_bytes
        self._maps: dict[int, tuple[int, mmap.mmap]] = {}
        self._loans: dict[int, Callable[[], object]] = dict.fromkeys(_LENT, lambda: None)
        self._total_memory = system.total_memory()
        lenders.add(self)

    def put_weights(self, pickled: bytes) -> Region:
        region = self._reserve(_WEIGHTS, len(pickled))
        self._maps[_WEIGHTS][1][: region.size] = pickled
        return region

    def timeline(self, size: int) -> Timeline:
        if size > (available := self._total_memory):
            raise MemoryError(
                f"This rollout's observations take {size / 1e9:.1f} GB, and this machine has "
                f"{available / 1e9:.1f} GB. Take fewer steps at a time."
            )
        number = next((n for n, loan in self._loans.items() if loan() is None), _SCRATCH)
        region = self._reserve(number, size)
        memory = np.ndarray(size, np.uint8, self._maps[number][1])
        if number != _SCRATCH:
            self._loans[number] = weakref.ref(memory)
        return Timeline(region, memory, number != _SCRATCH)

    def retire_loans(self) -> None:
        self._loans = {number: loan for number, loan in self._loans.items() if loan() is None}

    def release(self) -> None:
        self._maps, self._loans = {}, {}

    def _reserve(self, number: int, size: int) -> Region:
        offset, memory = self._maps.get(number, (0, None))
        if memory is None or len(memory) < size:
            if memory and hasattr(mmap, "MADV_REMOVE"):
                with ignoring(OSError):
                    memory.madvise(mmap.MADV_REMOVE)
            offset = -(-self._end // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
            self._end = offset + size
            os.ftruncate(self._fd, self._end)
            self._maps[number] = offset, mmap.mmap(self._fd, size, offset=offset)
        return Region(number, offset, size)
