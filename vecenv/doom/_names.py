"""Looking up names that users type."""

import difflib
from collections.abc import Iterable
from typing import Any


def hint(name: object, choices: Iterable[str]) -> str:
    """The likely meaning of a name that is not among `choices`, or else all of them."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).lower(), by_lowercase)
    if close:
        return f"Did you mean {' or '.join(repr(by_lowercase[match]) for match in close)}?"
    return f"The choices are {', '.join(by_lowercase.values())}."


def member(enum: Any, name: Any, option: str) -> Any:
    """The member of one of ViZDoom's enums that `name` stands for."""
    if isinstance(name, enum):
        return name
    if isinstance(name, str) and name.upper() in enum.__members__:
        return enum.__members__[name.upper()]
    raise ValueError(f"{option} has the unknown name {name!r}. {hint(name, enum.__members__)}")
