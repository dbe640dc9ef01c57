"""Finding what a policy keeps in its attributes while it plays, which a new worker would lack."""

import inspect
import pickle
import sys
import zlib
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from vecenv._base.errors import ignoring


def attribute_checksums(policy: Any, generators: Iterable[Any]) -> dict[str, int]:
    """By name, for the policy and those that it wraps. `generators` are left out."""
    checksums: dict[str, int] = {}
    ignored, owners, seen = set(map(id, generators)), [policy], set()
    for owner in owners:
        if inspect.ismethod(owner):
            owner = owner.__self__
        if id(owner) in seen:
            continue
        seen.add(id(owner))
        for name, value in _attributes_of(owner).items():
            checksum = _Checksum(checksums.get(name, 0))
            with ignoring(Exception):  # What cannot be pickled counts as far as it got.
                _Reader(checksum, ignored, owners).dump(value)
            checksums[name] = checksum.value
    return checksums


def _attributes_of(owner: Any) -> dict[str, Any]:
    if not (isinstance(owner, FunctionType) or _is_wrapper(owner)):
        with ignoring(Exception):
            if state := owner.__getstate__():  # It leaves out what the policy can make anew.
                return {f"{type(owner).__name__}.{name}": value for name, value in state.items()}
    return {f"the variables of {getattr(owner, '__name__', type(owner).__name__)}": owner}


def _is_wrapper(value: Any) -> bool:
    """vecenv's own wrappers remember nothing that matters, unlike the policy within."""
    return type(value).__module__.startswith("vecenv.") and hasattr(type(value), "_inner_policy")


class _Checksum:
    def __init__(self, value: int) -> None:
        self.value = value

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class _Reader(pickle.Pickler):
    """Its pickles are never loaded, so a stand-in needs only the contents of what it replaces."""

    def __init__(self, checksum: _Checksum, ignored: set[int], inner_policies: list[Any]) -> None:
        super().__init__(checksum, pickle.HIGHEST_PROTOCOL)
        self._ignored, self._inner_policies = ignored, inner_policies

    def reducer_override(self, value: Any) -> Any:
        contents: Any = None
        torch: Any = sys.modules.get("torch")
        if _is_wrapper(value):
            self._inner_policies.append(value._inner_policy())
        elif isinstance(value, FunctionType):
            contents = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__
        elif torch and isinstance(value, torch.Tensor):
            contents = value.detach().cpu().flatten().view(torch.uint8).numpy()
        elif value is object or not (
            id(value) in self._ignored or isinstance(value, type | ModuleType)
        ):
            return NotImplemented
        return object, (), contents
