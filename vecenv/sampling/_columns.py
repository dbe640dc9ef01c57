"""Batches as columns: dicts and tuples whose every leaf is an array with one row per item.

Gymnasium batches a space without a fixed shape as a tuple, which looks just like a Tuple space's
batch. Here such a leaf is an object array, so that all later indexing needs no space.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

_FIXED_SHAPE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def is_array(space: spaces.Space) -> bool:
    """Whether a batch of `space` is one array of numbers."""
    return isinstance(space, _FIXED_SHAPE)


def as_array(value: Any) -> np.ndarray:
    """`np.asarray` that also takes torch tensors, from any device, without importing torch."""
    if type(value) is np.ndarray:
        return value
    return value.numpy(force=True) if hasattr(value, "detach") else np.asarray(value)


def object_column(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def to_columns(space: spaces.Space, batch: Any) -> Any:
    """Columns for a Gymnasium batch of the single-env `space`. Arrays are not copied."""
    if isinstance(space, _FIXED_SHAPE):
        return as_array(batch)
    if isinstance(space, spaces.Dict):
        return {key: to_columns(part, batch[key]) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(to_columns(*pair) for pair in zip(space.spaces, batch, strict=True))
    return object_column(batch)


def to_batch(columns: Any) -> Any:
    """The reverse of `to_columns`."""
    if not isinstance(columns, np.ndarray):
        return map_columns(to_batch, columns)
    return tuple(columns) if columns.dtype.hasobject else columns


def stack(space: spaces.Space, items: Sequence[Any]) -> Any:
    """New columns with one row for each of `items`, which are members of `space`."""
    if isinstance(space, _FIXED_SHAPE):
        return np.array(items) if len(items) else np.empty((0, *(space.shape or ())), space.dtype)
    if isinstance(space, spaces.Dict):
        return {key: stack(part, [item[key] for item in items]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack(part, [item[i] for item in items]) for i, part in enumerate(space))
    return object_column(items)


def map_columns(function: Callable[..., Any], columns: Any, *others: Any) -> Any:
    """Apply `function` to each leaf, together with the matching leaves of `others`."""
    if isinstance(columns, dict):
        return {
            key: map_columns(function, part, *(other[key] for other in others))
            for key, part in columns.items()
        }
    if isinstance(columns, tuple):
        return tuple(map_columns(function, *parts) for parts in zip(columns, *others, strict=True))
    return function(columns, *others)


def take(columns: Any, index: Any) -> Any:
    return map_columns(lambda leaf: leaf[index], columns)


def put(columns: Any, index: Any, values: Any) -> None:
    map_columns(lambda leaf, rows: leaf.__setitem__(index, rows), columns, values)


def copy(columns: Any) -> Any:
    return map_columns(np.copy, columns)
