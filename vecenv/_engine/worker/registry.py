"""Carrying the parent's Gymnasium registrations to a fresh interpreter."""

import dataclasses
import pickle
import warnings
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id

from vecenv._base.errors import ignoring


def pack_registry() -> dict[str, bytes]:
    packed = {}
    for env_id, spec in list(gymnasium.registry.items()):
        with ignoring(Exception):  # An id that nobody uses must not stop the start.
            if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
                creator: Any = load_env_creator(spec.entry_point)
                spec = dataclasses.replace(spec, entry_point=creator)
            packed[env_id] = cloudpickle.dumps(vars(spec))
    return packed


def adopt_registry(packed: dict[str, bytes]) -> None:
    for env_id, pickled in packed.items():
        spec = object.__new__(_SealedSpec)
        spec.id = env_id
        spec.namespace, spec.name, spec.version = parse_env_id(env_id)
        spec.sealed = pickled
        gymnasium.registry[env_id] = spec
    # A factory may import the module that registered these ids in the parent.
    warnings.filterwarnings("ignore", message=".*Overriding environment")


class _SealedSpec(EnvSpec):
    """A spec that is unpickled on first use, because that imports whatever it refers to."""

    sealed: bytes

    def __getattribute__(self, name: str) -> Any:
        if name not in ("id", "namespace", "name", "version"):
            fields = object.__getattribute__(self, "__dict__")
            fields.update(pickle.loads(fields["sealed"]))
            del fields["sealed"]
            self.__class__ = EnvSpec  # type: ignore[assignment]
        return object.__getattribute__(self, name)
