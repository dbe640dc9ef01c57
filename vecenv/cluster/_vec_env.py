"""`RayVecEnv` and `RaySampler`, whose workers are on the nodes of a Ray cluster."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

from vecenv._core.checks import check_seed
from vecenv._engine.pool.episodes import EpisodeStats
from vecenv._engine.pool.settings import Settings
from vecenv._recovery.pool import RecoveringPool
from vecenv._rollouts.policy import CountingFrom, has_memory, initial_state_of
from vecenv._rollouts.rollout import rollout_of_envs
from vecenv._vector.adapter import pool_of
from vecenv._vector.factories import adapt
from vecenv._vector.make import factories_for
from vecenv._vector.vec_env import VecEnv
from vecenv.cluster._nodes import ResourceRequest
from vecenv.cluster._transport import RayTransport
from vecenv.sampling import Rollout, WorkerSampler

# `RayVecEnv`: a VecEnv whose workers are on the nodes of a Ray cluster.


class RayVecEnv(VecEnv):
    """VecEnv's interface and results, with one Ray actor on each node to run its workers.

    Args:
        env_fns: One factory for each env.
        num_nodes: How many nodes to use. By default, all that have free CPUs.
        cpus_per_worker: What each worker takes of the CPUs that Ray has to give.
        keywords: VecEnv's. `num_workers` counts those of all nodes, and defaults to as many as
            the nodes' free CPUs hold.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        num_nodes: int | None = None,
        *,
        cpus_per_worker: float = 1,
        **keywords: Any,
    ) -> None:
        self._asked = (num_nodes, cpus_per_worker)
        super().__init__(env_fns, **keywords)

    @property
    def node_ids(self) -> tuple[str, ...]:
        """Ray's id of each worker's node, in the order of `worker_pids`."""
        return cast(RayTransport, self._pool.transport).node_ids()

    def _make_pool(self, env_fns: Any, settings: Settings) -> RecoveringPool:
        def make_transport(num_envs: int, settings: Settings) -> RayTransport:
            return RayTransport(ResourceRequest(num_envs, *self._asked, settings).place, settings)

        return RecoveringPool(env_fns, settings, adapt, make_transport)


def make(
    env: Any,
    num_envs: int,
    *,
    num_nodes: int | None = None,
    cpus_per_worker: float = 1,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Iterable[Callable[[Any], Any]] = (),
    render_mode: str | None = None,
    **keywords: Any,
) -> RayVecEnv:
    """Run several copies of an env on a Ray cluster, and return the `RayVecEnv`.

    It takes the same arguments as `vecenv.make`, and also `RayVecEnv`'s `num_nodes` and
    `cpus_per_worker`.
    """
    factories = factories_for(env, num_envs, env_kwargs, wrappers, render_mode, keywords)
    return RayVecEnv(factories, num_nodes, cpus_per_worker=cpus_per_worker, **keywords)


# `RaySampler`: a `WorkerSampler` on a `RayVecEnv` of its own, with a rollout for each node.


@dataclass(frozen=True)
class NodeRollout:
    """The part of a rollout that one node has played.

    Attributes:
        rollout: Column i of its arrays is the env `env_ids[i]`.
        version: How often `set_weights` had been called when it was asked for.
        env_ids: The node's envs.
        restarted: Whether a restart could not replay an env, whose episode is therefore truncated.
    """

    rollout: Rollout
    version: int
    env_ids: range
    restarted: bool


class RaySampler:
    """Rollouts from the nodes of a Ray cluster, whose workers each have a copy of the policy.

    Args:
        env_fns: One factory for each env.
        policy: As for `WorkerSampler`.
        num_nodes: How many nodes to use. By default, all that have free CPUs.
        seed: As for `WorkerSampler`.
        overlap: It has no effect, as no worker waits for another's policy.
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
        seed = check_seed(seed)
        self._envs = envs = RayVecEnv(
            env_fns, num_nodes, cpus_per_worker=cpus_per_worker, **keywords
        )
        self._pool = cast(Any, pool_of(envs))
        self.num_envs = envs.num_envs
        self.single_observation_space = envs.single_observation_space
        self.single_action_space = envs.single_action_space
        self._shares = [placement.env_ids for placement in self._pool.transport.placements]
        try:
            if has_memory(policy) and not initial_state_of(policy):
                policy = CountingFrom(policy, [ids.start for ids in self._shares])
            self._sampler = WorkerSampler(envs, policy, seed=seed)
        except BaseException:
            self.close(timeout=0)
            raise

    @property
    def node_ids(self) -> tuple[str, ...]:
        """Ray's id of the node behind each rollout."""
        return tuple(placement.node.id for placement in self._pool.transport.placements)

    @property
    def version(self) -> int:
        """How often `set_weights` has been called."""
        return self._sampler.version

    @property
    def restart_count(self) -> int:
        """How many of `max_restarts` have been used, on all nodes together."""
        return self._envs.restart_count

    def set_weights(self, weights: Any) -> int:
        """Use these weights from the next `steps` or `steps_async` on. Return their version."""
        return self._sampler.set_weights(weights)

    def steps(self, steps: int) -> list[NodeRollout]:
        """Step every env `steps` times, going on from the last call. Each node gives a rollout."""
        self.steps_async(steps)
        return self.steps_wait()

    def steps_async(self, steps: int) -> None:
        """Start `steps`, so that the learner can work meanwhile."""
        self._sampler.steps_async(steps)

    def steps_wait(self, timeout: float | None = None) -> list[NodeRollout]:
        """Wait for `steps_async`, and return a rollout from each node.

        Raises:
            multiprocessing.TimeoutError: `timeout` seconds have passed. Call it again to go on
                waiting.
        """
        whole, cut_short = self._sampler.steps_wait(timeout), self._pool.rollouts.cut_short
        return [
            NodeRollout(
                rollout_of_envs(whole, ids), whole.version, ids, not cut_short.isdisjoint(ids)
            )
            for ids in self._shares
        ]

    def log(self) -> EpisodeStats:
        """The episodes that have finished on all nodes since the last call."""
        return self._envs.log()

    def close(self, timeout: float = 10) -> None:
        """Give the envs `timeout` seconds to close, then end the actors."""
        self._envs.close(timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
