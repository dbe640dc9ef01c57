"""Torch's global settings, which the trainer sets and then gives back."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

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
