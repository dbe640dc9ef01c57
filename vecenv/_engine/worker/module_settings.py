"""Carrying the settings that the script has changed in the user's own modules to the workers.

The parent cannot know what a module held just after its import. So it describes the plain values
of all the user's modules. A worker imports only what it needs, compares, and changes what differs.

    parent:  ModuleSettings.here ── describes ──> a `_Parts` for each module
    worker:  _ImportHook ── after an import ──> _Merger ── asks ──> `Program.has_changed`
"""

import argparse
import collections
import contextlib
import copy
import ctypes
import dataclasses
import datetime
import enum
import io
import logging
import mmap
import pathlib
import pickle
import random
import sys
import threading
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from vecenv._base.errors import ignoring
from vecenv._data.pickling import dumps_with_code
from vecenv._engine.worker.module_sources import SCRIPT, Keys, Program, is_users

logger = logging.getLogger("vecenv")

_MOST_BYTES = 100_000
"""A larger variable travels only if the user's code is seen to change it."""
_BYTES_EACH = 100
"""What an entry of a container counts as."""
_SCALARS = frozenset(
    [
        *(type(None), bool, int, float, complex, str, bytes, range, slice, pathlib.PosixPath),
        *(datetime.date, datetime.timedelta, *set(np.sctypeDict.values()) - {np.object_, np.void}),
    ]
)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace, object)
_PICKLED = (type, types.FunctionType, enum.Enum, np.ufunc, np.dtype, gymnasium.Space)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MISSING: Any = object()


class _Unknown(enum.Enum):
    """What stands for a value that does not travel."""

    NOT_PLAIN = enum.auto()


@dataclasses.dataclass
class _TooLarge:
    outline: Any


@dataclasses.dataclass(frozen=True)
class _Pickled:
    """A value that is compared and replaced whole. Unpickling it might import a package."""

    data: bytes


@dataclasses.dataclass(eq=False)
class _Parts:
    """A container, a config object, or a class or function where it is defined."""

    kind: "_Pickled | None"
    """None for a definition, which no worker can build."""
    address: int
    """In the parent, so that what is one object there is one in the worker."""
    parts: dict[Any, Any] = dataclasses.field(default_factory=dict)
    is_plain: bool = True
    """All the way down."""
    is_config: bool = True
    """Otherwise it is a simulator or the like, whose plain attributes are only half its state."""


class ModuleSettings(NamedTuple):
    program: Program
    modules: dict[str, bytes]
    """The description of each one's variables."""

    @staticmethod
    def here() -> "ModuleSettings":
        program, modules = Program.here(), {}
        describer = _Describer(program)
        for name in program.files:
            with ignoring(Exception):
                modules[name] = pickle.dumps(describer.variables(name))
        return ModuleSettings(program, modules)

    def adopt(self) -> None:
        hook = _ImportHook(self)
        hook.merge([name for name in self.modules if name in sys.modules])
        sys.meta_path.insert(0, hook)


