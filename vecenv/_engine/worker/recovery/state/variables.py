"""Taking the variables of the envs' own modules and classes, and giving them back.

Their state is an `EnvState` whose `digests` are of the keys that have changed, or None if all are
as they were built.
"""

import contextlib
import gc
import pickle
import sys
import threading
import types
import zlib
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from vecenv._base.errors import ignoring
from vecenv._data.records import EnvState
from vecenv._engine.worker.recovery.state.attributes import Attributes, Unfit
from vecenv._engine.worker.recovery.state.flatten import serialized
from vecenv._engine.worker.recovery.state.foreign import UNREADABLE, Checksum, is_inert
from vecenv._engine.worker.recovery.state.layers import Layers
from vecenv._engine.worker.recovery.state.namespaces import Namespaces
from vecenv._engine.worker.recovery.state.plain import SCALARS

AS_BUILT = EnvState({}, [], [], {}, {}, {}, {}, None, complete=True)
_MOST_OBJECTS, _MOST_BYTES = 10_000, 1 << 20
"""A larger variable is likely a dataset, and is only watched."""
_WORK_PER_LOOK = 300
_MISSING = object()


@dataclass
class _Large:
    """The latest look at a large variable."""

    value: Any
    size: int
    fingerprint: int
    due_at: float


class SharedVariables:
    def __init__(self, envs: list[Layers]) -> None:
        self.drawn: set[str] = set()
        """Those that hold a generator, from which the envs have been seen to draw."""
        self.has_seen_a_reset = False
        self.namespaces = namespaces = Namespaces(envs)
        self._layers = {id(layer) for own in envs for layer in own.by_name.values()}
        self._large: dict[str, _Large] = {}
        values = namespaces.variables()
        self._large_as_built = self._look_at_large(values, values, thorough=True)
        namespaces.hidden = set(self._large_as_built)
        self._attributes = Attributes(namespaces)
        self._entries = {key: dict(each) for key, each in values.items() if isinstance(each, dict)}
        """Of each dict that has only gained entries so far, as a cache does, those last seen."""
        self._sizes_as_built = {key: len(entries) for key, entries in self._entries.items()}
        self._undrawn: dict[str, int] = {}
        """The checksums that `put` has given to generators from which nobody had drawn."""
        self._of_the_process: dict[str, int] = {}
        """The checksums of values that no other process should get, and that play has not set."""
        self._lock = threading.RLock()

    def take(self, thorough: bool = False, without: Collection[str] = ()) -> EnvState | None:
        """`thorough`: look into large ones, even if that was done a moment ago."""
        if not self.namespaces.names:
            return None
        attributes = self._attributes
        with self._lock:
            values = {k: v for k, v in self.namespaces.variables().items() if k not in without}
            large = self._look_at_large(values, attributes.changed_keys(values), thorough)
            look = attributes.look(without={*without, *large})
            trees, fingerprints = attributes.changed(look), attributes.fingerprints(look, thorough)
            caches = self._caches_among(trees.keys() | large.keys(), values)
        digests = {key: zlib.crc32(serialized(tree)) for key, tree in trees.items()}
        random = {key for key, flat in look.flats.items() if flat.random}
        for key in random:
            if digests[key] == self._undrawn.get(key) or not attributes.has_changed(
                key, look.flats[key]
            ):
                del digests[key]
        self.drawn |= random & digests.keys()
        baseline = attributes.baseline | self._large_as_built
        unstored = {
            key: seen
            for key, seen in (fingerprints | large).items()
            if seen not in (UNREADABLE, baseline.get(key)) and not is_inert(values.get(key))
        }
        seen = digests | unstored
        own = {key for key, checksum in self._of_the_process.items() if seen.get(key) == checksum}
        new = (look.unstorable.keys() | large.keys()) - attributes.never_stored
        left = {*own, *without, *new} - self.namespaces.hidden
        if not (trees or unstored or left):
            return None
        trees, digests, unstored = (
            {key: value for key, value in each.items() if key not in own}
            for each in (trees, digests, unstored)
        )
        return AS_BUILT._replace(
            attributes=trees,
            left=sorted(left),
            sharing=sorted(look.sharing()),
            digests=digests,
            unstored=unstored,
            layers=self.namespaces.names,
            caches=caches,
        )

    def put(self, taken: EnvState | None) -> None:
        """Those that do not fit stay as they are, and `differing` then names them."""
        if not (self.namespaces.names and self.can_hold(taken)):
            return
        taken = taken or AS_BUILT
        undrawn = taken.attributes.keys() - taken.digests.keys()
        self._undrawn = {key: zlib.crc32(serialized(taken.attributes[key])) for key in undrawn}
        with self._lock, contextlib.suppress(Unfit):
            self._attributes.put(taken, without=taken.left)
            values = self.namespaces.variables()
            for key in (self._entries.keys() & values.keys()).difference(taken.left):
                self._entries[key] = dict(values[key]) if isinstance(values[key], dict) else {}

    def can_hold(self, taken: EnvState | None) -> bool:
        """Not if each env has a class of its own, and the worker now has another number of them."""
        numbered = [name for name in self.namespaces.names if "#" in name]
        return not taken or numbered == [name for name in taken.layers if "#" in name]

    def reseed(self, seeds: np.random.SeedSequence) -> None:
        self._attributes.reseed(self._attributes.look(without=self._large), seeds)

    def note_reset(self) -> None:
        """Scalars that come with a resource at the first one may be its port or its path."""
        if not self.has_seen_a_reset:
            self.has_seen_a_reset = True
            if (taken := self.take()) and set(taken.left) - self._large.keys():
                scalars = (key for key, x in taken.attributes.items() if type(x) in (int, str))
                self._of_the_process |= {key: taken.digests[key] for key in scalars}

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """What only drawing changes, such as a cache of tiles, is no state of the envs."""
        before = _checksums(self.take())
        yield
        after = _checksums(self.take())
        self._of_the_process |= {key: after[key] for key in after.keys() - before.keys()}

    def _look_at_large(
        self, values: dict[str, Any], new: Container[str], thorough: bool
    ) -> dict[str, int]:
        """Their fingerprints. Unless `thorough`, each gets a share of time that does not show."""
        found = {}
        for key, value in values.items():
            last, began = self._large.get(key), perf_counter()
            is_known = key in self.namespaces.hidden or (last and last.value is value)
            if not (is_known or (key in new and _is_large(value, self._layers))):
                continue
            size = sys.getsizeof(value, 0)
            is_as_seen = last and last.value is value and last.size == size
            if not (last and is_as_seen) or thorough or began > last.due_at:
                fingerprint = _fingerprint(value)
                due_at = began + (perf_counter() - began) * _WORK_PER_LOOK
                last = self._large[key] = _Large(value, size, fingerprint, due_at)
            found[key] = last.fingerprint
        return found

    def _caches_among(self, keys: set[str], values: dict[str, Any]) -> tuple[str, ...]:
        caches = []
        for key in sorted(keys & self._entries.keys()):
            value, earlier = values.get(key), self._entries.pop(key)
            if not isinstance(value, dict):
                continue
            if key in self._large or all(value.get(k, _MISSING) is v for k, v in earlier.items()):
                self._entries[key] = {} if key in self._large else dict(value)
                caches += [key] * (len(value) > self._sizes_as_built[key])
        return tuple(caches)


