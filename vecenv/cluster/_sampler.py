"""`RaySampler`: a `WorkerSampler` on a `RayVecEnv` of its own, with a rollout for each node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

from vecenv._base.checks import check_seed
from vecenv._engine.pool.episodes import EpisodeStats
from vecenv._rollouts.combine import rollout_of_envs
from vecenv._rollouts.policy import CountingFrom
from vecenv._rollouts.protocols import has_memory, initial_state_of
from vecenv._vector.adapter import pool_of
from vecenv.cluster._vec_env import RayVecEnv
from vecenv.sampling import Rollout, WorkerSampler


@dataclass(frozen=True)
class NodeRollout:
    """One node's rollout. Column i of its arrays is env `env_ids[i]`."""

    rollout: Rollout
    version: int
    """How often `set_weights` had been called when it was asked for."""
    env_ids: range
    restarted: bool
    """Whether a restart could not replay an env, whose episode this rollout therefore truncates."""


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
        return self._sampler.version

    @property
    def restart_count(self) -> int:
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
        """Wait for the rollouts. After a `multiprocessing.TimeoutError` it can be called again."""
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
