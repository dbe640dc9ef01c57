"""The errors of the engine itself. An env's own exceptions keep their type."""

import multiprocessing
from collections.abc import Iterable


class VecEnvError(RuntimeError):
    """The engine cannot go on as asked. `env_ids` holds the envs concerned."""

    def __init__(self, message: str, env_ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.env_ids = tuple(env_ids)


class WorkerCrash(VecEnvError):
    """A worker process died. `env_ids` holds all of its envs."""


class WorkerTimeout(VecEnvError, multiprocessing.TimeoutError):
    """A worker overran `worker_timeout` and was ended. `env_ids` holds all of its envs."""
