"""Checking a batch of actions, before any env gets one."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from vecenv._data.trees import Leaf, Tree, as_array, object_column

_INTEGERS = "bBhHiIlLqQ"


class ActionBytes(bytearray):
    """The memory of actions in a worker. An env may keep its row: nothing else writes there."""

    __slots__ = ()


class ActionChecker:
    """A checked batch is a list with one column for each leaf. Columns keep the caller's dtype."""

    def __init__(self, space: Space[Any]) -> None:
        self.tree = Tree(space)
        self._shape = space.shape or ()
        ready_types = _kept_types(space) if self.tree.is_array else ""
        self._ready_dtypes = {np.dtype(character) for character in ready_types}

    def check(self, actions: Any, count: int) -> list[np.ndarray]:
        if (
            type(actions) is np.ndarray
            and actions.dtype in self._ready_dtypes
            and actions.shape == (count, *self._shape)
        ):
            return [actions]
        space = self.tree.space
        if isinstance(space, spaces.Tuple) and _length(actions, "actions") != len(space):
            raise ValueError(
                f"The action space is a Tuple of {len(space)}, so actions must be a tuple of "
                f"{len(space)} batches, not of {len(actions)}."
            )
        return [_column(leaf, leaf.pick(actions, "actions"), count) for leaf in self.tree.leaves]


def _kept_types(space: Space[Any]) -> str:
    if isinstance(space, spaces.Box):
        return f"?{_INTEGERS}efdg"
    return f"?{_INTEGERS}" if isinstance(space, spaces.MultiBinary) else _INTEGERS


def _length(batch: Any, label: str) -> int:
    try:
        return len(batch)
    except TypeError:
        raise TypeError(
            f"{label} must be a batch with one action for each env, not the single value {batch!r}."
        ) from None


def _column(leaf: Leaf, batch: Any, count: int) -> np.ndarray:
    label = leaf.label("actions")
    if _length(batch, label) != count:
        raise ValueError(f"{label} must hold {count} actions, one for each env, not {len(batch)}.")
    if not leaf.fixed:
        return object_column(batch)
    expected = f"{label} must be numbers of shape {(count, *leaf.shape)} for {leaf.space}"
    try:
        array = as_array(batch)
        if array.dtype.hasobject:
            array = np.array(array.tolist())
    except ValueError:
        raise ValueError(f"{expected}, but its rows differ in shape.") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{expected}, but it holds {array.dtype}.")
    if array.shape != (count, *leaf.shape):
        raise ValueError(f"{expected}, but it has shape {array.shape}.")
    if array.dtype.char in _kept_types(leaf.space):
        return array.astype(array.dtype.char, copy=False)  # In this machine's byte order.
    with np.errstate(invalid="ignore"):
        whole = array.astype(leaf.space.dtype)
    if (whole != array).any():
        wrong = tuple(np.argwhere(whole != array)[0])
        raise ValueError(
            f"{label}[{wrong[0]}] holds {array[wrong]}, but {leaf.space} takes whole numbers."
        )
    return whole
