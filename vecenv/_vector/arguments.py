"""Checking the arguments that pick envs."""

import numbers
from typing import Any

import numpy as np


def checked_env_ids(env_ids: Any, count: int) -> list[int]:
    """None means all envs, and negative ids count from the end."""
    if env_ids is None:
        return list(range(count))
    if type(env_ids) is np.ndarray and env_ids.ndim == 1 and env_ids.dtype.kind == "i":
        ids: list[int] = env_ids.tolist()  # What `recv` returned, on its way to `send`.
        if ids and min(ids) >= 0 and max(ids) < count:
            return ids
    listed = env_ids.tolist() if hasattr(env_ids, "tolist") else env_ids
    listed = list(listed) if hasattr(listed, "__iter__") else [listed]
    for env_id in listed:
        if type(env_id) is not int and (type(env_id) is bool or not _is_whole(env_id)):
            raise TypeError(
                f"An env id must be a whole number, not {env_id!r}. "
                "To turn a mask into ids, use np.flatnonzero(mask)."
            )
        if not -count <= env_id < count:
            raise IndexError(f"There is no env {env_id}: ids run from 0 to {count - 1}.")
    return [int(env_id) % count for env_id in listed]


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral)


def options_by_env(options: Any, count: int) -> dict[int, Any]:
    """The options of each env that is to be reset. The caller's objects stay as they are."""
    if not isinstance(options, list | tuple):
        if not isinstance(options, dict | None):
            raise TypeError(
                f"options must be a dict, or a list with one for each env, not {options!r}."
            )
        options = [options] * count
    if len(options) != count:
        raise ValueError(
            f"A list of options needs one for each of {count} envs, not {len(options)}."
        )
    masks = [own["reset_mask"] for own in options if isinstance(own, dict) and "reset_mask" in own]
    if not masks:
        return dict(enumerate(options))
    _check_mask(masks[0], count)
    if any(mask is not masks[0] and not np.array_equal(mask, masks[0]) for mask in masks):
        raise ValueError("The options hold different reset_masks. Give them all the same one.")
    return {
        env_id: options[env_id] and {k: v for k, v in options[env_id].items() if k != "reset_mask"}
        for env_id in np.flatnonzero(masks[0]).tolist()
    }


def _check_mask(mask: Any, count: int) -> None:
    if not isinstance(mask, np.ndarray):
        raise TypeError(
            f"options['reset_mask'] must be a NumPy array, not a {type(mask).__name__}."
        )
    if mask.shape != (count,):
        raise ValueError(f"options['reset_mask'] must have shape ({count},), not {mask.shape}.")
    if mask.dtype != np.bool_:
        raise TypeError(f"options['reset_mask'] must have dtype bool, not {mask.dtype}.")
    if not mask.any():
        raise ValueError("options['reset_mask'] selects no env. Skip the reset if none has ended.")
