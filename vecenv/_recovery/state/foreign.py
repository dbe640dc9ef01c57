"""Objects that are no plain data. They cannot be stored, so they are watched for changes."""

import collections
import functools
import gc
import io
import mmap
import pickle
import types
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from vecenv._core.errors import reraise_interrupt
from vecenv._recovery.state import plain
from vecenv._recovery.state.plain import SCALARS, class_name, package_of

LabelOf = Callable[[Any], str | None]
"""Names an object whose changes are taken care of elsewhere."""
UNREADABLE = -1
"""The fingerprint of what cannot be looked into, and so may have changed."""
_LARGE = 1 << 32

_SIMULATORS = frozenset({"Box2D", "dm_control", "mujoco", "pygame", "vizdoom"})
"""The tests show that a reset and the same actions bring their objects back."""
_HANDLES = frozenset(
    {"_thread.lock", "_thread.RLock", "threading.Thread", "concurrent.futures._base.Executor"}
    | {"_socket.socket", "subprocess.Popen", "multiprocessing.process.BaseProcess"}
    | {"multiprocessing.connection.Connection", "weakref.finalize"}
    | {"builtins.type", "builtins.module", "builtins.code", "builtins.frame"}
    | {"logging.Logger", "_csv.writer", "multiprocessing.synchronize.Lock", "select.epoll"}
)
"""They hold nothing of an env's: at most, they lead to something outside the process."""
_CANVASES = frozenset({"pygame.surface.Surface", "pygame.time.Clock", "pygame.font.Font"})
_SIGNALS = frozenset(f"threading.{x}" for x in ("Barrier", "Condition", "Event", "Semaphore"))
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)
_LARGE_BYTES = 4 << 20
_BYTES_PER_OBJECT = 100
_EARLY_LOOKS = 10
_WORK_PER_LOOK = 300


def is_simulator(value: Any) -> bool:
    kind: Any = type(value)
    return _is_of_a_simulator(kind)


@functools.lru_cache(maxsize=1024)
def _is_of_a_simulator(kind: Any) -> bool:
    is_env = any(class_name(base) == "gymnasium.core.Env" for base in kind.__mro__)
    return not is_env and any(package_of(base) in _SIMULATORS for base in kind.__mro__)


def holds_only_simulators(value: Any) -> bool:
    members = value.values() if type(value) is dict else [value]
    members = value if type(value) in (list, tuple) else members
    return all(member is None or is_simulator(member) for member in members)


def may_hold_an_episode(value: Any) -> bool:
    """False for code, and for the constants that come with it."""
    constant = (*_CODE, type, types.ModuleType, tuple, np.dtype, np.ufunc)
    return not issubclass(type(value), constant) and package_of(type(value)) != "logging"


def is_inert(value: Any) -> bool:
    """Whether it is only drawn on, or leads out of the env, so that play does not depend on it."""
    if type(value) in (dict, list, tuple):
        return all(map(is_inert, value.values() if type(value) is dict else value))
    names = set(map(class_name, type(value).__mro__))
    return value is None or not names.isdisjoint(_HANDLES | _CANVASES | _SIGNALS)


def is_large(fingerprint: int) -> bool:
    """Whether it is of an attribute that restore points look at only now and then."""
    return fingerprint >= _LARGE


@dataclass
class _Sighting:
    fingerprint: int = 0
    looks: int = 0
    due_at: float = 0.0


class Watcher:
    """A large attribute that outlasts the first episodes unchanged is likely a dataset. Unless a
    look is `thorough`, it gets a share of the worker's time that does not show.
    """

    def __init__(self, is_own: Callable[[type], bool]) -> None:
        self._is_own = is_own
        self._sightings = collections.defaultdict[str, _Sighting](_Sighting)

    def fingerprint(self, key: str, values: list[Any], stored: LabelOf, thorough: bool) -> int:
        began, last = perf_counter(), self._sightings[key]
        if thorough or began >= last.due_at:
            last.fingerprint = _Fingerprinter(stored, self._is_own).of(values)
            last.looks += 1
            waits = is_large(last.fingerprint) and last.looks > _EARLY_LOOKS
            last.due_at = began + waits * (perf_counter() - began) * _WORK_PER_LOOK
        return last.fingerprint


