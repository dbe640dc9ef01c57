"""Playing a policy on a single env, for `rollout` and `EnvLoop` alike."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from vecenv._data.trees import Tree, take, to_batch
from vecenv._rollouts.policy import Actor, Policy, PolicyOutput
from vecenv.sampling._episode import Episode, EpisodeBuilder


class State(NamedTuple):
    """An observation and the step that led to it. After a reset, `action` is None."""

    action: Any
    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    extras: Mapping[str, Any]


class OneEnvActor:
    """Shows a policy each observation as a batch of one."""

    def __init__(self, policy: Policy, env: gymnasium.Env) -> None:
        self._actor = Actor(policy, env.action_space, range(1))
        self.is_recurrent = self._actor.memory is not None
        self._tree = Tree(env.observation_space)

    def act(self, observation: Any, episode_start: bool) -> PolicyOutput:
        batch = to_batch(self._tree.stack([observation]))
        decision = self._actor.decide(batch, np.zeros(1, int), np.array([episode_start]))
        return take(PolicyOutput(decision.actions, decision.extras), 0)

    def finish_episode(
        self, builder: EpisodeBuilder, observation: Any, start: bool, step: Callable[..., State]
    ) -> Episode:
        """Play on from `observation`. `step` takes an action and its extras."""
        while True:
            state = step(*self.act(observation, start))
            builder.add_step(*state)
            if state.terminated or state.truncated:
                return builder.finish()
            observation, start = state.observation, False


def check_single(env: Any) -> None:
    if not isinstance(env, gymnasium.Env):
        raise TypeError(
            f"Expected one Gymnasium env, such as gymnasium.make(...) returns, not a "
            f"{type(env).__name__}. For a vector env use vecenv.sampling.Sampler."
        )


def check_renders(env: gymnasium.Env) -> None:
    if env.render_mode != "rgb_array":
        raise ValueError(
            f"Pictures are needed, but the env's render_mode is {env.render_mode!r}. "
            "Make it with render_mode='rgb_array'."
        )
