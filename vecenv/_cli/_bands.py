"""Joining the curves of runs that differ only in their seed."""

from dataclasses import dataclass

import numpy as np

from vecenv._cli._curves import Curve
from vecenv._cli._groups import mean_and_interval


@dataclass(frozen=True)
class Band:
    """The mean over the seeds, and the ends of its 95% interval."""

    positions: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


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
    return Band(positions, *mean_and_interval(values))
