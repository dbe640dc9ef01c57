"""The one reader of a run's `run.json`. It needs no torch, so `vecenv plot` uses it too."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from vecenv._migrations.runs import upgraded_run

FORMAT, VERSION = "vecenv run", 3
Result = TypeVar("Result")


class NotARunError(ValueError):
    """Other tools, such as Sacred, also write a `run.json`."""


def read_run_json(file: Path, interpret: Callable[[dict[str, Any]], Result]) -> Result:
    """Give `interpret` the file's content in the present version. Its errors blame the file."""
    with blaming(file):
        saved = json.loads(file.read_bytes())
        is_foreign = saved.get("format") != FORMAT and "request" not in saved
        if (
            not is_foreign
            and saved["format"] == FORMAT
            and saved["version"] in range(1, VERSION + 1)
        ):
            return interpret(upgraded_run(saved, saved["version"]))
    if is_foreign:
        raise NotARunError(f"{file} is not vecenv's. Name the folder of a training run.")
    raise ValueError(
        f"{file} is of version {saved['version']!r} of the format {saved['format']!r}, and this "
        f"vecenv reads a {FORMAT!r} up to version {VERSION}. Upgrade vecenv."
    )


@contextlib.contextmanager
def blaming(file: Path) -> Iterator[None]:
    """Report whatever goes wrong in reading a run's JSON file as damage to that file."""
    try:
        yield
    except (
        AttributeError,
        KeyError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"{file} is damaged: {reason.rstrip('.')}. Undo the edit, or restore it from a copy."
        ) from None
