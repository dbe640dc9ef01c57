"""Carrying the settings that the script has changed in the user's own modules to the workers.

The parent pickles the plain data in each variable of those modules. When a worker has imported one,
it compares and takes over what differs, except what is its own. `_Merger._takes` is that rule.
"""

import argparse
import copy
import ctypes
import dataclasses
import datetime
import enum
import functools
import io
import itertools
import logging
import mmap
import os
import pathlib
import pickle
import random
import sys
import threading
import zlib
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from vecenv._core.errors import ignoring
from vecenv._core.pickling import dumps_with_code
from vecenv._engine.worker.module_sources import SCRIPT, Program, is_users, own_file, short_name

logger = logging.getLogger("vecenv")

_MOST_BYTES, _MOST_ENTRIES = 100_000, 1_000
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (dict, list, tuple, argparse.Namespace, SimpleNamespace)
_COMPARED_WHOLE = (
    *(*_SCALARS, set, frozenset, range, slice, enum.Enum, pathlib.PurePath, datetime.date),
    *(datetime.timedelta, np.ndarray, np.generic, np.ufunc, np.dtype, gymnasium.Space, type),
)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MISSING: Any = object()


class _Variable(NamedTuple):
    address: int
    data: bytes


_Variables = dict[tuple[str, ...], _Variable]
"""By keys such as ("PAY",) and ("MyEnv", "difficulty")."""


class ModuleSettings(NamedTuple):
    program: Program
    modules: dict[str, _Variables]
    environment: set[tuple[str, int]]

    @staticmethod
    def here() -> "ModuleSettings":
        program = Program.here()
        modules = {module: _pickle_variables(module, program) for module in program.files}
        return ModuleSettings(program, modules, _environment())

    def adopt(self) -> None:
        hook = _ImportHook(self)
        hook.merge([module for module in self.modules if module in sys.modules])
        sys.meta_path.insert(0, hook)


class _Location(NamedTuple):
    """The way from a module to one of its values: `holders[n]` has the entry `keys[n]`."""

    module: str
    keys: tuple[Any, ...] = ()
    holders: tuple[Any, ...] = ()

    def to(self, holder: Any, key: Any) -> "_Location":
        return _Location(self.module, (*self.keys, key), (*self.holders, holder))

    def names(self) -> set[str]:
        """Its variable, "holder.entry" for each step, and "Class.attribute" for each attribute."""
        steps = itertools.pairwise([short_name(self.module), *self.keys])
        names = {f"{holder}.{entry}" for holder, entry in steps}
        for holder, key in zip(self.holders[1:], self.keys[1:], strict=True):
            bases = (holder if isinstance(holder, type) else type(holder)).__mro__
            names |= {f"{base.__name__}.{key}" for base in bases}
        return names if self.is_in_class() else {self.keys[0], *names}

    def is_in_class(self) -> bool:
        return len(self.keys) > 1 and isinstance(self.holders[1], type)

    def __str__(self) -> str:
        return ".".join(map(str, (self.module, *self.keys)))


def _environment() -> set[tuple[str, int]]:
    """The environment variables, with checksums for their values, since one may be a secret."""
    return {(name, zlib.crc32(os.fsencode(value))) for name, value in os.environ.items()}


def _variables(holder: Any, outer: _Location) -> Iterator[tuple[_Location, Any]]:
    """The variables of a module, with the attributes of its classes and the defaults of its
    functions.
    """
    for name, value in _parts(holder).items():
        location = outer.to(holder, name)
        is_code = issubclass(type(value), type | FunctionType)
        is_defined_here = is_code and (value.__module__, value.__name__) == (outer.module, name)
        if is_defined_here and not isinstance(value, enum.EnumType):
            yield from _variables(value, location)
        else:
            yield location, value


def _locate(module: str, keys: tuple[str, ...]) -> tuple[_Location, Any]:
    location, value = _Location(module), sys.modules.get(module)
    for name in keys:
        location = location.to(value, name)
        is_function = isinstance(value, FunctionType)
        value = (_parts(value) if is_function else value.__dict__).get(name, _MISSING)
    return location, value


def _pickle_variables(module: str, program: Program) -> _Variables:
    variables: _Variables = {}
    found: list[tuple[_Location, Any]] = []
    with ignoring(Exception):  # Nothing in a module that no env uses may stop the start.
        found += _variables(sys.modules.get(module), _Location(module))
    for location, value in found:
        with ignoring(Exception):
            file = io.BytesIO()
            _PlainPickler(file, program, location, value).dump(value)
            variables[location.keys] = _Variable(id(value), file.getvalue())
    return variables