def differing(
    ours: EnvState | None, theirs: EnvState | None, only_unstored: bool = False
) -> set[str]:
    """The keys in which two states of variables differ."""
    first, second = (_checksums(each, only_unstored).items() for each in (ours, theirs))
    return {key for key, _ in first ^ second}


def caches_in(*states: EnvState | None) -> set[str]:
    return {key for state in states if state for key in state.caches}


def _checksums(state: EnvState | None, only_unstored: bool = False) -> dict[str, int]:
    return {} if state is None else ({} if only_unstored else state.digests) | state.unstored


def _is_large(value: Any, layers: Container[int]) -> bool:
    waiting, seen, size = [value], set[int](), 0
    while waiting and len(seen) + len(waiting) < _MOST_OBJECTS and size < _MOST_BYTES:
        part = waiting.pop()
        kind = type(part)
        if id(part) in seen or id(part) in layers or issubclass(kind, _NO_DATA):
            continue
        seen.add(id(part))
        if kind in SCALARS:
            size += sys.getsizeof(part)
        elif issubclass(kind, np.ndarray) or kind.__name__ in ("Tensor", "Parameter"):
            size += part.nbytes
        else:
            waiting += gc.get_referents(part)
    return len(seen) + len(waiting) >= _MOST_OBJECTS or size >= _MOST_BYTES


_NO_DATA = (type, types.ModuleType, types.FunctionType, types.FrameType)


def _fingerprint(value: Any) -> int:
    checksum = Checksum()
    pickler = pickle.Pickler(checksum, 5, buffer_callback=lambda data: checksum.write(data.raw()))
    with ignoring(Exception):
        pickler.dump(value)
        return checksum.value
    return UNREADABLE
