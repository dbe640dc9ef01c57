"""A batch of actions: checking it before any env gets one, and the command that carries it."""

import math
import operator
import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from vecenv._core.messages import CODE_AT, STEP_TAG, TOGETHER, step_frame
from vecenv._core.pickling import dumps_with_code
from vecenv._core.trees import Leaf, Tree, as_array, object_column

_INTEGERS = "bBhHiIlLqQ"
_ALIGNMENT = 8
_ORDER = struct.Struct("<BB??ii")
"""A step's slot, second slot, whether it lists its envs, whether it is timed, its first env and its
number of envs. There follow a dtype character for each leaf, the list, each leaf's raw actions,
and a pickle of the leaves with no fixed shape.
"""
_IS_LISTED_AT = STEP_TAG.size + 2
_DTYPES_AT = STEP_TAG.size + _ORDER.size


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


class StepCommands(ActionChecker):
    """Makes the parent's commands. Each holds all of a step, so a new worker can repeat it.

    All workers get the same command unless it is over `largest_shared` bytes. If it is cut up,
    the whole one is made only where a journal `keeps_whole` ones.
    """

    def __init__(
        self, space: Space[Any], shares: list[range], largest_shared: int, keeps_whole: bool
    ) -> None:
        super().__init__(space)
        self._shares = shares
        self._has_objects = not all(leaf.fixed for leaf in self.tree.leaves)
        self._largest_shared, self._keeps_whole = largest_shared, keeps_whole
        self._heads: dict[Any, bytes] = {}
        """All but the actions, for small arrays that passed the checks unchanged."""

    def for_all(self, actions: Any, slots: tuple[int, int]) -> tuple[bytes, list[bytes] | None]:
        """Check the actions. The result is the command, and each worker's own if it is cut up."""
        if type(actions) is np.ndarray and (
            head := self._heads.get((slots, actions.dtype, actions.shape))
        ):
            return head + actions.tobytes(), None
        shares = self._shares
        columns = self.check(actions, shares[-1].stop)
        is_large = sum(column.nbytes for column in columns) > self._largest_shared
        is_cut, whole = len(shares) > 1 and (is_large or self._has_objects), b""
        if self._keeps_whole or not is_cut:
            whole = self.for_some(range(shares[-1].stop), columns, *slots)
        if is_cut:
            return whole, [
                self.for_some(ids, [c[ids.start : ids.stop] for c in columns], *slots)
                for ids in shares
            ]
        if self.tree.is_array and columns[0] is actions:
            self._heads[slots, actions.dtype, actions.shape] = whole[: len(whole) - actions.nbytes]
        return whole, None

    def for_some(
        self,
        env_ids: Sequence[int],
        columns: list[np.ndarray],
        slot: int,
        second_slot: int = 0,
        timed: bool = False,
        alone: int = TOGETHER,
    ) -> bytes:
        """The observations go into `slot`, and are copied to a `second_slot` that is not 0."""
        is_listed, count = type(env_ids) is not range, len(env_ids)
        body = _ORDER.pack(
            slot, second_slot, is_listed, timed, 0 if is_listed else env_ids[0], count
        )
        parts = [struct.pack(f"{count}i", *env_ids)] if is_listed else []
        objects = []
        for column in columns:
            body += column.dtype.char.encode()
            if column.dtype.hasobject:
                objects.append(column)
            else:
                parts.append(column.tobytes())
        for part in [*parts, dumps_with_code(objects)] if objects else parts:
            body += bytes(-(STEP_TAG.size + len(body)) % _ALIGNMENT) + part
        return step_frame(alone, body)


class StepOrder(NamedTuple):
    """What all commands with the same beginning say, and where the rest lies in them."""

    slot: int
    second_slot: int
    is_timed: bool
    needs_more: bool
    """Whether the worker has more to do after the step, whatever the envs return."""
    listed: slice | None
    arrays: list[tuple[tuple[int, ...], np.dtype[Any], slice] | None]
    objects: slice | None


class StepReader:
    """Reads the actions of `env_ids` from a command, or of the envs that the command lists."""

    def __init__(self, tree: Tree, env_ids: range, needs_pipe: bool = False) -> None:
        self._tree, self._env_ids, self._needs_pipe = tree, env_ids, needs_pipe
        self.dtypes = slice(_DTYPES_AT, _DTYPES_AT + len(tree.leaves))
        self.beginning = slice(CODE_AT, self.dtypes.stop)
        self._orders: dict[bytes, StepOrder] = {}

    def read(self, message: bytes) -> tuple[StepOrder, Sequence[int] | None, list[np.ndarray]]:
        """The order, its list of envs if it has one, and a column of actions for each leaf.

        The columns are copies, as an env may keep or edit its row.
        """
        order = self._orders.get(message[self.beginning]) or self._learn(message)
        *_, listed, arrays, pickled = order
        objects = pickled and pickle.loads(message[pickled])
        columns = []
        for array in arrays:
            if array:
                shape, dtype, part = array
                columns.append(np.ndarray(shape, dtype, message, part.start).copy())
            else:
                columns.append(objects.pop(0))  # type: ignore[union-attr]
        return order, listed and memoryview(message[listed]).cast("i"), columns

    def read_all(self, messages: Sequence[bytes]) -> tuple[Sequence[Any], list[np.ndarray]]:
        """Each command's list of envs, and the actions of all, one command after the other.

        All must have the same `dtypes`.
        """
        order, _, first = self.read(messages[0])
        kinds = set(map(operator.itemgetter(_IS_LISTED_AT), messages))
        if order.objects or kinds != {False}:
            _, listed, actions = zip(*map(self.read, messages), strict=True)
            return listed, [*map(np.concatenate, zip(*actions, strict=True))]
        table = np.frombuffer(b"".join(messages), "u1").reshape(len(messages), -1)
        return [None] * len(messages), [
            np.ndarray(
                (len(messages) * len(own), *own.shape[1:]), own.dtype, table[:, array[2]].copy()
            )
            for own, array in zip(first, filter(None, order.arrays), strict=True)
        ]

    def _learn(self, message: bytes) -> StepOrder:
        slot, second_slot, is_listed, is_timed, first, count = _ORDER.unpack_from(
            message, STEP_TAG.size
        )
        skipped, own = (
            (0, count) if is_listed else (self._env_ids.start - first, len(self._env_ids))
        )
        end = self.dtypes.stop

        def take(size: int) -> int:
            nonlocal end
            start = end + -end % _ALIGNMENT
            end = start + size
            return start

        listed = slice(take(4 * count), end) if is_listed else None
        arrays: list[Any] = []
        for leaf, dtype in zip(self._tree.leaves, message[self.dtypes].decode(), strict=True):
            if leaf.fixed:
                row = np.dtype(dtype).itemsize * math.prod(leaf.shape)
                start = take(count * row) + skipped * row
                arrays.append(
                    ((own, *leaf.shape), np.dtype(dtype), slice(start, start + own * row))
                )
            else:
                arrays.append(None)
        objects = None if all(arrays) else slice(take(0), None)
        needs_more = bool(second_slot or is_timed or self._needs_pipe)
        order = StepOrder(slot, second_slot, is_timed, needs_more, listed, arrays, objects)
        return self._orders.setdefault(message[self.beginning], order)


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
