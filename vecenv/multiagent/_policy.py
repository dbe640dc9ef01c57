"""`TeamPolicy`: single-agent policies acting together as one policy of the joint envs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecenv._core.masks import allow_all, is_mask_leaf
from vecenv._core.trees import Tree, copy_columns, interleave, map_leaves, put, take, to_batch
from vecenv._engine.worker.generators import SecondGenerators
from vecenv._engine.worker.policy import policy_generators_kept
from vecenv._rollouts.policy import (
    Actor,
    Decision,
    Policy,
    PolicyOutput,
    RecurrentState,
    weight_setter,
)
from vecenv._rollouts.turns import TAKES_TURNS
from vecenv.multiagent._vec_env import MultiAgentVecEnv, agents_of, common_spaces, deal


def extras_suffix(agent: Any) -> str:
    """What marks an extra of the joint policy as this agent's."""
    return f"[{agent!r}]"


class TeamPolicy:
    """A policy for `envs.joint`, made of one policy that all agents share, or one for each.

    Agents that are given the same policy object are served in one call: with k of them, row
    `env * k + i` is the i-th, in the order of `possible_agents`. A policy with memory gets those
    row numbers as `env_ids`, and `episode_starts` on each agent's own first step. Where agents
    take turns, a policy gets only the rows of those that are to move. One whose agents all wait at
    first is tried once on a waiting row, with every action allowed, to learn what it returns.

    Args:
        envs: The `MultiAgentVecEnv`.
        policies: One single-agent policy for all agents, or a dict with one for each.
    """

    def __init__(self, envs: MultiAgentVecEnv, policies: Policy | Mapping[Any, Policy]) -> None:
        agents, self._is_by_agent = agents_of(envs), isinstance(policies, Mapping)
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
        self._weighted: list[Any] = []
        self._memory = RecurrentState(self._initial_state, range(envs.num_envs))
        """For whoever calls `act`. A sampler holds the state itself."""
        if not any(shared.actor.memory for shared in self._shared):
            self._memory.current()  # Made at the first step, it would look like a memory.

    def act(
        self, observations: Any, env_ids: np.ndarray, episode_starts: np.ndarray
    ) -> PolicyOutput:
        """Choose a dict of actions for the joint `observations`. Samplers call this.

        `env_ids` has the env of each row, and `episode_starts` is true on an episode's first one.
        """
        state = self._memory.before(env_ids, episode_starts)
        output, next_state = self._act_with_state(observations, env_ids, episode_starts, state)
        self._memory.after(env_ids, next_state)
        return output

    def set_weights(self, weights: Any) -> None:
        """Give a shared policy its weights, or policies by agent theirs: `{agent: weights}`.

        One agent stands for all that share its policy. Leave out those that do not learn.
        """
        for set_to, own in self._check_weights(weights):
            set_to(own)

    def _check_weights(self, weights: Any) -> list[tuple[Callable[[Any], Any], Any]]:
        """A `WorkerSampler` calls this in the user's process, where an error costs no rollout."""
        if not self._is_by_agent:
            return [(weight_setter(self._shared[0].policy), weights)]
        agents = [agent for shared in self._shared for agent in shared.agents]
        if not (isinstance(weights, Mapping) and weights and weights.keys() <= set(agents)):
            raise ValueError(
                f"This TeamPolicy has its policies by agent, so its weights are a dict with some "
                f"of {agents} as keys, not {weights!r:.80}."
            )
        setters, weighted = [], []
        for shared in self._shared:
            given = [weights[agent] for agent in shared.agents if agent in weights]
            if any(own is not given[0] for own in given):
                raise ValueError(
                    f"{shared.agents} share one policy, but are given weights of their own. Name "
                    "only one of them, or give each a policy object of its own."
                )
            if given:
                setters.append((weight_setter(shared.policy), given[0]))
                weighted.append(shared.agents[0])
        if missing := [agent for agent in self._weighted if agent not in weighted]:
            raise ValueError(
                f"{missing} got weights before, and none now. A worker is sent only the latest "
                "weights, so give theirs again."
            )
        self._weighted = weighted
        return setters

    def _inner_initial_state(self) -> Callable[[int], Any] | None:
        is_recurrent = any(shared.actor.memory for shared in self._shared)
        # A subclass's `act` must be called, and then the team holds the state.
        return self._initial_state if is_recurrent and type(self).act is TeamPolicy.act else None

    def _initial_state(self, rows: int) -> dict[Any, Any]:
        return {
            agent: shared.actor.memory.initial(rows)
            for shared in self._shared
            if shared.actor.memory
            for agent in shared.agents
        }

    def _act_with_state(
        self, joint: Any, env_ids: np.ndarray, episode_starts: np.ndarray, state: dict[Any, Any]
    ) -> tuple[PolicyOutput, dict[Any, Any]]:
        """`state` is restarted in place for the agents that join."""
        if not (isinstance(joint, dict) and "joined" in joint):
            raise TypeError("A TeamPolicy acts on the joint envs. Use Sampler(envs.joint, policy).")
        actions, extras, next_state = (dict[Any, Any]() for _ in range(3))
        for shared in self._shared:
            agents, decision = shared.agents, shared.decide(joint, env_ids, episode_starts, state)
            actions |= {a: to_batch(own) for a, own in deal(decision.actions, agents).items()}
            for agent, own in deal(decision.extras, agents).items():
                extras |= {name + extras_suffix(agent): values for name, values in own.items()}
            if shared.actor.memory:
                state |= deal(decision.state, agents)
                next_state |= deal(decision.next_state, agents)
        return PolicyOutput(actions, extras), next_state


