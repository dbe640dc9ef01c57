"""Workers on other nodes, behind the same interface as local ones."""

import collections
import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from ray import exceptions
from ray.exceptions import RayError

from vecenv._core.errors import VecEnvError, WorkerCrash, WorkerTimeout, ignoring, name_envs
from vecenv._engine.pool.settings import Settings
from vecenv._engine.transport.base import Awaited, AwakeClock, Fault, Replies, Transport
from vecenv._engine.worker.logs import deliver_log
from vecenv._engine.worker.status import NO_ENV, WorkerPosition
from vecenv.cluster._nodes import (
    LONGEST_HOLD_SECONDS,
    Placement,
    Relay,
    Relayed,
    relocated,
    start_actors,
    stop_actors,
)
from vecenv.cluster._runtime import Lease, check_connected

logger = logging.getLogger("vecenv")

_SILENCE_SECONDS = 5.0
"""How much longer than `worker_timeout` a node may say nothing before it counts as lost."""


class _Connection:
    """The driver's end of one relay."""

    def __init__(self, placement: Placement, workers: range) -> None:
        self.placement = placement
        self.workers = workers
        self.actor: Any = None
        self.outbox: list[Relayed] = []
        self.calls: collections.deque[Any] = collections.deque()
        self.heard_at = 0.0
        self.started: set[int] = set()
        """The workers that `actor` has been told to start."""


