"""A GPU for a machine without one: CPU tensors that are tagged, and follow a device's rules."""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MAY_MIX = ("copy_", "__set__", "_has_compatible_shallow_copy_type")
_DRAWS = ("exponential_", "normal_", "randn_like", "uniform_", "dropout")


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


class StandInDevice(TorchFunctionMode):
    """No mixing of devices, no NumPy without a copy, a generator of its own, and on MPS no float64.

    `calls` has the names of the functions that have run on it.
    """

    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls, self.generator = kind, set(), torch.Generator()

    @contextlib.contextmanager
    def plugged_in(self):
        own = {
            "device_count": lambda: 1,
            "get_rng_state": lambda index: self.generator.get_state(),
            "set_rng_state": lambda state, index: self.generator.set_state(state),
            "manual_seed": self.generator.manual_seed,
        }
        if self.kind == "cuda":
            own["manual_seed_all"] = self.generator.manual_seed
        with mock.patch.multiple(getattr(torch, self.kind), **own), self:
            yield self

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("to", "cpu"):
            return self._moved(func, args, kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        is_ours = any(map(is_on_device, tensors))
        if is_ours and func == Tensor.device.__get__:
            return torch.device(self.kind)
        if name in _MAY_MIX:
            return func(*args, **kwargs)
        if is_ours:
            self._check(name, tensors, kwargs)
        if kwargs.get("device") is not None:
            is_ours, kwargs["device"] = torch.device(kwargs["device"]).type == self.kind, "cpu"
        if not is_ours:
            return func(*args, **kwargs)
        self.calls.add(name)
        with self._own_generator() if name in _DRAWS else contextlib.nullcontext():
            result = func(*args, **kwargs)
        return result.copy() if name == "numpy" else self._tagged(result)

    def _check(self, name, tensors, kwargs):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert {self.kind} device type tensor to numpy")
        indexes = name in ("__getitem__", "__setitem__") and is_on_device(tensors[0])
        if not indexes and any(each.ndim and not is_on_device(each) for each in tensors):
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device")

    def _moved(self, func, args, kwargs):
        tensor, copy = args[0], kwargs.pop("copy", False)
        device, dtype = torch.device("cpu"), None
        if func is not Tensor.cpu:
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
        was_ours = is_on_device(tensor)
        is_ours = was_ours if device is None else device.type == self.kind
        moved = tensor.to(dtype or tensor.dtype, copy=copy or is_ours != was_ours)
        return self._tagged(moved) if is_ours else moved

    def _tagged(self, result):
        for tensor in (each for each in tree_leaves(result) if isinstance(each, Tensor)):
            if self.kind == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            tensor.untyped_storage().on_device = True
        return result

    @contextlib.contextmanager
    def _own_generator(self):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.generator.get_state())
            yield
            self.generator.set_state(torch.get_rng_state())
