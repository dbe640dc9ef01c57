"""An env's attributes as trees of lists and scalars. docs/formats.md lists the nodes.

Every object that can change has a label, so that two attributes which share one still do when they
come back. Those that the factory made are filled in place then, as others may refer to them. What
is no plain data is *foreign*: if the factory made it, a tree refers to it and leaves it alone.
"""

import collections
import enum
import marshal
import operator
import random
import sys
from collections.abc import Collection, Container
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from vecenv._core.errors import reraise_interrupt
from vecenv._engine.worker.generators import state_of
from vecenv._recovery.state import arrays, plain, sets
from vecenv._recovery.state.atari import emulator_state, is_emulator
from vecenv._recovery.state.foreign import is_simulator
from vecenv._recovery.state.plain import SCALARS, class_name, form_of, package_of

MOST_BYTES = 16 << 20
MOST_ITEMS = 100_000
_MOST_DEPTH = 30
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, np.random.SeedSequence)
_SPACE_STATE = ("_np_random", "spaces")


class Unstorable(Exception):
    """The attribute is too large, or holds a foreign object that is new or has to be closed."""

    def __init__(self, culprit: Any) -> None:
        self.culprit = culprit


class AsBuilt:
    """The objects that an env had when its factory returned, and the classes that it may hold."""

    def __init__(self, layers: dict[str, Any], packages: set[str]) -> None:
        self.layers = {id(layer): key for key, layer in layers.items()}
        self.objects = dict(layers)
        self.lenders: set[type] = {bytes, type(None)}
        """What holds the memory of arrays that are nobody's view, such as Atari's frames."""
        self._labels: dict[int, tuple[str, Any]] = {}
        self.classes: dict[str, type] = dict(plain.LISTED)
        """By name: those of the allow-list, and those of the objects."""
        self.found = collections.ChainMap({}, self.classes)
        """With the admitted ones that a stored state has asked for."""
        self._packages = packages - sys.stdlib_module_names | plain.PLAIN_MODULES
        self._admitted = set(self._packages)

    def add(self, objects: dict[str, Any]) -> None:
        owners = {
            f"{label} owner": arrays.owner_of(value)
            for label, value in objects.items()
            if type(value) is np.ndarray and type(value.base) is np.ndarray
        }  # A later view of a reshaped array knows only the array behind both.
        self.objects |= objects | owners
        self.lenders |= {
            arrays.lender_of(e.getRAM()) for e in filter(is_emulator, objects.values())
        }
        for label, value in owners.items():
            self._labels.setdefault(id(value), (label, form_of(value)))
        self._labels |= {id(value): (label, form_of(value)) for label, value in objects.items()}

    def label_of(self, value: Any) -> str | None:
        """None for a new object, and for one whose form has changed, as it comes back new."""
        known = self._labels.get(id(value))
        return known[0] if known and known[1] == form_of(value) else None

    def is_own(self, kind: type) -> bool:
        return package_of(kind) in self._packages

    def admits(self, kind: type) -> bool:
        return package_of(kind) in self._admitted or class_name(kind) in self.classes

    def admit(self, kind: type) -> None:
        """Allow this class to be stored, and the rest of its package too.

        A card game's table will come to hold its cards.
        """
        self.classes[class_name(kind)] = kind
        self._admitted |= {package_of(kind)} - sys.stdlib_module_names - {"numpy"}


@dataclass(slots=True)
class Flat:
    """One attribute."""

    tree: Any = None
    objects: dict[str, Any] = field(default_factory=dict)
    """The plain ones that were first met here, by label."""
    foreign: dict[str, Any] = field(default_factory=dict)
    refers_to: set[str] = field(default_factory=set)
    """The labels of objects that were met in other attributes."""
    random: bool = False
    has_set: bool = False
    """One with several items, and so an order."""
    set_layouts: dict[str, sets.SetLayout] = field(default_factory=dict)
    set_order_needs: frozenset[str] = frozenset()
    """What the order of its sets depends on, and no tree holds."""

    @property
    def stored(self) -> Any:
        """The tree with all that is needed to bring the attribute back."""
        return ["sets", self.tree, self.set_layouts] if self.set_layouts else self.tree


