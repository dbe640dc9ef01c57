"""Taking one env's state, and giving it back."""

import functools
import zlib
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vecenv._base.errors import reraise_interrupt
from vecenv._data.records import Candidate, EnvState, FirstReset
from vecenv._engine.worker.generators import reseed
from vecenv._engine.worker.recovery.state import digests, version_2
from vecenv._engine.worker.recovery.state.box2d import has_solid_ground, worlds_of
from vecenv._engine.worker.recovery.state.contents import Contents
from vecenv._engine.worker.recovery.state.emulator import hold_each_action, is_emulator
from vecenv._engine.worker.recovery.state.flatten import (
    AsBuilt,
    Flat,
    Flattener,
    Unstorable,
    key_of,
    serialized,
)
from vecenv._engine.worker.recovery.state.foreign import (
    UNREADABLE,
    Watcher,
    holds_only_simulators,
    is_simulator,
    may_hold_an_episode,
)
from vecenv._engine.worker.recovery.state.layers import Layers, layer_of
from vecenv._engine.worker.recovery.state.plain import SCALARS
from vecenv._engine.worker.recovery.state.simulators import Simulator, simulators_of
from vecenv._engine.worker.recovery.state.unflatten import Unflattener

_DELETED = ["deleted"]
_PRESENTATION = ("spec", "metadata", "_metadata", "render_mode")
"""Gymnasium's attributes that describe an env. One that differs in them plays the same."""
_NO_FOREIGN_PARTS = 0


class Unfit(Exception):
    """Stored state cannot be given to this env."""


class Differences(NamedTuple):
    """The keys that one factory has set otherwise than another."""

    in_value: list[str]
    in_order: list[str]


@dataclass(slots=True)
class _Original:
    """An attribute as the factory left it."""

    value: Any
    flat: Flat
    serialized: bytes
    contents: Contents | None
    """None if it must be taken apart each time."""
    refers_to: set[str]
    """The keys in which objects of its own were met first."""


@dataclass
class _Look:
    values: dict[str, Any]
    flats: dict[str, Flat] = field(default_factory=dict)
    """Of those that may have changed."""
    unchanged: set[str] = field(default_factory=set)
    unstorable: dict[str, Any] = field(default_factory=dict)
    """With the object that is to blame."""


