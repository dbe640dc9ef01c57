"""The state of an env that is no attribute, as far as it can be copied."""

from collections.abc import Mapping
from typing import Any, Protocol

from vecenv._engine.worker.recovery.state.atari import atari_for
from vecenv._engine.worker.recovery.state.physics import physics_for

TALLIES = "tallies"


class Simulator(Protocol):
    parts: tuple[Any, ...]
    """The objects that it answers for."""

    def can_copy(self) -> bool:
        """Whether `take` would hold all of its state at this moment."""
        return True

    def take(self) -> list[Any]: ...

    def structure(self) -> int:
        """Equal for those that can take each other's state."""
        return 0

    def assets(self) -> int:
        """As `structure`, for the parts that are slow to read."""
        return 0

    def put(self, taken: list[Any]) -> bool | None:
        """True if that has changed something that outlasts a reset."""

    def reseed(self, seed: int) -> None:
        """Seed its generator, if it has one."""
        return None


def simulators_of(objects: Mapping[str, Any], env: Any) -> dict[str, Simulator]:
    """By the label of the object, among those that the factory made."""
    found: dict[str, Simulator] = {}
    for label, value in objects.items():
        # How hard a paddle is turned sticks too, and cannot be found by trying.
        atari = None if getattr(env, "continuous", False) else atari_for(value)
        if simulator := atari or physics_for(value):
            found[label] = simulator
    if hasattr(type(env), "_tallies"):
        found[TALLIES] = _Tallies(env)
    return found


class _Tallies(Simulator):
    """What an env counts for its logs, and misses in a replay that draws nothing."""

    parts = ()

    def __init__(self, env: Any) -> None:
        self._env = env

    def take(self) -> list[Any]:
        return list(self._env._tallies)

    def put(self, taken: list[Any]) -> None:
        self._env._tallies = taken
