"""`RaySampler`: the policy runs beside the envs, and whole rollouts travel."""

import copy
import logging
import multiprocessing
import os
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle
import numpy as np
import ray
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

from vecenv._base.checks import whole_number
from vecenv._base.errors import WorkerCrash, name_envs
from vecenv._engine.pool.builder import checked_factories
from vecenv._engine.pool.episodes import EpisodeStats, joined_stats
from vecenv._engine.pool.settings import Settings
from vecenv.cluster._collector import Collector, weight_setter
from vecenv.cluster._errors import NodeLost, explaining
from vecenv.cluster._nodes import ResourceRequest, relocated, start_actors, stop_actors
from vecenv.cluster._runtime import Lease, check_connected
from vecenv.sampling import Rollout

logger = logging.getLogger("vecenv")


@dataclass(frozen=True)
class NodeRollout:
    """One node's rollout. Column i of its arrays is env `env_ids[i]`."""

    rollout: Rollout
    version: int
    """How often `set_weights` had been called when it was asked for."""
    env_ids: range
    restarted: bool
    """Whether the node was replaced, so that this does not continue its last rollout."""


class RaySampler:
    """A `Sampler` on each node of a Ray cluster, each with its own copy of the policy.

    Args:
        env_fns: One factory for each env.
        policy: As for `Sampler`. It is pickled, and takes new weights through its `set_weights`
            or `load_state_dict` method.
        num_nodes: How many nodes to use. By default, all that have free CPUs.
        seed: Seeds the envs as a local `Sampler` would, and each node's global generators.
        overlap: As for `Sampler`.
        cpus_per_worker: What each worker takes of the CPUs that Ray has to give.
        keywords: VecEnv's, as for `RayVecEnv`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        policy: Any,
        num_nodes: int | None = None,
        *,
        seed: int | None = None,
        overlap: bool = False,
        cpus_per_worker: float = 1,
        **keywords: Any,
    ) -> None:
        self._factories = checked_factories(env_fns)
        self.num_envs = len(self._factories)
        self.version = self.restart_count = 0
        self._settings = Settings(**keywords)
        resources = ResourceRequest(self.num_envs, num_nodes, cpus_per_worker, self._settings)
        self._policy, self._pickled_policy = policy, cloudpickle.dumps(policy)
        self._seed = None if seed is None else whole_number("seed", seed, 0)
        self._overlap, self._keywords = overlap, keywords
        self._weights: Any = None
        self._request: tuple[int, int, Any] | None = None
        self._calls: list[Any] = []
        self._restarted: set[int] = set()
        self._actors: list[Any] = []
        self._lease = Lease()
        self._finalizer = weakref.finalize(self, _stop, os.getpid(), self._actors, self._lease, 10)
        try:
            self._placements = resources.place()
            self._actors += start_actors(Collector, self._placements)
            builds = [self._build(node) for node in range(len(self._placements))]
            spaces = [self._result(node, call) for node, call in enumerate(builds)]
            if any(pair != spaces[0] for pair in spaces):
                raise RuntimeError(f"All envs need the same spaces, but the nodes have {spaces}.")
        except BaseException:
            self.close(timeout=0)
            raise
        self.single_observation_space, self.single_action_space = spaces[0]

    @property
    def node_ids(self) -> tuple[str, ...]:
        """Ray's id of the node behind each rollout."""
        return tuple(placement.node.id for placement in self._placements)

    def set_weights(self, weights: Any) -> int:
        """Use these weights from the next `steps` or `steps_async` on. Return their version."""
        self._check_open()
        weight_setter(self._policy)
        # Pickled now, as the learner may go on to change its tensors in place.
        with explaining():
            self._weights = ray.put(cloudpickle.dumps(weights))
        self.version += 1
        return self.version

    def steps(self, steps: int) -> list[NodeRollout]:
        """Step every env `steps` times, going on from the last call. Each node gives a rollout."""
        self.steps_async(steps)
        return self.steps_wait()

    def steps_async(self, steps: int) -> None:
        """Start `steps`, so that the learner can work meanwhile."""
        self._check_idle("steps_async")
        self._request = (whole_number("steps", steps, 1), self.version, self._weights)
        self._calls = [actor.attempt.remote("steps", *self._request) for actor in self._actors]

    def steps_wait(self, timeout: float | None = None) -> list[NodeRollout]:
        """Wait for the rollouts. After a `multiprocessing.TimeoutError` it can be called again."""
        self._check_open()
        if self._request is None:
            raise NoAsyncCallError("Call steps_async before steps_wait.", "steps")
        deadline = None if timeout is None else time.monotonic() + timeout
        rollouts: dict[int, Rollout] = {}
        while waiting := [call for node, call in enumerate(self._calls) if node not in rollouts]:
            seconds = None if deadline is None else max(deadline - time.monotonic(), 0)
            ready = ray.wait(waiting, timeout=seconds)[0]
            if not ready:
                raise multiprocessing.TimeoutError(f"The rollouts took more than {timeout} s.")
            self._collect(self._calls.index(ready[0]), rollouts)
        version, restarted = self._request[1], self._restarted
        self._request, self._calls, self._restarted = None, [], set()
        return [
            NodeRollout(rollouts[node], version, placement.env_ids, node in restarted)
            for node, placement in enumerate(self._placements)
        ]

    def log(self) -> EpisodeStats:
        """The episodes that have finished on all nodes since the last call."""
        self._check_idle("log")
        parts, firsts = [], []
        for node, call in enumerate([actor.attempt.remote("log") for actor in self._actors]):
            try:
                parts.append(self._result(node, call))
                firsts.append(self._placements[node].env_ids.start)
            except NodeLost as error:
                self._replace(node, error)
        return joined_stats(parts, firsts) if parts else self.log()

    def close(self, timeout: float = 10) -> None:
        """Give the envs `timeout` seconds to close, then end the actors."""
        if self._finalizer.detach():
            _stop(os.getpid(), self._actors, self._lease, 0 if self._request else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _build(self, node: int) -> Any:
        placement, seed = self._placements[node], self._seed
        if seed is not None and self.restart_count:  # Not the run's first episodes over again.
            seed = int(np.random.SeedSequence([seed, self.restart_count]).generate_state(1)[0])
        keywords = self._keywords | {
            "num_workers": len(placement.shares),
            "env_index_offset": self._settings.env_index_offset + placement.env_ids.start,
        }
        factories = cloudpickle.dumps([self._factories[env_id] for env_id in placement.env_ids])
        arguments = (factories, self._pickled_policy, seed, self._overlap, keywords)
        with explaining(placement):
            return self._actors[node].attempt.remote("build", *arguments)

    def _collect(self, node: int, rollouts: dict[int, Rollout]) -> None:
        assert self._request is not None
        request, self._request = self._request, None  # An error ends the request.
        try:
            # Ray's arrays are read-only views of its store, which is small.
            rollouts[node] = copy.deepcopy(self._result(node, self._calls[node]))
        except NodeLost as error:
            self._replace(node, error)
            self._calls[node] = self._actors[node].attempt.remote("steps", *request)
        self._request = request

    def _result(self, node: int, call: Any) -> Any:
        with explaining(self._placements[node]):
            worked, value = ray.get(call)
        if worked:
            return value
        error, placement = value.unpack(), self._placements[node]
        error.add_note(f"On Ray node {placement}, whose env 0 is env {placement.env_ids.start}.")
        raise error

    def _replace(self, node: int, cause: Exception) -> None:
        placement = self._placements[node]
        message = f"Ray node {placement}, which ran {name_envs(placement.env_ids)}, was lost."
        if self.restart_count >= self._settings.max_restarts:
            hint = f" max_restarts={self._settings.max_restarts} allows no further replacement."
            raise WorkerCrash(message + hint, placement.env_ids) from cause
        self.restart_count += 1
        logger.warning("%s They begin new episodes on another node.", message)
        ray.kill(self._actors[node])
        self._placements[node] = relocated(
            placement, {p.node.id for p in self._placements if p is not placement}
        )
        (self._actors[node],) = start_actors(Collector, [self._placements[node]])
        self._restarted.add(node)
        self._result(node, self._build(node))

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise ClosedEnvironmentError("This RaySampler is closed.")
        check_connected()

    def _check_idle(self, name: str) -> None:
        self._check_open()
        if self._request:
            raise AlreadyPendingCallError(f"Call steps_wait before {name}.", "steps")


def _stop(owner: int, actors: list[Any], lease: Lease, timeout: float) -> None:
    if os.getpid() == owner:  # A fork must leave them be.
        try:
            stop_actors(actors, timeout)
        finally:
            lease.release()
