"""`--kwarg NAME=VALUE` and `--wrapper module:function`, which every command with envs takes."""

import argparse
import ast
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from vecenv._cli._env import resolve_wrapper

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}


def add_env_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kwarg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of each env, such as skill=3 or size=[60,80]; may be repeated",
    )
    parser.add_argument(
        "--wrapper",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="wraps each env; may be repeated, innermost first",
    )


def env_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `vecenv.make` for these two options."""
    return {
        "env_kwargs": parsed(assignments(arguments.kwarg, "--kwarg")),
        "wrappers": list(map(resolve_wrapper, arguments.wrapper)),
    }


def assignments(texts: Iterable[str], flag: str) -> dict[str, str]:
    """Each value is still text. The last one given for a name counts."""
    values = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        name = name.replace("-", "_")
        if not (equals and name.isidentifier()):
            raise ValueError(f"{flag} takes NAME=VALUE, with no space around the =, not {text!r}.")
        values[name] = value
    return values


def parsed(values: Mapping[str, str]) -> dict[str, Any]:
    """Python or JSON literals. Words need no quotes, which a shell would remove anyway."""
    return {name: _parse(name, text) for name, text in values.items()}


class _WordsAsText(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_WORDS.get(node.id.lower(), node.id))


def _parse(name: str, text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(_WordsAsText().visit(ast.parse(text, mode="eval")))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        if text.startswith(("[", "(", "{")):
            raise ValueError(
                f"Cannot read the value of {name}, {text!r}. Write it as in Python or JSON, and "
                "put single quotes around the whole NAME=VALUE, to keep the shell from it."
            ) from None
        return text
