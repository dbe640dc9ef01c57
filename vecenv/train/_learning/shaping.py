"""Doom's general shaping, which takes its cues from what the scenario itself pays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv.sampling import Rollout
from vecenv.train._learning.extensions import Extension
from vecenv.train._runs.report import say
from vecenv.train._setup.request import Task
from vecenv.train._setup.settings import TrainSettings
from vecenv.train._setup.wrappers import SHAPING_VARIABLES

_LONG_GAMMA, _TRACE_DECAY, _MEMORY = 0.995, 0.99, 0.99
"""Of the fit of supplies' worth. What it has seen shrinks to `_MEMORY` with each rollout."""
_FULL_HEALTH, _USUAL_AMMO, _RIDGE = 100, 30, 10
_SHARE_OF_WORTH = 0.75
"""Below 1, so that a supply is never worth more than the reward which it leads to."""

_KILL, _DAMAGE, _TRAVEL = 3.0, 0.04, 0.3
"""In spreads of the return: for a kill, a point of damage, and a step at full speed."""
_MOST_DAMAGE, _FULL_SPEED, _TRAIL_STEPS = 100, 30, 20
_BONUSES_END_AT = 0.75
"""From this share of the run on, the scenario alone says what is good."""
_STEPS_TO_JUDGE, _EVENTS_FOR_EVIDENCE = 3, 10
_SHARES_OF_PAID_KILLS = 0.2, 0.4
"""The bonus for kills ends between these. The first may come about by chance."""
_SPARSE_STEPS = 100
"""Travel pays less where something happens to the reward more often than this."""
_LEAST_SPREAD = 1e-3


class AutoShaping(Extension):
    """Adds the worth of supplies, and fading bonuses for fighting and for travel.

    Each task is judged by itself, and its rewards keep their units.
    """

    game_variables = SHAPING_VARIABLES

    def __init__(self, *spaces: Any, settings: TrainSettings, tasks: Sequence[Task]) -> None:
        super().__init__()
        self._bonus_steps, self._steps = _BONUSES_END_AT * settings.steps, 0
        self._tasks = [_TaskShaping(task.name, settings.gamma) for task in tasks]

    def rewards(self, rollout: Rollout) -> np.ndarray:
        strength = max(1 - self._steps / self._bonus_steps, 0)
        self._steps += rollout.valid.size
        rewards = rollout.rewards.astype(float)
        for number, task in enumerate(self._tasks):
            envs = np.s_[:, number :: len(self._tasks)]
            rewards[envs] += task.shaping(_Steps.of(rollout, envs), strength)
        return rewards


class _Player(NamedTuple):
    supplies: np.ndarray
    """A 1, the health and the ammunition, along the last axis."""
    kills: np.ndarray
    damage: np.ndarray
    position: np.ndarray
    """As complex numbers."""

    @property
    def is_alive(self) -> np.ndarray:
        return self.supplies[..., 1] > 0


class _Steps(NamedTuple):
    """One task's part of a rollout, in arrays of (steps, envs)."""

    rewards: np.ndarray
    starts: np.ndarray
    terminated: np.ndarray
    before: _Player
    after: _Player

    @staticmethod
    def of(rollout: Rollout, envs: Any) -> "_Steps":
        def player(prefix: str) -> _Player:
            health, *ammo, kills, damage, x, y = (
                rollout.extras[prefix + name][envs].astype(float) for name in SHAPING_VARIABLES
            )
            supplies = np.ones_like(x), health.clip(0) / _FULL_HEALTH, sum(ammo) / _USUAL_AMMO
            return _Player(np.stack(supplies, -1), kills, damage, x + 1j * y)

        columns = rollout.rewards.astype(float), rollout.episode_starts, rollout.terminated
        rewards, starts, terminated = (column[envs] for column in columns)
        return _Steps(rewards, starts, terminated, player(""), player("next_"))


