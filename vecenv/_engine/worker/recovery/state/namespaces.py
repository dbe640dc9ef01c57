"""The modules and classes in which the envs' own code can keep variables."""

import dis
import enum
import functools
import gc
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from vecenv._base.errors import ignoring
from vecenv._base.installed import is_installed
from vecenv._engine.worker.recovery.state import plain
from vecenv._engine.worker.recovery.state.layers import Layers, by_unique_name, layer_of

_FRAMEWORKS = sys.stdlib_module_names | {
    *("ale_py", "gymnasium", "numpy", "pettingzoo", "stable_baselines3", "torch", "vecenv")
}
_USES_A_GLOBAL = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_MOST_DEPTH, _MOST_MEMBERS = 3, 200
"""How far data is searched for the functions and classes that it holds."""


class Namespaces:
    """Their keys are "module.variable" and "Class.attribute".

    A module counts if it is of an env's own package, or is not installed. Of its variables, those
    count that the envs' code names. That leaves out most of a script's.
    """

    with_state_dict = ()

    def __init__(self, envs: list[Layers]) -> None:
        self.packages = set().union(*(layers.packages for layers in envs))
        self.hidden: set[str] = set()
        """The variables that are not among its `attributes`."""
        self._found: dict[int, tuple[str, Any]] = {}
        self._named: dict[int, set[str]] = {}
        self._visited: dict[int, Any] = {}
        layers = {
            f"{name} of env {row}": layer
            for row, own in enumerate(envs)
            for name, layer in own.by_name.items()
        }
        waiting = [(layer, _MOST_DEPTH) for layer in reversed(layers.values())]
        while waiting:
            value, depth = waiting.pop()
            if type(value) not in plain.SCALARS and id(value) not in self._visited:
                self._visited[id(value)] = value
                with ignoring(Exception):  # An odd object must not end a run that never needs it.
                    waiting += reversed([*self._reached_from(value, depth)])
        self._visited.clear()
        self._holders = by_unique_name(self._found.values())
        self.names = tuple(self._holders)
        self.by_name = self._holders | layers

    def attributes(self) -> dict[str, Any]:
        return {key: value for key, value in self.variables().items() if key not in self.hidden}

    def variables(self) -> dict[str, Any]:
        return {
            f"{holder_name}.{name}": value
            for holder_name, holder in self._holders.items()
            for name, value in self._variables_of(holder)
            if not (name.startswith(("__", "_abc_", "_is_protocol")) or _is_declaration(value))
        }

    def has(self, key: str) -> bool:
        return layer_of(key) in self._holders and key not in self.hidden

    def set(self, key: str, value: Any) -> None:
        holder, name = self._holders[layer_of(key)], key.partition(".")[2]
        if isinstance(holder, dict):
            holder[name] = value
        else:
            setattr(holder, name, value)

    def delete(self, key: str) -> None:
        holder, name = self._holders[layer_of(key)], key.partition(".")[2]
        if isinstance(holder, dict):
            del holder[name]
        else:
            delattr(holder, name)

    def _variables_of(self, holder: Any) -> list[tuple[str, Any]]:
        if isinstance(holder, dict):
            return [
                (name, holder[name]) for name in sorted(self._named[id(holder)] & holder.keys())
            ]
        return [*vars(holder).items()]

    def _reached_from(self, value: Any, depth: int) -> Iterator[tuple[Any, int]]:
        """Code is followed to its end, and data only for `depth` levels."""
        kind: Any = type(value)
        if kind is types.FunctionType:
            yield from ((each, _MOST_DEPTH) for each in self._used_by(value))
        elif issubclass(kind, type):
            if self._is_own_class(value):
                self._found[id(value)] = value.__name__, value
                members = *value.__bases__, *vars(value).values()
                yield from ((each, _MOST_DEPTH) for each in members)
        elif depth and not issubclass(kind, types.ModuleType):
            yield kind, 0
            first = itertools.islice(_members_of(value), _MOST_MEMBERS)
            yield from ((each, depth - 1) for each in first)

    def _used_by(self, function: types.FunctionType) -> Iterator[Any]:
        yield from gc.get_referents(*function.__closure__ or ())
        if not self._is_own_module(function.__globals__):
            return
        global_names, all_names = _names_in(function.__code__)
        waiting, seen = [(function.__globals__, global_names)], set()
        waiting += [(vars(sys.modules[x]), all_names) for x in all_names if sys.modules.get(x)]
        for variables, names in waiting:
            if (id(variables), names) in seen or not self._is_own_module(variables):
                continue
            seen.add((id(variables), names))
            name = str(variables.get("__name__")).rpartition(".")[2]
            self._found.setdefault(
                id(variables), (name.replace("__mp_main__", "__main__"), variables)
            )
            self._named.setdefault(id(variables), set()).update(names)
            for value in (variables[name] for name in names if name in variables):
                if issubclass(type(value), types.ModuleType):  # As in `config.LEVEL += 1`.
                    waiting.append((vars(value), all_names))
                else:
                    yield value

    def _is_own_class(self, kind: type) -> bool:
        name = str(kind.__module__)
        module = getattr(sys.modules.get(name), "__dict__", {"__name__": name})
        is_python = plain.is_python(kind) and not issubclass(kind, enum.Enum)
        return is_python and self._is_own_module(module)

    def _is_own_module(self, variables: dict[str, Any]) -> bool:
        package = str(variables.get("__name__")).partition(".")[0]
        return package not in _FRAMEWORKS and (
            package in self.packages or not is_installed(package, str(variables.get("__file__")))
        )


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the globals that it uses, and those with the names of attributes and imports."""
    global_names = {x.argval for x in dis.get_instructions(code) if x.opname in _USES_A_GLOBAL}
    all_names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_globals, inner_names = _names_in(inner)
            global_names.update(inner_globals)
            all_names.update(inner_names)
    return tuple(sorted(global_names)), tuple(sorted(all_names))


def _members_of(value: Any) -> Iterable[Any]:
    kind: Any = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, list | tuple):
        return (list if issubclass(kind, list) else tuple).__iter__(value)
    if kind in (types.MethodType, staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget, value.fset]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    return object.__getattribute__(value, "__dict__").values() if kind.__dictoffset__ else ()


def _is_declaration(value: Any) -> bool:
    """A function, a property, a class or a module. A closure can hold state."""
    kind = type(value)
    if kind is types.FunctionType:
        return not (value.__closure__ and _assigns_to_cells(value.__code__))
    return hasattr(kind, "__get__") or issubclass(kind, type | types.ModuleType)


@functools.lru_cache(maxsize=4096)
def _assigns_to_cells(code: types.CodeType) -> bool:
    stored = (x.argval for x in dis.get_instructions(code) if x.opname == "STORE_DEREF")
    return not set(code.co_freevars).isdisjoint(stored)
