"""Optional and deferred imports, and telling an installed library from the user's own code."""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from vecenv._core.errors import ignoring

# Importing optional dependencies.


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of vecenv installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"This part of vecenv needs {package}. Install it with: pip install 'vecenv[{extra}]'",
            name=package,
        ) from None


# Imports that are put off: until their first use, or until there is time to spare.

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


# Importing OpenCV.

_DESKTOP_LIBRARIES = ("libGL", "libglib", "libgthread", "libxcb", "libX11")


def load_cv2() -> ModuleType:
    """Import cv2, or say how to make it importable."""
    try:
        import cv2
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cv2":
            raise ModuleNotFoundError(
                "This part of vecenv needs OpenCV. Install it with: pip install opencv-python "
                "(on a server: pip install opencv-python-headless)",
                name="cv2",
            ) from None
        if any(library in str(error) for library in _DESKTOP_LIBRARIES):
            raise ImportError(
                f"OpenCV needs a desktop library that this system lacks ({error}). Either install "
                "it (Debian, Ubuntu: apt-get install libgl1 libglib2.0-0), or switch to the build "
                "without windows: pip uninstall -y opencv-python && "
                "pip install --force-reinstall --no-deps opencv-python-headless",
                name="cv2",
            ) from None
        raise
    return cv2


# Telling an installed library from the user's own code.


@functools.cache
def is_installed(module: str, file: str) -> bool:
    """Whether pip has installed the module.

    `pip install --target` counts, and editable mode does not.
    """
    if "site-packages" in file or "dist-packages" in file:
        return True
    path, package = Path(file), module.partition(".")[0]
    return any(
        top.name in _installed_in(top.parent)
        for top in (path, *path.parents)
        if top.stem == package
    )


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The names of the files and folders that pip has put there."""
    names: set[str] = set()
    with ignoring(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            lines = record.read_text("utf-8", "replace").splitlines()
            names |= {line.partition(",")[0].partition("/")[0] for line in lines}
    return names
