"""What the user's process has set up, and a new interpreter would lack."""

import dataclasses
import pickle
import sys
import traceback
import warnings
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id

from vecenv._core.errors import ignoring
from vecenv._core.pickling import dumps_with_code
from vecenv._engine.worker.logs import LogSetup, SendLog
from vecenv._engine.worker.module_settings import ModuleSettings

# Carrying the parent's Gymnasium registrations to a fresh interpreter.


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


# All that a worker inherits.

_LOADED_ANYWAY = ("builtins", "gymnasium", "numpy")


class Inheritance(NamedTuple):
    logs: LogSetup
    settings: ModuleSettings
    """Also for a fork, since one that is made later must not have the changes since."""
    registry: PackedRegistry | None
    """None for a fork, which has this and all that follows."""
    warning_filters: list[Any]
    numpy_errors: Any
    recursion_limit: int
    gymnasium_log_level: int

    @staticmethod
    def here(for_fork: bool) -> "Inheritance":
        # Unpickling a library's own category would import that library.
        filters = [f for f in warnings.filters if f[2].__module__.startswith(_LOADED_ANYWAY)]
        errors = {kind: how for kind, how in np.geterr().items() if how not in ("call", "log")}
        return Inheritance(
            LogSetup.here(),
            ModuleSettings.here(),
            None if for_fork else PackedRegistry.here(),
            filters,
            errors,
            sys.getrecursionlimit(),
            gymnasium.logger.min_level,
        )

    def adopt(self, send_log: SendLog) -> None:
        self.logs.adopt(send_log)
        if self.registry:
            warnings.resetwarnings()
            warnings.filters += self.warning_filters  # type: ignore[operator]
            np.seterr(**self.numpy_errors)
            sys.setrecursionlimit(max(self.recursion_limit, sys.getrecursionlimit()))
            gymnasium.logger.min_level = self.gymnasium_log_level
            self.registry.adopt()
        self.settings.adopt()
