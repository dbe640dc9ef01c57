"""What a network needs to know of an env's spaces, as plain data that a run can store."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

_SMALLEST_IMAGE_SIDE = 12
_LARGEST_BOUND = 1e6


@dataclass(frozen=True)
class Input:
    """One leaf of the observation. `kind` is image, vector, audio, text or categories."""

    path: list[Any]
    kind: str
    shape: list[int]
    low: list[int]
    high: list[int]
    """These two hold the first and last value of each category."""

    @property
    def channels_last(self) -> bool:
        return self.shape[-1] < _SMALLEST_IMAGE_SIDE


@dataclass(frozen=True)
class Output:
    """The action, flattened. `kind` is categories or continuous; an open bound is None."""

    kind: str
    shape: list[int]
    dtype: str
    low: list[Any]
    high: list[Any]


def inputs_of(space: Space[Any], path: tuple[Any, ...] = ()) -> Iterator[Input]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, part in parts:
            yield from inputs_of(part, (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        yield Input(list(path), "categories", list(space.shape or ()), *_ranges(space))
    elif isinstance(space, spaces.Box | spaces.MultiBinary | spaces.Text):
        yield Input(list(path), _kind_of(space), list(space.shape or ()), [], [])
    else:
        place = "".join(f"[{key!r}]" for key in path)
        raise TypeError(
            f"The observation{place} is a {type(space).__name__}, which the trainer cannot read. "
            "It takes Box, Discrete, MultiDiscrete, MultiBinary and Text, and a Dict or Tuple of "
            "them. Convert it with a --wrapper."
        )


def output_of(space: Space[Any]) -> Output:
    shape, dtype = list(space.shape or ()), str(space.dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Output("categories", shape, dtype, *_ranges(space))
    if isinstance(space, spaces.Box) and np.issubdtype(space.low.dtype, np.floating):
        low, high = (
            [float(bound) if abs(bound) < _LARGEST_BOUND else None for bound in side.flat]
            for side in (space.low, space.high)
        )
        return Output("continuous", shape, dtype, low, high)
    name = "Box of integers" if isinstance(space, spaces.Box) else type(space).__name__
    raise TypeError(
        f"The action space is a {name}, which the trainer cannot play. It takes Discrete, "
        "MultiDiscrete, MultiBinary and a Box of floats. Convert it with a --wrapper or, for Doom, "
        "pass --kwarg actions=groups."
    )


def _kind_of(space: Space[Any]) -> str:
    if isinstance(space, spaces.Text):
        return "text"
    shape = space.shape or ()
    if space.dtype == np.int16 and len(shape) == 2 and shape[0] > 256 and shape[1] <= 2:
        return "audio"
    sides = shape[-3:-1] if shape and shape[-1] < _SMALLEST_IMAGE_SIDE else shape[-2:]
    return "image" if len(sides) == 2 and min(sides) >= _SMALLEST_IMAGE_SIDE else "vector"


def _ranges(space: Any) -> tuple[list[int], list[int]]:
    if isinstance(space, spaces.MultiBinary):
        count = int(np.prod(space.shape))
        return [0] * count, [1] * count
    first = np.ravel(space.start)
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return first.tolist(), (first + sizes - 1).tolist()
