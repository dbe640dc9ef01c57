"""What the user's source says about a variable whose value differs between parent and worker.

As a rule the parent's value is the right one. This file spots the two exceptions, a value that the
import computes for its process and one that is set up once, and the assignments that overrule them.
It goes by names alone, and it parses a file only when a value differs.
"""

import ast
import functools
import linecache
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vecenv._core.errors import ignoring
from vecenv._core.imports import is_installed

SCRIPT = ("__main__", "__mp_main__")
_PER_PROCESS = frozenset(
    [
        *("getpid", "getppid", "current_process", "get_ident", "id", "fileno"),
        *("time", "time_ns", "monotonic", "perf_counter", "strftime", "now", "utcnow", "today"),
        *("tempfile", "mkdtemp", "mkstemp", "TemporaryDirectory", "NamedTemporaryFile"),
        *("uuid1", "uuid4", "token_hex", "socket", "gethostname", "platform", "cpu_count"),
        *("home", "expanduser", "cwd", "getcwd", "which", "is_available", "device_count"),
    ]
)
_CHANGING_METHODS = ("add", "append", "extend", "insert", "setdefault", "update")
_CONSTRUCTORS = ("__init__", "__post_init__")


def own_file(module: Any) -> str | None:
    """The source file of a module of the user's own, which is no installed library."""
    if not issubclass(type(module), type(sys)):
        return None
    names = object.__getattribute__(module, "__dict__")  # `getattr` would load a lazy module.
    file, name = names.get("__file__"), names.get("__name__")
    return file if isinstance(file, str) and isinstance(name, str) and _is_own(name, file) else None


def is_users(definition: Any) -> bool:
    """Whether a class or a function is the script's, or from a module of the user's own."""
    return definition.__module__ in SCRIPT or bool(own_file(sys.modules.get(definition.__module__)))


@functools.cache
def _is_own(name: str, file: str) -> bool:
    if name.partition(".")[0] in ("vecenv", *SCRIPT):
        return False
    is_standard = file.startswith(os.path.dirname(os.__file__) + os.sep)
    return file.endswith(".py") and not is_standard and not is_installed(name, file)


class Program(NamedTuple):
    """All the code that may have changed a setting."""

    script: list[str]
    """As text, since it may be a notebook's cells, or missing on a worker's machine."""
    files: dict[str, str]
    """Of the user's own modules, by name."""

    @staticmethod
    def here() -> "Program":
        files = {name: file for name, each in list(sys.modules.items()) if (file := own_file(each))}
        script = [_text_of(getattr(sys.modules.get("__main__"), "__file__", None) or "")]
        if "-c" in sys.orig_argv[:-1]:
            script.append(sys.orig_argv[sys.orig_argv.index("-c") + 1])
        cached = list(linecache.cache.values())
        cells = ["".join(entry[2]) for entry in cached if len(entry) == 4 and entry[1] is None]
        return Program(script + cells, files)

    def is_per_process(self, module: str, variable: str, marks: set[str]) -> bool:
        """Whether the import computes it from `_PER_PROCESS` or `marks`, also by way of others."""
        reached = [(module, variable)]
        for home, name in reached:
            words = self._names(home).inputs.get(name, set())
            if words & _PER_PROCESS or words & marks:
                return True
            homes = [home, *(each for each in self.files if short_name(each) in words)]
            reached += {(each, word) for each in homes for word in words}.difference(reached)
        return False

    def is_set_once(self, module: str, names: set[str]) -> bool:
        """Whether one of `names` is set as in `if not ready: start(); ready = True`."""
        files = [self._names(module), *self._others(module, names)]
        return any(names & file.set_once for file in files)

    def assigns(self, module: str, names: set[str], or_an_entry: bool = False) -> bool:
        """Whether another file assigns one of `names`, itself or through a setter in `module`."""
        own = self._names(module)
        setters = own.setters_of(names - own.set_once)
        return any(
            names & file.assigned or setters & file.words or (or_an_entry and names & file.holders)
            for file in self._others(module, names)
        )

    def may_rebind(self, module: str, variable: str) -> bool:
        """Whether any code may have put another object there."""
        files = [self._names(module), *self._others(module, {variable})]
        return any(variable in file.rebound or short_name(module) in file.passed for file in files)

    def may_change(self, module: str, names: set[str], holders: set[str]) -> bool:
        """Whether code that only the parent runs may have changed one of `names` unseen.

        `holders` are the containers and objects on the way to the value.
        """
        words = holders | self._names(module).setters_of(names)
        owners = {name.partition(".")[0] for name in names}
        is_private = any(short_name(name).startswith("_") for name in names)
        for file in self._others(module, names, without=sys.modules):
            may_set_any_name = short_name(module) in file.passed or owners & file.assigned
            if words & file.words or names & file.rebound or (may_set_any_name and not is_private):
                return True
        return False

    def _names(self, module: str) -> "_Names":
        file = own_file(sys.modules.get(module)) or self.files[module]  # It may lie elsewhere here.
        return _names_in(_text_of(file))

    def _others(self, module: str, names: set[str], without: Container[str] = ()) -> list["_Names"]:
        """The script, and the other modules that mention `module` or one of `names`."""
        files = [
            file for name, file in self.files.items() if name != module and name not in without
        ]
        words = {short_name(module), *names}
        texts = [text for text in map(_text_of, files) if any(word in text for word in words)]
        return [_names_in(text) for text in [*self.script, *texts]]


