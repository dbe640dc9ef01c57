"""The earlier versions that self-play keeps, and the learner's Elo rating against them."""

from typing import Any, NamedTuple

import numpy as np

from vecenv import EpisodeStats
from vecenv.train._figures import agent_figures, outcomes
from vecenv.train._settings import TrainSettings
from vecenv.train._team import Tensors

_ELO_STEP, _ELO_SCALE = 16, 400
_GAMES_TO_HALVE = 4
"""The step shrinks within a round, or its one opponent would decide the rating alone."""
_LONGEST_ROUND = 10
"""Times `opponent_steps`. Until then a round waits for a whole game."""


class Version(NamedTuple):
    steps: int
    rating: float
    weights: Tensors


class League:
    """One version at a time is the opponent, for a round. Then the latest weights join the
    versions, and the next opponent is drawn. `seats` says where the learner plays.
    """

    def __init__(self, settings: TrainSettings, seats: np.ndarray) -> None:
        self._settings, self._seats = settings, seats
        self.rating = 0.0
        self._versions: list[Version] = []
        self._opponent, self._games = 0, 0
        self._is_fair = [True] * len(seats)
        """Whether an env's episode has begun against the present opponent."""

    @property
    def opponent(self) -> Version:
        return self._versions[self._opponent]

    def begin(self, weights: Tensors) -> None:
        self._versions = [Version(0, self.rating, weights)]

    def state_dict(self) -> dict[str, Any]:
        return {
            "rating": self.rating,
            "versions": [version._asdict() for version in self._versions],
            "round": [self._opponent, self._games, [*self._is_fair]],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rating = state["rating"]
        self._versions = [Version(**fields) for fields in state["versions"]]
        self._opponent, self._games, self._is_fair = state["round"]

    def rate(self, stats: EpisodeStats) -> None:
        seats = self._seats[stats.env_ids]
        games = np.flatnonzero(~seats.all(1))
        if not len(games):
            return
        figures = agent_figures(stats.extras, seats.shape[1])
        results = outcomes({name: table[games] for name, table in figures.items()}, seats[games])
        # By env, since the order between workers is chance.
        for game in np.argsort(stats.env_ids[games], kind="stable"):
            env_id = stats.env_ids[games[game]]
            if self._is_fair[env_id] and not np.isnan(results[game]):
                expected = 1 / (1 + 10 ** ((self.opponent.rating - self.rating) / _ELO_SCALE))
                step = _ELO_STEP / (1 + self._games / _GAMES_TO_HALVE)
                self.rating += step * (float(results[game]) - expected)
                self._games += 1
            self._is_fair[env_id] = True

    def advance(self, steps: int, latest: Tensors) -> None:
        versions, settings = self._versions, self._settings
        rounds = (steps - versions[-1].steps) / settings.opponent_steps
        if rounds < (1 if self._games else _LONGEST_ROUND):
            return
        versions.append(Version(steps, self.rating, latest))
        if len(versions) > settings.opponents:
            del versions[_most_spare([version.steps for version in versions])]
        self._opponent = int(np.random.default_rng([settings.seed, steps]).integers(len(versions)))
        self._games, self._is_fair = 0, [False] * len(self._seats)


def _most_spare(steps: list[int]) -> int:
    """The version whose loss leaves the shortest gap, so that the rest span the whole run."""
    return 1 + int(np.argmin(np.subtract(steps[2:], steps[:-2]))) if len(steps) > 2 else 0
