"""The earlier versions that self-play keeps, and the learner's Elo rating against them."""

from typing import Any, NamedTuple

import numpy as np

from vecenv import EpisodeStats
from vecenv.train._networks.team import Tensors
from vecenv.train._runs.score import agent_figures, elo_scores
from vecenv.train._setup.request import task_of_each_env
from vecenv.train._setup.settings import TrainSettings

_ELO_STEP, _ELO_SCALE = 16, 400
_GAMES_TO_HALVE = 4
"""The step shrinks within a round, or its one opponent would decide the rating alone."""
_LONGEST_ROUND = 10
"""Times `opponent_steps`. Until then a round waits for a whole game."""
_GAMES_IN_PAR = 100


class Version(NamedTuple):
    steps: int
    rating: float
    weights: Tensors


class League:
    """One version at a time is the opponent, for a round. Then the latest weights join the
    versions, and the next opponent is drawn. `sides` is of (sides, agents).
    """

    def __init__(self, settings: TrainSettings, sides: np.ndarray, num_tasks: int = 1) -> None:
        self._settings, self._sides = settings, sides
        # Spread evenly, so that every worker and every task has its share.
        counts = np.ceil(np.arange(settings.num_envs + 1) * settings.opponent_share)
        by_task = np.argsort(task_of_each_env(settings.num_envs, num_tasks), kind="stable")
        env_ids = by_task[np.flatnonzero(np.diff(counts))].tolist()
        self._learner_side = {env_id: number % len(sides) for number, env_id in enumerate(env_ids)}
        """For each env in which an earlier version plays."""
        self.seats = np.ones((settings.num_envs, sides.shape[1]), bool)
        """Of (envs, agents): where the learner plays."""
        self.seats[env_ids] = sides[[*self._learner_side.values()]]
        self._par, self._par_games = np.full(len(sides), 0.5), 1
        """What each side scores when the learner plays them all. A first move may be worth much."""
        self.rating = 0.0
        self._versions: list[Version] = []
        self._opponent, self._games = 0, 0
        self._is_fair = [True] * settings.num_envs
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
            "par": [self._par.tolist(), self._par_games],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rating = state["rating"]
        self._versions = [Version(**fields) for fields in state["versions"]]
        self._opponent, self._games, self._is_fair = state["round"]
        if "par" in state:
            self._par, self._par_games = np.array(state["par"][0]), state["par"][1]

    def can_compare_with(self, state: dict[str, Any]) -> bool:
        """False for a save of an earlier release whose rating fell with more than two sides."""
        return "par" in state or len(self._sides) == 2

    def rate(self, stats: EpisodeStats) -> None:
        if not len(stats.env_ids):
            return
        scores = elo_scores(agent_figures(stats.extras, self._sides.shape[1]), self._sides)
        is_whole = ~np.isnan(scores).any(1)
        games = [(game, int(stats.env_ids[game])) for game in _env_after_env(stats.env_ids)]
        for game, env_id in games:
            if env_id not in self._learner_side and is_whole[game]:
                self._par_games = min(self._par_games + 1, _GAMES_IN_PAR)
                self._par += (scores[game] - self._par) / self._par_games
        for game, env_id in games:
            side = self._learner_side.get(env_id)
            if side is not None and self._is_fair[env_id] and is_whole[game]:
                self._count(float(scores[game, side] - (self._par[side] - 0.5)))
            self._is_fair[env_id] = True

    def _count(self, score: float) -> None:
        expected = 1 / (1 + 10 ** ((self.opponent.rating - self.rating) / _ELO_SCALE))
        self.rating += _ELO_STEP / (1 + self._games / _GAMES_TO_HALVE) * (score - expected)
        self._games += 1

    def advance(self, steps: int, latest: Tensors) -> None:
        versions, settings = self._versions, self._settings
        rounds = (steps - versions[-1].steps) / settings.opponent_steps
        if rounds < (1 if self._games else _LONGEST_ROUND):
            return
        versions.append(Version(steps, self.rating, latest))
        if len(versions) > settings.opponents:
            del versions[_most_spare([version.steps for version in versions])]
        self._opponent = int(np.random.default_rng([settings.seed, steps]).integers(len(versions)))
        self._games, self._is_fair = 0, [False] * len(self.seats)


def _env_after_env(env_ids: np.ndarray) -> np.ndarray:
    """The order of the games: each env's first, then each env's second, and so on.

    The order between workers is chance, and no one side should get all of a round's large steps.
    """
    by_env = np.argsort(env_ids, kind="stable")
    numbers = np.arange(len(env_ids)) - np.searchsorted(env_ids[by_env], env_ids[by_env])
    return by_env[np.argsort(numbers, kind="stable")]


def _most_spare(steps: list[int]) -> int:
    """The version whose loss leaves the shortest gap, so that the rest span the whole run."""
    return 1 + int(np.argmin(np.subtract(steps[2:], steps[:-2]))) if len(steps) > 2 else 0
