"""Who plays in training, and which of the transitions each network learns from."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from vecenv.multiagent import MultiAgentVecEnv, merge_agents
from vecenv.sampling import Rollout
from vecenv.train._league import League
from vecenv.train._seats import Seats, learning_seats
from vecenv.train._settings import TrainSettings
from vecenv.train._team import Envs, Team, Tensors


class Lineup:
    """The latest weights take every seat, unless a `league` gives some to an earlier version."""

    def __init__(self, team: Team, envs: Envs, settings: TrainSettings) -> None:
        self._team, self._envs = team, envs
        self._agents = team.agents_in(envs) if isinstance(envs, MultiAgentVecEnv) else []
        self.league: League | None = None
        self._learning: list[np.ndarray] = []
        """For each member, which of its columns the latest weights play."""
        if settings.self_play:
            assert isinstance(envs, MultiAgentVecEnv)
            agents, seats = envs.possible_agents, learning_seats(envs, team, settings)
            self._learning = [seats[:, [*map(agents.index, own)]].ravel() for own in self._agents]
            self._earlier = copy.deepcopy(team)
            self.league = League(settings, seats)

    def policy(self, device: str) -> Any:
        policies = self._team.policies(device=device)
        if self.league:
            self._earlier.module.to(device)
            parts = policies, self._earlier.policies(device=device), self._learning
            policies = [Seats(*own) for own in zip(*parts, strict=True)]
        return self._team.policy_for(self._envs, policies)

    def weights_for_workers(self, latest: Tensors) -> Any:
        parts: list[Any] = self._team.parts_of(latest)
        if self.league:
            parts = [*zip(parts, self._team.parts_of(self.league.opponent.weights), strict=True)]
        if isinstance(self._envs, MultiAgentVecEnv):
            return self._team.by_agent(self._envs, parts)
        return parts[0]

    def seat_the_opponent(self) -> None:
        """For a policy in this process, which has the latest weights already."""
        if self.league:
            self._earlier.module.load_state_dict(self.league.opponent.weights)

    def lessons(self, rollout: Rollout) -> list[Rollout]:
        """A rollout for each member."""
        merged = [merge_agents(rollout, agents) for agents in self._agents]
        if self.league:
            pairs = zip(merged, self._learning, strict=True)
            return [replace(own, valid=own.valid & learning) for own, learning in pairs]
        return merged or [rollout]
