"""Scoring a policy on a fixed list of seeded episodes."""

import math
import warnings
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from vecenv._core.checks import check_seed, whole_number
from vecenv._rollouts.policy import Actor, Policy
from vecenv._vector.adapter import pool_of
from vecenv.sampling._common import ResetOptions, SamplerTimes, autoreset_mode_of, progress_bar
from vecenv.sampling._player import Player, episode_seed


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The episodes of `evaluate`, in the order of their seeds.

    Attributes:
        returns: Each episode's undiscounted return.
        lengths: Its number of steps.
        extras: Its other figures by name, such as Doom's "kills".
        env_ids: The env that played it.
    """

    returns: np.ndarray
    lengths: np.ndarray
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """What `log().extras` holds of these episodes. NaN where `max_steps` cut one short."""
    env_ids: np.ndarray | None = None
    """The env that played each episode."""

    @property
    def mean(self) -> Any:
        """The mean return."""
        return self.returns.mean(axis=0)

    @property
    def std(self) -> Any:
        """The sample standard deviation of the returns: NaN for a single episode."""
        return self.returns.std(axis=0, ddof=1) if len(self.returns) > 1 else self.mean * math.nan

    @property
    def confidence_interval(self) -> tuple[Any, Any]:
        """Student's 95% interval for the mean return."""
        count = len(self.returns)
        margin = _student_975(max(count - 1, 1)) * self.std / math.sqrt(count)
        return self.mean - margin, self.mean + margin

    def __repr__(self) -> str:
        mean, std, low, high = np.round([self.mean, self.std, *self.confidence_interval], 2)
        return (
            f"Evaluation(episodes={len(self.returns)}, mean={mean}, std={std}, "
            f"confidence_interval=({low}, {high}))"
        )


def evaluate(
    envs: VectorEnv,
    policy: Policy,
    episodes: int,
    seed: int | None = 0,
    *,
    max_steps: int | None = None,
    options: ResetOptions = None,
    progress: bool = False,
) -> Evaluation:
    """Score a policy on a fixed list of seeded episodes. This resets `envs`.

    Episode k's seed depends on `seed` and k alone, so a deterministic policy scores the same on any
    number of envs or workers.

    Args:
        envs: Any Gymnasium vector env.
        policy: As for `Sampler`.
        episodes: Exactly so many are played, each to its end.
        seed: Chooses the list of episodes.
        max_steps: Truncate each episode after so many steps.
        options: For each reset: one dict, or a list with one for each env.
        progress: Show a progress bar.

    Returns:
        The returns and lengths, with their mean and its confidence interval.
    """
    autoreset_mode_of(envs)
    whole_number("episodes", episodes, 1)
    seed = check_seed(seed)
    actor = Actor(policy, envs.single_action_space, range(envs.num_envs))
    player = Player(envs, actor, SamplerTimes(), max_steps, options)
    episode_of_env = np.zeros(envs.num_envs, int)
    returns, lengths = np.empty(0), np.zeros(episodes, int)
    env_of_episode = np.zeros(episodes, int)
    waiting, replayed = deque(range(episodes)), set()
    pool = pool_of(envs.unwrapped)
    names, latest = (pool.description.extra_names, pool.log.latest_extras) if pool else ([], {})
    extras = {name: np.full(episodes, math.nan) for name in names}

    def offer(free: np.ndarray) -> None:
        if len(env_ids := free[: len(waiting)]):
            episode_of_env[env_ids] = numbers = [waiting.popleft() for _ in env_ids]
            env_of_episode[numbers] = env_ids
            player.start(env_ids, [episode_seed(seed, number) for number in numbers])
        latest.clear()

    with progress_bar(progress, episodes, "episode") as bar:
        for step in player.play(offer):
            if not len(returns):
                # Only now is it known whether rewards are vectors.
                returns = np.zeros((episodes, *step.rewards.shape[1:]))
            returns[episode_of_env[step.env_ids]] += step.rewards
            lengths[episode_of_env[step.env_ids]] += 1
            for env_id in latest.keys() & step.env_ids.tolist():
                for column, value in zip(extras.values(), latest[env_id], strict=True):
                    column[episode_of_env[env_id]] = value
            for number in episode_of_env[player.cut_by_restart(step)].tolist():
                if number in replayed:
                    message = f"Episode {number} crashed twice, and counts as far as it got."
                    warnings.warn(message, stacklevel=2)
                else:
                    replayed.add(number)
                    waiting.append(number)
                    returns[number] = lengths[number] = 0
            if bar is not None:
                bar.update(episodes - len(waiting) - int(player.running.sum()) - bar.n)
    return Evaluation(returns, lengths, extras, env_of_episode)


def _student_975(degrees: int) -> float:
    """The 97.5% quantile of Student's t, to 3 decimals, without depending on SciPy."""
    if degrees <= 4:
        return (12.7062, 4.3027, 3.1824, 2.7764)[degrees - 1]
    # The Cornish-Fisher expansion around the normal quantile.
    z = NormalDist().inv_cdf(0.975)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))
