"""Telling apart what has no name, such as partials, closures and arrays, in any process."""

import copyreg
import dis
import hashlib
import os
import random
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vecenv._core import names

_DEEPEST = 40
_ATOMS = (type(None), bool, int, float, complex, str)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CACHES = ("_abc_impl", "_np_random")
_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_WRITES = ("STORE_GLOBAL", "STORE_DEREF")
_COLLECTING = ("append", "extend", "add", "put", "write")


def fingerprint(value: Any, *, weights: bool = True, generators: bool = False) -> str:
    """A hash of the value's contents. What has an importable name counts by that name alone.

    A pickle would not do, as it holds line numbers, addresses and the order of sets.

    Args:
        value: Anything. A part that cannot be pickled counts by its type.
        weights: Whether the weights of torch modules count.
        generators: Whether the states of random generators count.
    """
    return _Hasher(weights, generators).digest(value, 0)


class _Hasher:
    def __init__(self, weights: bool, generators: bool) -> None:
        self._weights, self._generators = weights, generators
        self._seen: dict[int, tuple[Any, str]] = {}
        """It holds each object, so that no other gets its id."""

    def digest(self, value: Any, depth: int) -> str:
        if type(value) in _ATOMS:
            return repr(value)
        if type(value) is bytes:
            return hashlib.sha256(value).hexdigest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "cycle"
            try:
                parts = [self.digest(part, depth + 1) for part in self._parts(value, depth)]
            except Exception:  # An object's own `__reduce__` may raise anything.
                parts = []
            if isinstance(value, set | frozenset) or type(value) is dict:
                parts.sort()
            text = repr([type(value).__name__, *parts])
            self._seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()[:16]
        return self._seen[id(value)][1]

    def _parts(self, value: Any, depth: int) -> list[Any]:
        is_chance = isinstance(value, _GENERATORS) and not self._generators
        if depth > _DEEPEST or is_chance or value is os.environ:
            return []
        if type(value) in (list, tuple) or isinstance(value, set | frozenset):
            return [*value]
        if type(value) is dict:
            return [item for item in value.items() if item[0] not in _CACHES]
        if isinstance(value, np.ndarray):
            data = value.tolist() if value.dtype.hasobject else value.tobytes()
            return [str(value.dtype), value.shape, data]
        if isinstance(value, Tensor):
            data = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8)
            return [str(value.dtype), tuple(value.shape), data.numpy()]
        if isinstance(value, nn.Module):
            return [type(value), repr(value), dict(value.state_dict()) if self._weights else None]
        return _parts_of_code(value) or _parts_in_a_pickle(value)


def _parts_of_code(value: Any) -> list[Any]:
    if isinstance(value, ModuleType):
        return [value.__name__]
    if name := names.importable_name(value):
        return [name]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        variables = value.__globals__ | {name: cell.cell_contents for name, cell in cells}
        read = _values_read(value.__code__, variables)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *read]
    if isinstance(value, type):  # Python adds data such as `__slotnames__` to a class in use.
        members = {n: x for n, x in vars(value).items() if callable(x) or not n.startswith("__")}
        return [value.__name__, value.__bases__, members]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return [value.fget] if isinstance(value, property) else []


def _parts_in_a_pickle(value: Any) -> list[Any]:
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    parts = [reduced] if isinstance(reduced, str) else reduced
    parts = [[*part] if isinstance(part, Iterator) else part for part in parts]
    return [*parts, getattr(value, "__func__", None)]  # A pickle has only a method's name.


def _values_read(code: CodeType, variables: dict[str, Any]) -> Iterator[Any]:
    """What the code takes from outside. Its own counters and logs are left out."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    written = {each.argval for each in instructions if each.opname in _WRITES}
    for at, each in enumerate(instructions):
        if each.opname in _READS and each.argval in variables and each.argval not in written:
            yield _part_read(variables[each.argval], instructions[at + 1 :])
        elif isinstance(each.argval, CodeType):
            yield from _values_read(each.argval, variables)


def _part_read(value: Any, following: list[dis.Instruction]) -> Any:
    """The part of `value` that the following instructions read.

    Of `args.env` only that entry counts, so `args.steps` may change.
    """
    if following[0].opname == "STORE_ATTR" or "STORE_SUBSCR" in [x.opname for x in following[1:2]]:
        return None
    for instruction in following:
        key, entries = instruction.argval, dict[str, Any]()
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and not isinstance(value, ModuleType):
            entries = getattr(value, "__dict__", {})
            if key in _COLLECTING and key not in entries:
                return None
            if key == "get" and isinstance(value, Mapping):
                continue
        elif instruction.opname == "LOAD_CONST" and isinstance(value, dict):
            entries = value
        elif instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]":
            continue
        if not isinstance(key, str) or key not in entries:
            break
        value = entries[key]
    return value
