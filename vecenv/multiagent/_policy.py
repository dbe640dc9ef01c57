"""`TeamPolicy`: single-agent policies acting together as one policy of the joint envs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vecenv._data.trees import Tree, interleave, to_batch
from vecenv._rollouts.policy import Actor, Policy, PolicyOutput
from vecenv.multiagent._stacking import agents_of, common_spaces, deal
from vecenv.multiagent._vec_env import MultiAgentVecEnv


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
        self._shared = [_SharedPolicy(envs, own, policies[own[0]]) for own in sharing.values()]

    def act(
        self, observations: Any, env_ids: np.ndarray, episode_starts: np.ndarray
    ) -> PolicyOutput:
        if not (isinstance(observations, dict) and "joined" in observations):
            raise TypeError("A TeamPolicy acts on the joint envs. Use Sampler(envs.joint, policy).")
        actions: dict[Any, Any] = {}
        extras: dict[str, np.ndarray] = {}
        for shared in self._shared:
            own_actions, own_extras = shared.act(observations, env_ids, episode_starts)
            actions |= own_actions
            extras |= own_extras
        return PolicyOutput(actions, extras)


class _SharedPolicy:
    """The agents that share one policy."""

    def __init__(self, envs: MultiAgentVecEnv, agents: list[Any], policy: Policy) -> None:
        self._agents = agents
        self._positions = [envs.possible_agents.index(agent) for agent in agents]
        observation_space, action_space = common_spaces(envs, agents)
        self._tree = Tree(observation_space)
        self._actor = Actor(policy, action_space, range(envs.num_envs * len(agents)))

    def act(self, joint: Any, env_ids: np.ndarray, episode_starts: np.ndarray) -> PolicyOutput:
        agents = self._agents
        observations = interleave([self._tree.columns(joint["agents"][a]) for a in agents])
        rows = env_ids[:, None] * len(agents) + np.arange(len(agents))
        starts = joint["joined"][:, self._positions] | episode_starts[:, None]
        batch = to_batch(observations)
        actions, extras, *_ = self._actor.decide(batch, rows.ravel(), starts.ravel())
        return PolicyOutput(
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
