"""Text that people write: files that they edit, and Python or JSON values that they type."""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

# Values as people type them: Python or JSON literals, in which words need no quotes.

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}
_LOOKS_LIKE_A_NAME = re.compile(r"0\d+|\d+(_\d+)*_(\d{1,2}|\d{4,})(_\d+)*")
"""Python reads 00 and 2024_01 as numbers, and would lose a part of what was typed."""
_ERRORS = (MemoryError, RecursionError, SyntaxError, TypeError, ValueError)


def assignments(texts: Iterable[str], flag: str) -> dict[str, str]:
    """Split texts of the form NAME=VALUE. Each value is still text.

    The last one given for a name counts.
    """
    values = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        name = name.replace("-", "_")
        if not (equals and name.isidentifier()):
            raise ValueError(f"{flag} takes NAME=VALUE, with no space around the =, not {text!r}.")
        values[name] = value
    return values


def parsed(values: Mapping[str, str]) -> dict[str, Any]:
    """Whatever is no literal from its first character to its last stays the text that it is."""
    return {name: _parse(name, text) for name, text in values.items()}


def to_text(value: Any) -> str | None:
    """What `parsed` turns back into this value, if anything does."""
    value = value.item() if isinstance(value, np.generic) else value
    try:
        return repr(value) if repr(_literal(repr(value))) == repr(value) else None
    except _ERRORS:
        return None


def texts_of(kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Each value as a literal, or as its type in angle brackets if it has none."""
    return {
        name: to_text(os.fspath(value) if isinstance(value, os.PathLike) else value)
        or f"<{type(value).__name__}>"
        for name, value in kwargs.items()
    }


class _AsTyped(ast.NodeTransformer):
    def __init__(self, text: str) -> None:
        self._text = text

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        word = ast.get_source_segment(self._text, node) or ""  # Python normalises its `id`.
        return ast.Constant(_WORDS.get(word.lower(), word))

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        typed = ast.get_source_segment(self._text, node) or ""
        is_text = isinstance(node.value, complex | type(...)) or _LOOKS_LIKE_A_NAME.fullmatch(typed)
        return ast.Constant(typed) if is_text else node


def _literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text, mode="eval")
    if "#" in text.removeprefix(ast.get_source_segment(text, tree.body) or ""):
        raise ValueError("Python would take the rest for a comment")
    return ast.literal_eval(_AsTyped(text).visit(tree))


def _parse(name: str, text: str) -> Any:
    try:
        return _literal(text)
    except _ERRORS:
        if text.startswith(("[", "(", "{")):
            raise ValueError(
                f"Cannot read the value of {name}, {text!r}. Write it as in Python or JSON, and "
                "put single quotes around the whole NAME=VALUE, to keep the shell from it."
            ) from None
        return text


# Text files that people edit.


def decode(data: bytes) -> str:
    """Windows editors and spreadsheets save as UTF-16 or cp1252 too."""
    from bs4 import UnicodeDammit  # Here, as every command of the CLI imports this module.

    # Latin-1 fits any bytes, so no guesser that happens to be installed gets a say.
    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
