"""The small interface through which the pool reaches its workers."""

import abc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from vecenv._engine.worker.status import WorkerPosition


@dataclass(frozen=True)
class Fault:
    """A worker raised, died or overran. It replies no more until it is flushed or replaced."""

    error: BaseException
    position: WorkerPosition
    """The env that was running, and how far it had come, as within a replay."""
    cause: str
    """Equal for two faults of the same kind."""
    fatal: bool
    """Whether the worker is gone."""
    counted: bool = True
    """False if it shares its cause, and so its restart, with the fault before it: a lost node."""

    @staticmethod
    def raised(error: BaseException, position: WorkerPosition) -> "Fault":
        return Fault(error, position, type(error).__name__, fatal=False)


Replies = dict[int, Sequence[bytes | Fault]]
"""What each worker has answered, in order."""
Awaited = Callable[[], list[int]]
"""Lists the workers that owe a reply. A transport keeps no count of its own."""


class Board(Protocol):
    """A way to all workers at once, while none owes a reply."""

    is_posted: bool
    """Whether it holds a command whose replies have not been taken."""
    waited: float
    """The seconds that the latest `collect` took."""

    def post(self, command: bytes, per_worker: list[bytes] | None) -> bool:
        """Give all this command, or each its own from `per_worker`. False if that is too large."""

    def wake_stragglers(self) -> None:
        """Call it after `post`, unless `collect` follows at once."""

    def collect(self, seconds: float | None) -> Sequence[bytes] | None:
        """The replies, without any plain ones, if all come soon. Else `receive` has them."""


class Transport(abc.ABC):
    """Numbered workers. Worker w holds the envs `shares[w]`, and answers commands in order."""

    shares: list[range]
    memory_fd: int | None = None
    """A file that every worker can map, if the transport has one."""
    inherits_factories = False
    """Whether workers get the factories from `start`, so that these need not be pickled."""
    in_process = False
    board: Board | None = None

    @abc.abstractmethod
    def start(self, worker: int, factories: Sequence[Any]) -> None:
        """Start a worker without waiting for it. End its predecessor, and drop all its replies."""

    def wake_copy(self, worker: int, pid: int) -> bool:
        """Like `start`, from the frozen copy that FREEZE named. False if it cannot take over."""
        return False

    @abc.abstractmethod
    def send(self, worker: int, message: bytes) -> None:
        """Queue a command. This never blocks."""

    def push(self, together: bool) -> None:  # noqa: B027
        """Get queued commands going, if `send` does not. `together`: replies may come as one."""

    def give_way(self) -> None:  # noqa: B027
        """The caller is about to work alongside the workers, and may need a core of theirs."""

    def take_back_cores(self) -> None:  # noqa: B027
        """The caller only waits from now on."""

    @abc.abstractmethod
    def cancel_rollouts(self, cancelled: bool) -> None:
        """While this holds, each worker ends its rollout before the next step, and replies."""

    def finish_sending(self) -> None:  # noqa: B027
        """Deliver the commands that would otherwise go out only in `wait`, as the caller is about
        to do other work.
        """

    @abc.abstractmethod
    def wait(self, seconds: float | None, awaited: Awaited, together: bool) -> None:
        """Block for at most `seconds`, until `receive` may pay. An interrupt loses nothing.

        `together`: the caller has no use for one reply before the others.
        """

    @abc.abstractmethod
    def receive(self, awaited: Awaited) -> Replies:
        """Take the replies and faults that `wait` found. There may be none."""

    @abc.abstractmethod
    def flush(self, worker: int, patient: bool) -> bool:
        """Drop every reply that a worker owes, whole or not. False if it must be started anew.

        Unless `patient`, a worker that is still busy after a moment counts as lost.
        """

    @abc.abstractmethod
    def spare(self) -> "Transport":
        """A second transport, for new workers with the same shares and no shared memory."""

    @abc.abstractmethod
    def close(self, timeout: float) -> None:
        """Give the envs `timeout` seconds to close, then end every worker. It can be repeated."""

    @abc.abstractmethod
    def pids(self) -> tuple[int, ...]:
        """The workers' process ids."""


class AwakeClock:
    """A clock for a time `limit`, which stands nearly still while the job is suspended.

    A waiting caller reads it every `interval` seconds. A much longer gap may be a suspension, so it
    counts for at most a twentieth of the limit.
    """

    def __init__(self, limit: float, interval: float) -> None:
        self._longest_gap = max(2 * interval, limit / 20)
        self._read_at, self._seconds = time.monotonic(), 0.0

    def read(self) -> float:
        earlier, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - earlier, self._longest_gap)
        return self._seconds
