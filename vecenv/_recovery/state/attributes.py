"""The attributes of an env and its wrappers, and which of them have changed since it was built."""

import collections
import functools
import pickle
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from vecenv._core.errors import reraise_interrupt
from vecenv._core.pickling import dumps
from vecenv._core.records import EnvState
from vecenv._engine.worker.env import layers_of
from vecenv._engine.worker.generators import reseed
from vecenv._recovery.state import plain
from vecenv._recovery.state.flatten import AsBuilt, Flat, Flattener, Unstorable, key_of, serialized
from vecenv._recovery.state.foreign import Watcher, holds_only_simulators, is_simulator
from vecenv._recovery.state.plain import SCALARS, Contents
from vecenv._recovery.state.unflatten import Unflattener

# Taking the attributes of some objects as trees, and giving them back.

_DELETED = ["deleted"]


class Unfit(Exception):
    """Stored state cannot be given to this env."""


class Holders(Protocol):
    """Objects with attributes, whose keys are "Holder.attribute"."""

    @property
    def by_name(self) -> dict[str, Any]:
        """Trees refer to these, and never look into them."""

    @property
    def with_state_dict(self) -> Collection[str]:
        """The holders that answer for whatever of theirs is no plain data."""

    @property
    def packages(self) -> set[str]:
        """The packages whose classes may be stored."""

    def attributes(self) -> dict[str, Any]: ...

    def has(self, key: str) -> bool: ...

    def set(self, key: str, value: Any) -> None: ...

    def delete(self, key: str) -> None: ...


@dataclass(slots=True)
class Original:
    """An attribute as the factory left it."""

    value: Any
    flat: Flat
    serialized: bytes
    contents: Contents | None
    """None if it must be taken apart each time."""
    refers_to: set[str]
    """The keys in which objects of its own were met first."""
    size: int


@dataclass
class Look:
    """All attributes at one moment."""

    values: dict[str, Any]
    flats: dict[str, Flat] = field(default_factory=dict)
    """Of those that may have changed."""
    unchanged: set[str] = field(default_factory=set)
    unstorable: dict[str, Any] = field(default_factory=dict)
    """With the object that is to blame."""

    def sharing(self) -> set[str]:
        """The keys that have a new object in common with another."""
        return {
            each
            for key, flat in self.flats.items()
            for label in flat.refers_to
            if label.startswith("+")
            for each in (key, key_of(label))
        }


