"""Choosing nodes, and the actor on each that passes messages to and from its workers."""

import dataclasses
import functools
import logging
import numbers
import os
import socket
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vecenv._core.checks import whole_number
from vecenv._core.errors import VecEnvError, ignoring
from vecenv._core.pickling import PackedError, pack_error
from vecenv._engine.pool.requests import Request, Requests
from vecenv._engine.pool.settings import Settings, split_evenly
from vecenv._engine.transport.base import Fault
from vecenv._engine.transport.launch import Launcher
from vecenv._engine.transport.local import SubprocessTransport
from vecenv._engine.worker.logs import deliver_log
from vecenv.cluster._runtime import check_connected, resource_reader

# Choosing nodes, and starting one actor on each.

logger = logging.getLogger("vecenv")

_STALE_SECONDS = 3.0
"""Ray reports CPUs as free a moment after their actor has gone."""
_START_SECONDS = 120.0


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    port: int
    free_cpus: float

    def answers(self) -> bool:
        """Ray goes on listing a dead node for up to a minute."""
        with ignoring(OSError), socket.create_connection((self.address, self.port), timeout=2):
            return True
        return False


@dataclass
class Placement:
    """One actor's place in the cluster, and its workers' envs."""

    node: Node
    shares: list[range]
    cpus: float

    @property
    def env_ids(self) -> range:
        return range(self.shares[0].start, self.shares[-1].stop)

    def __str__(self) -> str:
        return f"{self.node.id[:8]} ({self.node.address})"


@dataclass(frozen=True)
class ResourceRequest:
    """What the caller asks of the cluster. Making one checks it, before any Ray starts."""

    num_envs: int
    num_nodes: int | None
    cpus_per_worker: float
    settings: Settings

    def __post_init__(self) -> None:
        if self.settings.num_workers == 0 or self.settings.context is not None:
            raise ValueError(
                "On a cluster, envs run in fresh worker processes. Leave out `context` and "
                "num_workers=0, or use a local VecEnv."
            )
        if not (isinstance(self.cpus_per_worker, numbers.Real) and self.cpus_per_worker > 0):
            raise ValueError(f"cpus_per_worker must be above 0, not {self.cpus_per_worker!r}.")
        if self.num_nodes is not None and whole_number("num_nodes", self.num_nodes, 1) > self.most:
            raise ValueError(
                f"num_nodes={self.num_nodes} needs a worker and an env for each node, but there "
                f"are only {self.most}. Lower num_nodes, or raise num_workers and the env count."
            )

    @property
    def most(self) -> int:
        """The most workers that are of use."""
        return min(self.settings.num_workers or self.num_envs, self.num_envs)

    def place(self) -> list[Placement]:
        if placements := _patiently(self._try_to_place):
            return placements
        nodes = _living_nodes()
        free = ", ".join(f"{node.free_cpus:g}" for node in nodes)
        workers = self.most if self.settings.num_workers else self.num_nodes or 1
        raise VecEnvError(
            f"The Ray cluster cannot supply {workers * self.cpus_per_worker:g} CPUs on "
            f"{self.num_nodes or 'its'} node(s): it has {len(nodes)} node(s), with {free} CPUs "
            "free. Add nodes, close what holds their CPUs, or lower num_nodes, num_workers or "
            "cpus_per_worker."
        )

    def _try_to_place(self) -> list[Placement] | None:
        room = {node: int(node.free_cpus / self.cpus_per_worker + 1e-6) for node in _living_nodes()}
        nodes = [node for node in room if room[node]][: self.num_nodes or self.most]
        workers = min(sum(room[node] for node in nodes), self.most)
        wanted = self.most if self.settings.num_workers else 1
        if len(nodes) < (self.num_nodes or 1) or workers < wanted:
            return None
        counts = dict.fromkeys(nodes, 0)
        for _ in range(workers):
            counts[min(nodes, key=lambda node: counts[node] / room[node])] += 1
        shares = iter(split_evenly(range(self.num_envs), workers))
        return [
            Placement(node, [next(shares) for _ in range(count)], count * self.cpus_per_worker)
            for node, count in counts.items()
        ]


def relocated(placement: Placement, taken: Collection[str]) -> Placement:
    """A new place for a lost actor: on free CPUs if there are any, else beside other work."""
    nodes: list[Node] = []

    def with_room() -> Node | None:
        nodes[:] = sorted(_living_nodes(), key=lambda node: node.id in taken)
        return next((n for n in nodes if n.free_cpus >= placement.cpus), None)

    if node := _patiently(with_room):
        return Placement(node, placement.shares, placement.cpus)
    if not nodes:
        raise VecEnvError("No node of the Ray cluster answers.", placement.env_ids)
    # A head node that was given no CPUs is the last resort.
    working = {node["NodeID"] for node in ray.nodes() if node["Resources"].get("CPU")}
    shared = Placement(min(nodes, key=lambda node: node.id not in working), placement.shares, 0)
    logger.warning("No node has %g free CPUs, so node %s is overbooked.", placement.cpus, shared)
    return shared


class NodeActor:
    """The base of vecenv's actors. It gives workers the driver's modules and folder."""

    def __init__(self, path: list[str], folder: str) -> None:
        sys.path += [entry for entry in path if entry not in sys.path and os.path.exists(entry)]
        if not ray.get_runtime_context().runtime_env.get("working_dir") and os.path.isdir(folder):
            os.chdir(folder)

    def ready(self) -> None:
        """Returns once the actor runs."""

    def forget_thread_count(self) -> None:
        """Ray sets this to the actor's CPUs, and each worker would take it for the user's wish."""
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
        if os.environ.get("OMP_NUM_THREADS") == str(max(int(cpus), 1)):
            del os.environ["OMP_NUM_THREADS"]


