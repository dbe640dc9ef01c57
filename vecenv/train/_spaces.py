"""Walking Gymnasium's spaces, and storing them as JSON."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

_WIDEST_SAMPLED = np.float64(1e9)
_LONGEST_TEXT = 10_000


class SpaceLeaf(NamedTuple):
    path: list[Any]
    space: Space[Any]


class CategoryRanges(NamedTuple):
    first: list[int]
    last: list[int]


def leaves_of(space: Space[Any], path: tuple[Any, ...] = ()) -> Iterator[SpaceLeaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves_of(part, (*path, key))
    else:
        yield SpaceLeaf(list(path), space)


def name_of_leaf(root: str, path: list[Any]) -> str:
    return ".".join(map(str, [root, *path]))


def without_parts(tree: Any, paths: list[list[Any]]) -> Any:
    """A Dict space, or a dict of observations, without the entries at these paths."""
    if not (paths and isinstance(tree, Mapping)):
        return tree
    kept = [
        (key, without_parts(part, [path[1:] for path in paths if path[0] == key]))
        for key, part in tree.items()
        if [key] not in paths
    ]
    return spaces.Dict(kept) if isinstance(tree, spaces.Dict) else dict(kept)


def dict_entries(space: Space[Any], path: tuple[Any, ...] = ()) -> dict[str, list[Any]]:
    """The path of each entry of a Dict and of the Dicts in it, by a name such as "camera.depth"."""
    entries = {}
    for key, part in space.items() if isinstance(space, spaces.Dict) else ():
        entries[".".join(map(str, [*path, key]))] = [*path, key]
        entries |= dict_entries(part, (*path, key))
    return entries


def differing_part(root: str, one: Space[Any], other: Space[Any]) -> tuple[str, Any, Any]:
    """The name of the first leaf in which two unequal spaces differ, and what each has there."""
    leaves = [{name_of_leaf(root, path): x for path, x in leaves_of(each)} for each in (one, other)]
    for name in leaves[0] | leaves[1] if root not in leaves[0] | leaves[1] else ():
        if leaves[0].get(name) != leaves[1].get(name):
            return name, leaves[0].get(name, "missing"), leaves[1].get(name, "missing")
    return root, one, other


def category_ranges(space: Any) -> CategoryRanges:
    if isinstance(space, spaces.MultiBinary):
        count = int(np.prod(space.shape))
        return CategoryRanges([0] * count, [1] * count)
    first = np.ravel(space.start)
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return CategoryRanges(first.tolist(), (first + sizes - 1).tolist())


def space_to_json(space: Any) -> list[Any]:
    """For a user's network, which is built from the space where there is no env."""
    if isinstance(space, spaces.Dict):
        return ["Dict", [[key, space_to_json(part)] for key, part in space.items()]]
    if isinstance(space, spaces.Tuple):
        return ["Tuple", [*map(space_to_json, space)]]
    if isinstance(space, spaces.Box):
        bounds = [_compact(side) for side in (space.low, space.high)]
        return ["Box", *bounds, list(space.shape), str(space.dtype)]
    if isinstance(space, spaces.Discrete):
        return ["Discrete", int(space.n), int(space.start)]
    if isinstance(space, spaces.MultiDiscrete):
        return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist(), str(space.dtype)]
    if isinstance(space, spaces.MultiBinary):
        return ["MultiBinary", np.asarray(space.n).tolist()]
    return ["Text", getattr(space, "max_length", _LONGEST_TEXT)]


def space_from_json(stored: Any) -> Space[Any]:
    match stored:
        case ["Dict", list(parts)]:
            return spaces.Dict([(key, space_from_json(part)) for key, part in parts])
        case ["Tuple", list(parts)]:
            return spaces.Tuple(map(space_from_json, parts))
        case ["Box", low, high, list(shape), str(dtype)]:
            low, high = (np.broadcast_to(np.array(side, dtype), shape) for side in (low, high))
            return spaces.Box(low.copy(), high.copy(), dtype=np.dtype(dtype).type)
        case ["Discrete", int(count), int(start)]:
            return spaces.Discrete(count, start=start)
        case ["MultiDiscrete", list(counts), list(starts), str(dtype)]:
            return spaces.MultiDiscrete(counts, dtype, start=starts)
        case ["MultiBinary", shape]:
            return spaces.MultiBinary(shape)
        case ["Text", int(longest)]:
            return spaces.Text(longest)
    raise ValueError(f"{stored!r:.60} is no space")


def _compact(bound: np.ndarray) -> Any:
    """One value if all are equal. JSON has no infinity, so that is text."""
    values = bound.astype(object)
    values[np.isinf(bound)] = bound[np.isinf(bound)].astype(str)
    return values.flat[0] if len(np.unique(bound)) == 1 else values.tolist()


def probe_batch(space: Space[Any], rows: int) -> Any:
    """Observations to try a network on, the same each time."""
    batched = batch_space(space, rows)
    batched.seed(0)
    for _, leaf in leaves_of(batched):
        if isinstance(leaf, spaces.Box):  # Sampling up to a dtype's limits overflows.
            leaf.bounded_below &= leaf.low > -_WIDEST_SAMPLED
            leaf.bounded_above &= leaf.high < _WIDEST_SAMPLED
    return batched.sample()
