"""A torch module's attributes outside its `state_dict`: finding, saving and restoring them."""

import collections
import contextlib
import io
import pickle
import random
import sys
from collections.abc import Iterable, Mapping
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vecenv.train._fingerprint import fingerprint

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
Packed = tuple[Tensor, list[Tensor]]
"""A pickle's bytes, and the tensors that it refers to. A run's files can hold both."""


def loose_attributes(module: nn.Module) -> dict[str, Any]:
    """Those that the `state_dict` leaves out, by their paths."""
    saved, found = module.state_dict(), {}
    for path, part in module.named_modules():
        plain = {name: x for name, x in vars(part).items() if name not in _OF_EVERY_MODULE}
        for name, value in (plain | dict(part.named_buffers(recurse=False))).items():
            if (key := f"{path}.{name}".lstrip(".")) not in saved:
                found[key] = value
    return found


def fingerprints_of_attributes(module: nn.Module) -> dict[str, str]:
    attributes = loose_attributes(module).items()
    return {name: fingerprint(value, generators=True) for name, value in attributes}


class Packer:
    """Pickles values so that loading them imports nothing, and so runs no code from a file.

    They may use Python's containers, NumPy's arrays and generators, tensors, and the classes and
    functions in `examples`. Each of `parts` is stored by its name, and comes back as itself.
    """

    def __init__(
        self, examples: Iterable[Any] = (), parts: Mapping[str, Any] = {}, device: str = "cpu"
    ) -> None:
        self._known, self._device = dict(parts), device
        self._names = {id(part): name for name, part in parts.items()}
        for example in (*_plain_examples(), *examples):
            with contextlib.suppress(Exception):  # An object's own `__reduce__` may raise anything.
                self._pack(example, is_example=True)

    def can_pack(self, value: Any) -> bool:
        try:
            self.unpack(self.pack(value))
        except Exception:
            return False
        return True

    def pack(self, value: Any) -> Packed:
        return self._pack(value, is_example=False)

    def unpack(self, packed: Packed) -> Any:
        data, tensors = packed
        known, device = self._known, self._device

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: Any) -> Any:
                if not isinstance(name, str):
                    number, was_on_device = name
                    return tensors[number].to(device if was_on_device else "cpu")
                return known[name] if name in known else self.find_class("", name)

            def find_class(self, module: str, name: str) -> Any:
                raise ValueError(
                    f"resume.pt holds a {name}, which this run's extensions no longer have. Put "
                    "their code back as it was, or start a new run with --init."
                )

        return Unpickler(io.BytesIO(data.numpy().tobytes())).load()

    def _pack(self, value: Any, is_example: bool) -> Packed:
        tensors: list[Tensor] = []

        def reference(part: Any) -> Any:
            if is_example and _is_code(part) and id(part) not in self._names:
                self._learn(part)
            if id(part) in self._names:
                return self._names[id(part)]
            if isinstance(part, Tensor):
                tensors.append(part.detach().to("cpu", copy=True))
                return len(tensors) - 1, part.device.type != "cpu"
            return None

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> Any:
                # A method is pickled as a call of `getattr`, through which any code is in reach.
                if isinstance(part, MethodType) or part is getattr:
                    raise pickle.PicklingError(part)
                if (name := reference(part)) is None and _is_code(part):
                    raise pickle.PicklingError(part)
                return name

        Pickler(file := io.BytesIO(), protocol=4).dump(value)
        return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8), tensors

    def _learn(self, code: Any) -> None:
        """Without its module, which differs between versions of NumPy."""
        name = code.__qualname__
        while name in self._known:
            name += "'"
        self._known[name], self._names[id(code)] = code, name


def _is_code(value: Any) -> bool:
    """A class, or a function of Python, C or Cython."""
    return callable(value) and hasattr(value, "__qualname__")


def _plain_examples() -> list[Any]:
    return [
        *(int, float, bool, str, list, dict, set, 1j, range(1), random.Random(0)),
        *(collections.deque(), collections.Counter(), collections.defaultdict()),
        *(collections.OrderedDict(), np.zeros(1), np.float32(0), np.random.default_rng(0)),
        *(np.random.RandomState(0), torch.Generator()),
    ]


class ChangedAttributes:
    """Saves those of a module's loose attributes that are no longer as they were built."""

    def __init__(self, module: nn.Module, device: str) -> None:
        self._module, self._as_built = module, fingerprints_of_attributes(module)
        parts = dict(module.named_modules()) | module.state_dict(keep_vars=True)
        home = vars(sys.modules.get(type(module).__module__, object))
        own_classes = [
            each
            for each in home.values()
            if isinstance(each, type) and each.__module__ == type(module).__module__
        ]
        named_parts = {f"self.{path}": part for path, part in parts.items()}
        self._packer = Packer(
            [*loose_attributes(module).values(), *own_classes], named_parts, device
        )

    def save(self) -> tuple[Packed, list[str]]:
        """Those that can be stored, and the names of those that cannot."""
        attributes, now = loose_attributes(self._module), fingerprints_of_attributes(self._module)
        changed = {
            name: x for name, x in attributes.items() if now[name] != self._as_built.get(name)
        }
        storable = {name: value for name, value in changed.items() if self._packer.can_pack(value)}
        return self._packer.pack(storable), [name for name in changed if name not in storable]

    def restore(self, packed: Packed) -> None:
        for path, value in self._packer.unpack(packed).items():
            owner, _, name = path.rpartition(".")
            setattr(self._module.get_submodule(owner), name, value)
