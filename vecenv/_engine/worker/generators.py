"""The global random generators, which some envs and most policies draw from."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np


def seed_globals(entropy: list[int]) -> None:
    numpy_seed, python_seed = np.random.SeedSequence(entropy).generate_state(2).tolist()
    np.random.seed(numpy_seed)
    random.seed(python_seed)


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """Whatever is drawn inside the block, later draws are the same."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
