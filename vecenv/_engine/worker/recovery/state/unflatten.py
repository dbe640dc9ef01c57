"""Making values of `flatten`'s trees. They may come from a file, so no constructor is run."""

import collections
import enum
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from vecenv._engine.worker.generators import with_state
from vecenv._engine.worker.recovery.state.emulator import is_emulator, set_emulator_state
from vecenv._engine.worker.recovery.state.flatten import (
    COLLECTIONS,
    DEFAULTS,
    MAPPINGS,
    NUMBER_KINDS,
    SCALARS,
    AsBuilt,
    class_name,
    has_only_attributes,
    state_in,
)


class Unflattener:
    def __init__(self, built: AsBuilt) -> None:
        self._built = built
        self._objects = dict(built.objects)

    def value(self, tree: Any) -> Any:
        if type(tree) in SCALARS:
            return tree
        match tree:
            case ["same", str(label)]:
                return self._objects[label]
            case ["number", str(dtype), bytes(data)]:
                return _numbers(data, dtype)[0]
            case ["enum", str(name), value]:
                kind = self._class(name, lambda kind: issubclass(kind, enum.Enum))
                return kind(self.value(value))
            case ["tuple" | "frozenset" as name, list(items)]:
                return (tuple if name == "tuple" else frozenset)(map(self.value, items))
            case ["namedtuple", str(name), list(items)]:
                kind = self._class(name, lambda kind: issubclass(kind, tuple))
                return tuple.__new__(kind, map(self.value, items))
            case ["array", str(label), str(dtype), list(shape), bytes(data)]:
                return self._array(label, _numbers(data, dtype).reshape(shape))
            case ["generator", str(label), state]:
                self._objects[label] = with_state(self._objects.get(label), state)
                return self._objects[label]
            case ["emulator", str(label), bytes(state)] if is_emulator(self._objects[label]):
                set_emulator_state(self._objects[label], state)
                return self._objects[label]
            case ["space", str(label), list(names), list(items)]:
                if isinstance(space := self._objects[label], gymnasium.Space):
                    vars(space).update(zip(names, map(self.value, items), strict=True))
                    return space
            case ["object", str(label), str(name), list(names), list(items)]:
                return self._object(label, name, names, items)
            case [str(name), str(label), longest, list(items)] if name in COLLECTIONS:
                new = collections.deque(maxlen=longest) if name == "deque" else COLLECTIONS[name]()
                collection = self._place(label, new)
                values = [*map(self.value, items)]
                collection.clear()
                (collection.update if name == "set" else collection.extend)(values)
                return collection
            case [str(name), str(label), default, list(keys), list(items)] if name in MAPPINGS:
                mapping = self._place(
                    label, MAPPINGS[name](*[DEFAULTS[default]] if default else ())
                )
                pairs = dict(zip(map(self.value, keys), map(self.value, items), strict=True))
                mapping.clear()
                mapping.update(pairs)
                return mapping
        raise ValueError(f"{tree!r:.60} is malformed")

    def _place(self, label: str, new: Any) -> Any:
        """The object that the factory made for this label, if there is one of the right class."""
        if type(self._objects.get(label)) is not type(new):
            self._objects[label] = new
        return self._objects[label]

    def _array(self, label: str, values: np.ndarray) -> np.ndarray:
        array = self._objects.get(label)
        form = values.shape, values.dtype
        if type(array) is not np.ndarray or (array.shape, array.dtype) != form:
            array = self._objects[label] = values.copy()
        elif array.flags.writeable:
            array[...] = values
        return array

    def _object(self, label: str, name: str, names: list[Any], items: list[Any]) -> Any:
        value = self._objects.get(label)
        kind: Any = type(value)
        if class_name(kind) != name or not has_only_attributes(kind):
            kind = self._class(name, has_only_attributes)
            value = self._objects[label] = kind.__new__(kind)
        parts = dict(zip(names, map(self.value, items), strict=True))
        for stale in state_in(value).keys() - parts.keys():
            del vars(value)[stale]
        vars(value).update(parts)
        return value

    def _class(self, name: str, fits: Callable[[Any], bool]) -> Any:
        """Among those that exist already. Not all are in a module: a script's come by value."""
        known = self._built.classes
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


def _numbers(data: bytes, dtype: str) -> np.ndarray:
    if np.dtype(dtype).kind not in NUMBER_KINDS:
        raise ValueError(f"{dtype} is no dtype of numbers or text")
    return np.frombuffer(data, dtype)