@dataclasses.dataclass
class _Withheld:
    """What stands for a value that does not travel."""

    outline: Any = None
    """Of a large value, as much as costs nothing to compare."""


class _PlainPickler(pickle.Pickler):
    """Pickles one variable, without the parts that are no plain data or are large and unchanged."""

    def __init__(self, file: io.BytesIO, program: Program, location: _Location, value: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._program, self._location, self._value = program, location, value
        self._written: dict[str, bool] = {}
        self._entries_left = _MOST_ENTRIES

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)  # Not `isinstance`, which a proxy would answer by loading its object.
        if kind in (int, float):
            return None
        if issubclass(kind, type | FunctionType) and value.__module__ in SCRIPT:
            return dumps_with_code(value)  # It has no name that a worker could look up.
        if kind in _GENERATORS:  # Unless the script says so, workers must not draw alike.
            return pickle.dumps(value) if self._is_written(value) else pickle.dumps(_Withheld())
        if not _is_plain(value):
            return pickle.dumps(_Withheld())
        entries, size = _size(value)
        if (entries > max(self._entries_left, 0) or size > _MOST_BYTES) and not self._is_written(
            value
        ):
            return pickle.dumps(_Withheld(_outline(value)))
        self._entries_left -= entries
        if issubclass(kind, _COMPARED_WHOLE) and kind not in _SCALARS:
            return pickle.dumps(value)  # So that nothing inside it is withheld.
        return None

    def _is_written(self, part: Any) -> bool:
        """Whether another file writes to the entry that is `part`, or else to the variable."""
        module, name = self._location.module, self._location.keys[-1]
        key = self._keys.get(id(part), "")
        if key not in self._written:
            names = {*self._location.names(), name, f"{name}.{key}"}
            self._written[key] = self._program.assigns(module, names, or_an_entry=not key)
        return self._written[key]

    @functools.cached_property
    def _keys(self) -> dict[int, str]:
        is_small = _has_parts(self._value) and _size(self._value)[0] <= _MOST_ENTRIES
        parts = _parts(self._value) if is_small else {}
        return {id(part): key for key, part in parts.items() if isinstance(key, str)}


class _Unpickler(pickle.Unpickler):
    """A setting must not bring a package such as torch into a worker."""

    def persistent_load(self, data: bytes) -> Any:
        return _Unpickler(io.BytesIO(data)).load()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(_check_loaded(module), name)
        if name in ("subimport", "import_module"):  # So travel the modules that a function uses.
            return lambda name: found(_check_loaded(name))
        return found


def _check_loaded(module: str) -> str:
    if module not in sys.modules and module.partition(".")[0] not in sys.stdlib_module_names:
        raise ImportError(f"it needs the module {module}, which they have not imported")
    return module


