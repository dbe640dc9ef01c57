"""How the trainer reads observation and action spaces, as plain data that a run can store."""

import difflib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

# Walking Gymnasium's spaces, and storing them as JSON.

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
    """Store a space as JSON, so that a user's network can be built where there is no env."""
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


# How each leaf of an observation is read, as plain data that a run can store.

SMALLEST_IMAGE_SIDE = 12
_SMALLEST_FLAT_IMAGE_SIDE = 32
"""For floats in two axes, where a table of features is likelier than a picture."""
_PIXEL_RANGES = ((0, 1), (0, 255), (-1, 1))


@dataclass(frozen=True)
class Input:
    """`kind` is image, vector, audio, text or categories."""

    path: list[Any]
    kind: str
    shape: list[int]
    low: list[int] = field(default_factory=list)
    high: list[int] = field(default_factory=list)
    """These two hold the first and last value of each category."""
    channels_last: bool = False
    brightest: float = 1.0
    padded: bool = True
    """These three are an image's. Without padding, a CNN can miss its last rows and columns."""

    def __str__(self) -> str:
        if self.kind == "image":
            *planes, height, width = np.roll(self.shape, int(self.channels_last)).tolist()
            scale = f", divided by {self.brightest:g}" * (self.brightest != 1)
            depth = int(np.prod(planes))
            reading = f"an image of {height}x{width} with {depth} channel{'s' * (depth > 1)}{scale}"
        else:
            reading = {
                "vector": f"a vector of {int(np.prod(self.shape))} numbers",
                "categories": f"one-hot, {sum(self.high) - sum(self.low) + len(self.low)} wide",
                "audio": "sound, by its loudness in bands",
                "text": "text, by the words in it",
            }[self.kind]
        return f"{name_of_leaf('observation', self.path)} is read as {reading}"


def inputs_of(space: Space[Any], read_as: Mapping[str, str]) -> list[Input]:
    leaves = {name_of_leaf("observation", path): (path, leaf) for path, leaf in leaves_of(space)}
    readings = {}
    for key, reading in read_as.items():
        name = key if key in leaves else f"observation.{key}"
        if name not in leaves or not isinstance(leaves[name][1], spaces.Box | spaces.MultiBinary):
            boxes = [n for n, (_, leaf) in leaves.items() if isinstance(leaf, spaces.Box)]
            guess = difflib.get_close_matches(name, boxes, 1) or boxes
            raise ValueError(f"read_as names {key!r}, which is no Box here. Choose from {guess}.")
        readings[name] = reading
    return [_input(path, leaf, readings.get(name)) for name, (path, leaf) in leaves.items()]


def _input(path: list[Any], space: Space[Any], reading: str | None) -> Input:
    shape = list(space.shape or ())
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Input(path, "categories", shape, *category_ranges(space))
    if space.dtype is not None and space.dtype.kind == "U":  # Text, or MiniGrid's missions.
        return Input(path, "text", [])
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        keys = "".join(f"[{key!r}]" for key in path)
        raise TypeError(
            f"The observation{keys} is a {type(space).__name__}, which the trainer cannot read. "
            "It takes Box, Discrete, MultiDiscrete, MultiBinary and Text, and a Dict or Tuple of "
            "them. Convert it with a wrapper."
        )
    low, high = (
        np.asarray(getattr(space, side, n), float) for n, side in enumerate(("low", "high"))
    )
    if reading is None and _is_sound(space):
        return Input(path, "audio", shape)
    if reading == "vector" or (reading is None and not _is_picture(space, low, high)):
        return Input(path, "vector", shape)
    if len(shape) < 2 + (reading == "channels_last"):
        name = name_of_leaf("observation", path)
        raise ValueError(f"read_as takes {name} for {reading}, but its shape is {tuple(shape)}.")
    last = _has_channels_last(shape) if reading in (None, "image") else reading == "channels_last"
    brightest = float(high.max()) if 1 < high.max() < 1 << 16 else 1.0
    return Input(path, "image", shape, channels_last=last, brightest=brightest)


