"""An env's attributes as trees of lists and scalars. docs/formats.md lists the nodes.

Every object that can change has a label, so that two attributes which share one still do when they
come back. Those that the factory made are filled in place then, as others may refer to them.
"""

import collections
import enum
import functools
import logging
import marshal
import pathlib
import random
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

import gymnasium
import numpy as np

from vecenv._engine.worker.generators import state_of
from vecenv._engine.worker.recovery.state.emulator import emulator_state, is_emulator

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
COLLECTIONS: dict[str, Any] = {"list": list, "set": set, "deque": collections.deque}
MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    "defaultdict": collections.defaultdict,
}
DEFAULTS: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
NUMBER_KINDS = "biufcSU"

MOST_BYTES = 16 << 20
MOST_ITEMS = 100_000
_MOST_DEPTH = 30
_INERT = (
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial),
    *(type, types.ModuleType, logging.Logger, pathlib.PurePath, np.dtype, np.ufunc, range, slice),
)
_NO_STATE = frozenset(
    {"spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
    | {"metadata", "_metadata", "render_mode"}
    | {"episode_start_time", "t_start"}  # Readings of one machine's clock.
)
"""Attributes of Gymnasium's and Stable-Baselines3's envs and wrappers."""


class Opaque(Exception):
    """The value is no plain data, or is too large."""


class AsBuilt:
    """The objects that an env had when its factory returned, and the classes that it may hold."""

    def __init__(self, layers: dict[str, Any]) -> None:
        self.layers = {id(layer): key for key, layer in layers.items()}
        self.objects = dict(layers)
        self.labels = dict(self.layers)
        self.classes: dict[str, type] = {}
        self._packages = {
            _package(base) for layer in layers.values() for base in type(layer).__mro__
        } - sys.stdlib_module_names

    def add(self, objects: dict[str, Any]) -> None:
        self.objects |= objects
        self.labels |= {id(value): label for label, value in objects.items()}

    def admits(self, kind: type) -> bool:
        return _package(kind) in self._packages or class_name(kind) in self.classes


class Flattener:
    """One look at an env's attributes. The look at a new env is the one that `builds`."""

    def __init__(self, built: AsBuilt, builds: bool = False) -> None:
        self.objects: dict[str, Any] = {}
        self.sharing: set[str] = set()
        """The attributes that have a new object in common with another."""
        self.random: set[str] = set()
        """Those that hold a generator."""
        self.entangled = False
        """Whether the trees miss something: an emulator's screen, or that two arrays overlap."""
        self._built, self._builds = built, builds
        self._labels = dict(built.layers)
        self._memories: set[int] = set()

    def attribute(self, key: str, value: Any) -> Any:
        self._key, self._first = key, len(self.objects)
        self._bytes_left, self._items_left = MOST_BYTES, MOST_ITEMS
        try:
            return self._tree(value, _MOST_DEPTH)
        except Opaque:
            while len(self.objects) > self._first:
                del self._labels[id(self.objects.popitem()[1])]
            raise

    def _tree(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if label := self._labels.get(id(value)):
            if id(value) not in self._built.labels:
                self.sharing |= {self._key, label.strip("+").rpartition(":")[0]}
            return ["same", label]
        if isinstance(value, np.generic) and value.dtype.kind in NUMBER_KINDS and value.nbytes:
            return ["number", value.dtype.str, value.tobytes()]
        if isinstance(value, enum.Enum):
            return ["enum", self._class(kind), self._tree(value.value, depth - 1)]
        if kind is tuple or kind is frozenset:
            return [kind.__name__, self._items(value, depth)]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", self._class(kind), self._items(value, depth)]

        is_new = not self._builds and id(value) not in self._built.labels
        label = self._built.labels.get(id(value))
        label = label or f"{'+' * is_new}{self._key}:{len(self.objects) - self._first}"
        self._labels[id(value)], self.objects[label] = label, value
        name, *body = self._node(value, is_new, depth)
        return [name, label, *body]

    def _node(self, value: Any, is_new: bool, depth: int) -> list[Any]:
        kind: Any = type(value)
        name = kind.__name__
        if kind is np.ndarray:
            return self._array(value, is_new)
        if COLLECTIONS.get(name) is kind:
            return [name, getattr(value, "maxlen", None), self._items(value, depth)]
        if MAPPINGS.get(name) is kind:
            default = getattr(value, "default_factory", None)
            if is_new and default and default not in DEFAULTS.values():
                raise Opaque
            default = default.__name__ if is_new and default else None
            return [name, default, self._items(value, depth), self._items(value.values(), depth)]
        if kind in (np.random.Generator, np.random.RandomState, random.Random):
            self.random.add(self._key)
            return ["generator", state_of(value)]
        if is_emulator(value) and not is_new:
            self.random.add(self._key)
            self.entangled = True
            return ["emulator", emulator_state(value)]
        if isinstance(value, gymnasium.Space) and not is_new:  # Its bounds are large, and stay.
            parts = {n: part for n, part in vars(value).items() if n in ("_np_random", "spaces")}
            return ["space", [*parts], self._items(parts.values(), depth)]
        if isinstance(value, _INERT) and not is_new:
            return ["same"]
        if not has_only_attributes(kind):
            raise Opaque
        parts = state_in(value)
        return ["object", self._class(kind), [*parts], self._items(parts.values(), depth)]

    def _items(self, items: Collection[Any], depth: int) -> list[Any]:
        self._items_left -= len(items)
        if self._items_left < 0 or depth <= 0:
            raise Opaque
        if SCALARS.issuperset(map(type, items)):
            trees = list(items)
        else:
            trees = [self._tree(item, depth - 1) for item in items]
        # A set's order differs between processes.
        return sorted(trees, key=fingerprint) if isinstance(items, set | frozenset) else trees

    def _array(self, array: np.ndarray, is_new: bool) -> list[Any]:
        self._bytes_left -= array.nbytes
        if self._bytes_left < 0 or array.dtype.kind not in NUMBER_KINDS:
            raise Opaque
        owner = array.base if isinstance(array.base, np.ndarray) else array
        if is_new and not isinstance(owner.base, bytes | None):  # A view into a simulator.
            raise Opaque
        self.entangled |= is_new and id(owner) in self._memories
        self._memories.add(id(owner))
        return ["array", array.dtype.str, [*array.shape], array.tobytes()]

    def _class(self, kind: type) -> str:
        if self._builds:
            self._built.classes[class_name(kind)] = kind
        if not self._built.admits(kind):
            raise Opaque
        return class_name(kind)


def fingerprint(tree: Any) -> bytes:
    """Equal for equal trees, NaNs included. Later versions of marshal also write what is shared."""
    return marshal.dumps(tree, 2)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def state_in(value: Any, without: Iterable[str] = ()) -> dict[str, Any]:
    skipped = _NO_STATE.union(without) if isinstance(value, gymnasium.Env) else ()
    return {name: part for name, part in vars(value).items() if name not in skipped}


@functools.lru_cache(maxsize=1024)
def has_only_attributes(kind: Any) -> bool:
    """Whether its instances are nothing but their `vars`."""
    return kind is types.SimpleNamespace or (
        kind.__new__ is object.__new__
        and bool(kind.__dictoffset__)
        and _package(kind) not in sys.stdlib_module_names
        and not hasattr(kind, "__del__")
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
    )


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]
