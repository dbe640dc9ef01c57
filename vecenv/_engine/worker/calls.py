"""What adapters ask of an env through CALL. It lives here, so that workers import no adapter."""

from typing import Any, NamedTuple

ONLY_LOOKING = ("render", "_render_tics", "action_masks", "state", "get_game_variables")
"""Methods that are called at every step, and that a replay can do without."""


class ReadValue(NamedTuple):
    """Marks the result of a call that has only read an attribute."""

    value: Any


def call_attribute(name: str, args: Any, kwargs: Any, env: Any) -> Any:
    """Gymnasium's `call`: a method's result, or the value of anything else."""
    value = env.get_wrapper_attr(name)
    return value(*args, **kwargs) if callable(value) else ReadValue(value)


def call_method(name: str, args: Any, kwargs: Any, env: Any) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def render(env: Any) -> Any:
    return env.render()


def is_render(function: Any) -> bool:
    return function is render or getattr(function, "args", ())[:1] == ("render",)


def get_attribute(name: str, env: Any) -> ReadValue:
    return ReadValue(env.get_wrapper_attr(name))


def has_attribute(name: str, env: Any) -> bool:
    return bool(env.has_wrapper_attr(name))


def is_wrapped(module: str, name: str, env: Any) -> bool:
    """Compares names, because unpickling a class would import its package."""
    while env is not env.unwrapped:
        if any((base.__module__, base.__name__) == (module, name) for base in type(env).__mro__):
            return True
        env = env.env
    return False
