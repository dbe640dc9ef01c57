"""Making sure that a call of a policy changes nothing, since a trace would not repeat that."""

import contextlib
import gc
import io
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from vecenv._core.pickling import global_names
from vecenv._core.trees import as_array

_FRAMEWORKS = sys.stdlib_module_names | {"numpy", "torch", "vecenv"}
_CLOCKS_AND_ENTROPY = frozenset(
    {"time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns"}
    | {"process_time", "now", "urandom"}
)
_MOST_DEPTH = 3


def check_is_pure(call: Callable[[], Any], module: torch.nn.Module) -> None:
    """`call` has run before, so its imports and caches are in place."""
    for draw in (lambda: torch.rand(()), np.random.random, random.random):
        draw()  # Or a call that seeds them would seem to change nothing.
    generators, attributes = _global_generators(), _hashed(module)
    first, second = _variables_in(call), _variables_in(call)
    if _global_generators() != generators:
        raise ValueError("it draws in Python, in NumPy or in a layer such as dropout")
    if _hashed(module) != attributes:
        raise ValueError("a call changes the module, as batch statistics or a counter would")
    for code, variables in first.items():
        for name, fingerprint in variables.items():
            if second.get(code, {}).get(name) != fingerprint:
                raise ValueError(f"a call changes {name!r}, which {code.co_qualname} uses")


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _global_generators() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _variables_in(call: Callable[[], Any]) -> dict[CodeType, dict[str, Any]]:
    """For each function that the call runs, its outer variables as it first finds them."""
    found: dict[CodeType, dict[str, Any]] = {}
    clocks: list[str] = []

    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _CLOCKS_AND_ENTROPY:
            clocks.append(function.__name__)
        elif event == "call" and frame.f_code not in found:
            is_own = _is_own(frame.f_globals.get("__name__"))
            found[frame.f_code] = _outer_variables(frame) if is_own else {}

    profiler: Any = sys.getprofile()
    collects = gc.isenabled()
    gc.disable()  # Finalizers and the collector's callbacks are no part of the call.
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
        if hasattr(profiler, "enable"):  # Before Python 3.12, cProfile is no function.
            profiler.enable()
        if collects:
            gc.enable()
    if clocks:
        raise ValueError(f"it calls {clocks[0]}(), which gives something else each time")
    return found


def _outer_variables(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    # A function may import a module by itself.
    variables: dict[str, Any] = {name: sys.modules.get(name) for name in code.co_names}
    variables |= {name: frame.f_globals.get(name) for name in global_names(code)}
    variables |= {name: frame.f_locals.get(name) for name in code.co_freevars}
    for name in code.co_varnames[: min(code.co_argcount, 1)]:  # `self` or `cls`.
        first = frame.f_locals.get(name)
        kind = first if isinstance(first, type) else type(first)
        variables[kind.__name__] = kind
    return {name: _fingerprint(value, code.co_names) for name, value in variables.items()}


def _fingerprint(value: Any, names: tuple[str, ...], depth: int = _MOST_DEPTH) -> Any:
    """Data counts as a whole. Of the rest, the attributes count that are among `names`."""
    holders: Any = [value]
    if isinstance(value, ModuleType):
        holders = [value] * _is_own(value.__name__)
    elif isinstance(value, type):
        holders = [base for base in value.__mro__ if _is_own(base.__module__)]
    elif not isinstance(value, FunctionType):
        with contextlib.suppress(Exception):  # Pickling may raise anything.
            return _hashed(value, names, depth)
        if isinstance(value, Iterator):  # There is no telling whether it has moved.
            return object()
        if isinstance(value, dict | list | tuple) and depth:
            items = value.values() if isinstance(value, dict) else value
            return [_fingerprint(item, names, depth - 1) for item in items]
    return [
        _fingerprint(attribute, names, depth - 1)
        for holder in holders
        for name, attribute in [*getattr(holder, "__dict__", {}).items()]
        if depth and name in names
    ]


def _hashed(value: Any, names: tuple[str, ...] = (), depth: int = 0) -> int:
    _DataPickler(file := io.BytesIO(), names, depth).dump(value)
    return hash(file.getvalue())


class _DataPickler(cloudpickle.Pickler):
    """Leaves out code and addresses, whose pickles may differ from one moment to the next."""

    def __init__(self, file: io.BytesIO, names: tuple[str, ...], depth: int) -> None:
        super().__init__(file)
        self._names, self._depth = names, depth

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return hash(
                as_array(value.float() if value.dtype == torch.bfloat16 else value).tobytes()
            )
        if isinstance(value, FunctionType | ModuleType | type):
            return value.__name__, _fingerprint(value, self._names, self._depth)
        return None


def _is_own(module: Any) -> bool:
    return str(module).partition(".")[0] not in _FRAMEWORKS