class _Describer:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._references: dict[int, tuple[Any, _Pickled | _Unknown]] = {}

    def variables(self, module: str) -> dict[str, Any]:
        self._module = module
        return self._members(sys.modules[module], ())

    def _members(self, holder: Any, keys: Keys) -> dict[str, Any]:
        """Of a module or a class. Each has its own limit on size."""
        return {name: self._member(value, (*keys, name)) for name, value in _parts(holder).items()}

    def _member(self, value: Any, keys: Keys) -> Any:
        kind = type(value)
        if issubclass(kind, type | types.FunctionType) and value.__module__ not in SCRIPT:
            is_at_home = value.__module__ == self._module and value.__qualname__ == ".".join(keys)
            if is_at_home and issubclass(kind, type) and not issubclass(value, enum.Enum):
                return _Parts(None, id(value), self._members(value, keys))
            if is_at_home and kind is types.FunctionType and _parts(value):
                return _Parts(None, id(value), self._members(value, keys))
            if value.__name__ == keys[-1]:
                return _Unknown.NOT_PLAIN
        if kind in _SCALARS and kind not in (str, bytes):
            return value
        self._bytes_left, self._described = _MOST_BYTES, dict[int, _Parts]()
        with ignoring(Exception):  # A value that no env uses must not stop the start.
            try:
                return self._describe(value, keys)
            except OverflowError:
                self._described.clear()
                return self._describe_large(value, keys)
        return _Unknown.NOT_PLAIN

    def _describe_large(self, value: Any, keys: Keys) -> Any:
        if not self._program.writes_to(self._module, keys):
            return _TooLarge(_outline(value))
        left, self._bytes_left = self._bytes_left, sys.maxsize
        described = self._describe(value, keys)
        self._bytes_left = left
        return described

    def _describe(self, value: Any, keys: Keys) -> Any:
        size = _size(value)
        if type(value) is np.ndarray and not _is_plain_array(value):
            return _Unknown.NOT_PLAIN
        if size > max(self._bytes_left, _MOST_BYTES):
            return self._describe_large(value, keys)
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise OverflowError
        kind = type(value)  # Not `isinstance`, which a proxy would answer by loading its object.
        if kind in _SCALARS or kind is np.ndarray:
            return value
        if kind in (set, frozenset):
            return value if all(map(_is_scalar, value)) else _Unknown.NOT_PLAIN
        if issubclass(kind, _PICKLED) or kind in _GENERATORS:
            return self._reference(value)
        if id(value) in self._described:
            return self._described[id(value)]
        is_config = issubclass(kind, dict | list | tuple) or kind in _NAMESPACES
        if not (is_config or (kind.__new__ is object.__new__ and is_users(kind))):
            return _Unknown.NOT_PLAIN
        if isinstance(reference := self._reference(kind), _Unknown):
            return reference
        described = self._described[id(value)] = _Parts(reference, id(value))
        for key, part in _parts(value).items():
            if not _is_scalar(key):
                if not isinstance(key, enum.Enum) or isinstance(self._reference(key), _Unknown):
                    return _Unknown.NOT_PLAIN
                key = self._reference(key)
            part = described.parts[key] = self._describe(part, (*keys, key))
            described.is_plain &= part is not _Unknown.NOT_PLAIN and getattr(part, "is_plain", True)
        described.is_config = is_config or described.is_plain or dataclasses.is_dataclass(kind)
        return described

    def _reference(self, value: Any) -> _Pickled | _Unknown:
        if id(value) not in self._references:
            self._references[id(value)] = value, _Unknown.NOT_PLAIN
            with ignoring(Exception):
                # What only the script defines has no name that a worker could look up.
                is_scripts = getattr(value, "__module__", None) in SCRIPT
                data = dumps_with_code(value) if is_scripts else pickle.dumps(value)
                self._references[id(value)] = value, _Pickled(data)
        return self._references[id(value)][1]


def _is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is tuple and all(map(_is_scalar, value)))


def _is_plain_array(array: np.ndarray) -> bool:
    """One in shared memory is not, as a copy would no longer be shared."""
    memory: Any = array
    while isinstance(memory, np.ndarray | memoryview):
        memory = memory.base if isinstance(memory, np.ndarray) else memory.obj
    return not (array.dtype.hasobject or isinstance(memory, mmap.mmap | ctypes.Array))


def _size(value: Any) -> int:
    """Roughly, in bytes, and without what its entries hold."""
    kind = type(value)
    if kind in (str, bytes):
        return len(value)
    if kind is np.ndarray:
        return int(value.nbytes)
    if issubclass(kind, gymnasium.Space):
        return sum(map(_size, vars(value).values()))
    return _BYTES_EACH * (
        len(value) if issubclass(kind, dict | list | tuple | set | frozenset) else 0
    )


