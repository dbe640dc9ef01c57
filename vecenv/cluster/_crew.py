"""Workers on other nodes, behind the same interface as local ones."""

import collections
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from vecenv._base.errors import VecEnvError, WorkerCrash, WorkerTimeout
from vecenv._engine.crew.base import Crew, Event, Fault, name_envs
from vecenv._engine.protocol.status import NO_ENV
from vecenv.cluster._nodes import Demand, Post, relocated, start_actors, stop_actors
from vecenv.cluster._relay import LONGEST_HOLD_SECONDS, Order, Relay
from vecenv.cluster._runtime import Lease

_SILENCE_SECONDS = 5.0
"""How much longer than `worker_timeout` a node may say nothing before it counts as lost."""


class _Link:
    """The driver's end of one relay."""

    def __init__(self, post: Post, workers: range) -> None:
        self.post = post
        self.workers = workers
        self.actor: Any = None
        self.orders: list[Order] = []
        self.calls: collections.deque[Any] = collections.deque()
        self.heard_at = 0.0


class RayCrew(Crew):
    """Commands are queued by node, and `push` sends each node's as one message."""

    def __init__(self, demand: Demand) -> None:
        self._settings = demand.settings
        self._patience = (
            (self._settings.worker_timeout or math.inf) + LONGEST_HOLD_SECONDS + _SILENCE_SECONDS
        )
        self._links: list[_Link] = []
        self._link_of: list[_Link] = []
        self._lease = Lease()
        try:
            for post in demand.place():
                first = len(self._link_of)
                self._links.append(_Link(post, range(first, first + len(post.shares))))
                self._link_of += [self._links[-1]] * len(post.shares)
            self._connect(self._links)
        except BaseException:
            self.close(0)
            raise
        self.shares = [share for link in self._links for share in link.post.shares]
        self._owed = [0] * len(self.shares)
        self._generations = [0] * len(self.shares)
        """Rises when a worker is started or flushed. Replies of an earlier one are dropped."""

    def start(self, worker: int, factories: Sequence[Any]) -> None:
        link = self._link_of[worker]
        if link.actor is None:
            taken = {other.post.node.id for other in self._links if other.actor}
            link.post = relocated(link.post, taken)
            self._connect([link])
        link.orders.append((*self._next_generation(worker), None))

    def send(self, worker: int, message: bytes) -> None:
        link = self._link_of[worker]
        self._owed[worker] += 1
        link.orders.append((worker - link.workers.start, self._generations[worker], message))

    def push(self, together: bool) -> None:
        for link in self._links:
            if link.orders:
                self._exchange(link, together)

    def wait(self, seconds: float | None, last: int | None = None) -> list[Event]:
        for link in self._links:
            if link.orders or (not link.calls and any(self._owed[w] for w in link.workers)):
                self._exchange(link, together=last is not None)
        waiting = {link.calls[0]: link for link in self._links if link.calls}
        seconds = LONGEST_HOLD_SECONDS if seconds is None else min(seconds, LONGEST_HOLD_SECONDS)
        events: list[Event] = []
        for call in ray.wait(list(waiting), timeout=seconds)[0]:
            events += self._receive(waiting.pop(call))
        if not events:
            for link in waiting.values():
                if time.monotonic() - link.heard_at > self._patience and not _is_ready(link):
                    events += self._lose(link, WorkerTimeout, "stopped answering")
        return events

    def flush(self, worker: int) -> bool:
        link = self._link_of[worker]
        number, generation = self._next_generation(worker)
        if link.actor is None:
            return False
        try:
            timeout = None if math.isinf(self._patience) else 2 * self._patience
            return bool(ray.get(link.actor.flush.remote(number, generation), timeout=timeout))
        except RayError:
            self._drop(link)
            return False

    def close(self, timeout: float) -> None:
        try:
            stop_actors([link.actor for link in self._links if link.actor], timeout)
        finally:
            self._links = []
            self._lease.release()

    def pids(self) -> tuple[int, ...]:
        calls = [link.actor.pids.remote() for link in self._links if link.actor]
        return tuple(pid for pids in ray.get(calls) for pid in pids)

    def node_ids(self) -> tuple[str, ...]:
        return tuple(link.post.node.id for link in self._link_of)

    def _connect(self, links: list[_Link]) -> None:
        settings = self._settings
        for link, actor in zip(links, start_actors(Relay, [k.post for k in links]), strict=True):
            link.actor = actor
            arguments = (link.post.shares, settings.pin_workers, settings.worker_timeout)
            link.calls.append(actor.prepare.remote(*arguments))
            link.heard_at = time.monotonic()

    def _next_generation(self, worker: int) -> tuple[int, int]:
        link = self._link_of[worker]
        number = worker - link.workers.start
        link.orders[:] = [order for order in link.orders if order[0] != number]
        self._owed[worker] = 0
        self._generations[worker] += 1
        return number, self._generations[worker]

    def _exchange(self, link: _Link, together: bool) -> None:
        if not link.calls:
            link.heard_at = time.monotonic()
        orders, link.orders = link.orders, []
        link.calls.append(link.actor.exchange.remote(orders, together))

    def _receive(self, link: _Link) -> list[Event]:
        link.heard_at = time.monotonic()
        try:
            answers = ray.get(link.calls.popleft())
        except RayTaskError as error:  # The relay itself failed, as when descriptors run out.
            self._drop(link)
            raise error.cause from error
        except RayError as error:
            return self._lose(link, WorkerCrash, f"was lost ({type(error).__name__})")
        events: list[Event] = []
        for number, generation, reply in answers or ():
            worker = link.workers[number]
            if generation != self._generations[worker]:
                continue
            self._owed[worker] -= 1
            if isinstance(reply, tuple):
                reply = dataclasses.replace(reply[0], error=reply[1].unpack())
                reply.error.add_note(f"On Ray node {link.post}.")
                self._owed[worker] = 0
            events.append((worker, reply))
        return events

    def _lose(self, link: _Link, kind: type[VecEnvError], cause: str) -> list[Event]:
        self._drop(link)
        env_ids = link.post.env_ids
        error = kind(f"Ray node {link.post}, which ran {name_envs(env_ids)}, {cause}.", env_ids)
        return [
            (worker, Fault(error, NO_ENV, 0, cause, True, counted=worker == link.workers[0]))
            for worker in link.workers
        ]

    def _drop(self, link: _Link) -> None:
        ray.kill(link.actor)
        link.actor, link.orders = None, []
        link.calls.clear()
        for worker in link.workers:
            self._owed[worker] = 0


def _is_ready(link: _Link) -> bool:
    return bool(ray.wait([link.calls[0]], timeout=0)[0])
