"""Turning frames into one RGB picture."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Image = NDArray[np.uint8]


def tile_images(frames: Iterable[ArrayLike]) -> Image:
    """Lay `frames` out row by row in one new uint8 RGB image.

    The grid has `ceil(sqrt(n))` rows, as in Stable-Baselines3. Frames may be gray, RGB or RGBA,
    channels last. Each sits at the top left of a cell that fits the largest; the rest is black.

    >>> tile_images([np.zeros((10, 20), np.uint8)] * 5).shape
    (30, 40, 3)
    """
    images = [as_rgb(frame, f"Frame {i}") for i, frame in enumerate(frames)]
    if not images:
        raise ValueError("There is nothing to tile: pass at least one frame.")
    rows = math.ceil(math.sqrt(len(images)))
    columns = math.ceil(len(images) / rows)
    height = max(image.shape[0] for image in images)
    width = max(image.shape[1] for image in images)
    grid = np.zeros((rows * height, columns * width, 3), np.uint8)
    for i, image in enumerate(images):
        top, left = i // columns * height, i % columns * width
        grid[top : top + image.shape[0], left : left + image.shape[1]] = image
    return grid


def as_rgb(frame: ArrayLike | None, name: str = "The frame") -> Image:
    """`frame` as uint8 of shape (height, width, 3); it may be a read-only view."""
    if frame is None or isinstance(frame, str):
        raise ValueError(
            f"{name} is {'None' if frame is None else 'text'}, not an image. "
            "Make the env with render_mode='rgb_array'."
        )
    given = np.asarray(frame)
    image = given[..., None] if given.ndim == 2 else given
    if image.ndim != 3 or image.shape[2] not in (1, 3, 4) or image.size == 0:
        channels_first = given.ndim == 3 and given.shape[0] in (1, 3, 4)
        raise ValueError(
            f"{name} has shape {given.shape}; expected (height, width) or "
            "(height, width, channels) with 1, 3 or 4 channels."
            + (" Move the channels last with np.moveaxis(frame, 0, -1)." if channels_first else "")
        )
    return np.broadcast_to(_as_bytes(image[..., :3], name), (*image.shape[:2], 3))


def _as_bytes(image: np.ndarray, name: str) -> Image:
    if image.dtype == np.uint8:
        return image
    kind = image.dtype.kind
    if kind in "iu" and image.min() >= 0 and image.max() <= 255:
        return image.astype(np.uint8)
    if kind in "fb" and image.min() >= 0 and image.max() <= 1:
        return np.rint(image * 255.0).astype(np.uint8)
    span = f" from {image.min()} to {image.max()}" if kind in "iuf" else ""
    raise ValueError(
        f"{name} holds {image.dtype} values{span}; "
        "scale it to integers in 0..255 or floats in 0..1."
    )
