"""Joining the curves of runs that differ only in their seed."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from vecenv._cli._curves import Curve


@dataclass(frozen=True)
class Band:
    positions: np.ndarray
    mean: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray


def seed_groups(curves: list[Curve]) -> list[list[Curve]]:
    """A seed that comes again is no further evidence, and so begins another group."""
    groups: dict[object, list[Curve]] = defaultdict(list)
    seen: Counter[object] = Counter()
    for curve in curves:
        seen[curve.identity] += 1
        key = (curve.identity.experiment, seen[curve.identity]) if curve.identity else curve.label
        groups[key].append(curve)
    return list(groups.values())


def band_of(group: list[Curve], x: str) -> Band | None:
    """Only where every run has a value, as the mean would jump where one begins or ends."""
    lines = [(getattr(curve.means, x), curve.means.values) for curve in group]
    lines = [(xs[np.isfinite(xs)], ys[np.isfinite(xs)]) for xs, ys in lines]
    if len(lines) < 2 or not all(xs.size for xs, _ in lines):
        return None
    first, last = max(xs[0] for xs, _ in lines), min(xs[-1] for xs, _ in lines)
    if first > last:
        return None
    positions = np.unique(np.concatenate([xs for xs, _ in lines]).clip(first, last))
    values = np.array([np.interp(positions, xs, ys) for xs, ys in lines])
    return Band(positions, values.mean(0), values.min(0), values.max(0))
