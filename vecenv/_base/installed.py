"""Telling an installed library from the user's own code."""

import functools
from pathlib import Path

from vecenv._base.errors import ignoring


@functools.cache
def is_installed(module: str, file: str) -> bool:
    """Also with `pip install --target`, but not in editable mode."""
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
