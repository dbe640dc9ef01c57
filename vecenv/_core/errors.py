"""The errors of the engine itself. An env's own exceptions keep their type."""

import contextlib
import itertools
import multiprocessing
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import gymnasium


class VecEnvError(RuntimeError):
    """The engine cannot go on as asked. The `message` says why, and `env_ids` which envs."""

    def __init__(self, message: str, env_ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.env_ids = tuple(env_ids)


class WorkerCrash(VecEnvError):
    """A worker process has died.

    The `message` names the env that was running, and `env_ids` holds all of the worker's envs. Call
    `reset()` to go on.
    """


class WorkerTimeout(VecEnvError, multiprocessing.TimeoutError):
    """An env has overrun `worker_timeout`, and its worker has been ended.

    The `message` names the env, and `env_ids` holds all of the worker's envs. Call `reset()` to go
    on.
    """


class LogWriteError(OSError):
    """Episodes cannot be written to `log_dir`. The call that raises this has changed nothing."""


class UnequalSpaces(RuntimeError):
    """The env `env_id` has `space` for its `kind`, action or observation, and not `expected`."""

    def __init__(
        self, message: str, env_id: int = 0, kind: str = "", space: Any = None, expected: Any = None
    ) -> None:
        super().__init__(message)
        self.env_id, self.kind, self.space, self.expected = env_id, kind, space, expected


class SeveralAgents(TypeError):
    """The commands catch this, and build the envs again as those of several agents."""


def refuse_several_agents(env: Any) -> Any:
    if not isinstance(env, gymnasium.Env) and callable(getattr(env, "observation_space", None)):
        raise SeveralAgents(
            f"The factory returned a {type(env).__name__}, which is a PettingZoo env and not a "
            "gymnasium.Env. Use vecenv.multiagent for it."
        )
    return env


def name_envs(env_ids: Sequence[int]) -> str:
    if len(env_ids) == 1:
        return f"env {env_ids[0]}"
    if isinstance(env_ids, range):
        return f"envs {env_ids[0]} to {env_ids[-1]}"
    return "envs " + ", ".join(map(str, env_ids))


def explain_by_env(reasons: dict[int, str]) -> str:
    """Each reason once, after the envs that it holds for."""
    env_ids: dict[str, list[int]] = {}
    for env_id, reason in reasons.items():
        env_ids.setdefault(reason, []).append(env_id)
    return ". Also ".join(f"{name_envs(ids)}: {reason}" for reason, ids in env_ids.items())


def reraise_interrupt(error: BaseException) -> None:
    """Raise `error` if a signal handler did, before anything takes it for a fault of its own.

    A handler can raise anything at any point: an alarm's TimeoutError is an OSError, as a full
    disk's is. What gives it away is that it is handed its caller's frame.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in itertools.pairwise(frames):
        for value in frame.f_locals.values():
            if value is caller or (type(value) is tuple and value and value[-1] is caller):
                raise error


@contextlib.contextmanager
def ignoring(kind: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, except for what a signal handler raises."""
    try:
        yield
    except kind as error:
        reraise_interrupt(error)
