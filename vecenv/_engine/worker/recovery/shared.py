"""The state that all envs of a process have in common: global generators, and variables."""

import contextlib
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv._data.records import EnvState
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.generators import GlobalGenerators, globals_kept
from vecenv._engine.worker.recovery.state.attributes import Attributes, Unfit
from vecenv._engine.worker.recovery.state.flatten import serialized
from vecenv._engine.worker.recovery.state.foreign import UNREADABLE
from vecenv._engine.worker.recovery.state.layers import Layers
from vecenv._engine.worker.recovery.state.namespaces import Namespaces

AS_BUILT = EnvState({}, [], [], {}, {}, {}, {}, None, complete=True)


class SharedState:
    """The variables are those of the envs' own modules and classes. Their state is an `EnvState`,
    whose `digests` are of the keys that have changed, or None if all are as they were built.

    In the caller's own process all of this is the caller's, and is only watched.
    """

    def __init__(self, envs: list[ManagedEnv], own_process: bool, keeps_episodes: bool) -> None:
        self.generators = GlobalGenerators(own_process)
        self.own_process, self.env_count = own_process, len(envs)
        self.has_one_owner = own_process and len(envs) == 1
        self.drawn_variables: set[str] = set()
        """Those that hold a generator, from which the envs have been seen to draw."""
        self._namespaces = Namespaces([Layers(env.wrapped) for env in envs if keeps_episodes])
        self.variables = Attributes(self._namespaces)
        self._undrawn: dict[str, Any] = {}
        """The trees that `put_variables` has given to generators from which nobody had drawn."""
        self._addresses: dict[str, Any] | None = None
        """Scalars that came with a resource at the first reset, and may be its port or path."""
        self._lock = threading.RLock()

    def note_reset(self) -> None:
        with self._lock:
            if self._addresses is None:
                look = self.variables.look()
                has_resource = look.unstorable.keys() - self.variables.never_stored
                trees = self.variables.changed(look).items() if has_resource else ()
                self._addresses = {key: tree for key, tree in trees if type(tree) in (int, str)}

    def needs_a_reset_for(self, state: EnvState) -> bool:
        """A variable may say that something has been set up, which a new process must do itself."""
        return self._addresses is None and bool(differing(state.variables, None))

    def is_drawn_from(self) -> bool:
        """Whether the envs have been seen to draw from a generator that they share."""
        return self.generators.were_drawn_from() or bool(self.drawn_variables)

    def added_to(self, state: EnvState, variables: EnvState | None) -> EnvState:
        generators = self.generators.look()
        return state._replace(
            generators=generators, uses_globals=self.generators.in_use, variables=variables
        )

    def take_variables(self, thorough: bool = False) -> EnvState | None:
        if not self._namespaces.names:
            return None
        variables = self.variables
        with self._lock:
            look = variables.look()
            trees = variables.changed(look)
            fingerprints = variables.fingerprints(look, thorough)
        addresses = {k for k, value in (self._addresses or {}).items() if trees.get(k) == value}
        trees = {key: tree for key, tree in trees.items() if key not in addresses}
        random = {key for key, flat in look.flats.items() if flat.random}
        undrawn = {key for key in random if not variables.has_changed(key, look.flats[key])}
        undrawn |= {k for k in random if serialized(trees[k]) == serialized(self._undrawn.get(k))}
        self.drawn_variables |= random - undrawn
        self.generators.in_use |= self.own_process and bool(self.drawn_variables)
        unstored = {
            key: seen
            for key, seen in fingerprints.items()
            if seen not in (UNREADABLE, variables.baseline.get(key))
        }
        if not (trees or unstored or addresses):
            return None
        return AS_BUILT._replace(
            attributes=trees,
            left=sorted(addresses | (look.unstorable.keys() - variables.never_stored)),
            sharing=sorted(look.sharing()),
            digests={k: zlib.crc32(serialized(v)) for k, v in trees.items() if k not in undrawn},
            unstored=unstored,
            layers=self._namespaces.names,
        )

    def adopt(self, state: EnvState | None, with_variables: bool = True) -> None:
        if state and with_variables:
            self.put_variables(state.variables)
        self.generators.adopt(state and state.generators, bool(state and state.uses_globals))

    def put_variables(self, taken: EnvState | None) -> None:
        """Those that do not fit stay as they are, and `differing` then names them."""
        if self.own_process and self._namespaces.names and self.can_hold(taken):
            taken = taken or AS_BUILT
            self._undrawn = {
                k: tree for k, tree in taken.attributes.items() if k not in taken.digests
            }
            with self._lock, contextlib.suppress(Unfit):
                self.variables.put(taken)

    def can_hold(self, taken: EnvState | None) -> bool:
        """Not if each env has a class of its own, and the worker now has another number of them."""
        numbered = [name for name in self._namespaces.names if "#" in name]
        return not taken or numbered == [name for name in taken.layers if "#" in name]

    def reseed(self, seed: int) -> None:
        if self.generators.in_use:
            self.generators.seed([seed])
            self.variables.reseed(self.variables.look(), np.random.SeedSequence([seed, 1]))

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Whatever the envs do inside the block, all of it is as before afterwards."""
        variables = self.take_variables()
        with globals_kept():
            yield
        self.put_variables(variables)


def differing(
    ours: EnvState | None, theirs: EnvState | None, only_unstored: bool = False
) -> set[str]:
    """The keys in which two states of variables differ."""
    first, second = (
        (each.unstored.items() | ({} if only_unstored else each.digests).items()) if each else set()
        for each in (ours, theirs)
    )
    return {key for key, _ in first ^ second}