class Attributes:
    """The attributes of an env and its wrappers.

    Only those that have changed since it was built are taken, so settings stay the user's.

    What is no plain data gets a fingerprint, which is compared with its `baseline`.
    """

    def __init__(self, holders: Holders) -> None:
        self._holders = holders
        self.built = built = AsBuilt(holders.by_name, holders.packages)
        self.originals: dict[str, Original] = {}
        self._plain_labels = dict(built.layers)
        self._scalars: list[tuple[str, Any]] = []
        """Most originals are these, and the quickest look at them pays."""
        self._others: list[tuple[str, Original]] = []
        look = self.look(builds=True)
        for key, flat in look.flats.items():
            built.add(flat.objects | flat.foreign)
            value = look.values[key]
            self._plain_labels |= {id(part): label for label, part in flat.objects.items()}
            contents = None if flat.random else Contents(flat.objects.values())
            others = {key_of(label) for label in flat.refers_to} - {"", key}
            self.originals[key] = Original(
                value, flat, serialized(flat.tree), contents, others, sys.getsizeof(value, 0)
            )
        for key, original in self.originals.items():
            if type(original.value) in SCALARS:
                self._scalars.append((key, original.value))
            else:
                self._others.append((key, original))
        self._compound = {key: flat for key, flat in look.flats.items() if type(flat.tree) is list}
        self._watched_since_built = {
            key: [*flat.foreign.values()]
            for key, flat in self._compound.items()
            if not all(type(v) is tuple or is_simulator(v) for v in flat.foreign.values())
        }
        self.never_stored = set(look.unstorable)
        self._watcher = Watcher(built.is_own)
        self.baseline = self.fingerprints(look, thorough=True)

    def look(self, builds: bool = False, without: Collection[str] = ()) -> Look:
        """The keys to go `without` count as unchanged."""
        look = Look(self._holders.attributes(), unchanged=set(without))
        values, unchanged = look.values, look.unchanged
        unchanged.update(
            [key for key, value in self._scalars if values.get(key, _DELETED) is value]
        )
        for key, original in self._others:
            if (
                values.get(key, _DELETED) is original.value
                and original.contents
                and original.refers_to <= unchanged
                and key not in unchanged
                and (not original.flat.objects or original.contents.are_the_same())
            ):
                unchanged.add(key)
        flattener = Flattener(self.built, look.unchanged, builds)
        _flatten(look, flattener)
        if flattener.overlapping:
            flattener.start_over()
            _flatten(look, flattener)
        return look

    def count_as_built(self, key: str, value: Any, accepts: Callable[[Flat], bool]) -> bool:
        """Let trees refer to the objects of an attribute that was made later, if it `accepts`."""
        try:
            flat = Flattener(self.built, builds=True).attribute(key, value)
        except Unstorable:
            return False
        if is_accepted := accepts(flat):
            self.built.add(flat.objects | flat.foreign)
        return is_accepted

    def changed_keys(self, values: dict[str, Any]) -> set[str]:
        """A first guess that costs nothing: those whose value is another object, or has grown."""
        return {
            key
            for key, value in values.items()
            if key not in self.originals
            or value is not self.originals[key].value
            or sys.getsizeof(value, 0) > self.originals[key].size
        }

    def has_changed(self, key: str, flat: Flat) -> bool:
        original = self.originals.get(key)
        return (
            original is None
            or serialized(flat.tree) != original.serialized
            or flat.set_layouts != original.flat.set_layouts
        )

    def changed(self, look: Look) -> dict[str, Any]:
        """A tree for each key that has changed or holds a generator, which may be unseeded."""
        trees = {
            key: flat.stored
            for key, flat in look.flats.items()
            if flat.random or self.has_changed(key, flat)
        }
        gone = self.never_stored.union(self.originals) - look.values.keys()
        return trees | dict.fromkeys(sorted(gone), _DELETED)

    def all_flats(self, look: Look) -> dict[str, Flat]:
        """The trees of all attributes but unchanged scalars, which are most of them."""
        return {k: flat for k, flat in self._compound.items() if k in look.unchanged} | look.flats

    def watched(self, look: Look) -> dict[str, list[Any]]:
        """What is not stored, in the holders that have no `state_dict` to answer for it."""
        watched = {
            key: [*flat.foreign.values()]
            for key, flat in self.all_flats(look).items()
            if flat.foreign
        }
        for key, culprit in look.unstorable.items():
            if not (is_simulator(culprit) and holds_only_simulators(look.values[key])):
                watched[key] = [look.values[key]]
        return {key: watched[key] for key in sorted(watched) if not self.is_answered_for(key)}

    def is_answered_for(self, key: str) -> bool:
        return layer_of(key) in self._holders.with_state_dict

    def fingerprints(self, look: Look, thorough: bool) -> dict[str, int]:
        """`thorough`: look into large attributes, even if that was done a moment ago."""
        met = set(self._holders.by_name).union(*(flat.objects for flat in look.flats.values()))

        def stored(value: Any) -> str | None:
            label = self._plain_labels.get(id(value))
            return label if label and (label in met or key_of(label) in look.unchanged) else None

        return {
            key: self._watcher.fingerprint(key, values, stored, thorough)
            for key, values in self.watched(look).items()
        }

    def changed_unseen(self) -> list[str]:
        """A quick look at the objects that were built and that no `put` brings back."""
        return [
            key
            for key, values in self._watched_since_built.items()
            if not self.is_answered_for(key)
            and self.baseline.get(key)
            != self._watcher.fingerprint(
                key, values, lambda value: self._plain_labels.get(id(value)), thorough=False
            )
        ]

    def set_orders(self, look: Look) -> dict[str, int]:
        flats = self.all_flats(look).items()
        return {key: zlib.crc32(serialized(flat.tree)) for key, flat in flats if flat.has_set}

    def reseed(self, look: Look, seeds: Any) -> None:
        """Seed each generator from the `SeedSequence`."""
        flats = [flat for flat in look.flats.values() if flat.random]
        objects = [value for flat in flats for value in flat.objects.values()]
        for value, own in zip(objects, seeds.generate_state(len(objects), "u8"), strict=True):
            reseed(value, int(own))

    def put(
        self, state: EnvState, instead: Mapping[str, Any] = {}, without: Collection[str] = ()
    ) -> None:
        """Attributes that are right already stay the objects that they are.

        `instead` has trees for keys that the state has left out. `without` is as in `look`.
        """
        look = self.look(without=without)
        left = {*state.left, *self.never_stored}
        of_originals = of_state = Unflattener(self.built, self.built.objects)
        if state.migration:
            left, of_state = state.migration.read(self, left)
        untouched = left - state.attributes.keys()
        wanted = {
            key: tree
            for key, tree in state.attributes.items()
            if tree != _DELETED and self._holders.has(key)
        }
        if (
            changed_since := self.originals.keys()
            - look.unchanged
            - untouched
            - state.attributes.keys()
        ):
            wanted |= {k: x.flat.stored for k, x in self.originals.items() if k in changed_since}
        wanted |= instead
        stale = {
            key
            for key, tree in wanted.items()
            if key not in look.flats or not _is_as_wanted(look.flats[key].stored, tree)
        }
        if stale & (sharing := look.sharing().union(state.sharing)):
            stale |= sharing
        surplus = look.values.keys() - look.unchanged.difference(state.attributes)
        key = ""
        try:
            for key in filter(stale.__contains__, wanted):
                unflattener = of_state if key in state.attributes else of_originals
                self._holders.set(key, unflattener.value(wanted[key]))
            for key in surplus - wanted.keys() - untouched:
                self._holders.delete(key)
        except Exception as error:
            reraise_interrupt(error)
            raise Unfit(f"its stored {key} does not fit it ({error!r:.200})") from error


