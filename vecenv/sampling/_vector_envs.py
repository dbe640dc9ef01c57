"""What the samplers need to know about a vector env, whoever made it."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from vecenv._data.trees import Tree, map_leaves, take

_drivers: WeakKeyDictionary[VectorEnv, object] = WeakKeyDictionary()


def autoreset_mode_of(envs: Any) -> AutoresetMode:
    if not isinstance(envs, VectorEnv):
        raise TypeError(
            f"Expected a Gymnasium vector env such as vecenv.make(...), not a "
            f"{type(envs).__name__}. For a single env use vecenv.sampling.rollout, and for a "
            "MultiAgentVecEnv pass its `joint`."
        )
    return AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def steps_subsets(envs: VectorEnv) -> bool:
    """Whether `send` and `recv` are there, with no wrapper that they would bypass."""
    return envs.unwrapped is envs and hasattr(envs, "recv")


def has_separate_envs(envs: VectorEnv) -> bool:
    """False for one batched simulation, which may take a single seed and ignore `reset_mask`."""
    return hasattr(envs.unwrapped, "env_fns")


def check_resets_cleanly(envs: VectorEnv) -> None:
    engine = envs.unwrapped
    next_step = autoreset_mode_of(envs) is AutoresetMode.NEXT_STEP
    if isinstance(engine, AsyncVectorEnv) and next_step and not engine.shared_memory:
        raise ValueError(
            "AsyncVectorEnv with shared_memory=False resets a finished env again after reset(), "
            "which discards the episode's seed. Use vecenv.VecEnv, or another autoreset_mode."
        )


def check_gives_arrays(observations: Any) -> None:
    def check(leaf: Any) -> None:
        if hasattr(leaf, "detach"):
            raise TypeError(
                "These envs return tensors, and samplers work on arrays. Pass the envs without "
                "their torch wrapper, and the policy as vecenv.torch.TorchPolicy(policy)."
            )

    map_leaves(check, observations)


def checked_batch(envs: VectorEnv, observations: Any) -> Any:
    check_gives_arrays(observations)
    try:
        batch = Tree(envs.single_observation_space).columns(observations)
        take(batch, np.ones(envs.num_envs, bool))  # Needs that many rows.
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"Got a {type(observations).__name__} that is no batch of {envs.num_envs} "
            "observations. Pass the first of the two values that reset and load_state return."
        ) from error
    return batch


def claim(envs: VectorEnv) -> object:
    """Take over the stepping of `envs`. The result `holds` until someone else does."""
    token = _drivers[envs.unwrapped] = object()
    return token


def holds(envs: VectorEnv, token: object) -> bool:
    return _drivers.get(envs.unwrapped) is token
