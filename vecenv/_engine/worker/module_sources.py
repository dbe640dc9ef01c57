"""Reading the user's source, to tell a setting that the script changed from a process's own value.

A worker sees only that a value differs from the parent's. `PAY = 1` gives the same in every
process, so the script has changed it. `PID = os.getpid()` differs by itself.
"""

import ast
import builtins
import functools
import importlib.util
import itertools
import linecache
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vecenv._base.errors import ignoring

Keys = tuple[Any, ...]
"""The way to a value: a module's variable, and then attributes, keys and indices."""
Function = ast.FunctionDef | ast.AsyncFunctionDef

SCRIPT = ("__main__", "__mp_main__")
_LIBRARIES = re.compile(r"[/\\](site|dist)-packages[/\\]")
_REPEATABLE = re.compile(
    r"(?!numpy\.random|builtins\.(id|hash|input)$|pathlib\.Path\.(home|cwd))"
    r"(argparse|attrs?|builtins|collections|configparser|copy|csv|dataclasses|easydict|enum"
    r"|functools|gymnasium|itertools|json|math|numpy|operator|os\.path\.join|pathlib|pydantic|re"
    r"|string|tomllib|types|typing|yaml)(\.|$)"
)
"""What gives the same result in every process. Anything else may not."""
_CHANGING_METHODS = ("add", "append", "extend", "insert", "setdefault", "update")
_MACHINE = ast.Name("__file__")
"""It differs from machine to machine, and so may whether a `try` fails."""
_CONSTRUCTORS = ("__init__", "__post_init__")
_library_modules: set[str] = set()
"""Those that need no second look. torch alone has a thousand."""


def own_file(module: Any) -> str | None:
    """The source file of a module of the user's own, which is no installed library."""
    # Not `getattr`, which would load a lazy module.
    names = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
    file, name = names.get("__file__"), names.get("__name__")
    return file if isinstance(file, str) and isinstance(name, str) and _is_own(name, file) else None


def is_users(definition: Any) -> bool:
    """Whether a class or a function is the script's, or from a module of the user's own."""
    return definition.__module__ in SCRIPT or bool(own_file(sys.modules.get(definition.__module__)))


def _is_module(value: Any) -> bool:
    return issubclass(type(value), type(sys))


@functools.cache
def _is_own(name: str, file: str) -> bool:
    package = name.partition(".")[0]
    if package in ("vecenv", *SCRIPT) or _LIBRARIES.search(file):
        return False
    return file.endswith(".py") and not file.startswith(os.path.dirname(os.__file__) + os.sep)


