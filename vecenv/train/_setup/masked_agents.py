"""`Masked` for PettingZoo envs, whose agents have their masks in their infos. Runs in workers."""

from collections.abc import Mapping
from typing import Any

from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from vecenv._core.masks import MASK, ORIGINS
from vecenv.train._setup.wrappers import masked_space, with_mask


def masked_agents(env: Any, choices: Mapping[str, int]) -> Any:
    """`choices` has how many there are, for each agent with a mask, by name."""
    return (_MaskedTurns if hasattr(env, "agent_iter") else _MaskedAtOnce)(env, choices)


def _space_of(env: Any, choices: Mapping[str, int], agent: Any) -> Any:
    space = env.observation_space(agent)
    return masked_space(space, choices[str(agent)]) if str(agent) in choices else space


def _seen(env: Any, choices: Any, agent: Any, observation: Any, info: Any, moves: bool) -> Any:
    if str(agent) not in choices:
        return observation
    given, origin = (info or {}).get(MASK), f"The {ORIGINS['info']} of {agent!r}"
    space = env.action_space(agent)
    return with_mask(observation, given, space, choices[str(agent)], origin if moves else None)


class _MaskedTurns(BaseWrapper):
    def __init__(self, env: Any, choices: Mapping[str, int]) -> None:
        super().__init__(env)
        self._choices = choices

    def observation_space(self, agent: Any) -> Any:
        return _space_of(self.env, self._choices, agent)

    def observe(self, agent: Any) -> Any:
        env = self.env
        moves = agent == env.agent_selection and not (
            env.terminations[agent] or env.truncations[agent]
        )
        return _seen(env, self._choices, agent, env.observe(agent), env.infos[agent], moves)


class _MaskedAtOnce(BaseParallelWrapper):
    def __init__(self, env: Any, choices: Mapping[str, int]) -> None:
        super().__init__(env)
        self._choices = choices

    def observation_space(self, agent: Any) -> Any:
        return _space_of(self.env, self._choices, agent)

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._with_masks(observations, infos, {}), infos

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        ended = {agent: terminated.get(agent) or truncated.get(agent) for agent in observations}
        return self._with_masks(observations, infos, ended), rewards, terminated, truncated, infos

    def _with_masks(self, observations: Any, infos: Any, ended: dict[Any, Any]) -> dict[Any, Any]:
        env = self.env
        turn = getattr(getattr(env, "aec_env", None), "agent_selection", None)
        moving = [a for a in env.agents if not ended.get(a) and turn in (None, a)]
        return {
            agent: _seen(env, self._choices, agent, seen, infos.get(agent), agent in moving)
            for agent, seen in observations.items()
        }