class _Fingerprinter(pickle.Pickler):
    """A checksum of a pickle that is never kept, with stand-ins for what pickle refuses."""

    def __init__(self, stored: LabelOf, is_own: Callable[[type], bool]) -> None:
        self._checksum = checksum = Checksum()
        super().__init__(checksum, 5, buffer_callback=lambda buffer: checksum.write(buffer.raw()))
        self.fast = True  # Its memo would tell equal strings from the very same one.
        self._stored, self._is_own = stored, is_own
        self._seen: dict[int, tuple[int, Any]] = {}

    def of(self, values: list[Any]) -> int:
        try:
            self.dump(values)
        except Exception as error:
            reraise_interrupt(error)
            return UNREADABLE
        return self._checksum.value | _LARGE * (self._checksum.size > _LARGE_BYTES)

    def persistent_id(self, value: Any) -> Any:
        kind: Any = type(value)
        self._checksum.size += _BYTES_PER_OBJECT
        if kind in SCALARS or kind is tuple:
            return None
        if label := self._stored(value):
            return label
        if issubclass(kind, np.dtype | np.number | np.bool_):  # NumPy's own pickles are slow.
            return str(value) if isinstance(value, np.generic) else value.str
        if kind is np.ndarray and value.flags.carray and not value.dtype.hasobject:
            self._checksum.write(value.reshape(-1).view(np.uint8))
            return str(value.shape)
        if seen := self._seen.get(id(value)):
            return seen[0]
        self._seen[id(value)] = len(self._seen), value
        stand_in = _stand_in(value, kind)
        if stand_in is None and self._is_own(kind) and plain.has_only_attributes(kind):
            return class_name(kind), plain.attributes_of(value)  # Its `__getstate__` may hide some.
        return stand_in


class Checksum:
    value = size = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)
        self.size += len(data)


def _stand_in(value: Any, kind: Any) -> Any:
    """What is pickled in place of `value`, or None if it is pickled itself."""
    if _is_known(kind):
        return value.__qualname__ if issubclass(kind, type) else class_name(kind)
    if issubclass(kind, weakref.ref):
        return "weak", value()
    if kind in weakref.ProxyTypes:  # It gives its target away only through a bound method.
        return "weak", value.__sizeof__.__self__
    if isinstance(value, types.FunctionType):
        return value.__qualname__, value.__closure__, value.__defaults__, vars(value)
    if isinstance(value, types.CellType):
        return "cell", gc.get_referents(value)
    if isinstance(value, types.GeneratorType):  # Its loops' iterators are no variables.
        return value.gi_frame and value.gi_frame.f_lasti, gc.get_referents(value)
    if isinstance(value, np.ndarray) and not value.flags.writeable and value.nbytes > 1 << 20:
        return value.shape
    if isinstance(value, mmap.mmap) and not value.closed:
        with memoryview(value) as memory:
            return value.tell(), memory.readonly or zlib.crc32(memory)
    if isinstance(value, memoryview):
        return value.tobytes()
    if isinstance(value, io.IOBase) and not hasattr(value, "getvalue"):
        is_read = not value.closed and value.readable() and value.seekable()
        return "file", is_read and value.tell()
    if package_of(kind) == "torch" and hasattr(value, "detach"):  # Its pickle has an address.
        return ("tensor", value.detach().cpu().numpy())
    if isinstance(value, np.ufunc | types.BuiltinFunctionType):
        return value.__name__, getattr(value, "__self__", None)
    return None


@functools.lru_cache(maxsize=1024)
def _is_known(kind: Any) -> bool:
    if kind.__name__ == "MjModel":  # No reset puts back a mass that a curriculum has changed.
        return False
    return _is_of_a_simulator(kind) or any(class_name(base) in _HANDLES for base in kind.__mro__)
