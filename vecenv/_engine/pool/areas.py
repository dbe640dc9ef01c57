"""Shared memory for rollouts and weights, behind the slots in the same file."""

import mmap
import os
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vecenv._base import system
from vecenv._base.errors import ignoring
from vecenv._data.columns import Region
from vecenv._engine.pool.buffers import lenders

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