class Program(NamedTuple):
    """All the code that may have changed a setting."""

    script: list[str]
    """As text, since it may be a notebook's cells, or missing on a worker's machine."""
    files: dict[str, str]
    """Of the user's own modules, by name."""

    @staticmethod
    def here() -> "Program":
        modules = [item for item in list(sys.modules.items()) if item[0] not in _library_modules]
        files = {name: file for name, module in modules if (file := own_file(module))}
        _library_modules.update(name for name, _ in modules if name not in files)
        script = [_text_of(getattr(sys.modules.get("__main__"), "__file__", None) or "")]
        if "-c" in sys.orig_argv[:-1]:
            script.append(sys.orig_argv[sys.orig_argv.index("-c") + 1])
        cached = list(linecache.cache.values())
        cells = [entry for entry in cached if len(entry) == 4 and entry[1] is None]
        return Program(script + ["".join(cell[2]) for cell in cells], files)

    def has_changed(self, module: str, keys: Keys) -> bool:
        """Whether a value that differs between two processes does so because of the script."""
        source = self._read(module)
        if keys[0] in source.registries:  # Entries that imports make must be left to them.
            return any(f'"{keys[-1]}"' in text.replace("'", '"') for text in self.script)
        varying = [way for way in source.varying(keys[0]) if way[: len(keys)] == keys[: len(way)]]
        if not (varying or source.is_guard(keys)) or self.assigns(module, keys):
            return True
        depth = max(map(len, varying), default=0)
        if source.is_guard(keys):
            return False
        # After `setattr(config, name, value)` or `LEVELS.append(1)`, any part may be the script's.
        holders = [module.rpartition(".")[2], *(key for key in keys if isinstance(key, str))]
        for holder in holders[-2:]:
            if any((holder, None) in uses.assigned for uses in self._uses_outside(module, holder)):
                return True
        if depth >= len(keys):
            return False
        # It is an entry of a table that was read from a file, say. Has the script had the table?
        table = _last_name(keys[:depth])
        return keys[0] in source.filled or any(
            table in uses.handled for uses in self._uses_outside(module, table)
        )

    def assigns(self, module: str, keys: Keys) -> bool:
        """Whether code outside `module` assigns this value or its holder: `config.PAY = 5`."""
        names = [module.rpartition(".")[2], *(key for key in keys if isinstance(key, str))]
        return any(
            not uses.assigned.isdisjoint([(holder, name), (None, name)])
            for holder, name in itertools.pairwise(names)
            for uses in self._uses_outside(module, name)
        )

    def writes_to(self, module: str, keys: Keys) -> bool:
        """As `assigns`, and also for `config.TABLE[3] = 5` and `config.load_table(path)`."""
        name = _last_name(keys)
        return (
            self.assigns(module, keys)
            or any(name in uses.changed for uses in self._uses_outside(module, name))
            or keys[0] in self._read(module).replaced
        )

    def _read(self, module: str) -> "_Source":
        return _source_of(self.files[module], sys.modules.get(module))

    def _uses_outside(self, module: str, wanted: str) -> Iterator["_Uses"]:
        texts = [_text_of(file) for name, file in self.files.items() if name != module]
        return (_uses_in(text) for text in [*self.script, *texts] if wanted in text)


def _last_name(keys: Keys) -> str:
    return next(key for key in reversed(keys) if isinstance(key, str))


class _Uses(NamedTuple):
    """What one file does to the values of others, by their names."""

    assigned: set[tuple[Any, Any]]
    """For `a.B = 1`, `a["B"] = 1` and `setattr(a, "B", 1)`: ("a", "B"), or None for a parameter."""
    changed: set[Any]
    """`NAME[0] = 1` and `NAME.update(...)`."""
    handled: set[Any]
    """Those, and `function(NAME)` and `alias = NAME`."""


@functools.cache
def _uses_in(text: str) -> _Uses:
    uses, nodes = _Uses(set(), set(), set()), list(ast.walk(_parse(text)))
    aliases: dict[Any, Any] = {node.arg: None for node in nodes if isinstance(node, ast.arg)}
    targets = []
    for node in nodes:
        passed: list[ast.expr] = [node.value] if isinstance(node, ast.Assign | ast.keyword) else []
        if isinstance(node, ast.alias) and node.asname:
            aliases[node.asname] = node.name.rpartition(".")[2]
        elif isinstance(node, ast.Call):
            passed = node.args
            if _keys_of(node.func)[-1] in ("setattr", "setitem") and len(passed) == 3:
                targets.append(_keys_of(ast.Subscript(passed[0], passed[1])))
        uses.handled.update(_keys_of(value)[-1] for value in passed)
        for target, value in _stores(node):
            if isinstance(target, ast.Name) and isinstance(value, ast.Attribute | ast.Subscript):
                aliases[target.id] = _keys_of(value)[-1]
            targets.append(_keys_of(target))
    for keys in targets:
        if len(keys) > 1 and keys[0] not in ("self", "cls"):
            for *holders, name in (keys, (aliases.get(keys[0], keys[0]), *keys[1:])):
                uses.assigned.add((holders[-1], name))
                uses.changed.update(holders)
    uses.handled.update(uses.changed)
    return uses


class _Binding(NamedTuple):
    """A statement that gives a name its value, or a part of it."""

    keys: Keys
    """The part."""
    inputs: Sequence[ast.AST]
    """The value, and the conditions under which the statement runs."""
    scope: "_Scope"


