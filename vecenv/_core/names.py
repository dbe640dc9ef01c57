"""Finding the env, the wrappers, the network and the extensions that a command or a run names."""

import importlib
import importlib.util
import operator
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium

ENV_HELP = (
    "a Gymnasium id, module:Id-v0, doom/<scenario>, a .cfg file, atari/<game> or module:factory"
)
_REGISTRARS = {
    "ALE/": "ale_py",
    "Vizdoom": "vizdoom.gymnasium_wrapper",
    "MiniGrid-": "minigrid",
    "BabyAI-": "minigrid",
}


def is_doom(text: str) -> bool:
    return text.startswith("doom/") or text.lower().endswith(".cfg")


def is_standard_atari(text: str) -> bool:
    return text.startswith("atari/") and not (is_doom(text) or _registered_as(text))


def is_atari(text: str) -> bool:
    """Whether it is Gymnasium's id of an Atari game. One not yet registered must be resolved."""
    env_id = text.rpartition(":")[2]
    specs = (gymnasium.registry[known] for known in _registered_as(env_id))
    return any(str(spec.entry_point).startswith("ale_py.") for spec in specs)


def importable_name(value: Any) -> str | None:
    """The "module:name" under which another process finds this very object."""
    module, name = getattr(value, "__module__", "__main__"), getattr(value, "__qualname__", "")
    text = f"{module}:{name}"
    return text if module != "__main__" and name and find_imported(text) is value else None


def find_imported(text: str) -> Any:
    """None unless its module is loaded already."""
    module_name, _, name = text.partition(":")
    found = sys.modules.get(module_name)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def resolve_env(text: str) -> str | Callable[..., Any]:
    """Turn ENV into the id or factory that `vecenv.make` takes."""
    if is_doom(text) or is_standard_atari(text):
        return text
    module_name, colon, name = text.partition(":")
    if not colon:
        env_id = with_registering_module(text)
        if env_id != text:
            importlib.import_module(env_id.partition(":")[0])
        return env_id if _registered_as(text) else text
    if not module_name or not name or module_name.startswith("."):
        raise ValueError(f"Cannot read {text!r}: ENV is {ENV_HELP}.")
    module = _import_from_working_directory(module_name)
    try:
        factory = operator.attrgetter(name)(module)
    except AttributeError:
        if _registered_as(name):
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
    example = "gymnasium.wrappers:FlattenObservation"
    return _resolve(text, "wrapper", example, "takes an env and returns an env")


def resolve_network(text: str) -> Callable[[Any], Any]:
    return _resolve(text, "network", "my_nets:Encoder", "makes a torch module from a space")


def resolve_extension(text: str) -> Callable[..., Any]:
    return _resolve(text, "extension", "my_ideas:Curiosity", "makes a vecenv.train.Extension")


def _resolve(text: str, noun: str, example: str, duty: str) -> Callable[[Any], Any]:
    module_name, _, name = text.partition(":")
    if not module_name or not name or module_name.startswith("."):
        raise ValueError(
            f"Cannot read the {noun} {text!r}. Write module:function, as in {example}."
        )
    module = _import_from_working_directory(module_name)
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        found = None
    if not callable(found):
        raise ValueError(
            f"Module {module_name} has no function or class {name!r}. Name one that {duty}."
        )
    return found


def with_registering_module(env_id: str) -> str:
    """Atari's ids, and those of `_REGISTRARS`, exist only once their package is imported."""
    if _registered_as(env_id):
        return env_id
    if env_id in bundled_scenarios():
        raise ValueError(f"No env has the id {env_id!r}. For Doom's scenario, write doom/{env_id}.")
    module = next((m for prefix, m in _REGISTRARS.items() if env_id.startswith(prefix)), None)
    if module and importlib.util.find_spec(module.partition(".")[0]):
        return f"{module}:{env_id}"
    if importlib.util.find_spec("ale_py"):  # Its older ids, such as Pong-v4, have no prefix.
        importlib.import_module("ale_py")
    elif env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        raise ModuleNotFoundError(
            f"{env_id} needs Atari. Install it with: pip install 'vecenv[atari]'"
        )
    return f"ale_py:{env_id}" if _registered_as(env_id) else env_id


def names_a_factory(text: str) -> bool:
    """Whether it is "module:factory", and not "module:Id-v0"."""
    name = text.partition(":")[2]
    if not all(part.isidentifier() for part in name.split(".")):
        return False
    _import_from_working_directory(text.partition(":")[0])
    return not _registered_as(name)


def bundled_scenarios() -> dict[str, Path]:
    """ViZDoom's .cfg files by name, found without importing it, which is slow."""
    spec = importlib.util.find_spec("vizdoom")
    folders = (spec and spec.submodule_search_locations) or []
    paths = (path for folder in folders for path in Path(folder, "scenarios").glob("*.cfg"))
    return {path.stem: path.absolute() for path in sorted(paths)}


def _registered_as(env_id: str) -> list[str]:
    return [known for known in gymnasium.registry if env_id in (known, known.rpartition("-v")[0])]


def _import_from_working_directory(name: str) -> Any:
    # Unlike `python -m`, an installed script does not search the working directory.
    if name not in sys.modules and os.getcwd() not in sys.path:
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
