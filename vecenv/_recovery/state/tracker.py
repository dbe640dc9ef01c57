"""Taking one env's state, and giving it back."""

import functools
import sys
import zlib
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vecenv._core.errors import reraise_interrupt
from vecenv._core.records import EnvState, FirstReset
from vecenv._recovery.state.atari import finish_frame, hold_each_action, is_emulator
from vecenv._recovery.state.attributes import Attributes, Layers, Look, Unfit, layer_of
from vecenv._recovery.state.flatten import Flat, key_of, serialized
from vecenv._recovery.state.foreign import UNREADABLE, is_inert, is_simulator, may_hold_an_episode
from vecenv._recovery.state.plain import SCALARS
from vecenv._recovery.state.simulators import Simulator, has_solid_ground, simulators_of, worlds_of

_PRESENTATION = ("spec", "metadata", "_metadata", "render_mode")
"""Gymnasium's attributes that describe an env. One that differs in them plays the same."""
_NO_FOREIGN_PARTS = 0


class Differences(NamedTuple):
    """The keys that one factory has set otherwise than another."""

    in_value: list[str]
    in_order: list[str]


class Copy(NamedTuple):
    """An env's state with that of its simulators, and what a look says of it."""

    state: EnvState
    is_possible: bool
    """False if the env says itself that it has other state, or a simulator cannot be copied now."""
    is_whole: bool
    """Whether it is all of the env, for all that shows."""
    lacks: frozenset[str]
    """The keys that are seen to hold something more. What cannot be looked into is not here."""
    hashes_text: bool
    """Whether the order of one of its sets depends on the process's hash seed."""


