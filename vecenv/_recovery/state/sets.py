"""The order of a set, which depends on all that the set has ever held.

CPython keeps a set in a hash table, with a mark in each slot whose item was removed. The table's
size, those marks and the slot where `pop` last stopped decide the order of all later items. No
public call tells or sets them, so they are read from the set's memory.
"""

import ctypes
import functools
import sys
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

_EMPTY, _ITEM, _REMOVED = 0, 1, 2
_HASH_OF_REMOVED = -1
_SMALLEST_TABLE = 8

SetLayout = list[Any]
"""A byte for each slot that says what it holds, and the slot at which `pop` goes on."""


class _Header(ctypes.Structure):
    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "_", "pop")]


@functools.cache
def has_known_layout() -> bool:
    """Whether this interpreter's sets are laid out as expected."""
    if sys.implementation.name != "cpython":
        return False
    probe = {1, 2, 3}
    probe.pop()
    header = _header_of(probe)
    if (header.fill, header.used, header.mask, header.pop) != (3, 2, 7, 2):
        return False
    return layout_of(probe)[0] == bytes([_EMPTY, _REMOVED, _ITEM, _ITEM]).ljust(8, b"\0")


def layout_of(value: set[Any]) -> SetLayout:
    addresses, hashes = _table_of(value).T
    slots = (addresses != 0).astype(np.uint8) + (hashes == _HASH_OF_REMOVED)
    return [slots.tobytes(), _header_of(value).pop]


def outline_of(value: set[Any]) -> tuple[int, ...]:
    """Much cheaper than the layout. With the order of the items, it shows a change of that."""
    header = _header_of(value)
    return header.fill, header.mask, header.pop


def arrange(value: set[Any], items: Sequence[Any], layout: SetLayout) -> None:
    """Give a set of these items the layout in which they stood in this order.

    That fails where their hashes have changed. The set then just holds the items.
    """
    data, pop = layout
    slots = np.frombuffer(data, np.uint8)
    size, used = len(slots), np.count_nonzero(slots)
    is_table = size >= _SMALLEST_TABLE and size.bit_count() == 1 and used < size
    if not (is_table and np.count_nonzero(slots == _ITEM) == len(items) and type(pop) is int):
        raise ValueError("a set's layout does not fit its items")
    removed = _empty_to_size(value, size)
    set.update(value, list(items))
    table = _table_of(value)
    if len(table) != size or len(value) != len(items):
        return
    # The same entries in other slots, so no reference is gained or lost.
    entries = {entry[0]: entry for entry in table[table[:, 0] != 0].tolist()}
    arranged = np.zeros_like(table)
    arranged[slots > _ITEM] = removed
    arranged[slots == _ITEM] = np.array([entries[id(item)] for item in items]).reshape(-1, 2)
    header = _header_of(value)
    table[:], header.fill, header.pop = arranged, used, pop
    if not all(set.__contains__(value, item) for item in items):
        set.clear(value)
        set.update(value, list(items))


def hashed_by(items: Collection[Any]) -> set[str]:
    """What the hashes of these items depend on: "text", the "address" of an object, or nothing."""
    found = set()
    for kind in set(map(type, items)):
        if issubclass(kind, tuple | frozenset):
            found |= hashed_by([part for item in items if type(item) is kind for part in item])
        elif kind.__hash__ is object.__hash__:
            found.add("address")
        elif not issubclass(kind, int | float | np.number):
            found.add("text")
    return found


def _empty_to_size(value: set[Any], size: int) -> list[int]:
    """Leave it empty with so many slots. The result is the entry that marks a removed item."""
    fillers = dict.fromkeys(range(size // 2 - 1))
    set.clear(value)
    set.update(value, fillers)  # It makes room for twice a dict's length.
    for filler in fillers:
        set.discard(value, filler)
    table = _table_of(value)
    removed: list[int] = table[0].tolist()
    table[:], _header_of(value).fill = 0, 0
    return removed


def _header_of(value: set[Any]) -> _Header:
    return _Header.from_address(id(value) + object.__basicsize__)


def _table_of(value: set[Any]) -> np.ndarray:
    """A view with each slot's address and hash, which lasts until the set is changed."""
    header = _header_of(value)
    memory = (ctypes.c_ssize_t * (2 * header.mask + 2)).from_address(header.table)
    return np.frombuffer(memory, np.intp).reshape(-1, 2)