class _Scope:
    """The names that a module, a class or a function binds."""

    def __init__(self, body: Sequence[ast.AST], outer: "_Scope | None" = None) -> None:
        self.outer = outer
        self.bindings: defaultdict[Any, list[_Binding]] = defaultdict(list)
        self.results: list[_Binding] = []
        for statement in body:
            self._read(statement, [])

    def _read(self, node: ast.AST, conditions: list[ast.AST]) -> None:
        for target, value in _stores(node):
            name, *keys = _keys_of(target)
            self.bindings[name].append(_Binding(tuple(keys), [value, *conditions], self))
        if isinstance(node, Function | ast.ClassDef):
            self.bindings[node.name].append(_Binding((), [node], self))
            return
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = alias.asname or alias.name.partition(".")[0]
                self.bindings[name].append(_Binding((), [node], self))
        elif isinstance(node, ast.Return) and node.value:
            self.results.append(_Binding((), [node.value, *conditions], self))
        elif isinstance(node, ast.If | ast.While):
            conditions = [*conditions, node.test]
        elif isinstance(node, ast.Try):
            conditions = [*conditions, _MACHINE]
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr) or isinstance(node, ast.Expr):
                self._read(child, conditions)


class _Source:
    """One of the user's modules."""

    def __init__(self, text: str, package: str | None) -> None:
        tree, self._package = _parse(text), package
        self._scope = _Scope(tree.body)
        self._guards: set[Keys] = set()
        self.filled: set[Any] = set()
        """The variables into which a function puts its argument."""
        self.replaced: set[Any] = set()
        """Those of them that it replaces whole, without a look at what is there."""
        self.registries: set[Any] = set()
        """Those of them that refuse an entry which they already have."""
        called = {
            _keys_of(node.func)[-1]
            for statement in tree.body
            if not isinstance(statement, Function | ast.ClassDef)
            for node in ast.walk(statement)
            if isinstance(node, ast.Call)
        }
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
        owners: list[ast.Module | ast.ClassDef] = [tree, *classes]
        functions = [
            (getattr(owner, "name", None), node)
            for owner in owners
            for node in owner.body
            if isinstance(node, Function)
        ]
        tested_by_callers: defaultdict[str, set[Any]] = defaultdict(set)
        for _, function in functions:
            tested = _tested_in(function)
            for name in {function.name} | _mentioned_in(function):
                tested_by_callers[name] |= tested
        for owner, function in functions:
            self._read(function, owner, tested_by_callers[function.name], function.name in called)

    def _read(self, function: Function, owner: Any, tested: set[Any], runs_at_import: bool) -> None:
        """Note what a function does to the variables of its module and class."""
        scope, nodes = _Scope(function.body, self._scope), list(ast.walk(function))
        declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
        given = (parameters | scope.bindings.keys() if parameters - {"self", "cls"} else set()) - (
            {"self", "cls", "type", *declared, *self._scope.bindings}
        )
        for name, bindings in scope.bindings.items():
            is_local = name in parameters or any(not binding.keys for binding in bindings)
            for binding in bindings:
                keys = (name, *binding.keys)
                if name in ("cls", "type") or (name == "self" and len(keys) > 2):
                    keys = (owner, *(key for key in binding.keys if key != "__class__"))
                elif is_local and name not in declared:
                    continue
                keys = keys[: keys.index(None)] if None in keys else keys
                if not keys:
                    continue
                is_given = not given.isdisjoint(_mentioned_in(binding.inputs[0]))
                if is_given:
                    self.filled.add(keys[0])
                    if not binding.keys and name not in tested:
                        self.replaced.add(name)
                    if name in _refusing_repeats(function):
                        self.registries.add(name)
                if keys[-1] in tested and (not is_given or str(keys[-1]).startswith("_")):
                    self._guards.add(keys)
                if runs_at_import:
                    self._scope.bindings[keys[0]].append(binding._replace(keys=keys[1:]))

    def is_guard(self, keys: Keys) -> bool:
        """Whether it records what a process has done, as in `if not ready: ...; ready = True`."""
        return any(keys[:length] in self._guards for length in range(1, len(keys) + 1))

    def varying(self, name: str) -> set[Keys]:
        """The parts of a variable that the import may compute anew in each process."""
        return set(self._follow(self._scope, (name,), (name,), set()))

    def _follow(self, scope: _Scope, used: Keys, at: Keys, seen: set[Any]) -> Iterator[Keys]:
        """`used` is a name with its attributes, from which the part `at` is computed."""
        name = used[0]
        while name not in scope.bindings and scope.outer:
            scope = scope.outer
        if (mark := (id(scope), used, at[:3])) in seen:
            return
        seen.add(mark)
        bindings = scope.bindings.get(name)
        if name == _MACHINE.id or (
            not bindings and hasattr(builtins, str(name)) and _varies("builtins", name)
        ):
            yield at
        for binding in bindings or scope.bindings.get("*", []):
            if None in (*binding.keys[:1], *used[1:2]) or len({*binding.keys[:1], *used[1:2]}) < 2:
                yield from self._trace_binding(binding, used, at, seen)

    def _trace_binding(
        self, binding: _Binding, used: Keys, at: Keys, seen: set[Any]
    ) -> Iterator[Keys]:
        keys = binding.keys[: binding.keys.index(None)] if None in binding.keys else binding.keys
        for node in binding.inputs:
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from self._trace_import(node, used, at, seen)
            elif isinstance(node, Function | ast.ClassDef):
                yield from self._trace_definition(node, used, at, seen)
            else:
                yield from self._trace(node, binding.scope, (*at, *keys), seen)

    def _trace(self, node: ast.AST, scope: _Scope, at: Keys, seen: set[Any]) -> Iterator[Keys]:
        parts: list[tuple[ast.AST, Keys]] = [(child, at) for child in ast.iter_child_nodes(node)]
        if isinstance(node, ast.Dict):
            keys = [(key.value,) if isinstance(key, ast.Constant) else () for key in node.keys]
            parts = [(value, at + key) for value, key in zip(node.values, keys, strict=True)]
            parts += [(key, at) for key in node.keys if key]
        elif isinstance(node, ast.keyword) and node.arg not in (None, "default", "default_factory"):
            parts = [(node.value, (*at, node.arg))]
        elif isinstance(node, ast.Name | ast.Attribute) and _is_dotted_name(node):
            yield from self._follow(scope, (*_keys_of(node), None), at, seen)
            return
        for child, child_at in parts:
            yield from self._trace(child, scope, child_at, seen)

    def _trace_definition(
        self, node: Function | ast.ClassDef, used: Keys, at: Keys, seen: set[Any]
    ) -> Iterator[Keys]:
        scope, is_called = _scope_of(node, self._scope), used[-1] is None
        if not isinstance(node, ast.ClassDef):
            for default in filter(None, [*node.args.defaults, *node.args.kw_defaults]):
                yield from self._trace(default, self._scope, at, seen)
            if is_called:
                for binding in [*scope.results, *scope.bindings.get("self", ())]:
                    yield from self._trace_binding(binding, (None,), at, seen)
            return
        for name in list(scope.bindings):
            if is_called and name in (*_CONSTRUCTORS, used[1]):
                yield from self._follow(scope, (name, None), at, seen)
            else:
                yield from self._follow(scope, (name,), (*at, name), seen)
        for base in node.bases if is_called else ():
            yield from self._trace(base, self._scope, at, seen)

    def _trace_import(
        self, node: ast.Import | ast.ImportFrom, used: Keys, at: Keys, seen: set[Any]
    ) -> Iterator[Keys]:
        aliases = {alias.asname or alias.name.partition(".")[0]: alias for alias in node.names}
        alias = aliases.get(used[0])
        origin = alias.name if alias and (alias.asname or "." not in alias.name) else used[0]
        if isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            with ignoring(ImportError):
                origin = f"{importlib.util.resolve_name(relative, self._package)}.{origin}"
        rest = [*origin.split("."), *used[1:]]
        module = rest.pop(0)
        while rest and f"{module}.{rest[0]}" in sys.modules:
            module = f"{module}.{rest.pop(0)}"
        if (file := own_file(sys.modules.get(module))) and rest:
            source = _source_of(file, sys.modules[module])
            yield from source._follow(source._scope, tuple(rest), at, seen)
            return
        is_from_here = alias or (rest and rest[0] in dir(sys.modules.get(module)))  # By `import *`.
        # A library's own variable, such as `sys.path`, is no setting of the user's.
        if is_from_here and (used[-1] is not None or _varies(module, *filter(None, rest))):
            yield at


