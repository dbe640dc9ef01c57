"""`TeamPolicy`: single-agent policies acting together as one policy of the joint envs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vecenv.multiagent._stacking import agents_of, common_spaces, deal, interleave
from vecenv.multiagent._vec_env import MultiAgentVecEnv
from vecenv.sampling._columns import to_batch, to_columns
from vecenv.sampling._policy import Actor, Policy, PolicyOutput


def extras_suffix(agent: Any) -> str:
    """What marks an extra of the joint policy as this agent's."""
    return f"[{agent!r}]"


class TeamPolicy:
    """A policy for `envs.joint`, made of one policy that all agents share, or one for each.

    Agents that are given the same policy object are served in one call: with k of them, row
    `env * k + i` is the i-th, in the order of `possible_agents`. A policy with memory gets those
    row numbers as `env_ids`, and `episode_starts` on each agent's own first step.
    """

    def __init__(self, envs: MultiAgentVecEnv, policies: Policy | Mapping[Any, Policy]) -> None:
        agents = agents_of(envs)
        if not isinstance(policies, Mapping):
            policies = dict.fromkeys(agents, policies)
        if policies.keys() != set(agents):
            raise ValueError(
                f"There are policies for {list(policies)}, but the agents are {agents}. "
                "Give one for each, or a single policy for all to share."
            )
        sharing: dict[Any, list[Any]] = {}
        for agent in agents:
            sharing.setdefault(_identity(policies[agent]), []).append(agent)
        self._squads = [_Squad(envs, own, policies[own[0]]) for own in sharing.values()]

    def act(
        self, observations: Any, env_ids: np.ndarray, episode_starts: np.ndarray
    ) -> PolicyOutput:
        if not (isinstance(observations, dict) and "joined" in observations):
            raise TypeError("A TeamPolicy acts on the joint envs. Use Sampler(envs.joint, policy).")
        actions: dict[Any, Any] = {}
        extras: dict[str, np.ndarray] = {}
        for squad in self._squads:
            own_actions, own_extras = squad.act(observations, env_ids, episode_starts)
            actions |= own_actions
            extras |= own_extras
        return PolicyOutput(actions, extras)


class _Squad:
    """The agents that share one policy."""

    def __init__(self, envs: MultiAgentVecEnv, agents: list[Any], policy: Policy) -> None:
        self._agents = agents
        self._positions = [envs.possible_agents.index(agent) for agent in agents]
        self._space, action_space = common_spaces(envs, agents)
        self._actor = Actor(policy, action_space)

    def act(
        self, joint: Any, env_ids: np.ndarray, episode_starts: np.ndarray
    ) -> tuple[dict[Any, Any], dict[str, np.ndarray]]:
        agents = self._agents
        observations = interleave([to_columns(self._space, joint["agents"][a]) for a in agents])
        rows = env_ids[:, None] * len(agents) + np.arange(len(agents))
        starts = joint["joined"][:, self._positions] | episode_starts[:, None]
        actions, extras = self._actor(to_batch(observations), rows.ravel(), starts.ravel())
        return (
            {agent: to_batch(own) for agent, own in deal(actions, agents).items()},
            {
                name + extras_suffix(agent): values
                for agent, own in deal(extras, agents).items()
                for name, values in own.items()
            },
        )


def _identity(policy: Any) -> tuple[int, int]:
    """Equal for the same policy, although each `model.method` is a new object."""
    return id(getattr(policy, "__self__", None)), id(getattr(policy, "__func__", policy))
