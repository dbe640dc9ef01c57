"""Bringing checkpoints of earlier releases up to the present version."""

import re
from collections.abc import Callable, Collection
from typing import Any

import gymnasium

from vecenv._core.checks import typed
from vecenv._core.masks import is_mask_leaf
from vecenv._core.records import ReplayMigration, StateMigration
from vecenv._core.trees import Leaf, Tree
from vecenv._recovery.state import plain
from vecenv._recovery.state.attributes import Attributes
from vecenv._recovery.state.tracker import digest
from vecenv._recovery.state.unflatten import Unflattener

# Bringing the content of older checkpoints up to the present version.

_MAPPINGS = {"dict": "dict", "OrderedDict": "OrderedDict", "Counter": "collections.Counter"}
_MARK_OF_VERSION_2 = "(whatever version 2 did not look at)"
"""Version 3 has it among the `left` keys of a state that it took over from version 2."""
_REMADE = re.compile(r"(JointEnv|FrameSkip|_Confined)(#\d+)?\.(_blanks|_play|_step|_launcher)")
"""Attributes of vecenv's own layers, which are built otherwise today and do the same."""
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
        "digests": {key: value for key, value in digests.items() if not _REMADE.fullmatch(key)},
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


# How a worker reads the states of older checkpoints, which looked at less of an env.

_PRESENT = 4
_LOWER_HALF = (1 << 32) - 1
_REWARD_SETTINGS = ("reward_scale", "shaping")
_SKIPPED = frozenset(
    {"spec", "metadata", "_metadata", "render_mode", "episode_start_time", "t_start"}
)


class _Version3:
    """It did not look at a Doom env's reward settings, which only `set_attr` has brought back."""

    version = 3

    def read(self, attributes: Attributes, left: set[str]) -> tuple[set[str], Unflattener]:
        unflattener = Unflattener(attributes.built, attributes.built.objects)
        return left | _reward_settings_of(attributes), unflattener

    def digests(self, attributes: Attributes, stored: dict[str, int]) -> dict[str, int]:
        return stored


class _Version2:
    """It skipped slots and some names too, and so numbered its labels otherwise."""

    version = 2

    def read(self, attributes: Attributes, left: set[str]) -> tuple[set[str], Unflattener]:
        built, left = attributes.built, left | _reward_settings_of(attributes)
        for name in built.layers.values():
            left |= {f"{name}.{unseen}" for unseen in _unseen_names(built.objects[name])}
        trees = {key: original.flat.tree for key, original in attributes.originals.items()}
        return left, Unflattener(built, _objects_by_label(built, trees, left), _unseen_names)

    def digests(self, attributes: Attributes, stored: dict[str, int]) -> dict[str, int]:
        """Its digests are the lower half of today's, and of other trees but for scalars."""
        return {
            key: stored[key]
            for key, original in attributes.originals.items()
            if key in stored and type(original.value) in plain.SCALARS
            if digest(original.serialized, 0) & _LOWER_HALF != stored[key]
        }


def state_migration(version: Any) -> StateMigration | None:
    """A state keeps its version if it is saved again."""
    if version not in (2, 3, _PRESENT):
        raise ValueError(f"a state has the unknown version {version!r:.20}")
    return None if version == _PRESENT else _Version2() if version == 2 else _Version3()


def version_of(migration: StateMigration | None) -> int:
    return getattr(migration, "version", _PRESENT)


def _reward_settings_of(attributes: Attributes) -> set[str]:
    layers = {name: attributes.built.objects[name] for name in attributes.built.layers.values()}
    of_doom = [name for name, layer in layers.items() if hasattr(type(layer), "_rewards_changed")]
    return {f"{name}.{setting}" for name in of_doom for setting in _REWARD_SETTINGS}


def _unseen_names(value: Any) -> set[str]:
    """The attributes of which such a state says nothing, so that they must stay as they are."""
    kind: Any = type(value)
    return {*_SKIPPED, *plain.slots_of(kind)} if gymnasium.Env in kind.__mro__ else set()


def _objects_by_label(built: Any, trees: dict[str, Any], left: Collection[str]) -> dict[str, Any]:
    """`trees` are those of the attributes as built, and `left` the keys that it could not store."""
    nodes: dict[str, Any] = {}
    waiting = [*trees.values()]
    while waiting:
        if type(tree := waiting.pop()) is list:
            if (label := _label_of(tree)) and tree[0] != "same":
                nodes[label] = tree
            waiting += _branches(tree, ())

    objects = {label: built.objects[label] for label in built.layers.values()}
    met = set(built.layers)
    for key in trees:
        count, waiting = 0, [] if key in left else [trees[key]]
        while waiting:
            if type(tree := waiting.pop()) is not list:
                continue
            label, value = _label_of(tree), None
            if label or tree[0] == "class":
                value = built.objects[label] if label else built.classes[tree[1]]
                if id(value) in met:
                    continue
                met.add(id(value))
                objects[f"{key}:{count}"], count = value, count + 1
            waiting += reversed(_branches(nodes.get(label, tree), _unseen_names(value)))
    return objects


def _label_of(tree: list[Any]) -> Any:
    return None if tree[0] in ("tuple", "number", "enum", "class") else tree[1]


def _branches(tree: list[Any], without: Collection[str]) -> list[Any]:
    match tree:
        case ["tuple", items] | ["space", _, _, items]:
            return [*items]
        case ["enum", _, value]:
            return [value]
        case ["object", _, "defaultdict", _, keys, items, _, _]:
            return [*keys, *items]
        case ["object", _, _, arguments, keys, items, values, names]:
            seen = [value for name, value in zip(names, values, strict=True) if name not in without]
            return [*arguments, *keys, *items, *seen]
    return []


# Episodes of checkpoints up to version 3, whose last observation today's envs may not give.
#
# Such a file may have pooled masks, or blank ones that allow nothing. An env's hook
# `_as_in_old_checkpoints` knows of its own differences, such as a frame stack with skipped frames.


def replay_migration(version: int) -> ReplayMigration | None:
    return _replay_as_saved if version <= 3 else None


def _replay_as_saved(env: Any, observations: Tree, replay: Callable[..., Any]) -> Any:
    """The old way shows that the episode is the saved one. The env is left as today's leaves it."""
    if any(map(_is_mask, observations.leaves)) and (info := replay(skips=_is_mask)) is not None:
        return info
    if not hasattr(env, "_as_in_old_checkpoints"):
        return None

    def replay_the_old_way() -> Any:
        with env._as_in_old_checkpoints():
            return replay(skips=_is_mask)

    if replay_the_old_way() is None:
        return None
    info = replay(skips=lambda leaf: True)
    return replay_the_old_way() if info is None else info  # Today the episode may end otherwise.


def _is_mask(leaf: Leaf) -> bool:
    return is_mask_leaf(leaf.path)
