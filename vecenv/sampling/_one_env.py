"""What `rollout` and `EnvLoop` both ask of a single env and its policy."""

from typing import Any

import gymnasium
import numpy as np

from vecenv.sampling._columns import stack, take, to_batch
from vecenv.sampling._policy import Actor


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


def act_once(
    actor: Actor, env: gymnasium.Env, observation: Any, episode_start: bool
) -> tuple[Any, dict[str, Any]]:
    """The action and extras for one observation, which the policy sees as a batch of one."""
    batch = to_batch(stack(env.observation_space, [observation]))
    actions, extras = actor(batch, np.zeros(1, int), np.array([episode_start]))
    return take(actions, 0), take(extras, 0)
