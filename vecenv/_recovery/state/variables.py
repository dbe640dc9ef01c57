"""Taking the variables of the envs' own modules and classes, and giving them back.

Their state is an `EnvState` whose `digests` are of the keys that have changed, or None if all are
as they were built.
"""

import contextlib
import dis
import enum
import functools
import gc
import itertools
import pickle
import sys
import threading
import types
import zlib
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from vecenv._core.errors import ignoring
from vecenv._core.imports import is_installed
from vecenv._core.records import EnvState
from vecenv._recovery.state import plain
from vecenv._recovery.state.attributes import Attributes, Layers, Unfit, by_unique_name, layer_of
from vecenv._recovery.state.flatten import serialized
from vecenv._recovery.state.foreign import UNREADABLE, Checksum, is_inert
from vecenv._recovery.state.plain import SCALARS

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
        """Set the variables to `taken`.

        Those that do not fit stay as they are, and `differing` then names them.
        """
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
        """Whether `taken` fits this worker.

        It does not if each env has a class of its own, and their number has changed.
        """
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
    def rendering(self) -> Iterator[None]:
        """What only rendering changes, such as a cache of tiles, is no state of the envs."""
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


# The modules and classes in which the envs' own code can keep variables.

_FRAMEWORKS = sys.stdlib_module_names | {
    *("ale_py", "gymnasium", "numpy", "pettingzoo", "stable_baselines3", "torch", "vecenv")
}
_USES_A_GLOBAL = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_MOST_DEPTH, _MOST_MEMBERS = 3, 200
"""How far data is searched for the functions and classes that it holds."""


class Namespaces:
    """Their keys are "module.variable" and "Class.attribute".

    A module counts if it is of an env's own package, or is not installed. Of its variables, those
    count that the envs' code names. That leaves out most of a script's.
    """

    with_state_dict = ()

    def __init__(self, envs: list[Layers]) -> None:
        self.packages = set().union(*(layers.packages for layers in envs))
        self.hidden: set[str] = set()
        """The variables that are not among its `attributes`."""
        self._found: dict[int, tuple[str, Any]] = {}
        self._named: dict[int, set[str]] = {}
        self._visited: dict[int, Any] = {}
        layers = {
            f"{name} of env {row}": layer
            for row, own in enumerate(envs)
            for name, layer in own.by_name.items()
        }
        waiting = [(layer, _MOST_DEPTH) for layer in reversed(layers.values())]
        while waiting:
            value, depth = waiting.pop()
            if type(value) not in plain.SCALARS and id(value) not in self._visited:
                self._visited[id(value)] = value
                with ignoring(Exception):  # An odd object must not end a run that never needs it.
                    waiting += reversed([*self._reached_from(value, depth)])
        self._visited.clear()
        self._holders = by_unique_name(self._found.values())
        self.names = tuple(self._holders)
        self.by_name = self._holders | layers

    def attributes(self) -> dict[str, Any]:
        return {key: value for key, value in self.variables().items() if key not in self.hidden}

    def variables(self) -> dict[str, Any]:
        return {
            f"{holder_name}.{name}": value
            for holder_name, holder in self._holders.items()
            for name, value in self._variables_of(holder)
            if not (name.startswith(("__", "_abc_", "_is_protocol")) or _is_declaration(value))
        }

    def has(self, key: str) -> bool:
        return layer_of(key) in self._holders and key not in self.hidden

    def set(self, key: str, value: Any) -> None:
        holder, name = self._holders[layer_of(key)], key.partition(".")[2]
        if isinstance(holder, dict):
            holder[name] = value
        else:
            setattr(holder, name, value)

    def delete(self, key: str) -> None:
        holder, name = self._holders[layer_of(key)], key.partition(".")[2]
        if isinstance(holder, dict):
            del holder[name]
        else:
            delattr(holder, name)

    def _variables_of(self, holder: Any) -> list[tuple[str, Any]]:
        if isinstance(holder, dict):
            return [
                (name, holder[name]) for name in sorted(self._named[id(holder)] & holder.keys())
            ]
        return [*vars(holder).items()]

    def _reached_from(self, value: Any, depth: int) -> Iterator[tuple[Any, int]]:
        """Code is followed to its end, and data only for `depth` levels."""
        kind: Any = type(value)
        if kind is types.FunctionType:
            yield from ((each, _MOST_DEPTH) for each in self._used_by(value))
        elif issubclass(kind, type):
            if self._is_own_class(value):
                self._found[id(value)] = value.__name__, value
                members = *value.__bases__, *vars(value).values()
                yield from ((each, _MOST_DEPTH) for each in members)
        elif depth and not issubclass(kind, types.ModuleType):
            yield kind, 0
            first = itertools.islice(_members_of(value), _MOST_MEMBERS)
            yield from ((each, depth - 1) for each in first)

    def _used_by(self, function: types.FunctionType) -> Iterator[Any]:
        yield from gc.get_referents(*function.__closure__ or ())
        if not self._is_own_module(function.__globals__):
            return
        global_names, all_names = _names_in(function.__code__)
        waiting, seen = [(function.__globals__, global_names)], set()
        waiting += [(vars(sys.modules[x]), all_names) for x in all_names if sys.modules.get(x)]
        for variables, names in waiting:
            if (id(variables), names) in seen or not self._is_own_module(variables):
                continue
            seen.add((id(variables), names))
            name = str(variables.get("__name__")).rpartition(".")[2]
            self._found.setdefault(
                id(variables), (name.replace("__mp_main__", "__main__"), variables)
            )
            self._named.setdefault(id(variables), set()).update(names)
            for value in (variables[name] for name in names if name in variables):
                if issubclass(type(value), types.ModuleType):  # As in `config.LEVEL += 1`.
                    waiting.append((vars(value), all_names))
                else:
                    yield value

    def _is_own_class(self, kind: type) -> bool:
        name = str(kind.__module__)
        module = getattr(sys.modules.get(name), "__dict__", {"__name__": name})
        is_python = plain.is_python(kind) and not issubclass(kind, enum.Enum)
        return is_python and self._is_own_module(module)

    def _is_own_module(self, variables: dict[str, Any]) -> bool:
        package = str(variables.get("__name__")).partition(".")[0]
        return package not in _FRAMEWORKS and (
            package in self.packages or not is_installed(package, str(variables.get("__file__")))
        )


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the globals that it uses, and those with the names of attributes and imports."""
    global_names = {x.argval for x in dis.get_instructions(code) if x.opname in _USES_A_GLOBAL}
    all_names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_globals, inner_names = _names_in(inner)
            global_names.update(inner_globals)
            all_names.update(inner_names)
    return tuple(sorted(global_names)), tuple(sorted(all_names))


def _members_of(value: Any) -> Iterable[Any]:
    kind: Any = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, list | tuple):
        return (list if issubclass(kind, list) else tuple).__iter__(value)
    if kind in (types.MethodType, staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget, value.fset]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    return object.__getattribute__(value, "__dict__").values() if kind.__dictoffset__ else ()


def _is_declaration(value: Any) -> bool:
    """A function, a property, a class or a module. A closure can hold state."""
    kind = type(value)
    if kind is types.FunctionType:
        return not (value.__closure__ and _assigns_to_cells(value.__code__))
    return hasattr(kind, "__get__") or issubclass(kind, type | types.ModuleType)


@functools.lru_cache(maxsize=4096)
def _assigns_to_cells(code: types.CodeType) -> bool:
    stored = (x.argval for x in dis.get_instructions(code) if x.opname == "STORE_DEREF")
    return not set(code.co_freevars).isdisjoint(stored)
