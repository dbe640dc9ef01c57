"""The policy in a worker: loading it, seeding its generators, and finding its state."""

import contextlib
import inspect
import mmap
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from vecenv._core.columns import Region
from vecenv._core.errors import ignoring
from vecenv._core.pickling import dumps_for_cpu, global_names
from vecenv._engine.worker.generators import SecondGenerators
from vecenv._engine.worker.module_sources import SCRIPT, is_users, own_file
from vecenv._rollouts.policy import Actor, weight_setter

# The policy in a worker. It is loaded on first use, where its errors harm no env.


class Regions:
    """The worker's maps of the shared file's regions."""

    def __init__(self, memory_fd: int | None) -> None:
        self._fd = memory_fd
        self._maps: dict[int, tuple[int, mmap.mmap]] = {}

    def view(self, region: Region) -> memoryview:
        offset, memory = self._maps.get(region.number, (None, b""))
        if offset != region.offset or len(memory) < region.size:
            assert self._fd is not None
            memory = mmap.mmap(self._fd, region.size, offset=region.offset)
            self._maps[region.number] = region.offset, memory
        return memoryview(memory)[: region.size]


class WorkerPolicy:
    def __init__(self) -> None:
        self.set_policy(b"")

    def set_policy(self, pickled: bytes) -> None:
        self._pickled, self._weights, self._loaded = pickled, b"", 0
        self._policy: Any = None
        self._actor: Actor | None = None
        self._generators = self._weights_generators = PolicyGenerators()

    def set_weights(self, pickled: bytes) -> None:
        self._weights = pickled

    def actor(
        self,
        action_space: Space[Any],
        env_ids: range,
        number: int,
        weights: memoryview | None,
        entropy: tuple[int, ...],
    ) -> Actor:
        """It has loaded the weights of this `number`: those given, or those of `set_weights`.

        `entropy` is for whatever the policy draws meanwhile.
        """
        if self._actor is None:
            with _swapped(self.seed(entropy)):
                self._policy, self._generators = unpack(self._pickled)
                self._actor = Actor(self._policy, action_space, env_ids)
        if number != self._loaded and (pickled := weights or self._weights):
            self._weights_generators = PolicyGenerators()
            with _swapped(self.seed(entropy)):
                values, self._weights_generators = unpack(pickled)
                weight_setter(self._policy)(values)
            self._loaded = number
        return self._actor

    @property
    def is_loaded(self) -> bool:
        return self._actor is not None

    def checksums(self) -> dict[str, int]:
        """The checksums of the policy's attributes.

        Its generators are left out, as every rollout seeds them.
        """
        own, shared = self._generators.joined(self._weights_generators)
        return attribute_checksums(self._policy, [*own, *shared])

    def seed(self, entropy: tuple[int, ...]) -> Callable[[], None]:
        """Seed all that the policy draws from. Call the result before and after each use of it."""
        generators = self._generators.joined(self._weights_generators)
        return generators.seed(entropy, SecondGenerators(entropy).swap)


@contextlib.contextmanager
def _swapped(swap: Callable[[], None]) -> Iterator[None]:
    swap()
    try:
        yield
    finally:
        swap()


# The generators that a policy holds. Unless they are seeded, all its copies explore alike.

_KINDS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random, Space)
_seeded = ContextVar[Sequence[Any]]("seeded", default=())
"""The sources of the policy that is playing."""


def pack(value: Any) -> bytes:
    """Pickle a policy or its weights, with what pickling comes across in it, however deep."""
    generators: dict[int, Any] = {}
    rebuilt: dict[int, Any] = {}  # Objects that may make new generators as they are unpickled.
    code: dict[int, Any] = {}  # Classes and functions, whose generators are not copied with it.

    def note(part: Any) -> None:
        if (kind := type(part)) is np.ndarray:
            return
        if _is_generator(part):
            generators[id(part)] = part
        elif issubclass(kind, type | FunctionType):
            # A function of the script is copied with its globals, each time anew.
            if is_users(part) and not (kind is FunctionType and part.__module__ in SCRIPT):
                code[id(part)] = part
        elif type(getattr(kind, "__setstate__", None)) is FunctionType and is_users(kind):
            rebuilt[id(part)] = part

    # These fill up while `value` is pickled, and so are complete when their turn comes.
    return dumps_for_cpu((value, generators, rebuilt, code), note)


def unpack(pickled: bytes | memoryview) -> tuple[Any, "PolicyGenerators"]:
    value, generators, rebuilt, code = pickle.loads(pickled)
    attributes = [
        part for each in rebuilt.values() for part in getattr(each, "__dict__", {}).values()
    ]
    own = [*generators.values(), *_generators_among(attributes)]
    return value, PolicyGenerators(own, [*_generators_among(_variables_of(code.values()))])


class PolicyGenerators(NamedTuple):
    own: Sequence[Any] = ()
    """Those of this copy alone."""
    shared: Sequence[Any] = ()
    """Those of its classes and modules, from which the envs or the caller may draw as well."""

    def joined(self, other: "PolicyGenerators") -> "PolicyGenerators":
        return PolicyGenerators([*self.own, *other.own], [*self.shared, *other.shared])

    def seed(self, entropy: tuple[int, ...], swap: Callable[[], None]) -> Callable[[], None]:
        """Seed them all. The shared ones get a second state, which the result adds to `swap`."""
        own, shared = _sources(self.own), _sources(self.shared)
        _seeded.set(own + shared)
        for number, source in enumerate(own):
            _seed(source, (*entropy, "own", number))
        if not shared:
            return swap
        others = [*map(_state_of, shared)]
        for number, source in enumerate(shared):
            _seed(source, (*entropy, "shared", number))

        def swap_shared() -> None:
            for number, source in enumerate(shared):
                state, others[number] = others[number], _state_of(source)
                _set_state(source, state)

        def swap_all() -> None:
            swap()
            swap_shared()

        swap_shared()
        return swap_all