class StateTracker:
    """What cannot be taken is compared with how the env's first reset left it, as a new env can be
    brought that far.
    """

    def __init__(self, env: Any) -> None:
        self.first_reset: FirstReset | None = None
        self.layers = Layers(env)
        self.attributes = Attributes(self.layers)
        self._digests = self._digests_of_originals()
        self._digests_as_built = dict(self._digests)
        self._addresses: dict[str, Any] = {}
        self._late: set[str] = set()
        """The keys for which the first reset has made a simulator that can be copied."""
        self._altered: set[str] = set()
        """The simulators whose settings a `put` has changed, which no replay would do again."""
        self._assets: dict[str, int] | None = None
        self._unwrapped, self._first_worlds = env.unwrapped, worlds_of(env.unwrapped)

    @functools.cached_property
    def kind(self) -> int:
        """Equal for envs that were built alike, whatever their generators' seeds."""
        own = [each for each in self._digests_as_built.items() if "seed" not in each[0]]
        return zlib.crc32(serialized(own))

    def note_first_reset(self, seed: int | None) -> None:
        attributes = self.attributes
        look, as_built = attributes.look(), attributes.baseline
        for key in sorted(look.unstorable.keys() - attributes.never_stored):
            was_empty = key not in attributes.originals or attributes.originals[key].value is None
            if was_empty and attributes.count_as_built(key, look.values[key], _is_of_a_simulator):
                self._late.add(key)
        if self._late:
            vars(self).pop("_simulators", None)
            self.forget_assets()
            look = attributes.look()
        attributes.baseline = attributes.fingerprints(look, thorough=True)
        changed = any(as_built.get(key) != seen for key, seen in attributes.baseline.items())
        self.first_reset = FirstReset(seed, matters=changed or bool(self._late))
        # Numbers and names that come with a late resource may be its port, path or process id.
        late = look.unstorable.keys() - attributes.never_stored
        owners = {layer_of(key) for key in late if not is_simulator(look.unstorable[key])}
        for key, flat in look.flats.items():
            is_address = type(flat.tree) in (int, str) and not key.endswith("._np_random_seed")
            if is_address and layer_of(key) in owners and attributes.has_changed(key, flat):
                self._addresses[key], self._digests[key] = flat.tree, _digest_of(flat.tree)

    def take(self, thorough: bool = False) -> EnvState:
        """`thorough`: look into large attributes, even if that was done a moment ago."""
        altered = self._simulators_states(self._altered)
        return self._take(self.attributes.look(), thorough)._replace(simulators=altered)

    def take_copy(self) -> Copy:
        """Take the state for a snapshot, with that of the simulators that can be copied."""
        self.forget_assets()
        simulators = {label: each for label, each in self._simulators.items() if each.can_copy()}
        taken = self._simulators_states(simulators)
        look = self.attributes.look()
        state = self._take(look, thorough=True)
        state = state._replace(simulators=taken, layers=tuple(self.layers.by_name))
        flats = self.attributes.all_flats(look)
        copied = {id(part) for simulator in simulators.values() for part in simulator.parts}
        uncopied = {
            key: [value for value in flat.foreign.values() if id(value) not in copied]
            for key, flat in flats.items()
            if flat.foreign
        }
        unstored = {k: seen for k, seen in state.unstored.items() if uncopied.get(k, True)}
        lacks = {
            *unstored,
            *(key for key, culprit in look.unstorable.items() if not is_inert(culprit)),
            *(key for key, values in uncopied.items() if any(map(_is_a_live_simulator, values))),
        } - {key for key, seen in unstored.items() if seen == UNREADABLE}
        lacks = {key for key in lacks if not self.attributes.is_answered_for(key)}
        lacks |= {key for key, flat in flats.items() if flat.set_order_needs - {"text"}}
        needs = {need for flat in flats.values() for need in flat.set_order_needs}
        is_possible = not (
            self.layers.hide_state or state.error or self._has_emulator(look, copied)
        )
        return Copy(
            state,
            is_possible,
            is_possible and not (unstored or "past" in needs) and self._shows_all(look, copied),
            frozenset(lacks),
            "text" in needs,
        )

    def can_copy_simulators(self) -> bool:
        return all(simulator.can_copy() for simulator in self._simulators.values())

    def keys_of_simulators(self, look: Look) -> set[str]:
        """The attributes that hold a simulator, and otherwise only plain data."""
        parts = {id(part) for simulator in self._simulators.values() for part in simulator.parts}
        flats = self.attributes.all_flats(look).items()
        held = {key: {*map(id, flat.foreign.values())} for key, flat in flats}
        return {key for key, ids in held.items() if ids and ids <= parts}

    def structures(self) -> dict[str, int]:
        """By label, a checksum of what no copy changes in a simulator."""
        simulators = self._simulators.items()
        if self._assets is None:
            self._assets = {label: each.assets() for label, each in simulators}
        return {label: each.structure() ^ self._assets[label] for label, each in simulators}

    def has_structures_of(self, state: EnvState) -> bool:
        self.forget_assets()
        return self.structures() == {label: taken[0] for label, taken in state.simulators.items()}

    def forget_assets(self) -> None:
        """They are large, and so are read again only when something may have changed them."""
        self._assets = None

    def stores(self, name: str) -> bool:
        """Whether `put` undoes a `set_attr` of this name."""
        return any(key.partition(".")[2] == name for key in self.layers.attributes())

    def reseed(self, seed: int) -> None:
        look, seeds = self.attributes.look(), np.random.SeedSequence(seed)
        count = sum(len(flat.objects) for flat in look.flats.values() if flat.random)
        for simulator in self._simulators.values():
            simulator.reseed(int(seeds.generate_state(count + 1, np.uint64)[-1]))
        self.attributes.reseed(look, seeds)

    def needs_a_reset_for(self, state: EnvState) -> bool:
        """Whether the state builds on what only a first reset would set up."""
        theirs = state.first_reset
        return bool(theirs and not self.first_reset and (theirs.matters or state.state_dicts))

    def put(self, state: EnvState, after_a_replay: bool = False) -> None:
        """Attributes that are right already stay the objects that they are."""
        if after_a_replay:
            state = self._without_what_has_arrived(state)
        emulators = [] if after_a_replay else [*self._emulators_in(state)]
        for _, label, _ in emulators:
            if label not in state.simulators:
                finish_frame(self.attributes.built.objects[label])
        for label, taken in state.simulators.items():  # First, as this disturbs an emulator.
            try:
                if self._simulators[label].put(taken[1:]):
                    self._altered.add(label)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise Unfit(f"its stored {label} does not fit it ({error!r:.200})") from error
        addresses = {
            key: self._addresses[key]
            for key in self._addresses.keys() & state.left
            if self._present_digest(key) != state.digests.get(key)
        }
        self.attributes.put(state, addresses, without=[key for key, *_ in emulators])
        for name, pickled in state.state_dicts.items():
            if name not in self.layers.with_state_dict:
                raise Unfit(f"it has no {name} with a load_state_dict, as the saved env had")
            self.layers.load_state_dict(name, pickled)
        self.first_reset = self.first_reset or state.first_reset

    def made_differently(self, of_theirs: dict[str, int], before_a_replay: bool) -> Differences:
        """The attributes that another env's factory made differently, going by their digests.

        One that a first reset has set may yet be set alike by a replay.
        """
        found = Differences([], [])
        if of_theirs.items() <= self._digests.items():
            return found
        for key, theirs in of_theirs.items():
            ours, original = self._digests.get(key), self.attributes.originals.get(key)
            if key in self._addresses and (before_a_replay or self._present_digest(key) == theirs):
                continue
            is_scalar = original is not None and type(original.value) in SCALARS
            if ours and ours != theirs:
                if is_scalar or not differ_only_in_order(ours, theirs):
                    found.in_value.append(key)
                elif not (original and original.flat.has_set):  # `set_orders` tells of those.
                    found.in_order.append(key)
        return found

    def keeps_its_world(self) -> bool:
        """Whether its episodes share a Box2D world, whose past can show long after a replay."""
        worlds = worlds_of(self._unwrapped) if self._first_worlds else ()
        kept = [world for world in worlds if any(world is first for first in self._first_worlds)]
        return any(map(has_solid_ground, kept))

    def try_held_actions(self, state: EnvState) -> Iterator[None]:
        for _, label, saved in self._emulators_in(state):
            yield from hold_each_action(self.attributes.built.objects[label], saved)

    def _emulators_in(self, state: EnvState) -> Iterator[tuple[str, str, bytes]]:
        """The key, label and state of each attribute that is one."""
        for key, tree in state.attributes.items() if "ale_py" in sys.modules else ():
            match tree:
                case ["emulator", str(label), saved] if is_emulator(
                    self.attributes.built.objects.get(label)
                ):
                    yield key, label, saved

    @functools.cached_property
    def _simulators(self) -> dict[str, Simulator]:
        return simulators_of(self.attributes.built.objects, self._unwrapped)

    def _without_what_has_arrived(self, state: EnvState) -> EnvState:
        """An emulator holds more than a copy could give it, and a late simulator may be new."""
        built = self.attributes.built.objects
        return state._replace(
            attributes={k: tree for k, tree in state.attributes.items() if k not in self._late},
            left=[*state.left, *self._late],
            simulators={
                label: taken
                for label, taken in state.simulators.items()
                if not (key_of(label) in self._late or is_emulator(built.get(label)))
            },
        )

    def _simulators_states(self, labels: Iterable[str]) -> dict[str, list[Any]]:
        """Each begins with its structure."""
        return {x: [self.structures()[x], *self._simulators[x].take()] for x in labels}

    def _take(self, look: Look, thorough: bool) -> EnvState:
        attributes = self.attributes
        changed, left = attributes.changed(look), list(look.unstorable)
        for key, address in self._addresses.items():
            if key in look.flats and look.flats[key].tree == address:
                left.append(key)
                del changed[key]
        unstored = {
            key: seen
            for key, seen in attributes.fingerprints(look, thorough).items()
            if self.first_reset and (seen == UNREADABLE or seen != attributes.baseline.get(key))
        }
        first_reset = self.first_reset
        if first_reset and not attributes.never_stored.issuperset(left):
            first_reset = first_reset._replace(matters=True)
        state_dicts, error = self._state_dicts()
        return EnvState(
            changed,
            left,
            sorted(look.sharing()),
            {key: digest for key, digest in self._digests.items() if key not in changed},
            unstored,
            attributes.set_orders(look),
            state_dicts,
            first_reset,
            complete=not unstored and self._shows_all(look),
            error=error,
        )

    def _digests_of_originals(self) -> dict[str, int]:
        attributes = self.attributes
        trees = dict.fromkeys(sorted(attributes.never_stored), b"")
        # A generator may be unseeded.
        trees |= {k: x.serialized for k, x in attributes.originals.items() if not x.flat.random}
        return {
            key: digest(tree, attributes.baseline.get(key, _NO_FOREIGN_PARTS))
            for key, tree in trees.items()
            if key.partition(".")[2] not in _PRESENTATION
        }

    def _present_digest(self, key: str) -> int | None:
        value = self.layers.attributes().get(key)
        return _digest_of(value) if type(value) in SCALARS else None

    def _has_emulator(self, look: Look, copied: Container[int]) -> bool:
        """One that is not `copied`. Its screen, and the action that may stick, are in no tree."""
        objects = (v for flat in look.flats.values() if flat.random for v in flat.objects.values())
        return any(is_emulator(value) and id(value) not in copied for value in objects)

    def _shows_all(self, look: Look, copied: Container[int] = ()) -> bool:
        """`copied` has the ids of the objects whose state is taken too."""
        holders = set(look.unstorable)
        for key, flat in self.attributes.all_flats(look).items():
            if any(may_hold_an_episode(v) and id(v) not in copied for v in flat.foreign.values()):
                holders.add(key)
        covered = all(map(self.attributes.is_answered_for, holders))
        return covered and not (self.layers.hide_state or self._has_emulator(look, copied))

    def _state_dicts(self) -> tuple[dict[str, bytes], str | None]:
        pickles = {}
        for name in self.layers.with_state_dict:
            try:
                pickles[name] = self.layers.state_dict(name)
            except Exception as error:  # It must not end a run that never needs it.
                reraise_interrupt(error)
                if self.first_reset:
                    return {}, f"{name}.state_dict() failed ({error!r:.200})"
        return pickles, None


