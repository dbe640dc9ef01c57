"""Envs on the nodes of a Ray cluster. docs/cluster.md is the manual."""

from vecenv._base.extras import require

require("ray", "ray")

from vecenv.cluster._sampler import NodeRollout, RaySampler  # noqa: E402
from vecenv.cluster._vec_env import RayVecEnv, make  # noqa: E402

__all__ = ["NodeRollout", "RaySampler", "RayVecEnv", "make"]
