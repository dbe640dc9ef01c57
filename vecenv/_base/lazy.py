"""Imports that are put off: until their first use, or until there is time to spare."""

import contextlib
import contextvars
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_deferred = contextvars.ContextVar[Callable[[], object] | None]("deferred_import", default=None)


def loading_on_first_use(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`. `homes` has the module of each name.

    With it a worker pays only for what it needs.
    """

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return load


@contextlib.contextmanager
def importing_while_workers_start(do_import: Callable[[], object]) -> Iterator[None]:
    """A vector env that is made in this block calls `do_import` before it waits for its workers."""
    token = _deferred.set(do_import)
    try:
        yield
    finally:
        _deferred.reset(token)


def import_deferred() -> None:
    if do_import := _deferred.get():
        do_import()
