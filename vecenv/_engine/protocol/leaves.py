"""Nested spaces seen as a flat list of leaves, which is how values are stored and sent."""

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

    @property
    def shape(self) -> tuple[int, ...]:
        return self.space.shape or ()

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

    def join(self, parts: Sequence[Any]) -> Any:
        """The nested value with these leaves."""
        return _join(self.space, iter(parts))

    def rows(self, columns: Sequence[Any], count: int) -> Any:
        """The `count` single values in a batch, given as one column for each leaf."""
        if self.is_array:
            return columns[0]
        return [self.join([column[row] for column in columns]) for row in range(count)]


def _leaves(space: Space[Any], path: tuple[Any, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _leaves(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, child in enumerate(space.spaces):
            yield from _leaves(child, (*path, position))
    else:
        yield Leaf(path, space, isinstance(space, _FIXED))


def _join(space: Space[Any], parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _join(child, parts) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_join(child, parts) for child in space.spaces)
    return next(parts)