class _SharedPolicy:
    """The agents that share one policy."""

    def __init__(self, envs: MultiAgentVecEnv, agents: list[Any], policy: Policy) -> None:
        self.agents, self.policy = agents, policy
        self._positions = [envs.possible_agents.index(agent) for agent in agents]
        observation_space, action_space = common_spaces(envs, agents)
        self._tree = Tree(observation_space)
        self._takes_turns = envs.metadata.get(TAKES_TURNS)
        self.actor = Actor(policy, action_space, range(envs.num_envs * len(agents)))
        self._form: Any = None
        """Some actions and extras of the policy, whose shapes a waiting agent's need."""

    def decide(
        self, joint: Any, env_ids: np.ndarray, episode_starts: np.ndarray, team_state: Any
    ) -> Decision:
        """Call the policy, with a row for each of these agents in each env."""
        agents, memory, state = self.agents, self.actor.memory, None
        observations = interleave([self._tree.columns(joint["agents"][a]) for a in agents])
        rows = (env_ids[:, None] * len(agents) + np.arange(len(agents))).ravel()
        starts = (joint["joined"][:, self._positions] | episode_starts[:, None]).ravel()
        if memory:
            put(memory.current(), rows, state := interleave([team_state[a] for a in agents]))
        if not self._takes_turns:
            return self.actor.decide(to_batch(observations), rows, starts)

        def decide_for(chosen: Any, is_trial: bool = False) -> Decision:
            batch = to_batch(take(observations, chosen))
            if is_trial:
                batch = self._allowing_all(batch)
            decision = self.actor.decide(batch, rows[chosen], starts[chosen])
            self._form = decision.actions, decision.extras
            return decision

        moving = np.flatnonzero(joint["alive"][:, self._positions])
        moves = decide_for(moving) if len(moving) else None
        if self._form is None:
            _aside_from_the_generators(lambda: decide_for([0], is_trial=True))
        if not memory and episode_starts.any():  # Those who wait are told at their next turn.
            waiting = ~joint["alive"][:, self._positions] & episode_starts[:, None]
            self.actor.restored += rows[waiting.ravel()].tolist()
        blank = map_leaves(lambda x: np.zeros((len(rows), *x.shape[1:]), x.dtype), self._form)
        decision = Decision(blank[0], blank[1], state, memory and copy_columns(state))
        if moves:
            count = len(decision) if memory else len(blank)
            put(decision[:count], moving, moves[:count])
        return decision

    def _inner_policy(self) -> Any:
        return self.policy

    def _allowing_all(self, one_row: Any) -> Any:
        parts = [
            allow_all(leaf.space)[None]
            if leaf.fixed and is_mask_leaf(leaf.path)
            else leaf.pick(one_row, "observation")
            for leaf in self._tree.leaves
        ]
        return self._tree.join(parts)


def _aside_from_the_generators(function: Callable[[], Any]) -> None:
    """A healed worker makes this call where the first did not, and must then draw the same."""
    swap = SecondGenerators((0,)).swap
    swap()
    try:
        with policy_generators_kept():
            function()
    finally:
        swap()


def _identity(policy: Any) -> tuple[int, int]:
    """Equal for the same policy, although each `model.method` is a new object."""
    return id(getattr(policy, "__self__", None)), id(getattr(policy, "__func__", policy))
