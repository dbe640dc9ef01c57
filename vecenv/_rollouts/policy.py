"""What a policy is, and the one place where any kind of policy is called and checked."""

import inspect
import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces

from vecenv._core.records import record_of
from vecenv._core.trees import Tree, as_array, copy_columns, map_leaves, put, take


class PolicyOutput(NamedTuple):
    """What a policy returns if it has more to record than its actions.

    Attributes:
        actions: One for each row of the observations.
        extras: Arrays by name, such as values or log-probabilities, each with one entry for each
            row.
    """

    actions: Any
    extras: Mapping[str, Any] = MappingProxyType({})


class PolicyWithMemory(Protocol):
    def act(self, observations: Any, env_ids: np.ndarray, episode_starts: np.ndarray, /) -> Any: ...


Policy = Callable[..., Any] | PolicyWithMemory
ActionNoise = float | Callable[[Any, np.random.Generator], Any]


class Decision(NamedTuple):
    """A policy's checked output, as columns."""

    actions: Any
    extras: dict[str, np.ndarray]
    state: Any
    next_state: Any
    """These two are None unless the policy is recurrent."""


class Actor:
    """Calls a policy on batches of `env_ids`, checks what it returns, and holds its state."""

    def __init__(
        self,
        policy: Policy,
        action_space: spaces.Space,
        env_ids: range,
        noise: ActionNoise | None = None,
        rng: np.random.Generator | None = None,
    ) -> None:
        initial_state = initial_state_of(policy)
        self.memory = RecurrentState(initial_state, env_ids) if initial_state else None
        self._has_memory = not self.memory and has_memory(policy)
        if not (self.memory or self._has_memory or callable(policy)):
            raise TypeError(
                f"The policy is a {type(policy).__name__}. Pass a function from observations to "
                "actions, or an object with act(observations, env_ids, episode_starts)."
            )
        self._policy: Any = policy
        self._act_with_state = getattr(policy, "_act_with_state", None)
        """Of a recurrent policy that hands its rows to others, and so must know which they are."""
        self.passes_episode_starts = bool(self._has_memory or self._act_with_state)
        self._tree = Tree(action_space)
        self._noise = noise if noise is None or callable(noise) else _gaussian(noise, action_space)
        self._rng = np.random.default_rng(rng)
        self.restored: list[int] = []
        """The envs that the policy is next told begin anew, wherever their episodes stand."""

    def decide(
        self, observations: Any, env_ids: np.ndarray, episode_starts: np.ndarray
    ) -> Decision:
        state = next_state = None
        if self.restored:
            episode_starts = episode_starts | np.isin(env_ids, self.restored)
            self.restored = np.setdiff1d(self.restored, env_ids).tolist()
        if self.memory:
            state = self.memory.before(env_ids, episode_starts)
            if self._act_with_state:
                pair = self._act_with_state(observations, env_ids, episode_starts, state)
            else:
                pair = self._policy(observations, copy_columns(state))
            if type(pair) not in (tuple, list) or len(pair) != 2:
                raise ValueError(
                    f"A policy with initial_state must return (output, next_state), but it "
                    f"returned a {type(pair).__name__}."
                )
            output, next_state = pair[0], self.memory.after(env_ids, pair[1])
        elif self._has_memory:
            output = self._policy.act(observations, env_ids.copy(), episode_starts.copy())
        else:
            output = self._policy(observations)
        extras = {}
        if isinstance(output, PolicyOutput):
            extras = {name: _extra(name, value, env_ids) for name, value in output.extras.items()}
            output = output.actions
        if not (
            type(output) is np.ndarray
            and output.shape[:1] == env_ids.shape
            and self._tree.is_array
            # The quickest look for a NaN. Huge numbers fail it too, and get the closer one.
            and (
                output.dtype.kind == "i"
                or (output.dtype.char in "fd" and np.vdot(output, output) < math.inf)
            )
        ):
            output = self._checked(output, env_ids)
        if self._noise is not None:
            output = self._checked(self._noise(output, self._rng), env_ids)
        return record_of(Decision, (output, extras, state, next_state))

    def _checked(self, output: Any, env_ids: np.ndarray) -> Any:
        try:
            actions = self._tree.columns(output)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"The policy returned a {type(output).__name__} that is no batch of actions for "
                f"{self._tree.space} ({error!r}). Return the actions alone, or "
                "PolicyOutput(actions, extras). To be recurrent, a policy needs "
                "initial_state(rows), and a second argument with no default."
            ) from error
        if type(actions) is np.ndarray:
            _check_actions(actions, env_ids)
        else:
            map_leaves(lambda leaf: _check_actions(leaf, env_ids), actions)
        return actions