class _Names:
    """What one file does with names. An attribute of `self` or `cls` is "Class.attribute"."""

    def __init__(self, text: str) -> None:
        tree = _parse(text)
        self.words = _words(tree)
        self.inputs: defaultdict[str, set[str]] = defaultdict(set)
        """For each name that the import sets, the words that it is computed from."""
        for statement in tree.body:
            for name, code in _definitions(statement):
                self.inputs[name] |= _words(code)

        functions = [*_functions(tree)]
        targets = {function: _targets(function, function, owner) for owner, function in functions}
        self.set_once: set[str] = set()
        for owner, function in functions:
            for test, guarded in _guards(function):
                called = _words(guarded)
                names = _targets(guarded, function, owner)
                names.update(*(targets[each] for each in targets if each.name in called))
                tested = {word.strip("'") for word in _words(test)}
                if flags := {
                    each for each in names | targets[function] if short_name(each) in tested
                }:
                    self.set_once |= names | flags
        # An ordinary method is no setter: any script calls a `reset` and a `close`.
        self._setters = {
            function.name: targets[function]
            for owner, function in functions
            if not owner or function.decorator_list
        }

        stores = [*_stores(tree)]
        self.assigned = {f"{holder}.{entry}" if entry else holder for holder, entry in stores}
        """As "config.PAY", or as "config" if the code may assign any entry of it."""
        self.assigned -= self.set_once
        self.holders = {holder for holder, _ in stores} - self.set_once
        """Those of which it assigns some entry."""
        self.rebound = {entry for _, entry in stores} | _globals(tree)
        """The names that it assigns, in whatever holder."""
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        self.passed = {_last_name(argument) for call in calls for argument in call.args}
        """The arguments of its calls."""

    def setters_of(self, names: set[str]) -> set[str]:
        return {setter for setter, targets in self._setters.items() if targets & names}


