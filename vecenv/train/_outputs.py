"""Each leaf of an action, as plain data that a run can store."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from vecenv.train._spaces import category_ranges, leaves_of, name_of_leaf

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
