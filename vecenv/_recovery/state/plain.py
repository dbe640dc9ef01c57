"""Plain data: Python's reduce protocol takes it apart, and an allow-list puts it together.

A class is plain if it is on the list, or is written in Python on top of one that is. Only the
listed class's own methods are used. So a subclass's `__getstate__` hides nothing, and a file runs
none of its code.
"""

import array
import collections
import datetime
import decimal
import fractions
import functools
import itertools
import operator
import pathlib
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from vecenv._recovery.state import sets

SCALARS = frozenset({type(None), bool, int, float, str, bytes})

ARGUMENTS: dict[type, tuple[type, ...]] = {
    **dict.fromkeys([object, types.SimpleNamespace, list, dict, collections.OrderedDict], ()),
    **dict.fromkeys([tuple, set, frozenset], (tuple,)),
    **dict.fromkeys([int, range, fractions.Fraction, datetime.timedelta], (int,)),
    **dict.fromkeys([float, complex], (float,)),
    **dict.fromkeys([str, decimal.Decimal, pathlib.PosixPath, pathlib.PurePosixPath], (str,)),
    **dict.fromkeys([bytes, bytearray], (bytes,)),
    **dict.fromkeys([datetime.date, datetime.time, datetime.datetime], (bytes, datetime.tzinfo)),
    datetime.timezone: (datetime.timedelta, str),
    slice: (int, type(None)),
    array.array: (str, tuple),
    collections.deque: (tuple, int),
    collections.defaultdict: (object,),
}
"""The allow-list, with what each constructor may be given: `bytes(10**12)` is no small file."""
LISTED = {kind.__name__: kind for kind in ARGUMENTS}
PLAIN_MODULES = frozenset({"argparse", "collections", "uuid"})
"""The parts of the standard library whose Python classes are nothing but data."""

_REFILLED = (types.SimpleNamespace, list, dict, set, collections.deque)
_WRITTEN_IN_C = 1 << 7 | 1 << 8
_MADE_AT_RUN_TIME = 1 << 9

_NOT_STATE = {
    "gymnasium.core.Wrapper": ["_cached_spec"],
    "gymnasium.utils.ezpickle.EzPickle": ["_ezpickle_args", "_ezpickle_kwargs"],
    "gymnasium.utils.record_constructor.RecordConstructorArgs": ["_saved_kwargs"],
    "gymnasium.envs.mujoco.mujoco_env.MujocoEnv": ["mujoco_renderer"],
    "gymnasium.wrappers.common.RecordEpisodeStatistics": ["episode_start_time"],
    "stable_baselines3.common.monitor.Monitor": ["t_start", "results_writer"],
}
"""By the class that owns them: records of arguments, outputs, and readings of the clock."""


class Parts(NamedTuple):
    arguments: tuple[Any, ...]
    keys: list[Any]
    """A mapping's, whose values are the `items`."""
    items: list[Any]
    attributes: dict[str, Any]


def class_name(kind: type) -> str:
    return kind.__name__ if kind in ARGUMENTS else f"{kind.__module__}.{kind.__qualname__}"


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def listed_base(kind: type) -> Any:
    """The class of the allow-list that `kind` is built on, or None if it is not plain."""
    base = next(base for base in kind.__mro__ if base in ARGUMENTS)
    own = [layer for layer in kind.__mro__ if layer not in base.__mro__]
    standard = package_of(kind) in sys.stdlib_module_names - PLAIN_MODULES
    if kind is object or (own and standard) or hasattr(kind, "__del__"):
        return None
    return base if all(map(is_python, own)) else None


@functools.lru_cache(maxsize=1024)
def has_only_attributes(kind: type) -> bool:
    return all(map(is_python, kind.__mro__[:-1]))


def is_refilled(base: type) -> bool:
    """Whether its instances begin empty, so that one which exists can be given other contents."""
    return base is object or issubclass(base, _REFILLED)


def take_apart(value: Any, base: Any) -> Parts:
    if base.__reduce_ex__ is not object.__reduce_ex__:
        # Later protocols give an `array` a private constructor, and earlier ones lose a `fold`.
        arguments = base.__reduce_ex__(value, 2 if base is array.array else 4)[1]
    elif base.__reduce__ is not object.__reduce__:
        arguments = base.__reduce__(value)[1]
    else:
        arguments = base.__getnewargs__(value) if hasattr(base, "__getnewargs__") else ()
    keys, items = [], []
    if issubclass(base, dict):
        keys, items = [*base.keys(value)], [*base.values(value)]
    elif base in (list, collections.deque):
        items = [*base.__iter__(value)]
    arguments = tuple([tuple(part) if type(part) is list else part for part in arguments])
    return Parts(arguments, keys, items, attributes_of(value))


def takes(base: type, arguments: Iterable[Any]) -> bool:
    return all(isinstance(argument, ARGUMENTS[base]) for argument in arguments)


def fill(value: Any, base: Any, parts: Parts) -> None:
    """Give these contents to an instance that `base.__new__` has made, just now or long ago."""
    if hasattr(base, "clear") and is_refilled(base):
        base.clear(value)
    if base.__init__ is not object.__init__ and (parts.arguments or not is_refilled(base)):
        base.__init__(value, *parts.arguments)
    if issubclass(base, dict):
        for key, item in zip(parts.keys, parts.items, strict=True):
            base.__setitem__(value, key, item)
    elif parts.items:
        base.extend(value, parts.items)
    set_attributes(value, parts.attributes)


def attributes_of(value: Any) -> dict[str, Any]:
    """Its `vars` and its slots, as far as they are state."""
    kind: Any = type(value)
    own = vars(value) if kind.__dictoffset__ else {}
    found = {"__dict__": value} if own is value else dict(own)  # A dict may be its own `vars`.
    for name, slot in slots_of(kind).items():
        try:  # noqa: SIM105 (This runs for every slot of every object.)
            found[name] = slot.__get__(value)
        except AttributeError:
            pass
    for name in _not_state(kind):
        found.pop(name, None)
    return found


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    for name in attributes_of(value).keys() - attributes.keys():
        delete_attribute(value, name)
    for name, part in attributes.items():
        set_attribute(value, name, part)


def set_attribute(value: Any, name: str, part: Any) -> None:
    kind: Any = type(value)
    if slot := slots_of(kind).get(name):
        slot.__set__(value, part)
    elif name == "__dict__":
        object.__setattr__(value, name, part)
    else:
        vars(value)[name] = part


def delete_attribute(value: Any, name: str) -> None:
    kind: Any = type(value)
    if slot := slots_of(kind).get(name):
        slot.__delete__(value)
    else:
        del vars(value)[name]


@functools.lru_cache(maxsize=1024)
def slots_of(kind: Any) -> dict[str, Any]:
    listed = next(base for base in kind.__mro__ if base in ARGUMENTS).__mro__
    return {
        name: member
        for base in reversed(kind.__mro__)
        if base not in listed and "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }


@functools.lru_cache(maxsize=1024)
def _not_state(kind: Any) -> list[str]:
    owned = [_NOT_STATE.get(class_name(base), ()) for base in kind.__mro__]
    return [name for names in (*owned, getattr(kind, "_not_state", ())) for name in names]


def is_python(kind: type) -> bool:
    has_c_constructor = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    made = kind.__flags__ & (_WRITTEN_IN_C | _MADE_AT_RUN_TIME) == _MADE_AT_RUN_TIME
    return (made and not has_c_constructor) or kind.__module__ == "typing"


# Telling that an attribute is still as it was built, without taking it apart.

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
        return not (issubclass(kind, _CONTAINERS + _BUFFERS) or slots_of(kind))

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