def _parse(text: str) -> ast.Module:
    """Parse source, with each name from an `import ... as` changed back to the original."""
    tree = ast.Module([], [])
    with ignoring(SyntaxError), ignoring(ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
    nodes = list(ast.walk(tree))
    aliases = {node.asname: short_name(node.name) for node in nodes if isinstance(node, ast.alias)}
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = aliases.get(node.id, node.id)
    return tree


def _definitions(statement: ast.stmt) -> Iterator[tuple[str, ast.AST]]:
    """The names that a top-level statement sets, each with the code that gives its value."""
    match statement:
        case ast.FunctionDef(name):
            yield from ((each, statement) for each in {name, *_globals(statement)})
        case ast.ClassDef(name, body=body):
            for part in body:
                if not isinstance(part, ast.FunctionDef) or part.name in _CONSTRUCTORS:
                    yield name, part
                    yield from ((f"{name}.{each}", part) for each in _variables(part))
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            yield from (
                (name, statement) for each in aliases for name in (each.name, each.asname or "")
            )
        case _:
            yield from ((name, statement) for name in _variables(statement))
            for holder, entry in _stores(statement):
                yield from ((holder, statement), (f"{holder}.{entry}", statement))


def _functions(tree: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    """Each with the name of its class, if it has one."""
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    owners: list[ast.Module | ast.ClassDef] = [tree, *classes]
    for owner in owners:
        for node in owner.body:
            if isinstance(node, ast.FunctionDef):
                yield getattr(owner, "name", ""), node


def _guards(function: ast.FunctionDef) -> Iterator[tuple[ast.expr, ast.AST]]:
    """Each test that may ask "has this been done?", with the code that runs if it has not."""
    for node in ast.walk(function):
        match node:
            case ast.If(ast.Compare(_, [ast.Eq() | ast.NotEq()], [ast.Name()])):
                pass  # A setter that compares the old value with the new one.
            case ast.If(test, [*_, ast.Return()]):
                yield test, function
            case ast.If(ast.Compare(_, [ast.In()]) as test, [ast.Raise()]):
                yield test, function  # A registry that refuses a second entry of one name.
            case ast.If(_, [ast.Raise()]):
                pass  # A setter that refuses a bad argument.
            case ast.If(ast.Compare(_, [ast.In()]) | ast.Call(ast.Name("hasattr"))):
                pass  # A setter that skips unknown names.
            case ast.If(test) | ast.Assign(value=ast.BoolOp(ast.Or(), [test, *_])):
                yield test, node


def _targets(code: ast.AST, function: ast.FunctionDef, owner: str) -> set[str]:
    """The names that `code` sets, which is a part of `function` in the class `owner`."""
    names = _variables(code) & _globals(function)
    for holder, entry in _stores(code):
        is_owner = holder in ("self", "cls", "type", "__class__")
        names |= {f"{owner}.{entry}"} if is_owner else {holder, f"{holder}.{entry}"}
    return names


def _stores(code: ast.AST) -> Iterator[tuple[str, str]]:
    """The holder and the entry in `a.b = 1`, `a["b"] = 1` and the like. "" is any entry."""
    for node in ast.walk(code):
        match node:
            case ast.Attribute(holder, entry, ast.Store() | ast.Del()):
                yield _last_name(holder), entry
            case ast.Subscript(holder, key, ast.Store() | ast.Del()) | ast.Call(
                ast.Name("setattr"), [holder, key, _]
            ):
                is_text = isinstance(key, ast.Constant) and isinstance(key.value, str)
                yield _last_name(holder), ast.literal_eval(key) if is_text else ""
            case ast.Call(ast.Attribute(holder, method), _, keywords) if (
                method in _CHANGING_METHODS
            ):
                for entry in [keyword.arg or "" for keyword in keywords] or [""]:
                    yield _last_name(holder), entry


def _last_name(node: ast.expr) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Call(ast.Name("vars"), [inner]) | ast.Subscript(inner) | ast.Call(inner):
            return _last_name(inner)
    return ""


def _words(code: ast.AST) -> set[str]:
    """The names that it reads or imports, and its strings in their quotes."""
    words = set()
    for node in ast.walk(code):
        match node:
            case ast.Name(word, ast.Load()) | ast.Attribute(_, word, ast.Load()):
                words.add(word)
            case ast.alias(word) | ast.ImportFrom(str(word)):
                words.add(short_name(word))
            case ast.Constant(str(word)):
                words.add(repr(word))
    return words


def _variables(code: ast.AST) -> set[str]:
    names = [node for node in ast.walk(code) if isinstance(node, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _globals(code: ast.AST) -> set[str]:
    return {name for node in ast.walk(code) if isinstance(node, ast.Global) for name in node.names}


def short_name(dotted: str) -> str:
    return dotted.rpartition(".")[2]


_names_in = functools.cache(_Names)


@functools.cache
def _text_of(file: str) -> str:
    with ignoring(OSError):
        return Path(file).read_text("utf-8-sig", "replace")
    return ""
