"""How a worker reads the states of older checkpoints, which looked at less of an env."""

from collections.abc import Collection
from typing import Any

import gymnasium

from vecenv._data.records import StateMigration
from vecenv._engine.worker.recovery import Attributes, Unflattener, digests, plain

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
            if digests.digest(original.serialized, 0) & _LOWER_HALF != stored[key]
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