def _varies(*names: Any) -> bool:
    return not _REPEATABLE.match(".".join(map(str, names)))


def _stores(node: ast.AST) -> Iterator[tuple[ast.expr, ast.AST]]:
    """The places that one statement or call changes, each with what it puts there."""
    targets: list[ast.expr] = []
    value: Any = getattr(node, "value", None)
    if isinstance(node, ast.Assign):
        targets = list(node.targets)
    elif isinstance(node, ast.AnnAssign | ast.AugAssign) and value:
        targets = [node.target]
    elif isinstance(node, ast.For):
        targets, value = [node.target], node.iter
    elif isinstance(node, ast.withitem) and node.optional_vars:
        targets, value = [node.optional_vars], node.context_expr
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        entries: list[Any] = [(ast.Constant(word.arg), word.value) for word in node.keywords]
        for argument in node.args:
            if isinstance(argument, ast.Dict) and node.func.attr == "update":
                entries += zip(argument.keys, argument.values, strict=True)
            else:
                entries.append((None, argument))
        for key, value in entries if node.func.attr in _CHANGING_METHODS else ():
            yield ast.Subscript(node.func.value, key), value
    pairs = [(target, value) for target in targets]
    for target, value in pairs:
        if not isinstance(target, ast.Tuple | ast.List):
            yield target, value
        elif isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
            pairs += zip(target.elts, value.elts, strict=True)
        else:
            pairs += [(part, value) for part in target.elts]


