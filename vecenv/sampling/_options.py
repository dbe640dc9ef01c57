"""The options of the resets that samplers make."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
