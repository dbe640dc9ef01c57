"""Nested spaces seen as a flat list of leaves, which is how values are stored and sent."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import Space, spaces

_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Leaf:
    path: tuple[Any, ...]
    space: Space[Any]
    fixed: bool
    """Whether all values have one shape and dtype, so that a batch is an array."""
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
    """A space with its Dict and Tuple levels taken apart."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.leaves = list(_leaves(space, ()))
        self.is_array = isinstance(space, _FIXED)
        self._outline = _outline(space, itertools.count())

    def join(self, parts: Sequence[Any]) -> Any:
        """The nested value with these leaves."""
        return _fill(self._outline, parts)

    def rows(self, columns: Sequence[Any], count: int) -> Any:
        """The `count` single values in a batch, given as one column for each leaf."""
        if self.is_array:
            return columns[0]
        rows = zip(*columns, strict=True) if columns else [()] * count
        return [_fill(self._outline, parts) for parts in rows]


def _leaves(space: Space[Any], path: tuple[Any, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _leaves(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, child in enumerate(space.spaces):
            yield from _leaves(child, (*path, position))
    else:
        yield Leaf(path, space, isinstance(space, _FIXED), space.shape or ())


def _outline(space: Space[Any], numbers: Iterator[int]) -> Any:
    """Plain dicts and tuples of leaf numbers, which are far quicker to walk than spaces."""
    if isinstance(space, spaces.Dict):
        return {key: _outline(child, numbers) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_outline(child, numbers) for child in space.spaces)
    return next(numbers)


def _fill(outline: Any, parts: Sequence[Any]) -> Any:
    if type(outline) is int:
        return parts[outline]
    if type(outline) is dict:
        return {key: _fill(child, parts) for key, child in outline.items()}
    return tuple([_fill(child, parts) for child in outline])
