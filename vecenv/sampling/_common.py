"""What all samplers share: facts about a vector env, reset options, clocks and the progress bar."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from vecenv._core.trees import Tree, map_leaves, take
from vecenv._rollouts.turns import TurnFollower
from vecenv._vector.adapter import EnvWatcher

# What the samplers need to know about a vector env, whoever made it.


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


# What a sampler keeps between calls, so that it can go on where it stopped.

_drivers: WeakKeyDictionary[VectorEnv, object] = WeakKeyDictionary()


def claim(envs: VectorEnv) -> object:
    """Take over the stepping of `envs`, so that every earlier `Cursor` on them is out of date."""
    token = _drivers[envs.unwrapped] = object()
    return token


class Cursor:
    """Knows who has stepped the envs since a sampler's last call, and whose turn it is in them."""

    def __init__(self, envs: VectorEnv, seed: int | None) -> None:
        self.reset_seed = seed
        """For the sampler's next reset. Only the first one is seeded."""
        self.turns = TurnFollower(envs)
        self.watcher = EnvWatcher(envs)
        self._envs, self._token = envs, object()

    @property
    def is_current(self) -> bool:
        """False before `place`, after `give_up`, and once another sampler has used the envs."""
        return _drivers.get(self._envs.unwrapped) is self._token

    def place(self, state: Mapping[str, Any] | None) -> None:
        """Go on from where the envs are now. `state` is a sampler's `state_dict`."""
        self.turns = TurnFollower(self._envs, state)
        self._token, self.reset_seed = claim(self._envs), None
        self.watcher.mark_seen()

    def give_up(self) -> None:
        self._token = object()

    def catch_up(self) -> list[int]:
        """Return the envs that the user has reset, stepped or restored since the last call."""
        if env_ids := self.watcher.moved():
            self.turns.forget(env_ids)
            self.watcher.mark_seen()
        return env_ids


# The options of the resets that samplers make.

ResetOptions = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


def check_options(envs: Any, options: ResetOptions) -> None:
    if options is None or isinstance(options, Mapping):
        return
    if not hasattr(envs.unwrapped, "reset_task"):
        raise TypeError(
            f"{type(envs.unwrapped).__name__} cannot give each env its own options. Pass one "
            "dict for all, or use vecenv.VecEnv."
        )
    if len(options) != envs.num_envs:
        raise ValueError(
            f"Got options for {len(options)} envs, but there are {envs.num_envs}. Pass one dict "
            "for each env, or a single dict for all."
        )


def with_mask(envs: Any, options: ResetOptions, env_ids: np.ndarray) -> Any:
    """Options that reset only `env_ids`. They are new, since Gymnasium pops the mask."""
    mask = np.zeros(envs.num_envs, bool)
    mask[env_ids] = True
    copied = _copied(options)
    if mask.all():
        return copied
    if copied is None and hasattr(envs, "reset_task"):
        copied = [None] * len(mask)
    if not isinstance(copied, list):
        return {**(copied or {}), "reset_mask": mask}
    # The mask rides with an env that is not reset, so that None does not turn into {}.
    copied[mask.argmin()] = {"reset_mask": mask}
    return copied


def _copied(options: ResetOptions) -> Any:
    if isinstance(options, Sequence):
        return [_copied(own) for own in options]
    return None if options is None else dict(options)


# Where a sampler's time goes.


@dataclass
class SamplerTimes:
    """The seconds that a sampler has spent so far. A `WorkerSampler` has its workers' mean.

    Attributes:
        policy: In the policy.
        env: In the envs. With overlap, this is only the time spent waiting for them.
        total: In all.
    """

    policy: float = 0.0
    env: float = 0.0
    total: float = 0.0

    @property
    def bookkeeping(self) -> float:
        """The seconds that were spent neither in the policy nor in the envs."""
        return self.total - self.policy - self.env

    def __str__(self) -> str:
        parts = {"policy": self.policy, "env": self.env, "bookkeeping": self.bookkeeping}
        return ", ".join(
            f"{name} {seconds:.2f} s ({seconds / (self.total or 1):.0%})"
            for name, seconds in parts.items()
        )


# The samplers' progress bar.


def progress_bar(show: bool, total: int | None, unit: str) -> AbstractContextManager[Any]:
    """A tqdm bar, or None: even a disabled one takes a lock and starts a thread."""
    if not show:
        return nullcontext()
    from tqdm.auto import tqdm

    return tqdm(total=total, unit=unit)
