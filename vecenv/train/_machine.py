"""Sharing the machine between the workers and the learner, and leaving it as it was found."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from vecenv._base.system import usable_cores
from vecenv.train._blueprint import Blueprint
from vecenv.train._settings import TrainSettings

_MOST_THREADS = 8
_DENORMAL = 1e-40
_NUMBERS_FOR_BFLOAT16 = 4000
_LARGEST_KEPT_BLOCK = 31 << 20


def worker_keywords(settings: TrainSettings) -> dict[str, Any]:
    workers, cores = settings.workers, usable_cores()
    if settings.nodes:
        return {"num_nodes": settings.nodes, "num_workers": workers or None}
    if not workers and cores > 4 and settings.device == "cpu":  # The learner needs some too.
        workers = min(cores // 2, settings.num_envs)
    return {"num_workers": workers or None}


def learner_threads(settings: TrainSettings, workers: int, has_images: bool) -> int:
    spare_cores = usable_cores() - (0 if settings.nodes else workers)
    return settings.threads or (min(max(spare_cores, 1), _MOST_THREADS) if has_images else 1)


def precision(settings: TrainSettings, blueprints: list[Blueprint], has_own_network: bool) -> str:
    """bfloat16 pays only where the CPU has instructions for it, and the images are large."""
    if settings.precision != "auto":
        return settings.precision
    sizes = [math.prod(x.shape) for each in blueprints for x in each.inputs if x.kind == "image"]
    pays = max(sizes, default=0) >= _NUMBERS_FOR_BFLOAT16 and settings.device == "cpu"
    has_it = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return "bfloat16" if pays and has_it and not has_own_network else "float32"


def check_device(name: str) -> None:
    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"torch cannot use the device {name!r}: {reason}. Try the device cpu."
        ) from None


def seed_generators(*entropy: int) -> None:
    """The global ones, from which an agent draws, and a user's network may."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    # Without CUDA in use, `manual_seed` would leave a seed waiting for the caller's first use.
    (torch if torch.cuda.is_initialized() else torch.default_generator).manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextlib.contextmanager
def borrowed_torch() -> Iterator[None]:
    """Set torch up for the trainer. Afterwards its settings and all generators are as they were."""
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    flushed = not torch.tensor(_DENORMAL, dtype=torch.float32).mul(1).item()
    numpy_state, python_state = np.random.get_state(), random.getstate()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    # Once it has freed such a block, glibc reuses smaller ones, and stops mapping fresh pages.
    np.empty(_LARGEST_KEPT_BLOCK, np.uint8)
    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
        try:
            torch.set_num_threads(1)
            torch.set_default_dtype(torch.float32)
            torch.set_flush_denormal(True)  # Adam's moments decay to these, which are slow.
            yield
        finally:
            torch.set_flush_denormal(flushed)
            torch.set_default_dtype(dtype)
            torch.set_num_threads(threads)
            np.random.set_state(numpy_state)
            random.setstate(python_state)