class StateTracker:
    """Only what has changed since the factory returned is taken, so settings stay the user's.

    What cannot be taken is compared with how the env's first reset left it, as a new env can be
    brought that far.
    """

    def __init__(self, env: Any) -> None:
        self.first_reset: FirstReset | None = None
        self._layers = Layers(env)
        self._built = built = AsBuilt(self._layers.by_name)
        self._originals: dict[str, _Original] = {}
        self._plain_labels = dict(built.layers)
        look = self._look(builds=True)
        for key, flat in look.flats.items():
            built.add(flat.objects | flat.foreign)
            value = look.values[key]
            self._plain_labels |= {id(part): label for label, part in flat.objects.items()}
            contents = None if flat.random else Contents(flat.objects.values())
            others = {key_of(label) for label in flat.refers_to} - {"", key}
            self._originals[key] = _Original(value, flat, serialized(flat.tree), contents, others)
        self._compound = {key: flat for key, flat in look.flats.items() if type(flat.tree) is list}
        self._never_stored = set(look.unstorable)
        self._watcher = Watcher(built.is_own)
        self._baseline = self._fingerprints(look, thorough=True)
        self._digests = self._digests_of_originals()
        self._addresses: dict[str, Any] = {}
        self._altered: set[str] = set()
        """The simulators whose settings a `put` has changed, which no replay would do again."""
        self._unwrapped, self._first_worlds = env.unwrapped, worlds_of(env.unwrapped)

    def note_first_reset(self, seed: int | None) -> None:
        look, as_built = self._look(), self._baseline
        self._baseline = self._fingerprints(look, thorough=True)
        changed = any(as_built.get(key) != seen for key, seen in self._baseline.items())
        self.first_reset = FirstReset(seed, matters=changed)
        # Numbers and names that come with a late resource may be its port, path or process id.
        late = look.unstorable.keys() - self._never_stored
        owners = {layer_of(key) for key in late if not is_simulator(look.unstorable[key])}
        for key, flat in look.flats.items():
            is_address = type(flat.tree) in (int, str) and not key.endswith("._np_random_seed")
            if is_address and layer_of(key) in owners and self._has_changed(key, flat):
                self._addresses[key] = flat.tree
                self._digests[key] = digests.digest(serialized(flat.tree), _NO_FOREIGN_PARTS)

    def take(self, thorough: bool = False) -> EnvState:
        """`thorough`: look into large attributes, even if that was done a moment ago."""
        altered = self._simulators_states(self._altered)
        return self._take(self._look(), thorough)._replace(simulators=altered)

    def take_whole(self) -> tuple[EnvState, bool]:
        """With its simulators, and whether that is all of the env."""
        taken = self._simulators_states(self._simulators)
        look = self._look()
        state = self._take(look, thorough=True)
        state = state._replace(simulators=taken, layers=tuple(self._layers.by_name))
        copied = {id(part) for simulator in self._simulators.values() for part in simulator.parts}
        only_copied = {
            key
            for key, flat in self._all_flats(look).items()
            if flat.foreign and copied.issuperset(map(id, flat.foreign.values()))
        }
        is_whole = state.unstored.keys() <= only_copied and self._shows_all(look, copied)
        return state, is_whole and not state.error

    def misfit(self, candidate: Candidate) -> str:
        """Why this env cannot be given a snapshot's state, or nothing."""
        if (theirs := candidate.layers) != (ours := tuple(self._layers.by_name)):
            return f"its layers are {', '.join(ours)}, and the snapshot's {', '.join(theirs)}"
        structures = {label: each.structure() for label, each in self._simulators.items()}
        return "" if structures == candidate.structures else "its simulator has another structure"

    def changed_unseen(self) -> list[str]:
        """The keys that no `put` brings back, and that have changed since the first reset."""
        watched = {key: [value] for key, value in self._layers.class_attributes().items()}
        watched |= self._watched_objects
        return [
            key
            for key, values in watched.items()
            if layer_of(key) not in self._layers.with_state_dict
            and self._baseline.get(key)
            != self._watcher.fingerprint(
                key, values, lambda v: self._plain_labels.get(id(v)), False
            )
        ]

    def stores(self, name: str) -> bool:
        """Whether `put` undoes a `set_attr` of this name."""
        return any(key.partition(".")[2] == name for key in self._layers.attributes())

    def reseed(self, seed: int) -> None:
        flats = [flat for flat in self._look().flats.values() if flat.random]
        objects = [value for flat in flats for value in flat.objects.values()]
        seeds = np.random.SeedSequence(seed).generate_state(len(objects) + 1, np.uint64).tolist()
        for simulator in self._simulators.values():
            simulator.reseed(seeds[-1])
        for value, own in zip(objects, seeds, strict=False):
            reseed(value, own)

    @functools.cached_property
    def _simulators(self) -> dict[str, Simulator]:
        return simulators_of(self._built.objects, self._unwrapped)

    @functools.cached_property
    def _watched_objects(self) -> dict[str, list[Any]]:
        """Those that the factory made, without what is large and stays, or is copied."""
        return {
            key: [*flat.foreign.values()]
            for key, flat in self._compound.items()
            if not all(type(v) is tuple or is_simulator(v) for v in flat.foreign.values())
        }

    def _simulators_states(self, labels: Iterable[str]) -> dict[str, list[Any]]:
        """Each begins with its structure."""
        chosen = {label: self._simulators[label] for label in labels}
        return {label: [each.structure(), *each.take()] for label, each in chosen.items()}

    def _take(self, look: _Look, thorough: bool) -> EnvState:
        changed, left = {}, list(look.unstorable)
        for key, flat in look.flats.items():
            if key in self._addresses and self._addresses[key] == flat.tree:
                left.append(key)
            elif flat.random or self._has_changed(key, flat):
                changed[key] = flat.tree
        gone = self._never_stored.union(self._originals) - look.values.keys()
        changed |= dict.fromkeys(sorted(gone), _DELETED)
        unstored = {
            key: seen
            for key, seen in self._fingerprints(look, thorough).items()
            if self.first_reset and (seen == UNREADABLE or seen != self._baseline.get(key))
        }
        first_reset = self.first_reset
        if first_reset and not self._never_stored.issuperset(left):
            first_reset = first_reset._replace(matters=True)
        state_dicts, error = self._state_dicts()
        return EnvState(
            changed,
            left,
            sorted(_sharing(look)),
            {key: digest for key, digest in self._digests.items() if key not in changed},
            unstored,
            self._set_orders(look),
            state_dicts,
            first_reset,
            complete=not unstored and self._shows_all(look),
            error=error,
        )

    def needs_a_reset_for(self, state: EnvState) -> bool:
        """Whether the state builds on what only a first reset would set up."""
        theirs = state.first_reset
        return bool(theirs and not self.first_reset and (theirs.matters or state.state_dicts))

    def put(self, state: EnvState) -> None:
        """Attributes that are right already stay the objects that they are."""
        for label, taken in state.simulators.items():  # First, as this disturbs an emulator.
            try:
                if self._simulators[label].put(taken[1:]):
                    self._altered.add(label)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise Unfit(f"its stored {label} does not fit it ({error!r:.200})") from error
        look = self._look()
        left = {*state.left, *self._never_stored}
        if state.digests:  # An older release may not have looked at some, as at Doom's rewards.
            left |= self._digests.keys() - state.digests.keys() - state.attributes.keys()
        of_originals = of_state = Unflattener(self._built, self._built.objects)
        if version_2.UNSEEN_BY_VERSION_2 in left:
            for name, layer in self._layers.by_name.items():
                left |= {f"{name}.{unseen}" for unseen in version_2.unseen_names(layer)}
            trees = {key: original.flat.tree for key, original in self._originals.items()}
            objects = version_2.objects_by_label(self._built, trees, left)
            of_state = Unflattener(self._built, objects, version_2.unseen_names)
        untouched = left - state.attributes.keys()
        wanted = {
            key: tree
            for key, tree in state.attributes.items()
            if tree != _DELETED and self._layers.has(key)
        } | {
            key: original.flat.tree
            for key, original in self._originals.items()
            if not (key in state.attributes or key in untouched or key in look.unchanged)
        }
        wanted |= {key: self._addresses[key] for key in self._addresses.keys() & state.left}
        stale = {
            key
            for key, tree in wanted.items()
            if key not in look.flats or not _is_as_wanted(look.flats[key].tree, tree)
        }
        if stale & (sharing := _sharing(look).union(state.sharing)):
            stale |= sharing
        surplus = look.values.keys() - look.unchanged.difference(state.attributes)
        key = ""
        try:
            for key in filter(stale.__contains__, wanted):
                unflattener = of_state if key in state.attributes else of_originals
                self._layers.set(key, unflattener.value(wanted[key]))
            for key in surplus - wanted.keys() - untouched:
                self._layers.delete(key)
        except Exception as error:
            reraise_interrupt(error)
            raise Unfit(f"its stored {key} does not fit it ({error!r:.200})") from error
        for name, pickled in state.state_dicts.items():
            if name not in self._layers.with_state_dict:
                raise Unfit(f"it has no {name} with a load_state_dict, as the saved env had")
            self._layers.load_state_dict(name, pickled)
        self.first_reset = self.first_reset or state.first_reset

    def made_differently(self, of_theirs: dict[str, int]) -> Differences:
        """By the digests of a state."""
        found = Differences([], [])
        if of_theirs.items() <= self._digests.items():
            return found
        for key, theirs in of_theirs.items():
            ours, original = self._digests.get(key), self._originals.get(key)
            is_scalar = original is not None and type(original.value) in SCALARS
            if ours and digests.differ(ours, theirs, is_scalar):
                if is_scalar or not digests.differ_only_in_order(ours, theirs):
                    found.in_value.append(key)
                elif not (original and original.flat.has_set):  # `set_orders` tells of those.
                    found.in_order.append(key)
        return found

    def keeps_its_world(self) -> bool:
        """Whether its episodes share a Box2D world, whose past can show long after a replay."""
        kept = [w for w in worlds_of(self._unwrapped) if any(w is f for f in self._first_worlds)]
        return any(map(has_solid_ground, kept))

    def try_held_actions(self, state: EnvState) -> Iterator[None]:
        for tree in state.attributes.values():
            match tree:
                case ["emulator", label, saved]:
                    yield from hold_each_action(self._built.objects[label], saved)

    def _look(self, builds: bool = False) -> _Look:
        look = _Look(self._layers.attributes())
        values, unchanged = look.values, look.unchanged
        for key, original in self._originals.items():
            if (
                values.get(key, _DELETED) is original.value
                and original.contents
                and original.refers_to <= unchanged
                and (not original.flat.objects or original.contents.are_the_same())
            ):
                unchanged.add(key)
        flattener = Flattener(self._built, look.unchanged, builds)
        self._flatten(look, flattener)
        if flattener.overlapping:
            flattener.start_over()
            self._flatten(look, flattener)
        return look

    def _flatten(self, look: _Look, flattener: Flattener) -> None:
        look.flats, look.unstorable = {}, {}
        for key, value in look.values.items():
            if key not in look.unchanged:
                try:
                    look.flats[key] = flattener.attribute(key, value)
                except Unstorable as error:
                    look.unstorable[key] = error.culprit

    def _has_changed(self, key: str, flat: Flat) -> bool:
        return (
            key not in self._originals or serialized(flat.tree) != self._originals[key].serialized
        )

    def _all_flats(self, look: _Look) -> dict[str, Flat]:
        """Without those of unchanged scalars, which are most."""
        return {k: flat for k, flat in self._compound.items() if k in look.unchanged} | look.flats

    def _fingerprints(self, look: _Look, thorough: bool) -> dict[str, int]:
        """Of what is not stored, in the layers that have no `state_dict` to answer for it."""
        watched = {key: [value] for key, value in self._layers.class_attributes().items()}
        for key, flat in self._all_flats(look).items():
            if flat.foreign:
                watched[key] = [*flat.foreign.values()]
        for key, culprit in look.unstorable.items():
            if not (is_simulator(culprit) and holds_only_simulators(look.values[key])):
                watched[key] = [look.values[key]]

        met = set(self._layers.by_name).union(*(flat.objects for flat in look.flats.values()))

        def stored(value: Any) -> str | None:
            label = self._plain_labels.get(id(value))
            return label if label and (label in met or key_of(label) in look.unchanged) else None

        return {
            key: self._watcher.fingerprint(key, values, stored, thorough)
            for key, values in sorted(watched.items())
            if layer_of(key) not in self._layers.with_state_dict
        }

    def _digests_of_originals(self) -> dict[str, int]:
        trees = dict.fromkeys(self._never_stored, b"")
        trees |= {key: original.serialized for key, original in self._originals.items()}
        return {
            key: digests.digest(tree, self._baseline.get(key, _NO_FOREIGN_PARTS))
            for key, tree in trees.items()
            if key.partition(".")[2] not in _PRESENTATION
        }

    def _set_orders(self, look: _Look) -> dict[str, int]:
        flats = self._all_flats(look).items()
        return {key: zlib.crc32(serialized(flat.tree)) for key, flat in flats if flat.has_set}

    def _shows_all(self, look: _Look, copied: Container[int] = ()) -> bool:
        """`copied` has the ids of the objects whose state is taken too."""
        holders = set(look.unstorable)
        for key, flat in self._all_flats(look).items():
            emulators = filter(is_emulator, flat.objects.values()) if flat.random else ()
            if any(id(emulator) not in copied for emulator in emulators):
                return False  # Its screen, and the action that may stick, are not in its state.
            if any(may_hold_an_episode(v) and id(v) not in copied for v in flat.foreign.values()):
                holders.add(key)
        covered = all(layer_of(key) in self._layers.with_state_dict for key in holders)
        return covered and not self._layers.hide_state

    def _state_dicts(self) -> tuple[dict[str, bytes], str | None]:
        pickles = {}
        for name in self._layers.with_state_dict:
            try:
                pickles[name] = self._layers.state_dict(name)
            except Exception as error:  # It must not end a run that never needs it.
                reraise_interrupt(error)
                if self.first_reset:
                    return {}, f"{name}.state_dict() failed ({error!r:.200})"
        return pickles, None


def _is_as_wanted(tree: Any, wanted: Any) -> bool:
    match tree, wanted:
        case ["generator", label, state, _], ["generator", _, _, None]:  # Any seeds will do.
            tree = ["generator", label, state, None]
    return serialized(tree) == serialized(wanted)


def _sharing(look: _Look) -> set[str]:
    """The keys that have a new object in common with another."""
    return {
        each
        for key, flat in look.flats.items()
        for label in flat.refers_to
        if label.startswith("+")
        for each in (key, key_of(label))
    }
