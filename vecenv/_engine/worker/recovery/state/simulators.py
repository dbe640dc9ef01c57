"""The state of an env that is no attribute, as far as it can be copied."""

from collections.abc import Mapping
from typing import Any, Protocol

from vecenv._engine.worker.recovery.state.physics import physics_for
from vecenv._engine.worker.recovery.state.sticky import sticky_actions_for

TALLIES = "tallies"


class Simulator(Protocol):
    parts: tuple[Any, ...]
    """The objects that it answers for."""

    def take(self) -> list[Any]: ...

    def structure(self) -> int:
        """Equal for those that can take each other's state."""

    def put(self, taken: list[Any]) -> bool | None:
        """True if that has changed something that outlasts a reset."""

    def reseed(self, seed: int) -> None: ...


def simulators_of(objects: Mapping[str, Any], env: Any) -> dict[str, Simulator]:
    """By the label of the object, among those that the factory made."""
    found: dict[str, Simulator] = {}
    for label, value in objects.items():
        # How hard a paddle is turned sticks too, and cannot be found by trying.
        sticky = None if getattr(env, "continuous", False) else sticky_actions_for(value)
        if simulator := sticky or physics_for(value):
            found[label] = simulator
    if hasattr(type(env), "_tallies"):
        found[TALLIES] = _Tallies(env)
    return found


class _Tallies:
    """What an env counts for its logs, and misses in a replay that draws nothing."""

    parts = ()

    def __init__(self, env: Any) -> None:
        self._env = env

    def take(self) -> list[Any]:
        return list(self._env._tallies)

    def structure(self) -> int:
        return 0

    def put(self, taken: list[Any]) -> None:
        self._env._tallies = taken

    def reseed(self, seed: int) -> None:
        """They have no luck."""
