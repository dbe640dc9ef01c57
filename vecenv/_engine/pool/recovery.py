"""What happens after a fault: rebuild and replay, or raise and wait for `reset()`."""

import collections
import logging
from typing import Any

from vecenv._engine.crew.base import Fault, name_envs
from vecenv._engine.pool.dispatch import Dispatcher, Request, ignore
from vecenv._engine.pool.journal import Journal
from vecenv._engine.pool.startup import Builder
from vecenv._engine.protocol.messages import CODE_AT, Command, command, result_of
from vecenv._engine.protocol.status import NO_ENV

logger = logging.getLogger("vecenv")

_PLAYING = (Command.STEP, Command.STEP_NESTED, Command.RESTORE)
_BUILD_ATTEMPTS = 3


class Recovery:
    def __init__(
        self, dispatcher: Dispatcher, builder: Builder, journal: Journal, max_restarts: int
    ) -> None:
        self.restart_count = 0
        self._dispatcher = dispatcher
        self._builder = builder
        self._journal = journal
        self._max_restarts = max_restarts
        self._shares = dispatcher.crew.shares
        self._troubles: dict[int, tuple[Request | None, collections.Counter[Any]]] = {}
        """For each worker, the caller's request that met faults, and how often it met each."""
        self._raised: set[int] = set()
        """Workers in which an env raised, and may be beyond a reset."""

    def on_fault(self, worker: int, fault: Fault) -> None:
        owed = self._dispatcher.withdraw(worker)
        callers = [request for request in owed if not self._is_own(request)]
        code = owed[0][0][CODE_AT] if owed else None
        if code in (Command.CALL, Command.SET_ATTR) and not fault.fatal:
            raise fault.error  # Its arguments did not unpickle. The envs are as they were.
        if code == Command.RESET and worker in self._raised:
            self._rebuild_bare(worker)
        else:
            if fault.counted:
                self._check_worth_healing(worker, fault, code, callers)
                self._count_restart(worker, fault)
            self._builder.rebuild(worker)
            replay = command(Command.RESTORE, self._journal.export(self._shares[worker]))
            self._dispatcher.submit(worker, (replay, self._on_replayed, None))
        for request in callers:
            self._dispatcher.submit(worker, request)

    def revive(self) -> bool:
        """Drop every reply that is owed, and replace lost workers. True if none was lost."""
        crew, intact = self._dispatcher.crew, True
        for worker in range(len(self._shares)):
            half_built = any(map(self._is_own, self._dispatcher.withdraw(worker)))
            if half_built or not crew.flush(worker):
                self._rebuild_bare(worker)
                intact = False
        return intact

    def note_reset(self) -> None:
        self._raised.clear()

    def _count_restart(self, worker: int, fault: Fault) -> None:
        self.restart_count += 1
        logger.warning(
            "Rebuilding worker %d and replaying %s (restart %d of %d) after %s",
            worker,
            name_envs(self._shares[worker]),
            self.restart_count,
            self._max_restarts,
            _summary(fault),
        )

    def _check_worth_healing(
        self, worker: int, fault: Fault, code: int | None, callers: list[Request]
    ) -> None:
        request = callers[0] if callers else None
        earlier, counts = self._troubles.get(worker, (None, collections.Counter()))
        if earlier is not request:
            counts = collections.Counter()
        self._troubles[worker] = (request, counts)
        key = (code, fault.env_id, fault.cause, fault.position if code == Command.RESTORE else 0)
        counts[key] += 1
        recurred = counts[key] > (_BUILD_ATTEMPTS if code == Command.GET_SPACES else 1)
        if fault.fatal and fault.env_id == NO_ENV:
            recurred = False  # No env did this.

        if self.restart_count >= self._max_restarts:
            note = f"All max_restarts={self._max_restarts} rebuilds are spent."
        elif not recurred or (
            fault.fatal and code in _PLAYING and self._journal.give_up(fault.env_id)
        ):
            return
        else:
            note = "It happened again after the env was rebuilt and replayed."
        if self._max_restarts:
            fault.error.add_note(note)
        if not fault.fatal:
            self._raised.add(worker)
        raise fault.error

    def _rebuild_bare(self, worker: int) -> None:
        """New envs with their tasks and attributes, which need a reset."""
        self._raised.discard(worker)
        self._builder.rebuild(worker)
        records = self._journal.export(self._shares[worker], with_episodes=False)
        self._dispatcher.submit(worker, (command(Command.RESTORE, records), ignore, None))

    def _is_own(self, request: Request) -> bool:
        return request[1] in (ignore, self._on_replayed)

    def _on_replayed(self, reply: bytes, context: None) -> None:
        lost = [env_id for env_id, info in result_of(reply).items() if info is None]
        for env_id in lost:
            self._journal.give_up(env_id)
        if lost:
            logger.info("Could not reproduce %s, so the episode is truncated.", name_envs(lost))


def _summary(fault: Fault) -> str:
    if fault.fatal:
        return str(fault.error).partition("\n")[0]
    return f"{type(fault.error).__name__} in env {fault.env_id}: {fault.error}"
