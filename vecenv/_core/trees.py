"""Nested values: dicts and tuples, with leaves at their ends.

A batch is kept as *columns*: an array for each leaf, with one row per env. Gymnasium batches a
space without a fixed shape as a tuple, which looks just like a Tuple space's batch. Here such a
leaf is an object array, so that indexing needs no space.
"""

import itertools
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Leaf:
    path: tuple[Any, ...]
    space: Space[Any]
    fixed: bool
    """Whether all values have one shape and dtype, so that a batch is an array of numbers."""
    shape: tuple[int, ...]

    def label(self, root: str) -> str:
        return root + "".join(f"[{key!r}]" for key in self.path)

    def pick(self, value: Any, root: str) -> Any:
        """This leaf's part of a nested value, which errors call `root`."""
        try:
            for key in self.path:
                value = value[key]
        except (KeyError, IndexError, TypeError):
            found = list(value) if isinstance(value, dict) else type(value).__name__
            raise ValueError(
                f"The space has {self.label(root)}, but the value does not: found {found} instead."
            ) from None
        return value


class Tree:
    """A single env's space, with its Dict and Tuple levels taken apart."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.leaves: list[Leaf] = []
        self.is_array = isinstance(space, _FIXED)
        # Plain dicts and tuples of leaf numbers are far quicker to walk than spaces.
        self._outline = self._take_apart(space, ())

    def join(self, parts: Sequence[Any]) -> Any:
        """The nested value with these leaves."""
        return _fill(self._outline, parts)

    def rows(self, columns: Sequence[Any], count: int) -> Any:
        """The `count` single values in a list with one column for each leaf."""
        if self.is_array:
            return columns[0]
        rows = zip(*columns, strict=True) if columns else itertools.repeat((), count)
        return [_fill(self._outline, parts) for parts in rows]

    def columns(self, batch: Any) -> Any:
        """The nested columns of a Gymnasium batch. Arrays are not copied."""
        return as_array(batch) if self.is_array else map_leaves(self._column, self._outline, batch)

    def stack(self, values: Sequence[Any]) -> Any:
        """New nested columns with one row for each of `values`."""

        def column(number: int, *parts: Any) -> np.ndarray:
            leaf = self.leaves[number]
            if not leaf.fixed:
                return object_column(parts)
            return np.array(parts) if parts else np.empty((0, *leaf.shape), leaf.space.dtype)

        return map_leaves(column, self._outline, *values)

    def is_exact(self, value: Any) -> bool:
        """Whether a copy from columns would be just like `value`, in its types and their order."""
        return self._is_exact(self._outline, value)

    def _is_exact(self, outline: Any, value: Any) -> bool:
        if type(outline) is int:
            leaf = self.leaves[outline]
            is_array = leaf.fixed and leaf.shape and type(value) is np.ndarray
            return bool(is_array and (value.dtype, value.shape) == (leaf.space.dtype, leaf.shape))
        if type(value) is not type(outline) or len(value) != len(outline):
            return False
        if type(outline) is tuple:
            return all(map(self._is_exact, outline, value))
        return [*value] == [*outline] and all(map(self._is_exact, outline.values(), value.values()))

    def _column(self, number: int, part: Any) -> np.ndarray:
        return as_array(part) if self.leaves[number].fixed else object_column(part)

    def _take_apart(self, space: Space[Any], path: tuple[Any, ...]) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._take_apart(part, (*path, key)) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._take_apart(part, (*path, i)) for i, part in enumerate(space))
        self.leaves.append(Leaf(path, space, isinstance(space, _FIXED), space.shape or ()))
        return len(self.leaves) - 1


def _fill(outline: Any, parts: Sequence[Any]) -> Any:
    if type(outline) is int:
        return parts[outline]
    if type(outline) is dict:
        return {key: _fill(child, parts) for key, child in outline.items()}
    return tuple([_fill(child, parts) for child in outline])


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each leaf, together with the matching leaves of `others`."""
    if isinstance(tree, dict):
        return {
            key: map_leaves(function, part, *(other[key] for other in others))
            for key, part in tree.items()
        }
    if isinstance(tree, tuple):
        parts = [map_leaves(function, *group) for group in zip(tree, *others, strict=True)]
        return getattr(tree, "_make", type(tree))(parts)
    return function(tree, *others)


def to_batch(columns: Any) -> Any:
    """The reverse of `Tree.columns`."""
    if not isinstance(columns, np.ndarray):
        return map_leaves(to_batch, columns)
    return tuple(columns) if columns.dtype.hasobject else columns


def take(columns: Any, index: Any) -> Any:
    return map_leaves(lambda leaf: leaf[index], columns)


def put(columns: Any, index: Any, values: Any) -> None:
    map_leaves(lambda leaf, rows: leaf.__setitem__(index, rows), columns, values)


def interleave(parts: Sequence[Any], axis: int = 0) -> Any:
    """Merge k sets of columns along `axis`, so that row `n * k + i` is row n of the i-th."""

    def merge(*leaves: np.ndarray) -> np.ndarray:
        shape = list(leaves[0].shape)
        shape[axis] *= len(leaves)
        return np.stack(leaves, axis + 1).reshape(shape)

    return map_leaves(merge, *parts)


def copy_columns(columns: Any) -> Any:
    return map_leaves(np.copy, columns)


def snapshot(value: Any) -> Any:
    """A copy that nothing done to `value` can change. Envs reuse their arrays and dicts."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()} if value else {}
    return value if isinstance(value, (np.number, np.bool_, int, float)) else deepcopy(value)


def as_array(value: Any) -> np.ndarray:
    """`np.asarray` that also takes torch tensors, from any device, without importing torch."""
    if type(value) is np.ndarray:
        return value
    return value.numpy(force=True) if hasattr(value, "detach") else np.asarray(value)


def object_column(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))
