"""The small interface through which the pool reaches its workers."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Fault:
    """A worker raised, died or overran. It gives no more replies until `flush` or `start`."""

    error: BaseException
    env_id: int
    """The env that was running, or `NO_ENV`."""
    position: int
    """The worker's beat, which tells one moment of a replay from another."""
    cause: str
    """Equal for two faults of the same kind."""
    fatal: bool
    """Whether the worker is gone."""
    counted: bool = True
    """False if it shares its cause, and so its restart, with the fault before it: a lost node."""


def raised(error: BaseException, env_id: int, position: int) -> Fault:
    return Fault(error, env_id, position, type(error).__name__, fatal=False)


def name_envs(env_ids: Sequence[int]) -> str:
    if len(env_ids) == 1:
        return f"env {env_ids[0]}"
    if isinstance(env_ids, range):
        return f"envs {env_ids[0]} to {env_ids[-1]}"
    return "envs " + ", ".join(map(str, env_ids))


Event = tuple[int, bytes | Fault]


class Crew(abc.ABC):
    """Numbered workers. Worker w holds the envs `shares[w]`, and answers commands in order."""

    shares: list[range]
    memory_fd: int | None = None
    """A file that every worker can map, if the crew has one."""
    inherits_factories = False
    """Whether workers get the factories from `start`, so that these need not be pickled."""

    @abc.abstractmethod
    def start(self, worker: int, factories: Sequence[Any]) -> None:
        """Start a worker without waiting for it. End its predecessor, and drop all its replies."""

    @abc.abstractmethod
    def send(self, worker: int, message: bytes) -> None:
        """Queue a command. This never blocks."""

    def push(self, together: bool) -> None:  # noqa: B027
        """Get queued commands going, if `send` does not. `together`: replies may come as one."""

    def post_round(self, messages: list[bytes]) -> bool:
        """A shortcut for a STEP to every worker, while none owes a reply. A crew may decline."""
        return False

    def wait_for_round(self, seconds: float | None) -> list[bytes] | None:
        """The replies to `post_round`, in order. Or None, and then they come through `wait`."""
        raise NotImplementedError

    @abc.abstractmethod
    def wait(self, seconds: float | None, last: int | None = None) -> list[Event]:
        """Take the replies and faults so far, waiting at most `seconds`. There may be none.

        `last` names a worker that owes a reply, if the caller has no use for others' before it.
        """

    @abc.abstractmethod
    def flush(self, worker: int) -> bool:
        """Drop every reply that a worker owes, whole or not. False if it must be started anew."""

    @abc.abstractmethod
    def close(self, timeout: float) -> None:
        """Give the envs `timeout` seconds to close, then end every worker."""

    @abc.abstractmethod
    def pids(self) -> tuple[int, ...]:
        """The workers' process ids."""
