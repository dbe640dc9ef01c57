"""Finding the env and the wrappers that a command names."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import gymnasium

ENV_HELP = "a Gymnasium id, module:Id-v0, doom/<scenario>, a .cfg file or module:factory"


def resolve_env(text: str) -> str | Callable[..., Any]:
    """Turn ENV into the id or factory that `vecenv.make` takes."""
    if text.startswith("doom/") or text.lower().endswith(".cfg"):
        return text
    module_name, colon, name = text.partition(":")
    if not colon:
        return _with_registering_module(text)
    if not module_name or not name or module_name.startswith("."):
        raise ValueError(f"Cannot read {text!r}: ENV is {ENV_HELP}.")
    module = _import_from_working_directory(module_name)
    try:
        factory = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        if _is_registered(name):
            return text
        raise ValueError(
            f"Module {module_name} neither defines {name!r} nor registers it as a Gymnasium id. "
            "After the colon, name a function that returns an env, or an id."
        ) from None
    if not callable(factory):
        raise TypeError(
            f"{text} is a {type(factory).__name__}. Name a function or class that builds the env."
        )
    return factory


def resolve_wrapper(text: str) -> Callable[[Any], Any]:
    module_name, _, name = text.partition(":")
    if not module_name or not name or module_name.startswith("."):
        raise ValueError(
            f"Cannot read the wrapper {text!r}. Write module:function, as in "
            "gymnasium.wrappers:FlattenObservation."
        )
    module = _import_from_working_directory(module_name)
    wrapper = functools.reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), module
    )
    if not callable(wrapper):
        raise ValueError(
            f"Module {module_name} has no function or class {name!r}. Name one that takes an env "
            "and returns an env."
        )
    return wrapper


def _with_registering_module(env_id: str) -> str:
    """Atari's and ViZDoom's ids exist only once their package is imported."""
    if _is_registered(env_id):
        return env_id
    module = "vizdoom.gymnasium_wrapper" if env_id.startswith("Vizdoom") else "ale_py"
    if importlib.util.find_spec(module):
        importlib.import_module(module)
        if _is_registered(env_id):
            return f"{module}:{env_id}"
    elif env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        raise ModuleNotFoundError(f"{env_id} needs Atari. Install it with: pip install ale-py")
    return env_id


def _is_registered(env_id: str) -> bool:
    return any(env_id in (known, known.rpartition("-v")[0]) for known in gymnasium.registry)


def _import_from_working_directory(name: str) -> Any:
    # Unlike `python -m`, an installed script does not search the working directory.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if name.endswith(".py") or os.sep in name:
        dotted = name.removesuffix(".py").replace(os.sep, ".")
        raise ValueError(f"{name} is a path. Before the colon, name a module, such as {dotted}.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"There is no module {name} in {os.getcwd()} or among the installed packages. "
            "Run the command from the folder that holds it."
        ) from None