@contextlib.contextmanager
def policy_generators_kept() -> Iterator[None]:
    """Whatever the policy draws from them inside the block, its later draws are the same."""
    states = [(source, _state_of(source)) for source in _seeded.get()]
    try:
        yield
    finally:
        for source, state in states:
            _set_state(source, state)


def _is_generator(value: Any) -> bool:
    kind = type(value)
    if kind.__module__ in ("torch", "torch._C"):
        return kind.__name__ == "Generator"
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def _variables_of(definitions: Iterable[Any]) -> Iterator[Any]:
    """What the user's classes and functions hold or refer to, and what that refers to in turn."""
    values, seen = list(definitions), set()
    for value in values:
        kind = type(value)
        if id(value) in seen:
            continue
        seen.add(id(value))
        if kind in (staticmethod, classmethod):
            values.append(value.__func__)
        elif issubclass(kind, type) and is_users(value):
            values += [*vars(value).values(), *value.__bases__]
        elif kind is FunctionType and is_users(value):
            used = [*map(value.__globals__.get, global_names(value.__code__))]
            modules = [vars(module) for module in used if own_file(module)]
            values += [*used, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            values += [module.get(name) for module in modules for name in value.__code__.co_names]
        else:
            yield value


def _generators_among(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if _is_generator(value):
            yield value
            if isinstance(value, spaces.Dict | spaces.Tuple | spaces.OneOf):
                parts = value.spaces
                yield from _generators_among(parts.values() if isinstance(parts, dict) else parts)
            elif isinstance(value, Space):
                yield from _generators_among(vars(value).values())


def _sources(generators: Iterable[Any]) -> list[Any]:
    """What holds the state of each, once, in the same order whether or not a space has drawn."""
    found = {}
    for generator in generators:
        if isinstance(generator, Space):
            if generator._np_random is None:
                Space.seed(generator)  # Its own `seed` would replace its parts' generators too.
            generator = generator.np_random
        if isinstance(generator, np.random.Generator):
            generator = generator.bit_generator
        found[id(generator)] = generator
    return list(found.values())


def _seed(source: Any, entropy: tuple[Any, ...]) -> None:
    seed = int.from_bytes(repr(entropy).encode())
    if isinstance(source, random.Random):
        source.seed(seed)
    elif isinstance(source, np.random.BitGenerator):
        source.state = type(source)(seed).state
    elif isinstance(source, np.random.RandomState):
        source.set_state({**type(source._bit_generator)(seed).state, "has_gauss": 0, "gauss": 0.0})
    else:
        source.manual_seed(random.Random(seed).getrandbits(63))


def _state_of(source: Any) -> Any:
    if isinstance(source, np.random.RandomState):
        return source.get_state(legacy=False)
    if isinstance(source, random.Random):
        return source.getstate()
    return source.state if isinstance(source, np.random.BitGenerator) else source.get_state()


def _set_state(source: Any, state: Any) -> None:
    if isinstance(source, np.random.BitGenerator):
        source.state = state
    elif isinstance(source, random.Random):
        source.setstate(state)
    else:
        source.set_state(state)


# Finding what a policy keeps in its attributes while it plays, which a new worker would lack.


def attribute_checksums(policy: Any, generators: Iterable[Any]) -> dict[str, int]:
    """A checksum of each attribute of the policy, and of the policies that it wraps, by name.

    `generators` are left out.
    """
    checksums: dict[str, int] = {}
    ignored, owners, seen = set(map(id, generators)), [policy], set()
    for owner in owners:
        if inspect.ismethod(owner):
            owner = owner.__self__
        if id(owner) in seen:
            continue
        seen.add(id(owner))
        for name, value in _attributes_of(owner).items():
            checksum = _Checksum(checksums.get(name, 0))
            with ignoring(Exception):  # What cannot be pickled counts as far as it got.
                _Reader(checksum, ignored, owners).dump(value)
            checksums[name] = checksum.value
    return checksums


def _attributes_of(owner: Any) -> dict[str, Any]:
    if not (isinstance(owner, FunctionType) or _is_wrapper(owner)):
        with ignoring(Exception):
            if state := owner.__getstate__():  # It leaves out what the policy can make anew.
                return {f"{type(owner).__name__}.{name}": value for name, value in state.items()}
    return {f"the variables of {getattr(owner, '__name__', type(owner).__name__)}": owner}


def _is_wrapper(value: Any) -> bool:
    """vecenv's own wrappers remember nothing that matters, unlike the policy within."""
    return type(value).__module__.startswith("vecenv.") and hasattr(type(value), "_inner_policy")


class _Checksum:
    def __init__(self, value: int) -> None:
        self.value = value

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class _Reader(pickle.Pickler):
    """Its pickles are never loaded, so a stand-in needs only the contents of what it replaces."""

    def __init__(self, checksum: _Checksum, ignored: set[int], inner_policies: list[Any]) -> None:
        super().__init__(checksum, pickle.HIGHEST_PROTOCOL)
        self._ignored, self._inner_policies = ignored, inner_policies

    def reducer_override(self, value: Any) -> Any:
        contents: Any = None
        torch: Any = sys.modules.get("torch")
        if _is_wrapper(value):
            self._inner_policies.append(value._inner_policy())
        elif isinstance(value, FunctionType):
            contents = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__
        elif torch and isinstance(value, torch.Tensor):
            contents = value.detach().cpu().flatten().view(torch.uint8).numpy()
        elif value is object or not (
            id(value) in self._ignored or isinstance(value, type | ModuleType)
        ):
            return NotImplemented
        return object, (), contents
