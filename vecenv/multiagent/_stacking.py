"""Between a batch for each agent, and one batch with a row for each agent of each env.

With k agents, row `env * k + i` belongs to agent i.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from vecenv._data.trees import take
from vecenv.multiagent._vec_env import MultiAgentVecEnv


def deal(rows: Any, agents: Sequence[Any]) -> dict[Any, Any]:
    """The reverse of `interleave`."""
    return {agent: take(rows, np.s_[i :: len(agents)]) for i, agent in enumerate(agents)}


def common_spaces(envs: MultiAgentVecEnv, agents: Sequence[Any]) -> tuple[Space[Any], Space[Any]]:
    """The observation space and the action space that these agents all have."""
    lookups = {"observation": envs.single_observation_space, "action": envs.single_action_space}
    for kind, space_of in lookups.items():
        for agent in agents:
            if space_of(agent) != space_of(agents[0]):
                raise ValueError(
                    f"Agents that share a policy need equal spaces, but the {kind} space of "
                    f"{agents[0]!r} is {space_of(agents[0])} and that of {agent!r} is "
                    f"{space_of(agent)}. Pad them in a wrapper, or give each kind of agent its "
                    "own policy with TeamPolicy(envs, {agent: policy, ...})."
                )
    return envs.single_observation_space(agents[0]), envs.single_action_space(agents[0])


def agents_of(envs: Any) -> list[Any]:
    if not isinstance(envs, MultiAgentVecEnv):
        raise TypeError(f"Expected a MultiAgentVecEnv, not a {type(envs).__name__}.")
    return envs.possible_agents
