"""NumPy's values as trees. NumPy's own pickles change between versions, and trust their input."""

import functools
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from vecenv._core.checks import whole_number

_LARGEST_POOL = 1024


def describe(dtype: np.dtype[Any]) -> Any:
    return dtype_to_descr(dtype) if dtype.names else dtype.str


def holds_only_bytes(dtype: np.dtype[Any]) -> bool:
    return not dtype.hasobject and dtype.kind != "T" and dtype.itemsize > 0


@functools.lru_cache(maxsize=256)
def is_plain(dtype: np.dtype[Any]) -> bool:
    """False also for another package's type, such as bfloat16, which is described as raw bytes."""
    return holds_only_bytes(dtype) and descr_to_dtype(describe(dtype)) == dtype


def is_number(value: Any) -> bool:
    """A row of a structured array is none: it can change, and the array changes with it."""
    kind = type(value)
    is_scalar = issubclass(kind, np.generic) and not issubclass(kind, np.void)
    return is_scalar and kind is value.dtype.type and is_plain(value.dtype)


def owner_of(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def lender_of(array: np.ndarray) -> type:
    """The kind of object that holds its memory."""
    return type(array.base.obj if isinstance(array.base, memoryview) else array.base)


def checked_dtype(description: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = descr_to_dtype(description)
    if not holds_only_bytes(dtype):
        raise ValueError(f"{description!r} is no dtype of plain values")
    return dtype


def memory_order(array: np.ndarray) -> list[int]:
    """Its axes from the slowest to the fastest. Sums round differently in another order."""
    if array.flags.c_contiguous:
        return [*range(array.ndim)]
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def copy_in_order(values: np.ndarray, axes: list[int]) -> np.ndarray:
    if axes == [*range(values.ndim)]:
        return values.copy()
    arranged = values.transpose(axes).copy().transpose(np.argsort(axes).tolist())
    return arranged.copy("K")  # The same layout, in memory of its own.


def is_dense(array: np.ndarray) -> bool:
    return bool(array.transpose(memory_order(array)).flags.c_contiguous)


def offset_in(owner: np.ndarray, view: np.ndarray) -> int:
    return int(view.__array_interface__["data"][0] - owner.__array_interface__["data"][0])


def view_of(
    owner: np.ndarray, description: Any, shape: list[int], offset: int, strides: list[int]
) -> np.ndarray:
    """NumPy checks that it lies within the owner."""
    if not (holds_only_bytes(owner.dtype) and is_dense(owner)):
        raise ValueError("a view needs a dense array of plain values")
    return np.ndarray(shape, checked_dtype(description), owner.ravel("K"), offset, strides)


def seeds_of(generator: Any) -> Any:
    """The `SeedSequence` from which it spawns, if it has one."""
    bits = getattr(generator, "bit_generator", None)
    seeds = getattr(bits, "seed_seq", generator)
    return seeds if type(seeds) is np.random.SeedSequence else None


def seeds_state(seeds: Any) -> list[Any]:
    entropy = np.asarray(seeds.entropy, object).tolist()
    numbers = [*map(int, entropy)] if isinstance(entropy, list) else int(entropy)
    return [numbers, [*map(int, seeds.spawn_key)], seeds.pool_size, seeds.n_children_spawned]


def set_seeds_state(seeds: Any, state: list[Any]) -> None:
    entropy, spawn_key, pool_size, spawned = state
    if whole_number("a generator's pool_size", pool_size, 4) > _LARGEST_POOL:
        raise ValueError(f"a generator's pool_size must be at most {_LARGEST_POOL}")
    # Its counter is read-only, and its generator takes no other sequence.
    seeds.__init__(entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=spawned)
