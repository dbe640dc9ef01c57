"""Who plays in training, and which of the transitions each network learns from."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from vecenv.multiagent import MultiAgentVecEnv, merge_agents
from vecenv.sampling import Rollout
from vecenv.torch import to_numpy
from vecenv.train._networks.team import Team, Tensors
from vecenv.train._self_play.league import League
from vecenv.train._self_play.seats import Seats
from vecenv.train._setup.blueprint import Envs
from vecenv.train._setup.settings import TrainSettings
from vecenv.train._setup.teams import check_has_opponents, seats_of, sides_of


class Lineup:
    """The latest weights take every seat, unless a `league` gives some to an earlier version."""

    def __init__(self, team: Team, envs: Envs, settings: TrainSettings, num_tasks: int) -> None:
        self._team, self._envs = team, envs
        self._agents = team.agents_in(envs) if isinstance(envs, MultiAgentVecEnv) else []
        self.league: League | None = None
        self._learning: list[np.ndarray] = []
        """For each member, which of its columns the latest weights play."""
        sides = sides_of([member.blueprint.agents for member in team.members], settings.teams)
        if settings.self_play:
            assert isinstance(envs, MultiAgentVecEnv)
            check_has_opponents(sides)
            agents = envs.possible_agents
            self.league = League(settings, seats_of(sides, agents), num_tasks)
            seats = self.league.seats
            self._learning = [seats[:, [*map(agents.index, own)]].ravel() for own in self._agents]
        device = "cpu" if settings.sampling == "workers" else settings.device
        overlaps = settings.sampling == "overlap"
        policies, self.how_it_plays = team.players(envs, device, may_compile=not overlaps)
        team.module.to(device)  # And with it the copies that play the earlier version.
        earlier = copy.deepcopy(policies) if self.league else []
        self.generator = torch.Generator()
        """With `sampling=overlap` the policies draw from this, and the learner from torch's own."""
        for policy in [*policies, *earlier] * overlaps:
            policy.policy.__self__.distribution.generator = self.generator
        if self.league:
            policies = [Seats(*own) for own in zip(policies, earlier, self._learning, strict=True)]
        self.policy = team.policy_for(envs, policies)

    def weights_for_policy(self, latest: Tensors) -> Any:
        parts: list[Any] = self._team.parts_of(latest)
        if self.league:
            parts = [*zip(parts, self._team.parts_of(self.league.opponent.weights), strict=True)]
        parts = to_numpy(parts)
        if isinstance(self._envs, MultiAgentVecEnv):
            return self._team.by_agent(self._envs, parts)
        return parts[0]

    def lessons(self, rollout: Rollout) -> list[Rollout]:
        """A rollout for each member."""
        merged = [merge_agents(rollout, agents) for agents in self._agents]
        if self.league:
            pairs = zip(merged, self._learning, strict=True)
            return [replace(own, valid=own.valid & learning) for own, learning in pairs]
        return merged or [rollout]
