"""The policy in a worker. It is loaded on first use, where its errors harm no env."""

import contextlib
import mmap
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium import Space

from vecenv._data.columns import Region
from vecenv._engine.worker.generators import SecondGenerators
from vecenv._engine.worker.policy_generators import PolicyGenerators, unpack
from vecenv._engine.worker.policy_memory import attribute_checksums
from vecenv._rollouts.policy import Actor
from vecenv._rollouts.protocols import weight_setter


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
        """Of its attributes. Its generators are no memory, as every rollout seeds them."""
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
