"""Checks of what a checkpoint file holds. Each returns its value, or raises a `ValueError`."""

from typing import Any

import numpy as np

from vecenv._base.checks import typed, whole_number


def count(name: str, value: Any, most: int) -> int:
    if whole_number(name, value, 0) > most:
        raise ValueError(f"{name} must be at most {most:,}")
    return int(value)


def names(name: str, value: Any, kind: type) -> Any:
    """A list of strings, or a dict with them as its keys."""
    for item in typed(name, value, kind):
        typed(f"a name in {name}", item, str)
    return value


def numbers(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    if np.shape(value) != shape or np.asarray(value).dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numbers of shape {shape}")
    return value
