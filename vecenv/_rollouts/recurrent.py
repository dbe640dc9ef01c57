"""The state of a recurrent policy, which whoever plays the policy holds for it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecenv._data.trees import as_array, copy_columns, map_leaves, put, take


class RecurrentState:
    """`columns` has a row for each of `env_ids`. None stands for the initial state."""

    def __init__(self, initial_state: Callable[[int], Any], env_ids: range) -> None:
        self.columns: Any = None
        self._initial_state, self._env_ids = initial_state, env_ids

    def current(self) -> Any:
        if self.columns is None:
            self.columns = copy_columns(self.initial(len(self._env_ids)))
        return self.columns

    def before(self, env_ids: np.ndarray, episode_starts: np.ndarray) -> Any:
        """A copy of these envs' rows, restarted where an episode starts."""
        state = take(self.current(), env_ids - self._env_ids.start)
        if count := int(np.count_nonzero(episode_starts)):
            put(state, episode_starts, self.initial(count))
        return state

    def after(self, env_ids: np.ndarray, next_state: Any) -> Any:
        """Keep the policy's next state, and return a copy of it."""

        def check(kept: np.ndarray, new: Any) -> np.ndarray:
            array, shape = as_array(new), (len(env_ids), *kept.shape[1:])
            if array.shape != shape or not np.can_cast(array.dtype, kept.dtype):
                raise ValueError(f"it has {array.dtype} {array.shape} for {kept.dtype} {shape}")
            return array.astype(kept.dtype)

        try:
            checked = map_leaves(check, self.columns, next_state)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"The policy's next state does not match its initial_state: {error}. Return the "
                "same structure, shapes and dtypes, with one row for each observation."
            ) from error
        put(self.columns, env_ids - self._env_ids.start, checked)
        return checked

    def restarted(self, state: Any, env_ids: list[int]) -> Any:
        """A copy of `state`, in which these envs have the initial one."""
        if state is not None:
            put(state := copy_columns(state), env_ids, self.initial(len(env_ids)))
        return state

    def from_lists(self, leaves: list[Any]) -> Any:
        initial, remaining = self.initial(len(self._env_ids)), iter(leaves)
        try:
            state = map_leaves(lambda x: np.array(next(remaining, ()), x.dtype), initial)
            fits = map_leaves(np.shape, state) == map_leaves(np.shape, initial)
        except (TypeError, ValueError):
            fits = False
        if not fits or list(remaining):
            raise ValueError(
                f"The saved state does not fit this policy's, of shape "
                f"{map_leaves(np.shape, initial)}. Resume with the same policy and as many envs."
            )
        return state

    def initial(self, rows: int) -> Any:
        def check(leaf: Any) -> np.ndarray:
            if (array := as_array(leaf)).shape[:1] != (rows,):
                raise ValueError(
                    f"initial_state({rows}) returned shape {array.shape}. Return an array, or a "
                    "tuple or dict of arrays, with one row for each env along the first axis."
                )
            return array

        return map_leaves(check, self._initial_state(rows))


def saved_policy_state(state: Any) -> dict[str, Any]:
    """The state's part of a sampler's `state_dict`."""
    if state is None:
        return {}
    leaves: list[Any] = []
    map_leaves(lambda leaf: leaves.append(leaf.tolist()), state)
    return {"policy_state": leaves}


def loaded_policy_state(memory: RecurrentState | None, saved: Mapping[str, Any] | None) -> Any:
    if not saved or "policy_state" not in saved:
        return None
    if memory is None:
        raise ValueError("This state was saved with a recurrent policy. Resume with the same one.")
    return memory.from_lists(saved["policy_state"])