def _keys_of(node: ast.AST) -> Keys:
    """`a.b["c"][i]` gives ("a", "b", "c", None)."""
    if isinstance(node, ast.Attribute):
        return *_keys_of(node.value), node.attr
    if isinstance(node, ast.Subscript):
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        return *_keys_of(node.value), key if isinstance(key, str) else None
    if isinstance(node, ast.Call | ast.Starred):
        return _keys_of(node.func if isinstance(node, ast.Call) else node.value)
    return (node.id if isinstance(node, ast.Name) else None,)


def _is_dotted_name(node: ast.AST) -> bool:
    return (
        _is_dotted_name(node.value) if isinstance(node, ast.Attribute) else type(node) is ast.Name
    )


def _mentioned_in(tree: ast.AST) -> set[Any]:
    kinds = ast.Name, ast.Attribute, ast.Subscript
    return {_keys_of(node)[-1] for node in ast.walk(tree) if isinstance(node, kinds)} - {None}


def _tested_in(function: Function) -> set[Any]:
    """The names in its conditions, also as in `hasattr(cls, "ready")` and `ready or start()`."""
    nodes = list(ast.walk(function))
    tests = [node.test for node in nodes if isinstance(node, ast.If | ast.IfExp)]
    tests += [node.values[0] for node in nodes if isinstance(node, ast.BoolOp)]
    parts = [part for test in tests for part in ast.walk(test)]
    quoted = {part.value for part in parts if isinstance(part, ast.Constant)}
    return quoted.union(*map(_mentioned_in, tests))


def _refusing_repeats(function: Function) -> Iterator[Any]:
    for node in ast.walk(function):
        match node:
            case ast.If(
                ast.Compare(ops=[ast.In()], comparators=[table]), body=[ast.Raise()]
            ) | ast.Assert(ast.Compare(ops=[ast.NotIn()], comparators=[table])):
                yield _keys_of(table)[-1]


@functools.cache
def _scope_of(definition: Function | ast.ClassDef, outer: _Scope) -> _Scope:
    return _Scope(definition.body, outer)


def _source_of(file: str, module: Any = None) -> _Source:
    """A worker on another machine may have the `module` in another place."""
    return _read_source(_text_of(own_file(module) or file), getattr(module, "__package__", None))


_read_source = functools.cache(_Source)


@functools.cache
def _text_of(file: str) -> str:
    with ignoring(OSError):
        return Path(file).read_text("utf-8-sig", "replace")
    return ""


def _parse(text: str) -> ast.Module:
    with ignoring(SyntaxError), ignoring(ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text)
    return ast.Module([], [])
