"""What the user's process has set up, and a new interpreter would lack."""

import sys
import warnings
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from vecenv._engine.worker.logs import LogSetup, SendLog
from vecenv._engine.worker.module_settings import ModuleSettings
from vecenv._engine.worker.registry import PackedRegistry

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