class CountingFrom:
    """Shows a policy with memory its `env_ids` counted from the nearest of `firsts` below them."""

    def __init__(self, policy: PolicyWithMemory, firsts: list[int]) -> None:
        self._policy, self._firsts = policy, firsts

    def act(self, observations: Any, env_ids: np.ndarray, episode_starts: np.ndarray) -> Any:
        first = max(first for first in self._firsts if first <= env_ids[0])
        return self._policy.act(observations, env_ids - first, episode_starts)

    def _inner_policy(self) -> Any:
        return self._policy


def unequal_extra(name: str, *shapes: tuple[int, ...]) -> ValueError:
    which = f", {' and '.join(map(str, shapes))}" if shapes else ""
    return ValueError(
        f"The policy's extra {name!r} has rows of unequal shapes{which}. Pad them to one shape, "
        "or return an array of dtype object with one item for each row."
    )


def _extra(name: str, value: Any, env_ids: np.ndarray) -> np.ndarray:
    try:
        array = as_array(value)
    except ValueError as error:
        raise unequal_extra(name) from error
    _check_rows(array, env_ids, f"the extra {name!r}")
    return array


def _check_rows(array: np.ndarray, env_ids: np.ndarray, what: str) -> None:
    if array.shape[:1] != env_ids.shape:
        raise ValueError(
            f"The policy was given {len(env_ids)} observations and returned {what} with shape "
            f"{array.shape}. Return one row for each observation."
        )


def _check_actions(actions: np.ndarray, env_ids: np.ndarray) -> None:
    _check_rows(actions, env_ids, "actions")
    if actions.dtype.kind == "f" and not np.isfinite(actions).all():
        bad = ~np.isfinite(actions).reshape(len(actions), -1).all(axis=1)
        raise ValueError(
            f"The policy returned NaN or infinite actions for envs {env_ids[bad].tolist()}, such "
            f"as {actions[bad][0]}. Look for diverged weights or non-finite observations."
        )


def _gaussian(std: float, space: spaces.Space) -> Callable[[Any, np.random.Generator], Any]:
    if not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)):
        raise ValueError(
            f"Gaussian action_noise needs a Box of floats, not {space}. For other spaces pass a "
            "function: action_noise=lambda actions, rng: ..."
        )
    if not 0 <= std < np.inf:
        raise ValueError(f"action_noise is a standard deviation of 0 or more, not {std}.")

    def add_noise(actions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noisy = actions + rng.normal(0, std, actions.shape)
        return noisy.clip(space.low, space.high).astype(space.dtype)

    return add_noise


# Telling what a policy can do, from its methods.


def has_memory(policy: Any) -> bool:
    """Whether `policy.act` is ours: networks also use that name for a layer or their own method."""
    act = getattr(policy, "act", None)
    if not callable(act) or (callable(policy) and not inspect.isroutine(act)):
        return False
    takes = _takes(act, 3)
    return not callable(policy) if takes is None else takes


def initial_state_of(policy: Any) -> Callable[[int], Any] | None:
    """The `initial_state` of a recurrent policy, which is called with observations and a state."""
    if hasattr(type(policy), "_inner_initial_state"):  # As `TorchPolicy` has.
        return policy._inner_initial_state()
    owner = policy.__self__ if inspect.ismethod(policy) else policy
    initial_state = getattr(owner, "initial_state", None)
    if not (callable(initial_state) and callable(policy)) or has_memory(policy):
        return None
    # One that can do without a state is called without, as it would be with no `initial_state`.
    return initial_state if _takes(getattr(policy, "forward", policy), 1) is False else None


def weight_setter(policy: Any) -> Callable[[Any], Any]:
    owner = policy.__self__ if inspect.ismethod(policy) else policy
    for name in ("set_weights", "load_state_dict"):
        if hasattr(owner, name):
            return getattr(owner, name)
    if hasattr(type(policy), "_inner_policy"):
        return weight_setter(policy._inner_policy())
    raise TypeError(
        f"The policy, a {type(owner).__name__}, cannot take weights. Give it a "
        "set_weights(weights) method, or use a torch module or one of its methods."
    )


def _takes(function: Any, count: int) -> bool | None:
    """Whether it can be called with this many arguments. Compiled code does not say."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:
        return None
    return True


# The state of a recurrent policy, which whoever plays the policy holds for it.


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