class RayTransport(Transport):
    """Commands are queued by node, and `push` sends each node's as one message."""

    def __init__(self, choose_nodes: Callable[[], list[Placement]], settings: Settings) -> None:
        self._settings = settings
        timeout = settings.worker_timeout or math.inf
        self._patience = timeout + LONGEST_HOLD_SECONDS + _SILENCE_SECONDS
        self._clock = AwakeClock(self._patience, LONGEST_HOLD_SECONDS)
        self._nodes: list[_Connection] = []
        self._node_of: list[_Connection] = []
        self._together = False
        self._ready: list[Any] = []
        self._lease = Lease()
        try:
            for placement in choose_nodes():
                first, count = len(self._node_of), len(placement.shares)
                self._nodes.append(_Connection(placement, range(first, first + count)))
                self._node_of += [self._nodes[-1]] * count
            self._connect(self._nodes)
        except BaseException:
            self.close(0)
            raise
        self._connections = tuple(self._nodes)
        self.shares = [share for node in self._nodes for share in node.placement.shares]
        self._generations = [0] * len(self.shares)
        """Rises when a worker is started or flushed. Replies of an earlier one are dropped."""

    def start(self, worker: int, factories: Sequence[Any]) -> None:
        node = self._node_of[worker]
        if node.actor is None:
            taken = {other.placement.node.id for other in self._nodes if other.actor}
            node.placement = relocated(node.placement, taken)
            self._connect([node])
        self._next_generation(worker)
        node.started.add(worker)
        self.send(worker, None)

    def wake_copy(self, worker: int, pid: int) -> bool:
        node = self._node_of[worker]
        if worker not in node.started:
            return False
        self._next_generation(worker)
        number, generation = node.workers.index(worker), self._generations[worker]
        with ignoring(RayError):  # If the node is lost, the rebuild finds that out.
            call = node.actor.wake_copy.remote(number, generation, pid)
            limit = None if math.isinf(self._patience) else 2 * self._patience
            return bool(ray.get(call, timeout=limit))
        return False

    def send(self, worker: int, message: bytes | None) -> None:
        node = self._node_of[worker]
        node.outbox.append(Relayed(node.workers.index(worker), self._generations[worker], message))

    def cancel_rollouts(self, cancelled: bool) -> None:
        for node in (node for node in self._nodes if node.actor):
            if not node.calls:
                node.heard_at = self._clock.read()
            node.calls.append(node.actor.cancel_rollouts.remote(cancelled))

    def push(self, together: bool) -> None:
        for node in self._nodes:
            if node.outbox and node.actor:
                self._exchange(node, together)

    def wait(self, seconds: float | None, awaited: Awaited, together: bool) -> None:
        check_connected()
        self._together, self._ready = together, []
        if all(self._node_of[worker].calls for worker in awaited()):
            seconds = min(math.inf if seconds is None else seconds, LONGEST_HOLD_SECONDS)
            calls = [node.calls[0] for node in self._nodes if node.calls]
            self._ready = ray.wait(calls, timeout=seconds)[0]

    def receive(self, awaited: Awaited) -> Replies:
        replies: Replies = {}
        for worker in () if self._ready else awaited():
            node = self._node_of[worker]
            if worker not in node.started:  # It was flushed just before its node was lost.
                replies[worker] = self._faults(node, WorkerCrash, "was lost")[worker]
            elif not node.calls:  # A relay speaks only when it is asked.
                self._exchange(node, self._together)
        now = self._clock.read()
        for node in (node for node in self._nodes if node.calls):
            if node.calls[0] in self._ready:
                node.heard_at = now
                replies |= self._take(node)
            elif now - node.heard_at > self._patience and not _has_answered(node):
                replies |= self._lose(node, WorkerTimeout, "stopped answering")
        return replies

    def flush(self, worker: int, patient: bool) -> bool:
        node = self._node_of[worker]
        self._next_generation(worker)
        if node.actor is None:
            return False
        check_connected()
        limit = 2 * self._patience * (len(self.shares[worker]) if patient else 1)
        try:
            number, generation = node.workers.index(worker), self._generations[worker]
            call = node.actor.flush.remote(number, generation, patient)
            # With the earlier calls, so that an error of theirs cannot fail the next reset.
            calls = [*node.calls, call]
            return bool(ray.get(calls, timeout=None if math.isinf(limit) else limit)[-1])
        except RayError as error:  # The pool makes the envs anew, and spends no restart.
            kind = type(error).__name__
            logger.warning("Rebuilding the envs of Ray node %s after %s.", node.placement, kind)
            self._drop(node)
            return False

    def spare(self) -> Transport:
        # On the CPUs that this one holds, which are idle meanwhile.
        placements = [dataclasses.replace(node.placement, cpus=0) for node in self._nodes]
        return RayTransport(lambda: placements, self._settings)

    def close(self, timeout: float) -> None:
        try:
            stop_actors([node.actor for node in self._nodes if node.actor], timeout)
            self._nodes = []
        finally:
            self._lease.release()

    def pids(self) -> tuple[int, ...]:
        pids: list[int] = []
        for node in (node for node in self._nodes if node.actor):
            with explaining(node.placement):
                pids += ray.get(node.actor.pids.remote())
        return tuple(pids)

    @property
    def placements(self) -> list[Placement]:
        return [node.placement for node in self._connections]

    def node_ids(self) -> tuple[str, ...]:
        return tuple(node.placement.node.id for node in self._node_of)

    def _connect(self, nodes: list[_Connection]) -> None:
        settings, actors = self._settings, start_actors(Relay, [node.placement for node in nodes])
        for node, actor in zip(nodes, actors, strict=True):
            node.actor, node.heard_at = actor, self._clock.read()
            arguments = (node.placement.shares, settings.pin_workers, settings.worker_timeout)
            node.calls.append(actor.prepare.remote(*arguments))

    def _next_generation(self, worker: int) -> None:
        node = self._node_of[worker]
        node.outbox = [item for item in node.outbox if node.workers[item.worker] != worker]
        self._generations[worker] += 1

    def _exchange(self, node: _Connection, together: bool) -> None:
        if not node.calls:
            node.heard_at = self._clock.read()
        commands, node.outbox = node.outbox, []
        with explaining(node.placement):  # Large commands go through the object store.
            node.calls.append(node.actor.exchange.remote(commands, together))

    def _take(self, node: _Connection) -> Replies:
        try:
            with explaining(node.placement):
                relayed, logs = ray.get(node.calls.popleft()) or ((), ())
        except NodeLost as error:
            return self._lose(node, WorkerCrash, f"was lost ({type(error.__cause__).__name__})")
        except Exception as error:
            # The relay may have stopped half way, as when descriptors run out. reset() replaces it.
            if isinstance(error.__cause__, RayError):
                self._drop(node)
            raise
        for message in logs:
            deliver_log(message)
        replies: dict[int, Any] = {}
        for number, generation, reply, packed in relayed:
            if generation == self._generations[worker := node.workers[number]]:
                if packed:
                    reply = dataclasses.replace(reply, error=packed.unpack())
                    reply.error.add_note(f"On Ray node {node.placement}.")
                replies.setdefault(worker, []).append(reply)
        return replies

    def _lose(self, node: _Connection, kind: type[VecEnvError], cause: str) -> Replies:
        self._drop(node)
        return self._faults(node, kind, cause)

    def _faults(self, node: _Connection, kind: type[VecEnvError], cause: str) -> Replies:
        placement, first = node.placement, node.workers[0]
        message = f"Ray node {placement}, which ran {name_envs(placement.env_ids)}, {cause}."
        error, nowhere = kind(message, placement.env_ids), WorkerPosition(NO_ENV, 0)
        return {w: [Fault(error, nowhere, cause, True, counted=w == first)] for w in node.workers}

    def _drop(self, node: _Connection) -> None:
        ray.kill(node.actor)
        node.actor, node.outbox, node.started = None, [], set()
        node.calls.clear()


