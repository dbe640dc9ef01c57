"""Batches of PettingZoo envs, and ways to sample from them and train on them."""

from typing import TYPE_CHECKING

from vecenv._core.imports import loading_on_first_use

if TYPE_CHECKING:
    from vecenv.multiagent._policy import TeamPolicy
    from vecenv.multiagent._rows import AgentRows
    from vecenv.multiagent._split import by_agent, merge_agents
    from vecenv.multiagent._vec_env import MultiAgentVecEnv, make

__all__ = ["AgentRows", "MultiAgentVecEnv", "TeamPolicy", "by_agent", "make", "merge_agents"]

# Workers import this package for `_joint`, and need none of the rest.
_MODULES = {
    "AgentRows": "_rows",
    "MultiAgentVecEnv": "_vec_env",
    "TeamPolicy": "_policy",
    "by_agent": "_split",
    "make": "_vec_env",
    "merge_agents": "_split",
}
__getattr__ = loading_on_first_use(__name__, _MODULES)
