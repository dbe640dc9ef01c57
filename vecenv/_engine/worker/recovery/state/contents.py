"""Telling that an attribute is still as it was built, without taking it apart."""

import array
import collections
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from vecenv._engine.worker.recovery.state import plain, sets

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_CONTAINERS = (list, set, collections.deque, *_MAPPINGS)
_BUFFERS = (np.ndarray, bytearray, array.array)


def form_of(value: Any) -> Any:
    """What filling an object in place does not put back."""
    kind = type(value)
    if kind is np.ndarray:
        return value.shape, value.dtype
    return id(value.default_factory if kind is collections.defaultdict else kind)


class Contents:
    """What some plain objects hold directly. Comparing that by identity takes a few loops in C."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._containers: list[Any] = []
        self._buffers: list[Any] = []
        self._instances: list[Any] = []
        self._comparable = all([*map(self._add, objects)])
        self._mappings = [each for each in self._containers if type(each) in _MAPPINGS]
        with_default = [each for each in self._mappings if type(each) is collections.defaultdict]
        self._formed = self._buffers + self._instances + with_default
        self._sets = [each for each in self._containers if type(each) is set]
        self._forms, self._members, self._bytes = self._read()

    def are_the_same(self) -> bool:
        if not self._comparable:
            return False
        forms, members, data = self._read()
        same_members = all(map(operator.is_, members, self._members))
        return forms == self._forms and same_members and data == self._bytes

    def _add(self, value: Any) -> bool:
        """False for an object whose changes would not show."""
        kind: Any = type(value)
        if kind in _CONTAINERS:
            self._containers.append(value)
        elif kind in _BUFFERS:
            self._buffers.append(value)
        if kind.__dictoffset__:
            self._instances.append(value)
        if kind in _CONTAINERS or kind in _BUFFERS:
            return getattr(value, "dtype", None) != object  # noqa: E721
        return not (issubclass(kind, _CONTAINERS + _BUFFERS) or plain.slots_of(kind))

    def _read(self) -> tuple[list[Any], list[Any], list[bytes]]:
        if not (self._containers or self._instances):  # As for an array, which most are.
            return [*map(form_of, self._formed)], [], [*map(_bytes_of, self._buffers)]
        attributes = [*map(vars, self._instances)]
        containers = self._containers + attributes
        values = map(dict.values, self._mappings + attributes)
        members = [*itertools.chain(*containers, *values)]
        forms = [*map(len, containers), *map(form_of, self._formed)]
        if self._sets and sets.has_known_layout():
            forms += map(sets.outline_of, self._sets)
        return forms, members, [*map(_bytes_of, self._buffers)]


def _bytes_of(buffer: Any) -> bytes:
    return buffer.tobytes() if hasattr(buffer, "tobytes") else bytes(buffer)
