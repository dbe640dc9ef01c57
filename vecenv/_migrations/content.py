"""Bringing the content of older checkpoints up to the present version."""

from collections.abc import Callable
from typing import Any

from vecenv._base.checks import typed

_MAPPINGS = {"dict": "dict", "OrderedDict": "OrderedDict", "Counter": "collections.Counter"}
_MARK_OF_VERSION_2 = "(whatever version 2 did not look at)"
"""Version 3 has it among the `left` keys of a state that it took over from version 2."""
_PARTS_OF_SIMULATORS = {2: [None], 3: [None, None]}
"""By their number in version 3, those that Atari and MuJoCo have gained."""


def upgraded(content: dict[str, Any], version: int) -> dict[str, Any]:
    for upgrade in (_from_version_1, _from_version_2, _from_version_3)[version - 1 :]:
        content = upgrade(content)
    return content


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """It holds one episode of each env, and nothing of their state."""
    added = {"state": None, "earlier": 0, "called": False}
    envs = [
        {**fields, "state": None, "episode": {**fields["episode"], **added}}
        for fields in typed("envs", content["envs"], list)
    ]
    return {"envs": envs, "workers": [], "generators": []}


def _from_version_2(content: dict[str, Any]) -> dict[str, Any]:
    return _with_states(content, _state_from_version_2, {"after_reset": None})


def _from_version_3(content: dict[str, Any]) -> dict[str, Any]:
    """It holds no variables and nothing of torch's. Files with no snapshot lack some fields."""
    generators = [[*row, None] for row in typed("generators", content["generators"], list)]
    content = _with_states(
        content, _state_from_version_3, {"midway": None, "stream": None, "info": {}}
    )
    return content | {"generators": generators, "variables": []}


def _with_states(
    content: dict[str, Any], upgrade: Callable[[Any], Any], episode_defaults: dict[str, Any]
) -> dict[str, Any]:
    def with_states(fields: dict[str, Any], *names: str) -> dict[str, Any]:
        return fields | {name: upgrade(fields[name]) for name in names if fields[name] is not None}

    envs = [
        with_states(fields, "state")
        | {"episode": with_states(episode_defaults | fields["episode"], "state", "after_reset")}
        for fields in typed("envs", content["envs"], list)
    ]
    return content | {"envs": envs}


def _state_from_version_3(fields: dict[str, Any]) -> dict[str, Any]:
    left, digests = typed("left", fields["left"], list), typed("digests", fields["digests"], dict)
    simulators = typed("simulators", fields.get("simulators", {}), dict)
    return fields | {
        "version": 2 if _MARK_OF_VERSION_2 in left else 3,
        "left": [key for key in left if key != _MARK_OF_VERSION_2],
        # The masks of absent agents were made otherwise.
        "digests": {key: digest for key, digest in digests.items() if key != "JointEnv._blanks"},
        "simulators": {
            label: parts if label == "tallies" else parts + _PARTS_OF_SIMULATORS[len(parts)]
            for label, parts in simulators.items()
        },
        "layers": [],
        "caches": [],
        "variables": None,
    }


def _state_from_version_2(fields: dict[str, Any]) -> dict[str, Any]:
    trees = typed("attributes", fields["attributes"], dict)
    started = typed("started", fields["started"], bool)
    return fields | {
        "attributes": {key: _tree(tree) for key, tree in trees.items()},
        "left": [*typed("left", fields["left"], list), _MARK_OF_VERSION_2],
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
