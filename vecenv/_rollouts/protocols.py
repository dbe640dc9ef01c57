"""Telling what a policy can do, from its methods."""

import inspect
from collections.abc import Callable
from typing import Any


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
