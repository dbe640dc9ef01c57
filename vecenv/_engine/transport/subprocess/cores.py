"""How workers share the cores, with each other and with the caller."""

from collections.abc import Sequence
from typing import NamedTuple

from vecenv._base import system


class _Move(NamedTuple):
    pid: int
    home: set[int]
    away: set[int]


class Cores:
    def __init__(self, workers: int, pin: bool | None) -> None:
        self._allowed = allowed = system.allowed_cores()
        usable = system.usable_cores()
        # Under a quota below the mask, every container on the host would pick the same cores.
        self.pins = workers == len(allowed) == usable if pin is None else pin
        self.threads = 1 if self.pins else max(usable // workers, 1)
        # Under a quota the parent polls on a core of its own, and that is charged too.
        self.spins = workers <= len(allowed) and system.cpu_quota() >= min(
            workers + 1, len(allowed)
        )
        self._moves: list[_Move] = []

    def core_of(self, worker: int) -> int | None:
        return self._allowed[worker % len(self._allowed)] if self.pins else None

    def give_way(self, pids: Sequence[int]) -> None:
        """If the workers fill the cores, keep them off the caller's until `take_back`.

        A lower priority would not do. A worker would starve behind the caller while others finish,
        it would starve behind strangers too, and only root could raise it again.
        """
        allowed, ours = set(self._allowed), system.current_core()
        if ours is None or not len(pids) >= len(allowed) > 1:
            return
        for worker, pid in enumerate(pids):
            home = {core} if (core := self.core_of(worker)) is not None else allowed
            if ours in home:
                self._moves.append(move := _Move(pid, home, allowed - {ours}))
                system.move_family(pid, move.home, move.away)

    def take_back(self) -> None:
        while self._moves:
            pid, home, away = self._moves[-1]
            system.move_family(pid, away, home)
            self._moves.pop()
