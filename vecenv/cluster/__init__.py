"""Envs on the nodes of a Ray cluster. docs/cluster.md is the manual."""

from vecenv._core.imports import require

require("ray", "ray")

from vecenv.cluster._vec_env import NodeRollout, RaySampler, RayVecEnv, make  # noqa: E402

__all__ = ["NodeRollout", "RaySampler", "RayVecEnv", "make"]
