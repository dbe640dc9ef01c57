"""Scoring a policy on fresh episodes."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from vecenv.sampling import evaluate

_OWN_RETURN = "scenario_return"


@dataclass(frozen=True)
class Score:
    episodes: int
    mean_return: float
    confidence_interval: tuple[float, float]
    mean_length: float
    extras: dict[str, float]
    returns: list[float]
    lengths: list[int]

    def __str__(self) -> str:
        low, high = self.confidence_interval
        extras = "".join(f", {name} {mean:.4g}" for name, mean in self.extras.items())
        interval = f" (95% interval {low:.1f} to {high:.1f})" if self.episodes > 1 else ""
        return f"mean return {self.mean_return:.1f} over {self.episodes} episodes{interval}{extras}"


def own_returns(returns: np.ndarray, extras: Mapping[str, np.ndarray]) -> np.ndarray:
    """For Doom, the scenario's reward, without the scale and the shaping that help the learner."""
    return extras.get(_OWN_RETURN, returns)


def other_extras(extras: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values for name, values in extras.items() if name != _OWN_RETURN}


def seed_actions(seed: int | None) -> None:
    """Agents draw from torch's generator."""
    torch.manual_seed(torch.seed() if seed is None else seed)


def score(envs: VectorEnv, policy: Callable[..., Any], episodes: int, seed: int) -> Score:
    """Training resets its envs by another scheme, so no seed gives one of its episodes."""
    seed_actions(seed)
    played = evaluate(envs, policy, episodes, seed)
    own = replace(played, returns=own_returns(played.returns, played.extras))
    low, high = own.confidence_interval
    return Score(
        episodes,
        float(own.mean),
        (float(low), float(high)),
        float(own.lengths.mean()),
        {name: float(values.mean()) for name, values in other_extras(own.extras).items()},
        own.returns.tolist(),
        own.lengths.tolist(),
    )


def random_policy(envs: VectorEnv, seed: int) -> Callable[[Any], np.ndarray]:
    space = copy.deepcopy(envs.single_action_space)
    space.seed(seed)

    def count_rows(batch: Any) -> int:
        if isinstance(batch, dict):
            return count_rows(next(iter(batch.values())))
        is_nested = isinstance(batch, tuple) and not isinstance(batch[0], str)
        return count_rows(batch[0]) if is_nested else len(batch)

    return lambda batch: np.array([space.sample() for _ in range(count_rows(batch))])
