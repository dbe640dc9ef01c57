"""Checking a PettingZoo env, and reaching through its wrappers. Runs in workers."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

_RESERVED = frozenset({"alive", "episode_over", "final_info", "final_obs", "restarted"})


def reserved_keys(with_state: bool) -> frozenset[str]:
    """Those that vecenv puts in `infos`, beside those of the agents."""
    return _RESERVED | {"state"} if with_state else _RESERVED


def checked_agents(env: Any, reserved: frozenset[str]) -> list[Any]:
    """The possible agents, if `env` is one that can be batched."""
    kind = type(getattr(env, "unwrapped", env)).__name__
    if not callable(getattr(env, "observation_space", None)):
        fix = "Use vecenv.VecEnv for it." if isinstance(env, gymnasium.Env) else "Return the env."
        raise TypeError(f"The factory returned a {kind}, not a PettingZoo env. {fix}")
    agents = list(getattr(env, "possible_agents", ()))
    if not agents:
        raise TypeError(
            f"{kind} has no possible_agents, and batches are laid out once for all of them. "
            "In __init__, set possible_agents to every agent that can ever appear."
        )
    names = [str(agent) for agent in agents]
    for name in names:
        if name in reserved or names.count(name) > 1:
            raise ValueError(
                f"{kind} has an agent named {name!r}, but that name is taken, by another agent or "
                f"by one of vecenv's own infos {sorted(reserved)}. Rename the agent."
            )
    return agents


def layers(env: Any) -> Iterator[Any]:
    """`env` and everything that it wraps, outermost first."""
    innermost = getattr(env, "unwrapped", env)
    while env is not innermost:
        yield env
        env = vars(env).get("aec_env", vars(env).get("env", innermost))
    yield env


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer that has this attribute itself, or else the innermost layer."""
    for layer in layers(env):
        if name in vars(layer) or hasattr(type(layer), name):
            break
    return layer


def generator_name(env: Any) -> str | None:
    """Where an unwrapped env keeps its NumPy generator, if there is no doubt about that."""
    if isinstance(getattr(env, "np_random", None), np.random.Generator):
        return "np_random"
    names = [name for name, value in vars(env).items() if isinstance(value, np.random.Generator)]
    return names[0] if len(names) == 1 else None
