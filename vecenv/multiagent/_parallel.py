"""Reaching into a PettingZoo env, and stepping a turn-based one as if it were parallel."""

import copy
import math
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from vecenv.multiagent._frames import Frame, as_number

# Checking a PettingZoo env, and reaching through its wrappers. Runs in workers.

_RESERVED = frozenset({"alive", "episode_over", "final_info", "final_obs", "restarted"})


def reserved_keys(with_state: bool) -> frozenset[str]:
    """The keys that vecenv puts in `infos`, beside those of the agents."""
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
    """The attribute in which an unwrapped env keeps its NumPy generator, if there is no doubt about
    that.
    """
    if isinstance(getattr(env, "np_random", None), np.random.Generator):
        return "np_random"
    names = [name for name, value in vars(env).items() if isinstance(value, np.random.Generator)]
    return names[0] if len(names) == 1 else None


# A turn-based PettingZoo env (AEC), stepped as a ParallelEnv is. Runs in workers.

_PETTINGZOOS_OWN = "turn_based_aec_to_parallel_wrapper"


class OneMoveAtATime:
    """A step is the move of `agent_selection`, with the last steps of those whom it has ended.

    It observes only those agents that PettingZoo's own `agent_iter` loop would, in that order.
    """

    _hides_waiting_agents = True

    def __init__(self, aec_env: Any) -> None:
        self.aec_env = aec_env
        self._paid: dict[Any, float] = {}
        """To each agent since its last move."""
        # Copies, since each read goes through all of PettingZoo's wrappers.
        self.agents: list[Any] = []
        self.agent_selection: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("aec_env"), name)

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.aec_env.reset(seed=seed, options=options)
        self._paid = dict(self.aec_env._cumulative_rewards)
        frame = self._up_to_the_next_move({})
        return frame.observations, frame.infos

    def step(self, actions: dict[Any, Any]) -> Frame:
        rewards: dict[Any, float] = {}
        self._step(actions[self.agent_selection], rewards)
        return self._up_to_the_next_move(rewards)

    def _step(self, action: Any, rewards: dict[Any, float]) -> None:
        self._paid[self.agent_selection] = 0.0
        self.aec_env.step(action)
        for agent, reward in self.aec_env.rewards.items():
            self._pay(agent, as_number(agent, reward), rewards)

    def _pay(self, agent: Any, reward: float, rewards: dict[Any, float]) -> None:
        rewards[agent] = rewards.get(agent, 0.0) + reward
        self._paid[agent] = self._paid.get(agent, 0.0) + reward

    def _up_to_the_next_move(self, rewards: dict[Any, float]) -> Frame:
        env, frame = self.aec_env, Frame({}, rewards, {}, {}, {})
        while agents := env.agents:
            agent = self.agent_selection = env.agent_selection
            if frame.ends(agent) and (env.terminations[agent] or env.truncations[agent]):
                raise ValueError(
                    f"{agent!r} has ended, but step(None) does not remove it from `agents`. "
                    "Begin step() with PettingZoo's _was_dead_step for such an agent."
                )
            observation, total, terminated, truncated, info = env.last()
            self._settle(agent, as_number(agent, total), rewards)
            frame.observations[agent], frame.infos[agent] = observation, info
            if not (terminated or truncated):
                break
            frame.terminated[agent], frame.truncated[agent] = terminated, truncated
            # The next agent may be given the same array.
            frame.observations[agent], frame.infos[agent] = copy.deepcopy((observation, info))
            self._step(None, rewards)
        self.agents = list(agents)
        return frame

    def _settle(self, agent: Any, total: float, rewards: dict[Any, float]) -> None:
        paid = self._paid.get(agent, 0.0)
        if abs(total - paid) > 1e-6 and not math.isclose(total, paid, rel_tol=1e-5):
            warnings.warn(
                "The env's last() reports other rewards than those in `rewards` since the agent's "
                "move. vecenv pays what last() says. PettingZoo's api_test can find the cause.",
                stacklevel=1,
            )
            self._pay(agent, total - paid, rewards)


def turn_taker(layers: list[Any]) -> Any:
    """The AEC env whose `agent_selection` alone moves in a step of these layers, or None."""
    for layer in layers:
        if isinstance(layer, OneMoveAtATime):
            return layer
        if any(kind.__name__ == _PETTINGZOOS_OWN for kind in type(layer).__mro__):
            return layer.aec_env
    return None