class _DecayingSum:
    """A decaying sum of each env's rows since its episode began.

    It carries over from rollout to rollout.
    """

    def __init__(self, decay: float) -> None:
        self._decay, self._latest = decay, np.zeros(())

    def over(self, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        sums = np.empty_like(rows)
        kept = self._decay * ~starts.reshape(starts.shape + (1,) * (rows.ndim - 2))
        for t, row in enumerate(rows):
            sums[t] = self._latest = kept[t] * self._latest + row
        return sums


class _TaskShaping:
    def __init__(self, name: str, gamma: float) -> None:
        self._name = name
        self._returns, self._moments = _DecayingSum(gamma), np.zeros(3)
        self._traces = _DecayingSum(_LONG_GAMMA * _TRACE_DECAY)
        self._matrix, self._targets = np.zeros((3, 3)), np.zeros(3)
        self._long_returns, self._extremes = _DecayingSum(_LONG_GAMMA), np.zeros(2)
        self._ahead_of_trail = _DecayingSum(1 - 1 / _TRAIL_STEPS)
        self._events, self._punished = np.zeros(2), np.zeros(2)
        """Counts of the steps with kills, and with damage."""
        self._paid_kills, self._has_objected = 0, False
        self._rate_of_news = 0.0

    def shaping(self, steps: _Steps, strength: float) -> np.ndarray:
        spread, values = self._spread_of_returns(steps), self._fit_values(steps)
        # To pay for a new life's health and ammunition would be to pay for dying.
        changes = (steps.after.supplies - steps.before.supplies) * steps.before.is_alive[..., None]
        worth = _SHARE_OF_WORTH * changes @ values.clip(0, self._most_worth(steps))
        if not strength:
            return worth
        forfeited = steps.terminated * (steps.before.supplies @ values)
        fighting = self._fighting(steps, steps.rewards - forfeited)
        travel = self._sparseness(steps.rewards + worth, spread) * self._travel(steps)
        return worth + strength * spread * (fighting + _TRAVEL * travel)

    def _spread_of_returns(self, steps: _Steps) -> float:
        returns = self._returns.over(steps.rewards, steps.starts)
        self._moments += returns.size, returns.sum(), np.square(returns).sum()
        mean, mean_square = self._moments[1:] / self._moments[0]
        return max(mean_square - mean**2, _LEAST_SPREAD**2) ** 0.5

    def _fit_values(self, steps: _Steps) -> np.ndarray:
        """The return that follows, far beyond the learner's horizon, as linear in the supplies.

        This is least-squares temporal difference learning (Boyan, 2002).
        """
        now, later = steps.before.supplies, steps.after.supplies * ~steps.terminated[..., None]
        traces = self._traces.over(now, steps.starts)
        news = np.einsum("tei,tej->ij", traces, now - _LONG_GAMMA * later)
        self._matrix = _MEMORY * self._matrix + news
        self._targets = _MEMORY * self._targets + np.einsum("tei,te->i", traces, steps.rewards)
        ridged = self._matrix + np.diag([0, _RIDGE, _RIDGE])
        return np.linalg.pinv(ridged) @ self._targets

    def _most_worth(self, steps: _Steps) -> np.ndarray:
        """All that a player holds of a supply is worth no more than the best return over the worst.

        The fit can go far beyond that where a supply hardly varies, or episodes are cut short.
        """
        returns = self._long_returns.over(steps.rewards, steps.starts)
        seen = np.append(self._extremes, returns)
        self._extremes = np.array([seen.min(), seen.max()])
        return np.ptp(self._extremes) / steps.before.supplies.mean((0, 1)).clip(1e-6)

    def _fighting(self, steps: _Steps, outcomes: np.ndarray) -> np.ndarray:
        """Nothing for a deed that the scenario punishes, and nothing at all if it punishes half.

        A scenario that pays for kills has said which ones it wants, and what they are worth.
        """
        kills = (steps.after.kills - steps.before.kills).clip(0)
        damage = (steps.after.damage - steps.before.damage).clip(0, _MOST_DAMAGE)
        verdicts, events = _verdicts(steps, outcomes), np.stack([kills, damage]) > 0
        self._events += events.sum((1, 2))
        self._punished += (events & (verdicts < 0)).sum((1, 2))
        self._paid_kills += int((events[0] & (verdicts > 0)).sum())
        counts = self._events + _EVENTS_FOR_EVIDENCE
        trust = max(1 - 2 * (self._punished / counts).max(), 0)
        if not (trust or self._has_objected):
            self._has_objected = True
            say(f"{self._name} punishes fighting, so the shaping does not pay for it.")
        kill_bonus = np.interp(self._paid_kills / counts[0], _SHARES_OF_PAID_KILLS, (_KILL, 0))
        return trust * (verdicts >= 0) * (kill_bonus * kills + _DAMAGE * damage)

    def _sparseness(self, rewards: np.ndarray, spread: float) -> float:
        """How rare the rewards are: 1 if every step pays the same, and 0 if they give guidance
        enough.
        """
        is_news = np.abs(rewards - np.median(rewards)) > spread / 20
        self._rate_of_news += (is_news.mean() - self._rate_of_news) / 10
        return float(np.exp(-self._rate_of_news * _SPARSE_STEPS))

    def _travel(self, steps: _Steps) -> np.ndarray:
        """How fast the player leaves the mean of its recent positions. Circling gains nothing."""
        moves = steps.after.position - steps.before.position
        moves *= steps.before.is_alive & (np.abs(moves) < 4 * _FULL_SPEED)  # Or it teleported.
        ahead = self._ahead_of_trail.over(moves, steps.starts)
        return (np.abs(ahead) - np.abs(ahead - moves)) / _FULL_SPEED


def _verdicts(steps: _Steps, outcomes: np.ndarray) -> np.ndarray:
    """1 or -1 where a step and the next few pay clearly more or less than usual, deaths aside."""
    surprises = np.where(steps.after.is_alive, outcomes - np.median(outcomes), 0)
    totals, goes_on = surprises.copy(), np.ones(surprises.shape, bool)
    for lag in range(1, _STEPS_TO_JUDGE):
        goes_on[:-lag] &= ~steps.starts[lag:]
        totals[:-lag] += goes_on[:-lag] * surprises[lag:]
    return np.sign(totals) * (np.abs(totals) > 3 * np.median(np.abs(totals)) + 1e-6)
