"""The plain attributes and `state_dict`s of an env and its wrappers."""

import collections
import pickle
import sys
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium

from vecenv._base.errors import reraise_interrupt
from vecenv._data.pickling import dumps
from vecenv._data.records import EnvState
from vecenv._engine.worker.recovery.state.box2d import has_solid_ground, worlds_of
from vecenv._engine.worker.recovery.state.emulator import hold_each_action
from vecenv._engine.worker.recovery.state.flatten import (
    SCALARS,
    AsBuilt,
    Flattener,
    Opaque,
    fingerprint,
    state_in,
)
from vecenv._engine.worker.recovery.state.unflatten import Unflattener

_DELETED = ["deleted"]


class Unfit(Exception):
    """Stored state cannot be given to this env."""


class _Look(NamedTuple):
    trees: dict[str, Any]
    """By key, which is "Layer.attribute"."""
    opaque: list[str]
    flattener: Flattener


class StateTracker:
    """Only what has changed since the factory returned is taken, so settings stay the user's."""

    def __init__(self, env: Any) -> None:
        self._layers = _layers_by_name(env)
        self._with_state_dict = {
            name: layer for name, layer in self._layers.items() if _has_state_dict(type(layer))
        }
        for layer in self._layers.values():
            _keep_attributes_fast(layer)
        self._built = AsBuilt(self._layers)
        first = self._look(builds=True)
        self._built.add(first.flattener.objects)
        self._first_trees, self._first_opaque = first.trees, set(first.opaque)
        self._first_prints = {key: fingerprint(tree) for key, tree in first.trees.items()}
        self._handles: dict[str, Any] = {}
        self._first_worlds = worlds_of(env.unwrapped)
        self._unwrapped = env.unwrapped
        self.started = False

    def note_first_reset(self) -> None:
        """Numbers and names that come with a late resource may be its port, path or process id."""
        self.started, look = True, self._look()
        owners = {_layer_of(key) for key in look.opaque if key not in self._first_opaque}
        self._handles = {
            key: tree
            for key, tree in look.trees.items()
            if type(tree) in (int, str) and _layer_of(key) in owners and self._changed(key, tree)
        }

    def take(self, with_digests: bool = False) -> EnvState:
        trees, opaque, flattener = self._look()
        changed, left, digests = {}, list(opaque), {}
        for key, tree in trees.items():
            if key in self._handles and self._handles[key] == tree:
                left.append(key)
            elif key in flattener.random or self._changed(key, tree):
                changed[key] = tree
            elif with_digests:
                digests[key] = zlib.crc32(self._first_prints[key])
        changed |= dict.fromkeys(sorted(self._first_trees.keys() - {*trees, *opaque}), _DELETED)
        hooked = any(hasattr(type(layer), "_not_state") for layer in self._layers.values())
        covered = all(_layer_of(key) in self._with_state_dict for key in opaque)
        whole = covered and not (flattener.entangled or hooked)
        state_dicts, error = self._state_dicts()
        sharing = sorted(flattener.sharing)
        return EnvState(changed, left, sharing, digests, state_dicts, self.started, whole, error)

    def needs_a_reset_for(self, carried: EnvState) -> bool:
        """Whether the state refers to what only a first reset would set up."""
        late = [key for key in carried.left if _layer_of(key) in self._layers]
        needs = bool(carried.state_dicts) or not self._first_opaque.issuperset(late)
        return carried.started and not self.started and needs

    def put(self, carried: EnvState) -> None:
        """Attributes that are right already stay the objects that they are."""
        trees, opaque, flattener = self._look()
        untouched = {*carried.left, *opaque} - carried.attributes.keys()
        unchanged = {
            k: tree for k, tree in self._first_trees.items() if k not in carried.attributes
        }
        wanted = {
            key: tree
            for key, tree in (carried.attributes | unchanged).items()
            if key not in untouched and _layer_of(key) in self._layers and tree != _DELETED
        }
        stale = {
            key
            for key, tree in wanted.items()
            if key not in trees or fingerprint(trees[key]) != fingerprint(tree)
        }
        if stale & (sharing := flattener.sharing.union(carried.sharing)):
            stale |= sharing
        unflattener, key = Unflattener(self._built), ""
        try:
            for key in filter(stale.__contains__, wanted):
                self._attributes_of(key)[key.partition(".")[2]] = unflattener.value(wanted[key])
            for key in trees.keys() - wanted.keys() - untouched:
                del self._attributes_of(key)[key.partition(".")[2]]
        except Exception as error:
            reraise_interrupt(error)
            raise Unfit(f"its stored {key} does not fit it ({error!r:.200})") from error
        for name, pickled in carried.state_dicts.items():
            if name not in self._with_state_dict:
                raise Unfit(f"it has no {name} with a load_state_dict, as the saved env had")
            self._with_state_dict[name].load_state_dict(pickle.loads(pickled))

    def made_differently(self, carried: EnvState) -> list[str]:
        """The attributes that the factory has set to other values than the saved env's did."""
        prints = self._first_prints
        return [
            key
            for key, digest in carried.digests.items()
            if key in prints and zlib.crc32(prints[key]) != digest
        ]

    def keeps_its_world(self) -> bool:
        """Whether its episodes share a Box2D world, whose past can show long after a replay."""
        kept = [w for w in worlds_of(self._unwrapped) if any(w is f for f in self._first_worlds)]
        return any(map(has_solid_ground, kept))

    def try_held_actions(self, carried: EnvState) -> Iterator[None]:
        for tree in carried.attributes.values():
            match tree:
                case ["emulator", label, state]:
                    yield from hold_each_action(self._built.objects[label], state)

    def _look(self, builds: bool = False) -> _Look:
        flattener, trees, opaque = Flattener(self._built, builds), {}, []
        for layer_name, layer in self._layers.items():
            for name, value in state_in(layer, getattr(type(layer), "_not_state", ())).items():
                key = f"{layer_name}.{name}"
                try:
                    trees[key] = (
                        value if type(value) in SCALARS else flattener.attribute(key, value)
                    )
                except Opaque:
                    opaque.append(key)
        return _Look(trees, opaque, flattener)

    def _changed(self, key: str, tree: Any) -> bool:
        return fingerprint(tree) != self._first_prints.get(key)

    def _attributes_of(self, key: str) -> dict[str, Any]:
        return vars(self._layers[_layer_of(key)])

    def _state_dicts(self) -> tuple[dict[str, bytes], str | None]:
        pickles = {}
        for name, layer in self._with_state_dict.items():
            try:
                pickles[name] = dumps(layer.state_dict())
            except Exception as error:  # It must not end a run that never needs it.
                reraise_interrupt(error)
                if self.started:
                    return {}, f"{name}.state_dict() failed ({error!r:.200})"
        return pickles, None


def _layers_by_name(env: Any) -> dict[str, Any]:
    """Innermost first, so that adding a wrapper renames none."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    if hasattr(type(layers[-1]), "_inner_layers"):
        layers += layers[-1]._inner_layers()
    counts, named = collections.Counter[str](), {}
    for layer in reversed(layers):
        counts[name := type(layer).__name__.replace(".", "_")] += 1
        named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = layer
    return named


def _keep_attributes_fast(layer: Any) -> None:
    """After `vars`, older Pythons read attributes slowly while instances share their keys."""
    if sys.version_info < (3, 13):
        vars(layer)["_vecenv_probe"] = None
        vars(layer).popitem()  # It gives the dict keys of its own.


def _layer_of(key: str) -> str:
    return key.partition(".")[0]


def _has_state_dict(kind: type) -> bool:
    """torch gives the pair to every `Module`, and there it says nothing about the env."""
    methods = [getattr(kind, name, None) for name in ("state_dict", "load_state_dict")]
    return all(methods) and not getattr(methods[0], "__module__", "").startswith("torch.")