def start_actors(kind: type[NodeActor], placements: list[Placement]) -> list[Any]:
    actors: list[Any] = [
        ray.remote(kind)
        .options(
            num_cpus=placement.cpus,
            scheduling_strategy=NodeAffinitySchedulingStrategy(placement.node.id, soft=False),
        )
        .remote([os.path.abspath(entry) for entry in sys.path], os.getcwd())
        for placement in placements
    ]
    try:
        ray.get([actor.ready.remote() for actor in actors], timeout=_START_SECONDS)
    except BaseException as error:
        for actor in actors:
            ray.kill(actor)
        if not isinstance(error, ray.exceptions.RayError):
            raise
        raise VecEnvError(
            f"Ray could not start an actor on each of the nodes {', '.join(map(str, placements))} "
            f"({type(error).__name__}). Check that vecenv is installed there, and that no other "
            "job took their CPUs."
        ) from error
    return actors


def stop_actors(actors: list[Any], timeout: float) -> None:
    """Give the actors' envs `timeout` seconds to close. Workers die with their actor."""
    if actors and ray.is_initialized():
        try:
            closing = [actor.close.remote(timeout) for actor in actors]
            for closed in ray.wait(closing, num_returns=len(closing), timeout=timeout + 1)[0]:
                with ignoring(ray.exceptions.RayError):
                    for message in ray.get(closed) or ():
                        deliver_log(message)
        finally:
            for actor in actors:
                ray.kill(actor)


def _living_nodes() -> list[Node]:
    """The cluster's living nodes. Those with the most free CPUs come first."""
    check_connected()
    free = resource_reader()()
    nodes = [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["NodeManagerPort"],
            free.get(node["NodeID"], {}).get("CPU", 0.0),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    return sorted(filter(Node.answers, nodes), key=lambda node: (-node.free_cpus, node.id))


def _patiently(attempt: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + _STALE_SECONDS
    while not (result := attempt()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return result


# The actor behind RayVecEnv: it passes messages to and from one node's workers.

LONGEST_HOLD_SECONDS = 0.5
_EAGER_HOLD_SECONDS = 0.002


class Relayed(NamedTuple):
    """A command or a reply between the driver and a worker, which is numbered within its node."""

    worker: int
    generation: int
    message: bytes | Fault | None
    """In place of a command, None starts the worker."""
    error: PackedError | None = None
    """A fault's, since Ray would not keep it whole."""


class Exchanged(NamedTuple):
    replies: list[Relayed]
    logs: list[bytes]


class Relay(NodeActor):
    """Ray runs an actor's calls one by one, so a call that waits holds up the next one."""

    def prepare(self, shares: list[range], pin: bool | None, worker_timeout: float | None) -> None:
        self.forget_thread_count()
        self._logs: list[bytes] = []
        self._transport = SubprocessTransport(
            shares,
            Launcher(None),
            shared_memory=False,
            pin=pin,
            worker_timeout=worker_timeout,
            on_log=self._logs.append,
        )
        self._requests = Requests(self._transport)
        self._requests.on_fault = self._on_fault
        self._generations: dict[int, int] = {}
        """Of the workers that take commands."""

    def exchange(self, commands: list[Relayed], together: bool) -> Exchanged:
        """Pass `commands` on. Return the first replies, or if `together` all that are owed."""
        self._replies: list[Relayed] = []
        self._together = together
        for worker, generation, message, _ in commands:
            if not isinstance(message, bytes):
                self._begin(worker, generation)
                self._transport.start(worker, ())
            elif worker in self._generations:
                on_answered = functools.partial(self._on_answered, worker)
                self._requests.submit([Request.to(worker, message, on_answered)])
        seconds = LONGEST_HOLD_SECONDS if together else _EAGER_HOLD_SECONDS
        self._requests.wait(seconds, until=lambda: self._replies and not self._together)
        logs, self._logs[:] = self._logs.copy(), []
        return Exchanged(self._replies, logs)

    def flush(self, worker: int, generation: int, patient: bool) -> bool:
        self._begin(worker, generation)
        return self._transport.flush(worker, patient)

    def cancel_rollouts(self, cancelled: bool) -> None:
        self._transport.cancel_rollouts(cancelled)

    def wake_copy(self, worker: int, generation: int, pid: int) -> bool:
        self._begin(worker, generation)
        return self._transport.wake_copy(worker, pid)

    def pids(self) -> tuple[int, ...]:
        return self._transport.pids()

    def close(self, timeout: float) -> list[bytes]:
        """Return the workers' last log records."""
        self._transport.close(timeout)
        return self._logs

    def _begin(self, worker: int, generation: int) -> None:
        self._generations[worker] = generation
        self._requests.withdraw(worker)

    def _on_answered(self, worker: int, replies: list[bytes]) -> None:
        self._replies.append(Relayed(worker, self._generations[worker], replies[0]))

    def _on_fault(self, worker: int, fault: Fault) -> None:
        self._requests.withdraw(worker)
        self._together = False
        trace = str(fault.error.__cause__ or "").strip()
        error = pack_error(fault.error)._replace(trace=trace)
        bare = dataclasses.replace(fault, error=Exception())
        self._replies.append(Relayed(worker, self._generations.pop(worker), bare, error))
