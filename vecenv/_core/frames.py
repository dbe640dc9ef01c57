"""Resizing frames by area, with OpenCV's very pixels, in `frame_kernel.c` where that is known."""

import functools
import importlib
import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from vecenv._core.imports import load_cv2

_LANES, _LARGEST_SIDE = 16, 16_384
_SLIVER = 1e-3
"""OpenCV leaves out a source pixel of which less than this is covered."""


@functools.cache
def kernel() -> ModuleType | None:
    """None if it was not built. On other processors, OpenCV may fuse operations and round less."""
    try:
        module = importlib.import_module("vecenv._core.frame_kernel")
    except ImportError:
        return None
    return module if os.uname().machine == "x86_64" else None


class AreaResize(NamedTuple):
    """Resizes uint8 frames of one `shape`, gray or RGB, to `size`, which is (height, width)."""

    shape: tuple[int, ...]
    size: tuple[int, int]
    crop: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The margins to remove first: top, bottom, left and right."""
    channels_first: bool = False
    """Of a result in colour."""


@functools.lru_cache(maxsize=64)
def resizer(how: AreaResize) -> Callable[..., None]:
    """A function of a frame and the array for its result. All arrays must be contiguous.

    A third array becomes the maximum of itself and the frame, and is resized in the frame's place.
    """
    if (module := kernel()) and (plan := _plan(how)):
        best_variant = module.VARIANTS - 1
        return functools.partial(module.resize, (best_variant, *plan))
    return functools.partial(_resize_with_opencv, how)


def _resize_with_opencv(
    how: AreaResize, frame: np.ndarray, out: np.ndarray, pooled: np.ndarray | None = None
) -> None:
    cv2, (top, bottom, left, right) = load_cv2(), how.crop
    if pooled is not None:
        frame = np.maximum(frame, pooled, out=pooled)
    frame = frame[top : frame.shape[0] - bottom, left : frame.shape[1] - right]
    frame = cv2.resize(frame, how.size[::-1], interpolation=cv2.INTER_AREA)
    is_planar = how.channels_first and frame.ndim == 3
    out[...] = frame.transpose(2, 0, 1) if is_planar else frame.reshape(out.shape)


def _plan(how: AreaResize) -> tuple[Any, ...] | None:
    """None where OpenCV takes another way: to enlarge, and for two whole ratios."""
    (height, width, *colors), (top, bottom, left, right) = how.shape, how.crop
    rows, columns, channels = height - top - bottom, width - left - right, math.prod(colors)
    ratios = rows / how.size[0], columns / how.size[1]
    if min(ratios) < 1 or all(map(float.is_integer, ratios)) or max(how.shape) > _LARGEST_SIDE:
        return None
    down = height, how.size[0], *_tables(top, rows, how.size[0], 1)
    across = width, how.size[1], *_tables(left, columns, how.size[1], channels)
    return down, across, channels, how.channels_first


def _tables(margin: int, source: int, result: int, pixel_bytes: int) -> tuple[bytes, bytes]:
    """Where each output pixel's first source pixel lies, and the weights tap by tap."""
    firsts, covers = zip(*(_cover(at, source, result) for at in range(result)), strict=True)
    weights = np.zeros((max(map(len, covers)), -(-result // _LANES) * _LANES), np.float32)
    for at, cover in enumerate(covers):
        weights[: len(cover), at] = cover
    offsets = np.array([(margin + first) * pixel_bytes for first in firsts], np.int32)
    return offsets.tobytes(), weights.tobytes()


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