def _outline(value: Any) -> Any:
    """As much of a large value as costs nothing to compare."""
    sample = value.flat[:: value.size // 256 + 1].tobytes() if type(value) is np.ndarray else None
    return type(value).__name__, _size(value), sample


def _parts(holder: Any) -> dict[Any, Any]:
    kind = type(holder)
    if issubclass(kind, dict):
        # A subclass's own `items` may do anything.
        return dict(holder.items() if kind is collections.OrderedDict else dict.items(holder))
    if issubclass(kind, list | tuple):
        return dict(enumerate(holder))
    if kind is types.FunctionType:
        defaults = {"__defaults__": holder.__defaults__, "__kwdefaults__": holder.__kwdefaults__}
        return {name: value for name, value in defaults.items() if value}
    parts = dict(getattr(holder, "__dict__", {}))
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType and hasattr(holder, name):
                parts[name] = getattr(holder, name)
    return {name: part for name, part in parts.items() if name[:2] != "__" or name == "__init__"}


class _ImportHook:
    """Merges the parent's values into each of the user's modules when it has been imported.

    That waits until the outermost such import has ended, since a script imports first and changes
    settings afterwards. A module that the parent has never imported sees the changes at once.
    """

    def __init__(self, settings: ModuleSettings) -> None:
        self._settings = settings
        self._merger, self._lock = _Merger(settings.program), threading.RLock()
        self._merged: list[str] = []
        self._imported: dict[int, list[str]] = {}
        """By thread, the modules that wait for its outermost import."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._settings.modules or name in self._merged:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    @contextlib.contextmanager
    def importing(self, name: str) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._imported:
            yield
            self._imported[thread].append(name)
            return
        imported, before = self._imported.setdefault(thread, []), self._fingerprints()
        try:
            yield
            imported.append(name)
        finally:
            del self._imported[thread]
            # The parent's values already hold whatever this import did to earlier modules.
            touched = collections.defaultdict(set)
            for (module, variable), _ in self._fingerprints().items() - before.items():
                touched[module].add(variable)
            for module, variables in touched.items():
                self._merge(module, variables)
            self.merge(imported)

    def merge(self, modules: list[str]) -> None:
        for module in modules:
            self._merge(module, None)
        self._merged += modules

    def _merge(self, module: str, only: set[str] | None) -> None:
        if module in sys.modules:
            with self._lock:
                self._merger.merge_module(
                    module, pickle.loads(self._settings.modules[module]), only
                )

    def _fingerprints(self) -> dict[tuple[str, str], bytes]:
        describer, found = _Describer(self._settings.program), {}
        for module in list(self._merged):
            with ignoring(Exception):
                for name, value in describer.variables(module).items():
                    if value is not _Unknown.NOT_PLAIN:
                        found[module, name] = pickle.dumps(value)
        return found


class _Loader:
    def __init__(self, loader: Any, hook: _ImportHook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._hook.importing(module.__spec__.name):
            self._loader.exec_module(module)


class _CannotBuild(Exception):
    """Its text says why a worker cannot have the parent's value."""


class _Merger:
    """Changes a worker's values to the parent's: in place, and only where they differ."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._objects: dict[int, Any] = {}
        """The worker's object for each address in the parent."""
        self._taken: set[int] = set()
        """The ids of those objects."""

    def merge_module(self, module: str, variables: dict[str, Any], only: set[str] | None) -> None:
        self._module, self._visited = module, set[int]()
        self._in_config, self._is_first = True, only is None
        holder = sys.modules[module]
        mine = _parts(holder)
        for name in {**variables, **mine}:
            if only is None or name in only:
                self._merge_part(holder, (name,), mine, variables)

    def _merge_part(self, holder: Any, keys: Keys, mine: Any, theirs: Any) -> None:
        key = keys[-1]
        old, new = mine.get(key, _MISSING), theirs.get(key, _MISSING)
        # In such an attribute, a base class notes what it has set up in its process.
        is_note = old is _MISSING and isinstance(holder, type) and key.startswith("_")
        if is_note and (new is _Unknown.NOT_PLAIN or not self._is_assigned(keys)):
            return
        try:
            if new is not _MISSING:
                if (value := self._merged(old, new, keys)) is not old:
                    _put(holder, key, value)
            elif self._may_delete(holder, old) and self._is_changed(keys):
                _put(holder, key, _MISSING)
        except Exception as error:
            is_large = isinstance(new, _TooLarge)
            if (self._is_changed if is_large else self._is_assigned)(keys):
                logger.warning(
                    "Your process has changed %s, but the workers cannot take that over: %s. "
                    'Set it in the factory, or pass context="fork".',
                    ".".join(map(str, (self._module, *keys))),
                    error,
                )

    def _may_delete(self, holder: Any, value: Any) -> bool:
        """After the first merge, what only the worker has may be the work of its envs."""
        is_data = type(value) in _SCALARS or type(value) in (dict, list, tuple, set, np.ndarray)
        return self._is_first and (is_data or not isinstance(holder, type | types.ModuleType))

    def _is_changed(self, keys: Keys) -> bool:
        if not self._in_config:
            return self._is_assigned(keys)
        return self._program.has_changed(self._module, keys)

    def _is_assigned(self, keys: Keys) -> bool:
        return self._program.assigns(self._module, keys)

    def _merged(self, old: Any, new: Any, keys: Keys) -> Any:
        """What to put in the place of `old`, which is `old` itself wherever that can be."""
        if new is _Unknown.NOT_PLAIN:
            if type(old) in _SCALARS:
                raise _CannotBuild("it is no plain data")
            return old
        if isinstance(new, _TooLarge):
            if new.outline != _outline(old):
                raise _CannotBuild("it is large, and no assignment to it is in sight")
            return old
        if isinstance(new, _Parts):
            return self._merged_parts(old, new, keys)
        value = _load(new.data) if isinstance(new, _Pickled) else new
        if _is_same(old, value) or not self._is_changed(keys):
            return old
        if type(old) is type(value) is set:
            old.clear()
            old.update(value)
            return old
        if type(old) is type(value) is np.ndarray and self._can_overwrite(old, value, keys):
            old[...] = value
            return old
        return value

    def _can_overwrite(self, old: np.ndarray, value: np.ndarray, keys: Keys) -> bool:
        """An array that the script has replaced may still be in use under another name."""
        fits = (old.shape, old.dtype) == (value.shape, value.dtype) and old.flags.writeable
        return fits and not self._is_assigned(keys)

    def _merged_parts(self, old: Any, new: _Parts, keys: Keys) -> Any:
        if new.kind is None:
            if isinstance(old, type | types.FunctionType) and old.__module__ == self._module:
                self._merge_into(old, new, keys)
            return old
        target = self._objects.get(new.address, _MISSING)
        if target is _MISSING or target is not old:
            is_alike = type(old) is _load(new.kind.data)
            if target is _MISSING and is_alike and id(old) not in self._taken:
                target = old
            elif not self._is_changed(keys):
                return old
            elif target is _MISSING:  # The script has put another object here.
                target = copy.copy(old) if is_alike else self._built(new)
        if isinstance(target, tuple):
            return self._merged_tuple(target, new, keys)
        self._pair(target, new)
        if new.address not in self._visited:
            self._visited.add(new.address)
            self._merge_into(target, new, keys)
        return target

    def _merged_tuple(self, old: tuple[Any, ...], new: _Parts, keys: Keys) -> Any:
        if len(old) != len(new.parts):
            return self._built(new) if self._is_changed(keys) else old
        items = [self._merged(old[at], part, (*keys, at)) for at, part in new.parts.items()]
        is_same = all(item is earlier for item, earlier in zip(items, old, strict=True))
        return old if is_same else tuple.__new__(type(old), items)

    def _merge_into(self, target: Any, new: _Parts, keys: Keys) -> None:
        if isinstance(target, list) and len(target) != len(new.parts):
            if self._is_changed(keys):
                target[:] = [
                    self._merged(target[at], part, (*keys, at))
                    if at < len(target)
                    else self._built(part)
                    for at, part in new.parts.items()
                ]
            return
        mine, theirs = _parts(target), {_loaded_key(k): part for k, part in new.parts.items()}
        outer, self._in_config = self._in_config, self._in_config and new.is_config
        try:
            for key in {**theirs, **mine}:
                self._merge_part(target, (*keys, key), mine, theirs)
        finally:
            self._in_config = outer
        is_reordered = isinstance(target, dict) and list(target) != list(theirs)
        if is_reordered and target.keys() == theirs.keys() and self._is_changed(keys):
            for key in theirs:
                target[key] = target.pop(key)

    def _built(self, new: Any) -> Any:
        if isinstance(new, _Pickled):
            return _load(new.data)
        if isinstance(new, _Unknown | _TooLarge):
            raise _CannotBuild("it holds more than plain data")
        if not isinstance(new, _Parts):
            return new
        if new.address in self._objects:
            return self._objects[new.address]
        assert new.kind
        kind = _load(new.kind.data)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(self._built, new.parts.values()))
        if issubclass(kind, collections.defaultdict):
            raise _CannotBuild("it is a new defaultdict")
        parts = {_loaded_key(key): self._built(part) for key, part in new.parts.items()}
        value = kind() if issubclass(kind, dict) else kind.__new__(kind)
        if isinstance(value, list):
            value += parts.values()
        else:
            for key, part in parts.items():
                _put(value, key, part)
        self._pair(value, new)
        return value

    def _pair(self, value: Any, new: _Parts) -> None:
        self._objects[new.address] = value
        self._taken.add(id(value))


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


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, np.ndarray):
        return (old.shape, old.dtype, old.tobytes()) == (new.shape, new.dtype, new.tobytes())
    if isinstance(old, types.FunctionType):  # A fork has the script's own, and needs no copy.
        return old.__module__ in SCRIPT and old.__code__ == new.__code__
    if type(old).__eq__ is object.__eq__ and isinstance(old, (gymnasium.Space, *_GENERATORS)):
        return pickle.dumps(old) == pickle.dumps(new)
    return bool(old == new or (old != old and new != new))


def _loaded_key(key: Any) -> Any:
    return _load(key.data) if isinstance(key, _Pickled) else key


def _load(data: bytes) -> Any:
    return _NoImports(io.BytesIO(data)).load()


class _NoImports(pickle.Unpickler):
    """A setting must not bring a package such as torch into a worker."""

    def find_class(self, module: str, name: str) -> Any:
        _check_loaded(module)
        found = super().find_class(module, name)
        if name in ("subimport", "import_module"):  # So travel the modules that a function uses.
            return lambda name: found(_check_loaded(name))
        return found


def _check_loaded(module: str) -> str:
    if module not in sys.modules and module.partition(".")[0] not in sys.stdlib_module_names:
        raise _CannotBuild(f"it needs the module {module}, which they have not imported")
    return module
