"""Sharing the machine between the workers and the learner, and leaving it as it was found."""

import contextlib
import contextvars
import ctypes
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from vecenv._core.system import usable_cores
from vecenv.train._setup.blueprint import Blueprint
from vecenv.train._setup.settings import TrainSettings

_MOST_THREADS = 8
_NUMBERS_FOR_BFLOAT16 = 4000
_LARGEST_KEPT_BLOCK = 31 << 20
_accelerators = contextvars.ContextVar[tuple[Any, ...]]("accelerators", default=())
"""Modules such as `torch.cuda` whose generators will be put back, and so may be seeded."""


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
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"torch cannot use the device {name!r}: {reason}. Try the device cpu."
        ) from None


def seed_from(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def seed_generators(*entropy: int) -> None:
    """The global ones, from which an agent draws, and a user's network may."""
    seed = seed_from(*entropy)
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would reach every device.
    for module in _accelerators.get():
        getattr(module, "manual_seed_all", module.manual_seed)(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextlib.contextmanager
def kept_generators(device: str = "cpu") -> Iterator[None]:
    """Afterwards all that `seed_generators` seeds are as they were."""
    modules = {*_accelerators.get(), *[torch.cuda] * torch.cuda.is_initialized()}
    if hasattr(module := getattr(torch, torch.device(device).type, None), "get_rng_state"):
        modules.add(module)
    with contextlib.ExitStack() as stack:
        stack.callback(_accelerators.reset, _accelerators.set(tuple(modules)))
        for module in modules:
            for index in range(module.device_count()):
                stack.callback(module.set_rng_state, module.get_rng_state(index), index)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        yield


@contextlib.contextmanager
def borrowed_torch(device: str = "cpu") -> Iterator[None]:
    """Set torch up for the trainer. Afterwards its settings and all generators are as they were."""
    try:
        check_device(device)
    except ValueError:  # A finished run needs none, and any other reports it.
        device = "cpu"
    # Once it has freed such a block, glibc reuses smaller ones, and stops mapping fresh pages.
    np.empty(_LARGEST_KEPT_BLOCK, np.uint8)
    with kept_generators(device), trainer_settings():
        yield


# Torch's global settings, which the trainer sets and then gives back.

_DENORMAL = 1e-40


@contextlib.contextmanager
def trainer_settings() -> Iterator[None]:
    """The same for every caller, since a run's results depend on them."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":  # Only then, as it slows every call.
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        cudnn = torch.backends.cudnn
        for name, value in {"deterministic": True, "benchmark": False}.items():
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        stack.enter_context(_true_float32_products())
        flushed = not torch.tensor(_DENORMAL).mul(1).item()
        stack.callback(_flush_denormals_in_all_threads, flushed)
        torch.set_flush_denormal(True)  # Adam's moments decay to these, which are slow.
        yield


@contextlib.contextmanager
def _true_float32_products() -> Iterator[None]:
    """Muon's iteration diverges in TF32 or bfloat16."""
    # From torch 2.9 each backend has a precision of its own as well.
    backends = [getattr(each, "matmul", 0) for each in (torch.backends.cuda, torch.backends.mkldnn)]
    own: dict[Any, str] = {
        each: precision for each in backends if (precision := getattr(each, "fp32_precision", ""))
    }
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # The caller has set only those.
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in own.items():
            backend.fp32_precision = "none"  # It then follows `torch.backends.fp32_precision`.
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def _flush_denormals_in_all_threads(flush: bool) -> None:
    """Torch sets this for one thread, but OpenMP's threads keep what held when they started."""
    torch.set_flush_denormal(flush)
    threads = torch.get_num_threads()
    if threads > 1 and (in_each := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)):
        task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: torch.set_flush_denormal(flush))
        in_each(task, None, threads, 0)
