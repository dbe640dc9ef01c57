"""Pickling the user's classes, functions and exceptions, so that they arrive whole."""

import contextlib
import dis
import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import secrets
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from vecenv._core.errors import VecEnvError, ignoring

# Pickling what the user's script defines, so that it arrives whole and harms nothing there.
#
# cloudpickle sends such classes by value. Left alone, it writes their attributes over the
# receiver's own class each time, hides their file names, counts on modules that no new process can
# import, and leaves out the globals of a class that a function defines.

_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_empty: weakref.WeakSet[type] = weakref.WeakSet()
"""Classes that have just been unpickled, and still lack their attributes."""
_importable = {"__main__"}
_KNOWN_EVERYWHERE = ("vecenv._core.records", "numpy", "numpy.dtypes")
"""Asking cloudpickle about these would take longer than pickling them."""
_GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
Note = Callable[[Any], None]


def dumps(value: Any) -> bytes:
    """Pickle at C speed, unless that takes `dumps_with_code`. For what a worker sends."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        return dumps_with_code(value)


def dumps_with_code(value: Any, renew_classes: bool = False) -> bytes:
    """A class that the receiver already has stays as it is there, unless `renew_classes`."""
    return _dump(_Pickler, value, renew_classes)


def dumps_for_cpu(value: Any, note: Note | None = None) -> bytes:
    """`dumps_with_code`, for a receiver that has no GPU. It never imports torch.

    `note` is called with each object in `value`, except numbers, text and built-in containers.
    """
    return _dump(_CpuPickler if "torch" in sys.modules else _Pickler, value, False, note)


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The globals that `code` reads, with the functions and classes that it defines."""
    names = []
    for part in _nested(code):
        bound = set()
        for instruction in dis.get_instructions(part):
            if instruction.opname == "STORE_NAME":
                bound.add(instruction.argval)
            elif instruction.opname in _GLOBAL_READS and instruction.argval not in bound:
                names.append(instruction.argval)
    return tuple(name for name in dict.fromkeys(names) if name != "__annotations__")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _add_inner_globals(function: FunctionType, slots: dict[str, Any]) -> None:
    """cloudpickle overlooks the globals of class bodies, and the submodules of all inner code."""
    parts = [*_nested(function.__code__)]
    if len(parts) == 1:
        return
    used, available = slots["__globals__"], function.__globals__
    used |= {name: available[name] for name in global_names(parts[0]) if name in available}
    attributes = {name for part in parts for name in part.co_names}
    packages = [value.__name__ for value in used.values() if type(value) is ModuleType]
    for package in packages:
        for name in sorted(attributes):
            if submodule := sys.modules.get(f"{package}.{name}"):
                packages.append(f"{package}.{name}")
                slots["_cloudpickle_submodules"].append(submodule)


def _dump(
    pickler: type["_Pickler"], value: Any, renew_classes: bool, note: Note | None = None
) -> bytes:
    file = io.BytesIO()
    with contextlib.ExitStack() as afterwards:
        pickler(file, renew_classes, afterwards, note).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, file: Any, renew_classes: bool, afterwards: contextlib.ExitStack, note: Note | None
    ) -> None:
        super().__init__(file)
        self._renew_classes, self._afterwards, self._note = renew_classes, afterwards, note

    def reducer_override(self, value: Any) -> Any:
        if self._note:
            self._note(value)
        if (value if type(value) is type else type(value)).__module__ in _KNOWN_EVERYWHERE:
            return NotImplemented
        if type(value) is CodeType:
            name = value.co_filename  # A notebook's cells are not on disk.
            lines = [] if os.path.exists(name) else linecache.getlines(name)
            return _load_code, (marshal.dumps(value), lines)
        if issubclass(type(value), ModuleType):
            # cloudpickle knows only plain modules, which `torch.backends.cudnn` is not.
            module = value.__name__
            if type(value) is not ModuleType and id(sys.modules.get(module)) == id(value):
                return importlib.import_module, (module,)
            self._copy_if_unimportable(module)
        if not issubclass(type(value), type | FunctionType):
            return super().reducer_override(value)
        self._copy_if_unimportable(value.__module__ or "__main__")
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if not isinstance(value, type):
            _add_inner_globals(value, slots=reduced[2][1])
            return reduced
        make, (*arguments, _, extra), state, _, _, set_state = reduced
        token = _tokens.get(value) or _remember(value, secrets.token_hex(16))
        home = value.__module__, value.__name__, id(value)
        # In place of cloudpickle's own token, which would lead it to the receiver's class.
        identity = token, home, make, (*arguments, None, extra)
        fill = functools.partial(_fill_class, set_state, self._renew_classes)
        return _find_class, identity, state, None, None, fill

    def _copy_if_unimportable(self, name: str) -> None:
        """Have a module pickled by value if a worker could not import it.

        That is so for a script in a spawned process, and for a module that was loaded by its path.
        """
        name = name.partition(".")[0]
        if name in _importable or name in cloudpickle.list_registry_pickle_by_value():
            return
        module = sys.modules.get(name)
        is_source = name == "__mp_main__" or str(getattr(module, "__file__", "")).endswith(".py")
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        if not is_source or any(finder.find_spec(name, None) for finder in finders):
            _importable.add(name)
        elif module and module.__name__ == name:
            cloudpickle.register_pickle_by_value(module)
            self._afterwards.callback(cloudpickle.unregister_pickle_by_value, module)


