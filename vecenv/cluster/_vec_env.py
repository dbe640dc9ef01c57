"""`RayVecEnv`: a VecEnv whose workers are on the nodes of a Ray cluster."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from vecenv._engine.pool.pool import Pool
from vecenv._engine.pool.settings import Settings
from vecenv._vector.factories import adapt
from vecenv._vector.make import factories_for
from vecenv._vector.vec_env import VecEnv
from vecenv.cluster._nodes import ResourceRequest
from vecenv.cluster._transport import RayTransport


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

    def _make_pool(self, env_fns: Any, settings: Settings) -> Pool:
        def make_transport(num_envs: int, settings: Settings) -> RayTransport:
            return RayTransport(ResourceRequest(num_envs, *self._asked, settings).place, settings)

        return Pool(env_fns, settings, adapt, make_transport)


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
    """`vecenv.make`, with the envs on a Ray cluster."""
    factories = factories_for(env, num_envs, env_kwargs, wrappers, render_mode, keywords)
    return RayVecEnv(factories, num_nodes, cpus_per_worker=cpus_per_worker, **keywords)
