"""Bringing the content of older checkpoints up to the present version."""

from typing import Any

from vecenv._engine.pool.recovery.checkpoint_fields import typed
from vecenv._engine.worker.recovery import UNSEEN_BY_VERSION_2

_MAPPINGS = {"dict": "dict", "OrderedDict": "OrderedDict", "Counter": "collections.Counter"}


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    if "workers" not in content:
        content = _from_version_1(content)
    envs = typed("envs", content["envs"], list)
    if any("after_reset" not in fields["episode"] for fields in envs):
        content = content | {"envs": [*map(_env_from_version_2, envs)]}
    return content


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """It holds one episode of each env, and nothing of their state."""
    added = {"state": None, "earlier": 0, "called": False}
    envs = [
        {**fields, "state": None, "episode": {**fields["episode"], **added}}
        for fields in typed("envs", content["envs"], list)
    ]
    return {"envs": envs, "workers": [], "generators": []}


def _env_from_version_2(fields: dict[str, Any]) -> dict[str, Any]:
    episode = fields["episode"]
    episode = {**episode, "state": _state(episode["state"]), "after_reset": None}
    return {**fields, "state": _state(fields["state"]), "episode": episode}


def _state(fields: Any) -> Any:
    if fields is None:
        return None
    trees = typed("attributes", fields["attributes"], dict)
    started = typed("started", fields["started"], bool)
    return fields | {
        "attributes": {key: _tree(tree) for key, tree in trees.items()},
        "left": [*typed("left", fields["left"], list), UNSEEN_BY_VERSION_2],
        "unstored": {},
        "set_orders": {},
        "first_reset": (0, bool(fields["left"])) if started else None,
        "complete": fields["whole"],
        "uses_globals": fields["drawn"],
    }


def _tree(tree: Any) -> Any:
    """Version 2 has a node for each type. One that is malformed stays so, and is refused later."""
    match tree:
        case ["tuple", list(items)]:
            return ["tuple", _trees(items)]
        case ["enum", name, value]:
            return ["enum", name, _tree(value)]
        case ["space", label, names, list(items)]:
            return ["space", label, names, _trees(items)]
        case ["array", label, dtype, list(shape), data]:
            return ["array", label, dtype, shape, [*range(len(shape))], data]
        case ["generator", label, state]:
            return ["generator", label, state, None]
        case ["frozenset", list(items)]:
            return _object(None, "frozenset", [["tuple", _trees(items)]])
        case ["namedtuple", name, list(items)]:
            return _object(None, name, [["tuple", _trees(items)]])
        case ["set", label, _, list(items)]:
            return _object(label, "set", [["tuple", _trees(items)]])
        case ["list" | "deque" as name, label, longest, list(items)]:
            return _object(label, name, [] if longest is None else [["tuple", []], longest], items)
        case ["defaultdict", label, default, list(keys), list(items)]:
            # One that the factory made keeps its own default.
            return _object(label, "defaultdict", [["class", default]] * bool(default), items, keys)
        case [str(name), label, _, list(keys), list(items)] if name in _MAPPINGS:
            return _object(label, _MAPPINGS[name], [], items, keys)
        case ["object", label, name, names, list(items)]:
            name = "SimpleNamespace" if name == "types.SimpleNamespace" else name
            return ["object", label, name, [], [], [], _trees(items), names]
    return tree


def _trees(trees: Any) -> list[Any]:
    return [*map(_tree, trees)]


def _object(label: Any, name: Any, arguments: list[Any], items: Any = (), keys: Any = ()) -> Any:
    return ["object", label, name, arguments, _trees(keys), _trees(items), [], []]