def _flatten(look: Look, flattener: Flattener) -> None:
    look.flats, look.unstorable = {}, {}
    for key, value in look.values.items():
        if key not in look.unchanged:
            try:
                look.flats[key] = flattener.attribute(key, value)
            except Unstorable as error:
                look.unstorable[key] = error.culprit


def _is_as_wanted(tree: Any, wanted: Any) -> bool:
    if type(wanted) is not list:
        return tree is wanted  # To set a scalar is cheaper than to compare it.
    match tree, wanted:
        case ["generator", label, state, _], ["generator", _, _, None]:  # Any seeds will do.
            tree = ["generator", label, state, None]
    return serialized(tree) == serialized(wanted)


# The layers of an env: itself and its wrappers. A *key* is "Layer.attribute".


class Layers:
    def __init__(self, env: Any) -> None:
        self.by_name = _by_name(env)
        self.with_state_dict = {
            name: layer for name, layer in self.by_name.items() if _has_state_dict(type(layer))
        }
        self.hide_state = any(hasattr(type(layer), "_not_state") for layer in self.by_name.values())
        self.packages = {
            plain.package_of(base)
            for layer in self.by_name.values()
            for base in type(layer).__mro__
        }
        for holder in (*self.by_name.values(), env.action_space):
            _keep_attributes_fast(holder)

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for layer_name, layer in self.by_name.items():
            own = plain.attributes_of(layer)
            found.update(zip(_keys(layer_name, *own), own.values(), strict=True))
        return found

    def has(self, key: str) -> bool:
        return layer_of(key) in self.by_name

    def set(self, key: str, value: Any) -> None:
        plain.set_attribute(self.by_name[layer_of(key)], key.partition(".")[2], value)

    def delete(self, key: str) -> None:
        plain.delete_attribute(self.by_name[layer_of(key)], key.partition(".")[2])

    def state_dict(self, name: str) -> bytes:
        return dumps(self.with_state_dict[name].state_dict())

    def load_state_dict(self, name: str, pickled: bytes) -> None:
        self.with_state_dict[name].load_state_dict(pickle.loads(pickled))


def layer_of(key: str) -> str:
    return key.partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _keys(layer_name: str, *names: str) -> list[str]:
    """Kept, since every restore asks, and strings that are kept have their hashes ready."""
    return [f"{layer_name}.{name}" for name in names]


def by_unique_name(holders: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A name that comes again gets "#2", and so on."""
    counts, named = collections.Counter[str](), {}
    for given, holder in holders:
        counts[name := given.replace(".", "_")] += 1
        named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = holder
    return named


def _by_name(env: Any) -> dict[str, Any]:
    """Innermost first, so that adding a wrapper renames none."""
    return by_unique_name((type(layer).__name__, layer) for layer in reversed(layers_of(env)))


def _keep_attributes_fast(holder: Any) -> None:
    """Undo a slowdown of older Pythons, which read attributes slowly after `vars` while instances
    share their keys.
    """
    if sys.version_info < (3, 13):
        vars(holder)["_vecenv_probe"] = None
        vars(holder).popitem()  # It gives the dict keys of its own.


def _has_state_dict(kind: type) -> bool:
    """torch gives the pair to every `Module`, and there it says nothing about the env."""
    methods = [getattr(kind, name, None) for name in ("state_dict", "load_state_dict")]
    return all(methods) and not getattr(methods[0], "__module__", "").startswith("torch.")