class _ImportHook:
    """Merges the parent's values into each of the user's modules when it has been imported.

    That waits until the outermost such import has ended, since a script imports first and changes
    settings afterwards. A module that the parent has never imported sees the changes at once.
    """

    def __init__(self, settings: ModuleSettings) -> None:
        self._settings, self._merger = settings, _Merger(settings)
        self._merged: list[str] = []
        self._waiting: dict[int, list[str]] = {}
        """By thread, the modules that wait for its outermost import."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._settings.modules or name in self._merged:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(loader := spec.loader, "exec_module"):
                    hooked: Any = copy.copy(loader)  # It may serve other modules too.
                    hooked.exec_module = functools.partial(self._execute, loader)
                    spec.loader = hooked
                return spec
        return None

    def _execute(self, loader: Any, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = loader
        thread, name = threading.get_ident(), module.__name__
        if thread in self._waiting:
            loader.exec_module(module)
            self._waiting[thread].append(name)
            return
        imported, before = self._waiting.setdefault(thread, []), self._snapshot()
        try:
            loader.exec_module(module)
            imported.append(name)
        finally:
            del self._waiting[thread]
            # The parent's values already hold whatever this import did to earlier modules.
            for earlier, keys, _ in self._snapshot() - before:
                self._merger.merge(earlier, only=keys)
            self.merge(imported)

    def merge(self, modules: list[str]) -> None:
        for module in modules:
            self._merger.merge(module)
        self._merged += modules

    def _snapshot(self) -> set[tuple[str, tuple[str, ...], bytes]]:
        return {
            (module, keys, data)
            for module in list(self._merged)
            for keys, (_, data) in _pickle_variables(module, self._settings.program).items()
        }


class _Merger:
    """Changes a worker's variables to the parent's, and only where they differ."""

    def __init__(self, settings: ModuleSettings) -> None:
        self._program, self._modules = settings.program, settings.modules
        self._differing_environment = {
            repr(name) for name, _ in settings.environment ^ _environment()
        }
        self._objects: dict[int, Any] = {}
        """By address in the parent, so that variables which share an object there do so here."""

    def _takes(self, location: _Location) -> bool:
        """Whether the worker takes the parent's value, which differs from its own."""
        program, module, names = self._program, location.module, location.names()
        if program.is_set_once(module, names) or _is_note(location):
            assigned_as = names
        elif self._is_per_process(location) or any(map(_is_resource, location.holders)):
            assigned_as = {*names, short_name(module), location.keys[0]}
        else:
            return True
        if program.assigns(module, assigned_as):
            return True
        holders = set(location.keys[1:-1] if location.is_in_class() else location.keys[:-1])
        if program.may_change(module, names, holders):
            _warn(str(location), "it looks like something that each process sets up for itself")
        return False

    def _is_per_process(self, location: _Location) -> bool:
        has_moved = own_file(location.holders[0]) != self._program.files[location.module]
        marks = self._differing_environment | ({"__file__"} if has_moved else set())
        variable = ".".join(location.keys[: 2 if location.is_in_class() else 1])
        return self._program.is_per_process(location.module, variable, marks)

    def merge(self, module: str, only: tuple[str, ...] | None = None) -> None:
        theirs, mine = self._modules[module], _pickle_variables(module, self._program)
        for keys in [only] if only else {**theirs, **mine}:
            with ignoring(AttributeError):  # The worker may lack a variable's class.
                location, old = _locate(module, keys)
                if keys in theirs and keys in mine and theirs[keys].data == mine[keys].data:
                    self._keep_variable(location, old, theirs[keys])
                elif keys in theirs:
                    self._merge_variable(location, old, theirs[keys])
                elif not only and keys[:-1] not in theirs:
                    self._delete_variable(location, old)

    def _delete_variable(self, location: _Location, old: Any) -> None:
        if _is_plain(old) and not callable(old) and self._takes(location):
            _put(location.holders[-1], location.keys[-1], _MISSING)

    def _keep_variable(self, location: _Location, old: Any, theirs: _Variable) -> None:
        self._objects.setdefault(theirs.address, old)
        if not _is_plain(old) and id(old) != theirs.address:  # The two may differ all the same.
            assignment = f"{short_name(location.module)}.{location.keys[-1]} = "
            if any(assignment in text for text in self._program.script):
                _warn(str(location), "it is no plain data")

    def _merge_variable(self, location: _Location, old: Any, theirs: _Variable) -> None:
        (address, data), name = theirs, location.keys[-1]
        try:
            if self._objects.get(address, old) is not old and self._takes(location):
                value = self._objects[address]
            elif (value := self._merged(old, _Unpickler(io.BytesIO(data)).load(), location)) is old:
                return
            elif not self._program.may_rebind(location.module, name) and _overwrite(old, value):
                value = old  # Other code may hold on to it.
            self._objects[address] = value
            _put(location.holders[-1], name, value)
        except Exception as error:
            if self._takes(location):
                _warn(str(location), str(error))

    def _merged(self, old: Any, new: Any, location: _Location) -> Any:
        """`old` itself if it is to stay, or else `new`, with those parts of `old` that stay."""
        if isinstance(new, _Withheld):
            if new.outline and new.outline != _outline(old) and self._takes(location):
                _warn(str(location), "it is large, and no assignment to it is in sight")
            is_replaced = not new.outline and (old is _MISSING or _is_plain(old))
            if is_replaced and self._program.assigns(location.module, location.names()):
                _warn(str(location), "it is no plain data")
            return old
        if any(old is holder for holder in location.holders):
            return old  # It refers to itself.
        if not _have_same_shape(old, new):
            if _is_same(old, new) or not self._takes(location):
                return old
            if _holds_withheld(new):
                raise TypeError("it holds more than plain data")
            return new
        mine, theirs = _parts(old), _parts(new)
        merged = {
            key: self._merged(
                mine.get(key, _MISSING), theirs.get(key, _MISSING), location.to(old, key)
            )
            for key in {**theirs, **mine}
        }
        kept = {key: part for key, part in merged.items() if part is not _MISSING}
        if list(kept) == list(mine) and all(kept[key] is mine[key] for key in kept):
            return old
        if isinstance(new, tuple):
            return tuple.__new__(type(new), kept.values())
        for key, part in merged.items():
            if part is not theirs.get(key, _MISSING):
                _put(new, key, part)
        return new


