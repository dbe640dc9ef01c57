"""The states of random generators, and the global ones, which envs and policies draw from."""

import _random
import contextlib
import ctypes
import functools
import importlib
import logging
import marshal
import random
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from vecenv._core.checks import whole_number
from vecenv._core.errors import name_envs

_Access = memoryview | tuple[Callable[[], Any], Callable[[Any], Any]]
"""A part of a generator's state: its very bytes, or how to get it and how to set it."""
_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_TWISTER = struct.Struct("624Ii")
_SPARE_NORMAL = struct.Struct("id")


def state_of(generator: Any) -> Any:
    """Plain data, for a `Generator`, a `RandomState` or Python's `Random`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def with_state(generator: Any, state: Any) -> Any:
    """`generator` itself, for envs that keep an alias of it, or a new one if its kind is wrong."""
    if isinstance(state, tuple):
        generator = generator if type(generator) is random.Random else random.Random()
        generator.setstate(state)
        return generator
    bits = checked_bit_generator(state)
    kind = np.random.RandomState if "has_gauss" in state else np.random.Generator
    if not isinstance(generator, kind) or state_of(generator)["bit_generator"] != bits.__name__:
        generator = kind(bits())
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
    return generator


def reseed(value: Any, seed: int) -> None:
    """Seed `value` in place, if it is a generator."""
    if type(value) is random.Random:
        value.seed(seed)
    elif type(value) is np.random.RandomState:
        value.seed(divmod(seed, 1 << 32))
    elif type(value) is np.random.Generator:
        bits = value.bit_generator
        bits.state = type(bits)(seed).state


def checked_bit_generator(state: Any) -> type[Any]:
    """The class of a NumPy state, which may come from a file."""
    name = state["bit_generator"]
    kind = next((k for k in _subclasses(np.random.BitGenerator) if k.__name__ == name), None)
    if kind is None:
        raise ValueError(f"{name!r} is no bit generator of NumPy or of an imported package")
    if hasattr(np.random, name):
        kind(0).state = state
        # NumPy would read memory at these two positions unchecked.
        for label, holder, most in (("pos", state["state"], 624), ("buffer_pos", state, 4)):
            if whole_number(f"the generator's {label}", holder.get(label, 0), 0) > most:
                raise ValueError(f"the generator's {label} must be at most {most}")
    return kind


def _subclasses(base: type[Any]) -> Iterator[type[Any]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


class GlobalGenerators:
    """NumPy's, Python's and torch's, as a worker's envs see them. Those of the caller's own process
    are the caller's, and are only watched.
    """

    def __init__(self, own_process: bool) -> None:
        self.in_use = False
        """Whether the envs of this worker have ever been seen to draw from them."""
        self.expects_a_policy = False
        """If so, it is not the envs that import torch from now on."""
        self._own_process, self._drawn_in_callers = own_process, False
        self._lock = threading.RLock()
        """Or one env's thread would take what another's sets for a draw."""
        self._as_set = _global_states()

    def seed(self, entropy: Sequence[int]) -> None:
        if self._own_process:
            seeds = np.random.SeedSequence(entropy).generate_state(3).tolist()
            with self._lock:
                self.look()
                np.random.seed(seeds[0])
                random.seed(seeds[1])
                if generator := _torch_generator():
                    generator.manual_seed(seeds[2])
                self._as_set = _global_states()

    def look(self) -> Any:
        """Their states, or None if they are the caller's."""
        if not self._own_process:
            return None
        return _global_states() if self.were_drawn_from() else self._as_set

    def were_drawn_from(self) -> bool:
        if self._own_process and not self.in_use and self.drew_since_set():
            self.in_use = True
        return self.in_use or self._drawn_in_callers

    def noticing_draws(self, work: Callable[[bytes], bytes], message: bytes) -> bytes:
        """Do `work`, and note whether it drew from a global generator.

        In the caller's process, only such draws are the envs'.
        """
        before = raw_global_states()
        result = work(message)
        after = raw_global_states()
        self._drawn_in_callers |= any(after[name] != state for name, state in before.items())
        return result

    def adopt(self, states: Any, in_use: bool) -> None:
        """Go on from what `look` gave."""
        with self._lock:
            if self._own_process and states:
                checked_bit_generator(states[0])
                _set_global_states(states, may_import=in_use)
                self.in_use = self.in_use or in_use
            self._as_set = _global_states()

    def drew_since_set(self) -> bool:
        with self._lock:
            states = _global_states()
            if states[2] and not self._as_set[2]:  # torch has been imported since.
                torch = sys.modules["torch"]
                new = _torch_state(torch.Generator().manual_seed(torch.initial_seed()))
                self._as_set = [*self._as_set[:2], states[2] if self.expects_a_policy else new]
            return marshal.dumps(states, 2) != marshal.dumps(self._as_set, 2)


