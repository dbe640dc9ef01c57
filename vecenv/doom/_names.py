"""Looking up names that users type."""

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any


def hint(name: object, choices: Iterable[str]) -> str:
    """The likely meaning of a name that is not among `choices`, and the choices."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).lower(), by_lowercase)
    guess = " or ".join(repr(by_lowercase[match]) for match in close)
    listed = f"The choices are {', '.join(_with_ranges(by_lowercase.values()))}."
    return f"Did you mean {guess}? {listed}" if close else listed


def _with_ranges(names: Iterable[str]) -> Iterator[str]:
    """Shortens a long run such as USER1, USER2 and so on."""
    for _, group in itertools.groupby(names, lambda name: re.sub(r"\d+", "#", name)):
        run = list(group)
        numbers = [int("0" + re.sub(r"\D", "", name)) for name in run]
        is_range = len(run) > 6 and numbers == list(range(numbers[0], numbers[0] + len(run)))
        yield from [f"{run[0]} to {run[-1]}"] if is_range else run


def member(enum: Any, name: Any, option: str) -> Any:
    """The member of one of ViZDoom's enums that `name` stands for."""
    if isinstance(name, enum):
        return name
    if isinstance(name, str) and name.upper() in enum.__members__:
        return enum.__members__[name.upper()]
    raise ValueError(f"{option} has the unknown name {name!r}. {hint(name, enum.__members__)}")


def as_list(names: Any) -> list[Any]:
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