class _CpuPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        if type(value) is torch.device:
            return torch.device, ("cpu",)
        if type(value) is not torch.Tensor:  # A Parameter comes here again, as its data.
            return super().reducer_override(value)
        try:  # Several times as fast as torch's own way.
            array, state = value.numpy(force=True), {"requires_grad": value.requires_grad}
            return torch.from_numpy, (array,), state | vars(value), None, None, _set_attributes
        except TypeError:  # NumPy lacks its dtype or layout.
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        setattr(value, name, attribute)


def _remember(cls: type, token: str) -> str:
    _tokens[cls], _classes[token] = token, cls
    return token


def _find_class(
    token: str, home: tuple[str, str, int], make: Callable[..., type], arguments: Any
) -> type:
    if (cls := _classes.get(token)) is None:
        module, name, address = home
        cls = getattr(sys.modules.get(module), name, None)
        if not (isinstance(cls, type) and id(cls) == address):  # Then it is a fork's very class.
            _empty.add(cls := make(*arguments))
        _remember(cls, token)
    return cls


def _fill_class(set_state: Callable[[type, Any], Any], renew: bool, cls: type, state: Any) -> None:
    if renew or cls in _empty:
        set_state(cls, state)
        _empty.discard(cls)


def _load_code(marshalled: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


# Carrying an env's exception to the parent, as its own type and with its traceback.


class RemoteTraceback(Exception):
    """The cause of a re-raised exception: its traceback in the worker."""


class PackedError(NamedTuple):
    candidates: list[bytes]
    """Pickles that may rebuild the exception, the most faithful first."""
    summary: str
    notes: list[str]
    trace: str

    def unpack(self) -> BaseException:
        error: BaseException = VecEnvError(self.summary)
        for candidate in self.candidates:
            with ignoring(Exception):
                error = pickle.loads(candidate)
                break
        error.__notes__ = self.notes
        error.__cause__ = RemoteTraceback(f"\n{self.trace}") if self.trace else None
        return error


def pack_error(error: BaseException) -> PackedError:
    notes = list(getattr(error, "__notes__", ()))
    state = {name: value for name, value in vars(error).items() if _pickles(value)}
    arguments = tuple(value if _pickles(value) else repr(value) for value in error.args)
    candidates = []
    for form in (error, _WithoutInit(type(error), arguments, state)):
        with ignoring(Exception):
            pickled = dumps_with_code(form)
            # Pickle calls __init__ with `args`, which garbles a message that __init__ formats.
            if form is not error or str(pickle.loads(pickled)) == str(error):
                candidates.append(pickled)
    trace = "".join(traceback.format_exception(error)).rstrip()
    return PackedError(candidates, f"{type(error).__name__}: {error}", notes, trace)


def _pickles(value: Any) -> bool:
    try:
        dumps_with_code(value)
    except Exception:
        return False
    return True


class _WithoutInit:
    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self.parts


def _rebuild(kind: type[BaseException], arguments: Any, state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(state)
    return error
