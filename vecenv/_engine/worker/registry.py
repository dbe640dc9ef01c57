"""Carrying the parent's Gymnasium registrations to a fresh interpreter."""

import dataclasses
import pickle
import sys
import traceback
import warnings
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id

from vecenv._base.errors import ignoring
from vecenv._data.pickling import dumps_with_code


class PackedRegistry(NamedTuple):
    specs: dict[str, bytes]
    modules: frozenset[str]
    """Those that the parent has imported, so that their registrations are among `specs`."""

    @staticmethod
    def here() -> "PackedRegistry":
        specs = {}
        for env_id, spec in list(gymnasium.registry.items()):
            with ignoring(Exception):  # An id that nobody uses must not stop the start.
                entry = spec.entry_point
                if isinstance(entry, str) and entry.startswith(("__main__:", "__mp_main__:")):
                    creator: Any = load_env_creator(entry)
                    spec = dataclasses.replace(spec, entry_point=creator)
                specs[env_id] = dumps_with_code(vars(spec))
        return PackedRegistry(specs, frozenset(sys.modules) - {"__main__", "__mp_main__"})

    def adopt(self) -> None:
        registry = gymnasium.registry
        for env_id, pickled in self.specs.items():
            spec = registry[env_id] = object.__new__(_SealedSpec)
            spec.id, spec.sealed = env_id, pickled
            spec.namespace, spec.name, spec.version = parse_env_id(env_id)
        guarded = _Registry(registry)
        guarded.parents = self
        gymnasium.registry = gymnasium.envs.registry = registration.registry = guarded
        warnings.filterwarnings("ignore", message=".*Overriding environment")


class _Registry(dict[str, EnvSpec]):
    """An import that the parent has made must not undo the parent's later edits to its ids."""

    parents: PackedRegistry

    def __setitem__(self, env_id: str, spec: EnvSpec) -> None:
        if env_id not in self.parents.specs or not any(
            frame.f_code.co_name == "<module>"
            and frame.f_globals.get("__name__") in self.parents.modules
            for frame, _ in traceback.walk_stack(sys._getframe())
        ):
            super().__setitem__(env_id, spec)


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