def _torch_generator() -> Any:
    """None also while another thread is half way through importing torch."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _torch_state(generator: Any) -> bytes | None:
    return generator and generator.get_state().numpy().tobytes()


def _global_states() -> list[Any]:
    return [np.random.get_state(legacy=False), random.getstate(), _torch_state(_torch_generator())]


def _set_global_states(states: Sequence[Any], may_import: bool = False) -> None:
    np.random.set_state(states[0])
    random.setstate(states[1])
    if states[2] and (may_import or _torch_generator()):
        torch = importlib.import_module("torch")
        torch.set_rng_state(torch.frombuffer(bytearray(states[2]), dtype=torch.uint8))


def raw_global_states() -> dict[str, list[Any]]:
    """The global generators' states, by name.

    They are only for comparing, and many times as fast as `_global_states`.
    """
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    accesses = {"np.random": _numpy_accesses(bits), "random": _python_accesses()}
    states: dict[str, list[Any]] = {
        name: [bytes(a) if isinstance(a, memoryview) else marshal.dumps(a[0](), 2) for a in parts]
        for name, parts in accesses.items()
    }
    if generator := _torch_generator():
        states["torch"] = [_torch_state(generator)]
    return states


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """Whatever is drawn inside the block, later draws are the same."""
    states = _global_states()
    try:
        yield
    finally:
        _set_global_states(states)


class SecondGenerators:
    """A second state for Python's, NumPy's and torch's generators. `swap` exchanges the two."""

    def __init__(self, entropy: tuple[int, ...]) -> None:
        # Kept, since its memory must outlive this object.
        self._bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        torch = sys.modules.get("torch")
        accesses = [*_python_accesses(), *_numpy_accesses(self._bits)]
        if torch:
            accesses.append((torch.default_generator.get_state, torch.default_generator.set_state))
        self._memories: list[Any] = [
            [a, a.tobytes()] for a in accesses if isinstance(a, memoryview)
        ]
        self._calls: list[Any] = [[*a, a[0]()] for a in accesses if not isinstance(a, memoryview)]
        self._spare_normal = _PYTHON.gauss_next
        try:
            random.seed(repr(entropy))
            np.random.seed(random.getrandbits(32))
            if torch:
                torch.default_generator.manual_seed(random.getrandbits(63))
        finally:
            self.swap()

    def swap(self) -> None:
        spare_normal = _PYTHON.gauss_next
        for part in self._memories:
            memory, other = part
            part[1] = memory.tobytes()
            memory[:] = other
        for part in self._calls:
            get, set_to, other = part
            part[2] = get()
            set_to(other)
        _PYTHON.gauss_next, self._spare_normal = self._spare_normal, spare_normal


# With the public way to swap, a rollout takes from 1.2 (Hopper) to 4 (CartPole) times as long. So
# the same bytes are copied directly, wherever a look finds just what the public way reports.


@functools.cache
def _python_accesses() -> list[_Access]:
    size = _random.Random.__basicsize__ - object.__basicsize__
    body = _memory(id(_PYTHON) + object.__basicsize__, size)
    *words, position = random.getstate()[1]
    if size > _TWISTER.size + 4 or struct.pack("i624I", position, *words) not in bytes(body):
        return [(random.getstate, random.setstate)]
    return [body]


@functools.lru_cache(maxsize=1)
def _numpy_accesses(bits: Any) -> list[_Access]:
    shared = np.random.get_state.__self__  # type: ignore[attr-defined]
    probe = np.random.RandomState(0)
    probe.normal()  # It draws two, and keeps one.
    spare = _SPARE_NORMAL.pack(*probe.get_state()[3:])  # type: ignore[index]
    spare_at = bytes(_memory(id(probe), type(probe).__basicsize__)).find(spare)
    if type(bits) is np.random.MT19937 and spare_at > 0:
        twister, state = _memory(bits.ctypes.state_address, _TWISTER.size), bits.state["state"]
        if twister == _TWISTER.pack(*state["key"], state["pos"]):
            return [twister, _memory(id(shared) + spare_at, len(spare))]
    return [(functools.partial(np.random.get_state, legacy=False), np.random.set_state)]


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


# Noticing that envs on threads draw from the global generators, in whatever order they run.

logger = logging.getLogger("vecenv")


class GlobalDraws:
    """Warns once for each generator. It is no error, as a client may draw only to time a retry."""

    def __init__(self, env_ids: range) -> None:
        self._env_ids = env_ids
        self._named: set[str] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def noticed(self, env_ids: Sequence[int] = ()) -> Iterator[None]:
        """`env_ids` are the envs that run inside the block. By default any of them may."""
        before = raw_global_states()
        yield
        if (now := raw_global_states()) != before and len(self._env_ids) > 1:
            some = env_ids if 0 < len(env_ids) < len(self._env_ids) else self._env_ids
            self._warn([name for name in before if before[name] != now[name]], some)

    def _warn(self, names: list[str], env_ids: Sequence[int]) -> None:
        with self._lock:
            names = [name for name in names if name not in self._named]
            self._named.update(names)
        if names:
            logger.warning(
                "The global generator of %s was used by %s%s. Envs on threads take their draws "
                "in whatever order they happen to run, so a seed does not repeat the results "
                "that depend on them. Draw from self.np_random, or pass threads=1.",
                " and of ".join(names),
                "at least one of " if len(env_ids) > 1 else "",
                name_envs(env_ids),
            )
