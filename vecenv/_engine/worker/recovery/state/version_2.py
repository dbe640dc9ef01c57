"""States from checkpoints of version 2, which looked at less, and so numbered labels otherwise."""

from collections.abc import Collection
from typing import Any

import gymnasium

from vecenv._engine.worker.recovery.state import plain
from vecenv._engine.worker.recovery.state.flatten import AsBuilt

UNSEEN_BY_VERSION_2 = "(whatever version 2 did not look at)"
"""Among a state's `left` keys, it marks the state as one of these."""
_SKIPPED = frozenset(
    {"spec", "metadata", "_metadata", "render_mode", "episode_start_time", "t_start"}
)


def unseen_names(value: Any) -> set[str]:
    """The attributes of which such a state says nothing, so that they must stay as they are."""
    kind: Any = type(value)
    return {*_SKIPPED, *plain.slots_of(kind)} if gymnasium.Env in kind.__mro__ else set()


def objects_by_label(
    built: AsBuilt, trees: dict[str, Any], left: Collection[str]
) -> dict[str, Any]:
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
            waiting += reversed(_branches(nodes.get(label, tree), unseen_names(value)))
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