def _is_of_a_simulator(flat: Flat) -> bool:
    """Whether it holds MuJoCo's model or data or an emulator, and nothing else that plays."""
    others = {type(value).__name__ for value in flat.foreign.values() if may_hold_an_episode(value)}
    has_one = others or any(map(is_emulator, flat.objects.values()))
    return bool(has_one) and others <= {"MjModel", "MjData"}


def _is_a_live_simulator(value: Any) -> bool:
    return is_simulator(value) and not is_inert(value)


def _digest_of(scalar: Any) -> int:
    return digest(serialized(scalar), _NO_FOREIGN_PARTS)


# Checksums of what a factory made, to tell later whether another one made the same.

_CONTENT_AT = 32
_ORDERED = (1 << _CONTENT_AT) - 1
_HAS_CONTENT = 1 << 64


def digest(data: bytes, foreign: int) -> int:
    """The upper half ignores order. `foreign` is the fingerprint of what `data` leaves out."""
    counts = np.bincount(np.frombuffer(data, np.uint8), minlength=256).astype("<u4")
    content = zlib.crc32(counts.tobytes(), foreign & _ORDERED)
    return _HAS_CONTENT | content << _CONTENT_AT | zlib.crc32(data)


def differ_only_in_order(ours: int, theirs: int) -> bool:
    return ours != theirs and ours >> _CONTENT_AT == theirs >> _CONTENT_AT
