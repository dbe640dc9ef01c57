"""A run's networks: one for a Gymnasium env, or one for each kind of agent of a PettingZoo env."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from vecenv.multiagent import MultiAgentVecEnv, TeamPolicy
from vecenv.torch import TorchPolicy, compile_policy
from vecenv.train._networks.agent import Agent
from vecenv.train._networks.encoders import Network
from vecenv.train._setup.blueprint import Blueprint, Envs, spaces_of
from vecenv.train._setup.settings import TrainSettings
from vecenv.train._setup.spaces import probe_batch

Tensors = dict[str, Tensor]
_PROBE_ROWS = 13


class Players(NamedTuple):
    policies: list[Any]
    """One for each member."""
    how: str


class Team:
    def __init__(
        self, blueprints: list[Blueprint], settings: TrainSettings, network: Network | None
    ) -> None:
        self.members = [Agent(blueprint, settings, network) for blueprint in blueprints]
        self.module = self.members[0] if len(blueprints) == 1 else nn.ModuleList(self.members)
        """Its `state_dict` is what the files of weights hold."""
        # A compiled policy would never pass such state to the module's `set_extra_state`.
        has_extra_state = any(name.endswith("_extra_state") for name in self.module.state_dict())
        self._compiles = settings.compile and not has_extra_state
        self._trained: list[Any] = []

    def parts_of(self, weights: Tensors) -> list[Tensors]:
        """Each member's."""
        if len(self.members) == 1:
            return [weights]
        return [
            {name: weights[f"{number}.{name}"] for name in member.state_dict()}
            for number, member in enumerate(self.members)
        ]

    def agents_in(self, envs: MultiAgentVecEnv) -> list[list[Any]]:
        """The agents that each member plays."""
        by_name = {str(agent): agent for agent in envs.possible_agents}
        return [[by_name[name] for name in member.blueprint.agents] for member in self.members]

    def players(self, envs: Envs, device: str = "cpu", may_compile: bool = True) -> Players:
        policies = [member.policy(device) for member in self.members]
        if not (self._compiles and may_compile) or device != "cpu":
            return Players(policies, f"in torch on {device}")
        try:
            compiled = [
                compile_policy(policy.policy, probe_for(member, envs), required=True)
                for member, policy in zip(self.members, policies, strict=True)
            ]
        except ValueError as error:
            return Players(policies, f"in torch. {error}")
        return Players(compiled, "compiled, in ONNX Runtime")

    def policies(self, envs: Envs, at_random: bool = False) -> list[Any]:
        """Each member's policy, for a team that learns no more. They are compiled only once."""
        if at_random:
            return [TorchPolicy(member.play_at_random) for member in self.members]
        self._trained = self._trained or self.players(envs).policies
        return self._trained

    def by_agent(self, envs: MultiAgentVecEnv, of_members: list[Any]) -> dict[Any, Any]:
        pairs = zip(self.agents_in(envs), of_members, strict=True)
        return {agent: own for agents, own in pairs for agent in agents}

    def policy_for(self, envs: Envs, policies: list[Any]) -> Any:
        """The policy of `sampled(envs)`, from one for each member."""
        if isinstance(envs, MultiAgentVecEnv):
            return TeamPolicy(envs, self.by_agent(envs, policies))
        return policies[0]


def probe_for(member: Agent, envs: Envs) -> Any:
    return probe_batch(spaces_of(envs, member.blueprint.first_agent)[0], _PROBE_ROWS)
