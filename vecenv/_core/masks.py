"""Action masks: where an env shows them, and how one becomes a flat row of bools.

A row has an entry for each *choice*: each value of a Discrete, and of every component of a
MultiDiscrete or MultiBinary, in the order of the action space. An env gives either that row, as in
sb3-contrib, or a mask that is nested as its action space is, as in Gymnasium's `Space.sample`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

MASK = "action_mask"
"""The key of a mask in an observation or an info."""
MASK_METHOD = "action_masks"
ORIGINS = {
    "observation": f"observation[{MASK!r}]",
    "info": f"info[{MASK!r}]",
    "method": f"{MASK_METHOD}()",
}
"""The sources of masks, and what messages call them. The first one that an env has counts."""

_EITHER = 2
"""In Gymnasium's mask of a MultiBinary, 0 and 1 fix a component, and this leaves it open."""

LeafPath = Sequence[Any]
"""The keys and indices that lead to a leaf of a Dict or Tuple."""


class _Misfit(Exception):
    """Holds the path of the part of a mask that does not fit, and what is wrong with it."""


def is_mask_leaf(path: LeafPath) -> bool:
    """Whether the leaf of an observation at `path` is a mask, or part of one, at any depth."""
    return MASK in path


def find_mask(observation: Any, info: Any) -> tuple[str, Any]:
    """The source that holds a mask and that mask, or "" and None. Spaces and batches work too."""
    for source, holder in (("observation", observation), ("info", info)):
        # `in` would ask a Dict space whether the key is one of its samples.
        if isinstance(holder, Mapping) and MASK in holder.keys():  # noqa: SIM118
            return source, holder[MASK]
    return "", None


def choice_counts(space: Space[Any] | np.ndarray) -> list[int]:
    """How many choices each discrete component has, of an action or a slice of its `nvec`."""
    if isinstance(space, np.ndarray):
        return space.ravel().tolist()
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space.spaces
        return [count for part in parts for count in choice_counts(part)]
    return []


def flatten_mask(mask: Any, action_space: Space[Any], origin: str) -> np.ndarray:
    """A new row of bools, true for the legal choices. None allows all the choices of its part.

    Raises:
        ValueError: The mask does not fit the actions. The message calls it `origin`.
    """
    try:
        return _flatten(mask, action_space, ())
    except _Misfit as misfit:
        path, problem = misfit.args
    part = "its part " + "".join(f"[{key!r}]" for key in path) if path else "it"
    raise ValueError(
        f"{origin} must say which of the {sum(choice_counts(action_space))} choices are legal, but "
        f"{part} {problem}. Give it an entry for each choice, in one flat row or nested as "
        f"{action_space} is."
    )


def sample_legal(
    space: Any, action: Any, row: Iterator[Any], generator: np.random.Generator
) -> Any:
    """Draw each choice of `action` anew, from those that the next entries of a flat mask allow."""
    if isinstance(space, spaces.Dict):
        return {key: sample_legal(part, action[key], row, generator) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(
            sample_legal(*part, row, generator) for part in zip(space, action, strict=True)
        )
    if not (sizes := choice_counts(space)):
        return action
    allowed = [np.flatnonzero(np.fromiter(row, bool, size)) for size in sizes]
    drawn = [generator.choice(each) if each.size else 0 for each in allowed]
    return (np.reshape(drawn, space.shape) + getattr(space, "start", 0)).astype(space.dtype)


def allow_all(mask_space: Space[Any]) -> np.ndarray:
    """The value of one leaf of a mask that allows every choice."""
    value = _EITHER if np.all(_highest(mask_space) == _EITHER) else 1
    return np.full(mask_space.shape or (), value, mask_space.dtype)


def check_mask_space(mask_space: Space[Any], action_space: Space[Any]) -> None:
    """Raise a ValueError unless the masks of this part of an observation fit the actions."""

    def example(space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: example(part) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(example, space))
        # A space of zeros and ones is not meant for Gymnasium's mask of a MultiBinary.
        highest = _highest(space)
        return np.full(space.shape or (), highest, space.dtype if np.max(highest) > 1 else bool)

    flatten_mask(example(mask_space), action_space, ORIGINS["observation"])


def position_in_row(mask_path: LeafPath, action_paths: Sequence[LeafPath]) -> int:
    """The index of the first leaf of an action that a leaf of a nested mask is for.

    Sorting by it puts a mask's leaves in the order of the row. Those for no action come last.
    """
    for index, action_path in enumerate(action_paths):
        if all(ours == theirs for ours, theirs in zip(mask_path, action_path, strict=False)):
            return index
    return len(action_paths)


def binary_choices(mask: Any) -> tuple[Any, Any]:
    """Two boolean arrays: where Gymnasium's mask of a MultiBinary allows a 0, and where a 1."""
    return mask != 1, mask != 0


def _flatten(mask: Any, space: Any, path: tuple[Any, ...]) -> np.ndarray:
    if type(mask) is not np.ndarray:
        if mask is None:
            return np.ones(sum(choice_counts(space)), bool)
        if isinstance(mask, Mapping):
            return _flatten_dict(mask, space, path)
        if _is_nested(mask) and len(parts := _parts(space)) == len(mask):
            return _joined([_flatten(mask[i], part, (*path, i)) for i, part in enumerate(parts)])
    entries, choices = _entries(mask, path), sum(choice_counts(space))
    if len(entries) == choices:
        return entries.astype(bool)
    if isinstance(space, spaces.MultiBinary) and _is_binary_form(mask, choices):
        return np.stack(binary_choices(entries), 1).ravel()
    raise _Misfit(path, f"has {len(entries)} entries for {choices} choices")


def _flatten_dict(mask: Mapping[Any, Any], space: Any, path: tuple[Any, ...]) -> np.ndarray:
    if not isinstance(space, spaces.Dict):
        raise _Misfit(path, "is a dict, but its action is no Dict")
    for key, part in space.items():
        if key not in mask and choice_counts(part):
            raise _Misfit((*path, key), "is missing")
    return _joined([_flatten(mask.get(key), part, (*path, key)) for key, part in space.items()])


def _entries(mask: Any, path: tuple[Any, ...]) -> np.ndarray:
    """The numbers of an array, or of rows that follow one another."""
    if _is_nested(mask):
        return _joined([_entries(row, (*path, i)) for i, row in enumerate(mask)])
    entries = np.asarray(mask).ravel()
    if entries.dtype.kind not in "biuf":
        raise _Misfit(path, f"is {mask!r:.80}, where numbers or bools belong")
    return entries


def _is_nested(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0])


def _is_binary_form(mask: Any, choices: int) -> bool:
    """Bools would more likely say which buttons are available, and not which must be pressed."""
    if not (isinstance(mask, np.ndarray) and mask.dtype.kind in "iu"):
        return False
    return 2 * mask.size == choices and bool(((mask >= 0) & (mask <= _EITHER)).all())


def _parts(space: Any) -> Sequence[Any]:
    """What the items of a tuple of masks are for. Slices of `nvec` are far cheaper than spaces."""
    if isinstance(space, spaces.Tuple):
        return space.spaces
    if isinstance(space, spaces.MultiDiscrete):
        space = space.nvec
    if isinstance(space, np.ndarray) and space.ndim:
        return [space[i, ...] for i in range(len(space))]
    return ()


def _joined(rows: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(rows) if rows else np.ones(0, bool)


def _highest(space: Any) -> Any:
    if isinstance(space, spaces.Box):
        return space.high
    return space.start + space.nvec - 1 if isinstance(space, spaces.MultiDiscrete) else 1
