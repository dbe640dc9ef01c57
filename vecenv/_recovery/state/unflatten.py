"""Making values of `flatten`'s trees. They may come from a file, so nothing in them is trusted."""

import array
import enum
from collections.abc import Callable, Collection
from typing import Any

import gymnasium
import numpy as np

from vecenv._engine.worker.generators import with_state
from vecenv._recovery.state import arrays, plain, sets
from vecenv._recovery.state.atari import is_emulator, set_emulator_state
from vecenv._recovery.state.flatten import AsBuilt
from vecenv._recovery.state.plain import SCALARS, Parts, class_name


class _Overlay(dict[Any, Any]):
    """A `ChainMap` of two, which is several times as fast."""

    def __init__(self, beneath: dict[str, Any]) -> None:
        self._beneath = beneath

    def __missing__(self, label: Any) -> Any:
        return self._beneath[label]

    def get(self, label: Any, default: Any = None) -> Any:
        return self[label] if label in self else self._beneath.get(label, default)


class Unflattener:
    def __init__(
        self,
        built: AsBuilt,
        objects: dict[str, Any],
        kept_names: Callable[[Any], Collection[str]] = lambda _: (),
    ) -> None:
        """`objects` are filled in place. They keep their `kept_names`, though a tree lacks them."""
        self._built, self._kept_names = built, kept_names
        self._objects = _Overlay(objects)
        self._set_items: dict[str | None, tuple[Any, ...]] = {}

    def value(self, tree: Any) -> Any:
        if type(tree) in SCALARS:
            return tree
        match tree:
            case ["object", str() | None as label, str(name), *parts]:
                return self._object(label, self._class(name, plain.listed_base), *parts)
            case ["array", str(label), dtype, list(shape), list(order), data]:
                return self._array(label, self._flat_array(dtype, data).reshape(shape), order)
            case ["same", str(label)]:
                return self._objects[label]
            case ["tuple", list(items)]:
                return tuple(self._values(items))
            case ["number", dtype, bytes(data)]:
                return self._flat_array(dtype, data).copy()[0]
            case ["generator", str(label), state, seeds]:
                return self._generator(label, state, seeds)
            case ["view", str(label), owner, dtype, list(shape), int(offset), list(strides)]:
                view = arrays.view_of(self.value(owner), dtype, shape, offset, strides)
                return self._known_or(label, view)
            case ["sets", inner, dict(layouts)]:
                whole = self.value(inner)  # First, as an item's hash may need all of it.
                for label, layout in layouts.items() if sets.has_known_layout() else ():
                    sets.arrange(self._objects[label], self._set_items[label], layout)
                return whole
            case ["dtype", str(label), dtype]:
                return self._known_or(label, arrays.checked_dtype(dtype))
            case ["enum", str(name), value]:
                kind = self._class(name, lambda kind: issubclass(kind, enum.Enum))
                return kind(self.value(value))
            case ["class", str(name)]:
                return self._built.classes[name]
            case ["emulator", str(label), bytes(state)] if is_emulator(self._objects[label]):
                set_emulator_state(self._objects[label], state)
                return self._objects[label]
            case ["space", str(label), list(names), list(items)]:
                if isinstance(space := self._objects[label], gymnasium.Space):
                    vars(space).update(zip(names, self._values(items), strict=True))
                    return space
        raise ValueError(f"{tree!r:.60} is malformed")

    def _known_or(self, label: str, new: Any) -> Any:
        self._objects[label] = value = self._objects.get(label, new)
        return value

    def _values(self, trees: list[Any]) -> list[Any]:
        return [tree if type(tree) in SCALARS else self.value(tree) for tree in trees]

    def _object(self, label: str | None, kind: Any, *trees: list[Any]) -> Any:
        *contents, attribute_trees, names = trees
        base, value = plain.listed_base(kind), self._objects.get(label)
        if plain.is_refilled(base) and type(value) is not kind:
            value = self._objects[label] = base.__new__(kind)  # First, as it may hold itself.
        arguments, keys, items = map(self._values, contents)
        attributes = {}
        if kept := self._kept_names(value):
            attributes = {name: part for name, part in vars(value).items() if name in kept}
        for name, tree in zip(names, attribute_trees, strict=True):
            attributes[name] = self.value(tree)
            if plain.is_refilled(base):  # A later one may hold it as a key, and so need its hash.
                plain.set_attribute(value, name, attributes[name])
        if not plain.takes(base, arguments):
            raise ValueError(f"a {base.__name__} is not made of {arguments!r:.60}")
        parts = Parts(tuple(arguments), keys, items, attributes)
        if base is set:
            self._set_items[label] = arguments[0]
        if plain.is_refilled(base):
            plain.fill(value, base, parts)
            return value
        new = base.__new__(kind, *arguments)
        plain.fill(new, base, parts)
        if type(value) is kind and isinstance(value, bytearray | array.array):
            base.__setitem__(value, slice(None), new)
            plain.set_attributes(value, parts.attributes)
            return value
        if label:
            self._objects[label] = new
        return new

    def _flat_array(self, dtype: Any, data: Any) -> np.ndarray:
        if dtype == "O" and isinstance(data, list):
            return np.fromiter(self._values(data), object, len(data))
        return np.frombuffer(data, arrays.checked_dtype(dtype))

    def _array(self, label: str, values: np.ndarray, order: list[int]) -> np.ndarray:
        built = self._objects.get(label)
        form = values.shape, values.dtype
        if type(built) is not np.ndarray or (built.shape, built.dtype) != form:
            built = self._objects[label] = arrays.copy_in_order(values, order)
        elif built.flags.writeable:
            built[...] = values
        return built

    def _generator(self, label: str, state: Any, seeds: Any) -> Any:
        generator = self._objects.get(label)
        if state is not None:
            generator = with_state(generator, state)
        elif type(generator) is not np.random.SeedSequence:
            generator = np.random.SeedSequence(0)
        if seeds is not None and (own := arrays.seeds_of(generator)):
            arrays.set_seeds_state(own, seeds)
        self._objects[label] = generator
        return generator

    def _class(self, name: str, fits: Callable[[Any], Any]) -> Any:
        """Among those that exist already. Not all are in a module: a script's come by value."""
        known = self._built.found
        waiting: list[type] = [] if name in known else [object]
        while waiting:
            kind = waiting.pop()
            waiting += type.__subclasses__(kind)
            if kind.__qualname__ in name and class_name(kind) == name and self._built.admits(kind):
                known[name] = kind
                break
        if name not in known or not fits(known[name]):
            raise ValueError(f"this env has no plain class {name}")
        return known[name]
