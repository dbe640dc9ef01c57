"""Checks of arguments that several packages take."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def finite(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} is a finite number, not {value!r}.")
    return float(value)


def check_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value!r}.")


def check_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, Integral) or seed < 0:
        raise ValueError(f"seed must be None or a whole number of 0 or more, not {seed!r}.")
    return int(seed)


def typed(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A question that names the closest choice, or nothing if none is close."""
    return "".join(f"Did you mean {each}?" for each in difflib.get_close_matches(name, choices, 1))