@functools.cache
def _warn(variable: str, reason: str) -> None:
    logger.warning(
        "%s has another value in your process, and the workers keep their own: %s. "
        'If they need yours, set it in the factory, or pass context="fork".',
        variable,
        reason,
    )


def _is_plain(value: Any) -> bool:
    """Whether it may travel. Its parts are asked in their turn."""
    kind = type(value)
    if issubclass(kind, np.ndarray):  # A copy of shared memory would no longer be shared.
        memory = value
        while isinstance(memory, np.ndarray | memoryview):
            memory = memory.base if isinstance(memory, np.ndarray) else memory.obj
        return not (value.dtype.hasobject or isinstance(memory, mmap.mmap | ctypes.Array))
    if kind is FunctionType:
        return "<" not in value.__qualname__  # A lambda or a local function has no name.
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType | None)
    if issubclass(kind, _COMPARED_WHOLE + _CONTAINERS):
        return True
    return kind.__new__ is object.__new__ and is_users(kind) and not hasattr(kind, "__del__")


def _is_resource(value: Any) -> bool:
    """Whether it is a simulator or the like, whose plain attributes are only half its state."""
    is_config = isinstance(value, (type, ModuleType, FunctionType, *_CONTAINERS))
    if is_config or dataclasses.is_dataclass(value):
        return False
    return not all(map(_is_plain, _parts(value).values()))


def _is_note(location: _Location) -> bool:
    """Whether this is a new private attribute of a class, in which a base class notes what it has
    set up.
    """
    holder, name = location.holders[-1], location.keys[-1]
    return isinstance(holder, type) and name.startswith("_") and name not in vars(holder)


def _size(value: Any) -> tuple[int, int]:
    """Its entries and its bytes, without those of its parts."""
    kind = type(value)
    if issubclass(kind, dict | list | tuple | set | frozenset):
        return len(value), 0
    if issubclass(kind, np.ndarray):
        return 0, value.nbytes
    return 0, len(value) if kind in (str, bytes) else 0


def _outline(value: Any) -> Any:
    sample = value.flat[:: value.size // 256 + 1].tobytes() if type(value) is np.ndarray else None
    return _size(value), sample


def _parts(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    if isinstance(holder, FunctionType):
        defaults = {"__defaults__": holder.__defaults__, "__kwdefaults__": holder.__kwdefaults__}
        return {name: value for name, value in defaults.items() if value}
    slots = [name for base in type(holder).__mro__ for name in vars(base).get("__slots__", ())]
    parts = {name: getattr(holder, name) for name in slots if hasattr(holder, name)}
    parts |= getattr(holder, "__dict__", {})
    return {name: part for name, part in parts.items() if name[:2] != "__" or name == "__init__"}


def _has_parts(value: Any) -> bool:
    is_whole = isinstance(value, (*_COMPARED_WHOLE, FunctionType, BuiltinFunctionType))
    return not is_whole and _is_plain(value)


def _have_same_shape(old: Any, new: Any) -> bool:
    is_alike = type(old) is type(new) and _has_parts(new)
    return is_alike and (not isinstance(new, list | tuple) or len(old) == len(new))


def _holds_withheld(value: Any) -> bool:
    parts = _parts(value).values() if _has_parts(value) else ()
    return isinstance(value, _Withheld) or any(map(_holds_withheld, parts))


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, FunctionType):  # A fork has the script's own, and needs no copy.
        return old is new or (old.__module__ in SCRIPT and old.__code__ == new.__code__)
    if isinstance(old, np.ndarray):
        return (old.shape, old.dtype, old.tobytes()) == (new.shape, new.dtype, new.tobytes())
    return not _has_parts(old) and (old == new or pickle.dumps(old) == pickle.dumps(new))


def _put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict | list):
        setter, deleter = type(holder).__setitem__, type(holder).__delitem__
    else:  # Past any `__setattr__`, as a config may be frozen.
        base: Any = type if isinstance(holder, type) else object
        setter, deleter = base.__setattr__, base.__delattr__
    if value is _MISSING:
        deleter(holder, key)
    else:
        setter(holder, key, value)


def _overwrite(old: Any, new: Any) -> bool:
    """Give `old` the contents of `new`, and say whether that could be done."""
    if type(old) is not type(new):
        return False
    if isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, list):
        old[:] = new
    elif isinstance(old, np.ndarray):
        if not old.flags.writeable or (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        old[...] = new
    elif _has_parts(old) and not isinstance(old, tuple):
        for key, part in (dict.fromkeys(_parts(old), _MISSING) | _parts(new)).items():
            _put(old, key, part)
    else:
        return False
    return True