def _is_sound(space: Any) -> bool:
    shape = space.shape
    return bool(space.dtype == np.int16 and len(shape) == 2 and shape[0] > 256 and shape[1] <= 2)


def _is_picture(space: Any, low: np.ndarray, high: np.ndarray) -> bool:
    shape = list(space.shape)
    if len(shape) < 2 or np.ptp(low.clip(-1e9)) or np.ptp(high.clip(max=1e9)):
        return False
    sides = shape[-3:-1] if _has_channels_last(shape) else shape[-2:]
    if space.dtype.itemsize == 1:
        return bool(min(sides) >= SMALLEST_IMAGE_SIDE)
    least = SMALLEST_IMAGE_SIDE if len(shape) > 2 else _SMALLEST_FLAT_IMAGE_SIDE
    return (low.min(), high.max()) in _PIXEL_RANGES and min(sides) >= least


def _has_channels_last(shape: list[int]) -> bool:
    """Two equal sides are the picture's. Otherwise the channels are the shorter end."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    if middle >= SMALLEST_IMAGE_SIDE and middle in (first, last):
        return middle != last
    return last < first


# Each leaf of an action, as plain data that a run can store.

_AS_GOOD_AS_OPEN = 1e30
"""Some envs write the largest float for a bound that they do not have."""


@dataclass(frozen=True)
class Output:
    """Flattened. `kind` is categories or continuous, and an open bound is None."""

    path: list[Any]
    kind: str
    shape: list[int]
    dtype: str
    low: list[Any]
    high: list[Any]
    centre: list[float] = field(default_factory=list)
    radius: list[float] = field(default_factory=list)
    """The network's 0 is the `centre`, and its 1 a `radius` above that."""

    @property
    def sizes(self) -> list[int]:
        """How many choices each category has."""
        if self.kind != "categories":
            return []
        return [high - low + 1 for low, high in zip(self.low, self.high, strict=True)]

    def __str__(self) -> str:
        name = name_of_leaf("action", self.path)
        if self.sizes:
            return f"{name} is a choice among {' x '.join(map(str, self.sizes))}"
        low = min(centre - radius for centre, radius in zip(self.centre, self.radius, strict=True))
        high = max(centre + radius for centre, radius in zip(self.centre, self.radius, strict=True))
        return f"{name} is {len(self.low)} numbers, explored from {low:g} to {high:g} at first"


class _Range(NamedTuple):
    centre: float
    radius: float


def outputs_of(space: Space[Any]) -> list[Output]:
    return [_output(path, leaf) for path, leaf in leaves_of(space)]


def _output(path: list[Any], space: Space[Any]) -> Output:
    shape, dtype = list(space.shape or ()), str(space.dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Output(path, "categories", shape, dtype, *category_ranges(space))
    if isinstance(space, spaces.Box) and np.issubdtype(space.low.dtype, np.floating):
        low, high = (
            [float(bound) if math.isfinite(bound) else None for bound in side.flat]
            for side in (space.low, space.high)
        )
        centres, radii = zip(*map(_explored, low, high), strict=True)
        return Output(path, "continuous", shape, dtype, low, high, [*centres], [*radii])
    kind = "Box of integers" if isinstance(space, spaces.Box) else type(space).__name__
    raise TypeError(
        f"The {name_of_leaf('action', path)} space is a {kind}, which the trainer cannot play. It "
        "takes Discrete, MultiDiscrete, MultiBinary and a Box of floats, and a Dict or Tuple of "
        "them. Convert it with a wrapper."
    )


def _explored(low: float | None, high: float | None) -> _Range:
    low = None if low is None or low < -_AS_GOOD_AS_OPEN else low
    high = None if high is None or high > _AS_GOOD_AS_OPEN else high
    if low is not None and high is not None:
        return _Range((low + high) / 2, (high - low) / 2)
    bound, inward = (low, 1) if low is not None else (high, -1)
    if bound is None or bound * inward <= -1:
        return _Range(0.0, 1.0)
    radius = max(abs(bound) / 2, 1.0)
    return _Range(bound + inward * radius, radius)