def _has_answered(node: _Connection) -> bool:
    return bool(ray.wait([node.calls[0]], timeout=0)[0])


# Telling a lost node from Ray's other errors, and saying what to do about those.

_DEATHS = (
    exceptions.RayActorError,
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
    exceptions.OutOfMemoryError,  # Ray's memory monitor killed the actor.
)
_NO_ROOM = (exceptions.ObjectStoreFullError, exceptions.OutOfDiskError)


class NodeLost(WorkerCrash):
    """An actor or its node died. No other error of Ray's may spend a restart."""


@contextlib.contextmanager
def explaining(placement: Placement) -> Iterator[None]:
    """Turn Ray's errors into vecenv's, around a `.remote` or a `ray.get` of this actor."""
    check_connected()
    try:
        yield
    except exceptions.RayError as error:
        raise _explained(error, placement) from error


def _explained(error: exceptions.RayError, placement: Placement) -> BaseException:
    # A task's error also has the type of its cause, which may be some other actor's death.
    in_task = isinstance(error, exceptions.RayTaskError)
    cause: BaseException = error.cause if isinstance(error, exceptions.RayTaskError) else error
    kind, env_ids = type(cause).__name__, placement.env_ids
    if not in_task:
        # A large reply waits in its node's store, and dies with the node.
        reply_lost = isinstance(error, exceptions.ObjectLostError)
        if isinstance(error, _DEATHS) or (reply_lost and not placement.node.answers()):
            message = f"Ray node {placement}, which ran {name_envs(env_ids)}, was lost ({kind})."
            return NodeLost(message, env_ids)
    where = f" in a call to node {placement}"
    if isinstance(cause, _NO_ROOM):
        return VecEnvError(
            f"Ray's object store is full ({kind}){where}. Free what `ray memory` lists or the disk "
            "that it spills to, start Ray with more object_store_memory, or send less at a time.",
            env_ids,
        )
    if isinstance(cause, exceptions.RayError):
        return VecEnvError(
            f"Ray raised {kind}{where}: {cause}\nRay's logs, in session_latest/logs of its "
            "temporary folder, say more. Mend that, then reset the envs.",
            env_ids,
        )
    cause.add_note(f"Raised by vecenv's actor{where}. Mend that, then reset the envs.")
    return cause