class Flattener:
    """One look at an env's attributes. The look at a new env is the one that `builds`.

    `unchanged` has the keys whose objects need not be looked into.
    """

    def __init__(self, built: AsBuilt, unchanged: Container[str] = (), builds: bool = False):
        self.overlapping: dict[int, np.ndarray] = {}
        """Arrays of which several views were met. Knowing of them, a second look keeps that."""
        self._built, self._unchanged, self._builds = built, unchanged, builds
        self.start_over()

    def start_over(self) -> None:
        self._labels = dict(self._built.layers)
        self._views: dict[int, list[np.ndarray]] = {}

    def attribute(self, key: str, value: Any) -> Flat:
        known = len(self._labels)
        try:
            if type(value) in SCALARS:
                return Flat(value)
            self._key, self._flat, self._count = key, Flat(), 0
            self._bytes_left, self._items_left = MOST_BYTES, MOST_ITEMS
            self._flat.tree = self._tree(value, _MOST_DEPTH)
        except Exception as error:  # An odd attribute must not end a run that never needs it.
            while len(self._labels) > known:
                self._labels.popitem()
            if isinstance(error, Unstorable):
                raise
            reraise_interrupt(error)
            raise Unstorable(None) from error
        return self._flat

    def _tree(self, value: Any, depth: int) -> Any:
        kind: Any = type(value)
        if kind in SCALARS:
            return value
        if kind is tuple:
            return ["tuple", self._items(value, depth)]
        built = self._built.label_of(value)
        label = self._labels.get(id(value))
        if label or (built and key_of(built) in self._unchanged):
            self._flat.refers_to.add(label or str(built))
            return ["same", label or built]
        if arrays.is_number(value):
            return ["number", arrays.describe(value.dtype), value.tobytes()]
        if issubclass(kind, enum.Enum) and self._admits(kind):
            return ["enum", class_name(kind), self._tree(value._value_, depth - 1)]
        if issubclass(kind, type) and self._built.classes.get(name := class_name(value)) is value:
            return ["class", name]
        is_constant = issubclass(kind, tuple | frozenset) and not plain.attributes_of(value)
        if is_constant and (node := self._object(value, None, depth)):
            return node

        is_new = not (built or self._builds)
        label = built or f"{'+' * is_new}{self._key}:{self._count}"
        self._labels[id(value)], self._count = label, self._count + 1
        if node := self._node(value, label, is_new, depth):
            self._flat.objects[label] = value
            return node
        # A label would keep a file alive, and so open and locked, after the env has let go of it.
        if is_new or hasattr(kind, "close") or hasattr(kind, "__del__"):
            raise Unstorable(value)
        self._flat.foreign[label] = value
        return ["same", label]

    def _node(self, value: Any, label: str, is_new: bool, depth: int) -> list[Any] | None:
        """None for a foreign object."""
        if type(value) is np.ndarray:
            return self._array(value, label, is_new, depth)
        if type(value) in _GENERATORS:
            self._flat.random, seeds = True, arrays.seeds_of(value)
            state = None if seeds is value else state_of(value)
            return ["generator", label, state, seeds and arrays.seeds_state(seeds)]
        if is_new and issubclass(type(value), np.dtype) and arrays.is_plain(value):
            return ["dtype", label, arrays.describe(value)]
        if is_emulator(value) and not is_new:
            self._flat.random = True
            return ["emulator", label, emulator_state(value)]
        if issubclass(type(value), gymnasium.Space) and not is_new:
            # Its bounds are large and stay, so they are only watched.
            parts = {name: part for name, part in vars(value).items() if name in _SPACE_STATE}
            bounds = tuple([part for name, part in vars(value).items() if name not in parts])
            self._flat.foreign[f"{label} bounds"] = bounds
            return ["space", label, [*parts], self._items(parts.values(), depth)]
        return self._object(value, label, depth)

    def _object(self, value: Any, label: str | None, depth: int) -> list[Any] | None:
        kind: Any = type(value)
        base = plain.listed_base(kind)
        if not base or is_simulator(value) or not self._admits(kind):
            return None
        arguments, keys, items, attributes = plain.take_apart(value, base)
        if not (plain.takes(base, arguments) and SCALARS.issuperset(map(type, attributes))):
            return None
        if base in (set, frozenset):
            self._note_set(value, label, arguments[0])
        parts = [self._items(each, depth) for each in (arguments, keys, items, attributes.values())]
        return ["object", label, class_name(kind), *parts, [*attributes]]

    def _note_set(self, value: Any, label: str | None, items: tuple[Any, ...]) -> None:
        flat, needs = self._flat, sets.hashed_by(items)
        if label and isinstance(value, set) and sets.has_known_layout():
            flat.set_layouts[label] = sets.layout_of(value)
        elif isinstance(value, set) or any(map(operator.is_not, frozenset(items), items)):
            needs.add("past")
        if len(items) > 1:
            flat.has_set, flat.set_order_needs = True, flat.set_order_needs | needs

    def _items(self, items: Collection[Any], depth: int) -> list[Any]:
        self._items_left -= len(items)
        if self._items_left < 0 or (depth <= 0 and len(items)):
            raise Unstorable(items)
        if SCALARS.issuperset(map(type, items)):
            return list(items)
        return [self._tree(item, depth - 1) for item in items]

    def _array(self, array: np.ndarray, label: str, is_new: bool, depth: int) -> list[Any] | None:
        shape, order = [*array.shape], arrays.memory_order(array)
        of_objects, owner = array.dtype == object, arrays.owner_of(array)
        if not (of_objects or arrays.is_plain(array.dtype)):
            return None
        dtype = "O" if of_objects else arrays.describe(array.dtype)
        if is_new and owner is not array and self._is_part_of_the_state(owner):
            if owner.dtype.hasobject:
                return None
            layout = arrays.offset_in(owner, array), [*array.strides]
            return ["view", label, self._tree(owner, depth - 1), dtype, shape, *layout]
        if is_new and arrays.lender_of(owner) not in self._built.lenders:
            return None  # A view into a simulator.
        if array.nbytes > MOST_BYTES:
            return None
        self._bytes_left -= array.nbytes
        if self._bytes_left < 0:
            raise Unstorable(array)
        if is_new:
            others = self._views.setdefault(id(owner), [])
            if any(np.may_share_memory(array, other) for other in others):
                self.overlapping[id(owner)] = owner
            others.append(array)
        data = self._items(array.ravel(), depth) if of_objects else array.tobytes()
        return ["array", label, dtype, shape, order, data]

    def _is_part_of_the_state(self, owner: np.ndarray) -> bool:
        was_met = id(owner) in self._labels or id(owner) in self.overlapping
        return bool(was_met or self._built.label_of(owner)) and arrays.is_dense(owner)

    def _admits(self, kind: type) -> bool:
        if self._builds:
            self._built.admit(kind)
        return self._built.admits(kind)


def key_of(label: str) -> str:
    """The attribute in which a labelled object was first met. A layer has none."""
    return label.lstrip("+").rpartition(":")[0]


def serialized(tree: Any) -> bytes:
    """Equal for equal trees, NaNs included. Later versions of marshal also write what is shared."""
    return marshal.dumps(tree, 2)
