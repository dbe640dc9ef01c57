"""The layers of an env: itself and its wrappers. A *key* is "Layer.attribute"."""

import collections
import functools
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from vecenv._data.pickling import dumps
from vecenv._engine.worker.env import layers_of
from vecenv._engine.worker.recovery.state import plain


class Layers:
    def __init__(self, env: Any) -> None:
        self.by_name = _by_name(env)
        self.with_state_dict = {
            name: layer for name, layer in self.by_name.items() if _has_state_dict(type(layer))
        }
        self.hide_state = any(hasattr(type(layer), "_not_state") for layer in self.by_name.values())
        self.packages = {
            plain.package_of(base)
            for layer in self.by_name.values()
            for base in type(layer).__mro__
        }
        for holder in (*self.by_name.values(), env.action_space):
            _keep_attributes_fast(holder)

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for layer_name, layer in self.by_name.items():
            own = plain.attributes_of(layer)
            found.update(zip(_keys(layer_name, *own), own.values(), strict=True))
        return found

    def has(self, key: str) -> bool:
        return layer_of(key) in self.by_name

    def set(self, key: str, value: Any) -> None:
        plain.set_attribute(self.by_name[layer_of(key)], key.partition(".")[2], value)

    def delete(self, key: str) -> None:
        plain.delete_attribute(self.by_name[layer_of(key)], key.partition(".")[2])

    def state_dict(self, name: str) -> bytes:
        return dumps(self.with_state_dict[name].state_dict())

    def load_state_dict(self, name: str, pickled: bytes) -> None:
        self.with_state_dict[name].load_state_dict(pickle.loads(pickled))


def layer_of(key: str) -> str:
    return key.partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _keys(layer_name: str, *names: str) -> list[str]:
    """Kept, since every restore asks, and strings that are kept have their hashes ready."""
    return [f"{layer_name}.{name}" for name in names]


def by_unique_name(holders: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A name that comes again gets "#2", and so on."""
    counts, named = collections.Counter[str](), {}
    for given, holder in holders:
        counts[name := given.replace(".", "_")] += 1
        named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = holder
    return named


def _by_name(env: Any) -> dict[str, Any]:
    """Innermost first, so that adding a wrapper renames none."""
    return by_unique_name((type(layer).__name__, layer) for layer in reversed(layers_of(env)))


def _keep_attributes_fast(holder: Any) -> None:
    """After `vars`, older Pythons read attributes slowly while instances share their keys."""
    if sys.version_info < (3, 13):
        vars(holder)["_vecenv_probe"] = None
        vars(holder).popitem()  # It gives the dict keys of its own.


def _has_state_dict(kind: type) -> bool:
    """torch gives the pair to every `Module`, and there it says nothing about the env."""
    methods = [getattr(kind, name, None) for name in ("state_dict", "load_state_dict")]
    return all(methods) and not getattr(methods[0], "__module__", "").startswith("torch.")
