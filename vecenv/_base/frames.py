"""Resizing frames by area, with OpenCV's very pixels, in `frame_kernel.c` where that is known."""

import functools
import importlib
import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from vecenv._base.opencv import load_cv2

_LANES, _LARGEST_SIDE = 16, 16_384
_SLIVER = 1e-3
"""OpenCV leaves out a source pixel of which less than this is covered."""


@functools.cache
def kernel() -> ModuleType | None:
    """None if it was not built. On other processors, OpenCV may fuse operations and round less."""
    try:
        module = importlib.import_module("vecenv._base.frame_kernel")
    except ImportError:
        return None
    return module if os.uname().machine == "x86_64" else None


class AreaResize(NamedTuple):
    """From uint8 frames, gray or RGB, to `size`, which is (height, width)."""

    size: tuple[int, int]
    crop: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The margins to remove first: top, bottom, left and right."""
    channels_first: bool = False
    """Of a result in colour."""


def resize(how: AreaResize, frame: np.ndarray, out: np.ndarray, *pooled: np.ndarray) -> None:
    """Write the resized frame into `out`. All arrays must be contiguous.

    A third array becomes the maximum of itself and `frame`, and is resized in its place.
    """
    if prepared := _prepare(how, frame.shape):
        prepared(frame, out, *pooled)
        return
    cv2, (top, bottom, left, right) = load_cv2(), how.crop
    if pooled:
        frame = np.maximum(frame, pooled[0], out=pooled[0])
    frame = frame[top : frame.shape[0] - bottom, left : frame.shape[1] - right]
    frame = cv2.resize(frame, how.size[::-1], interpolation=cv2.INTER_AREA)
    is_planar = how.channels_first and frame.ndim == 3
    out[...] = frame.transpose(2, 0, 1) if is_planar else frame.reshape(out.shape)


@functools.lru_cache(maxsize=64)
def _prepare(how: AreaResize, shape: tuple[int, ...]) -> Callable[..., None] | None:
    """None where OpenCV takes another way: to enlarge, and for two whole ratios."""
    (height, width, *colors), (top, bottom, left, right) = shape, how.crop
    rows, columns, channels = height - top - bottom, width - left - right, math.prod(colors)
    ratios = rows / how.size[0], columns / how.size[1]
    if min(ratios) < 1 or all(ratio.is_integer() for ratio in ratios):
        return None
    if max(shape) > _LARGEST_SIDE or not (module := kernel()):
        return None
    down = height, how.size[0], *_tables(top, rows, how.size[0], 1)
    across = width, how.size[1], *_tables(left, columns, how.size[1], channels)
    best_variant = module.VARIANTS - 1
    plan = best_variant, down, across, channels, how.channels_first
    return functools.partial(module.resize, plan)


def _tables(margin: int, source: int, result: int, unit: int) -> tuple[bytes, bytes]:
    """Each output pixel's first source pixel, in `unit`s of bytes, and the weights tap by tap."""
    firsts, covers = zip(*(_cover(at, source, result) for at in range(result)), strict=True)
    weights = np.zeros((max(map(len, covers)), -(-result // _LANES) * _LANES), np.float32)
    for at, cover in enumerate(covers):
        weights[: len(cover), at] = cover
    return ((np.array(firsts, np.int32) + margin) * unit).astype(
        np.int32
    ).tobytes(), weights.tobytes()


def _cover(at: int, source: int, result: int) -> tuple[int, list[float]]:
    """The first source pixel under an output pixel, and the share of that one and the next."""
    ratio = 1 / (result / source)  # It rounds as OpenCV's does.
    start = at * ratio
    end, area = start + ratio, min(ratio, source - start)
    stop = min(math.floor(end), source - 1)
    first = min(math.ceil(start), stop)
    before = [first - start] * (first - start > _SLIVER)
    after = [min(end - stop, 1, area)] * (end - stop > _SLIVER)
    return first - len(before), [part / area for part in (*before, *[1] * (stop - first), *after)]
