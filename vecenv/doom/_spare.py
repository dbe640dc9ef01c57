"""Engines for the next episode, which a thread starts while this one is played."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from vecenv.doom._game import Game, Start
from vecenv.doom._lockstep import Lockstep

Engines = TypeVar("Engines", Game, Lockstep)


class Spare(Generic[Engines]):
    """It changes nothing but time: a wrong guess or a failed start is dropped without a word."""

    def __init__(
        self, launch: Callable[[Start], Engines], discard: Callable[[Engines], object]
    ) -> None:
        self._launch: Callable[[Start], Engines] = launch
        self._discard: Callable[[Engines], object] = discard
        self.expected: Start | None = None
        """Launched only by `start`, since a reset with a seed may follow an autoreset at once."""
        self._coming: tuple[Start, Future[Engines]] | None = None

    def start(self) -> None:
        start, self.expected = self.expected, None
        if start and not self._coming:
            thread = ThreadPoolExecutor(1, "vecenv-doom-spare")
            self._coming = start, thread.submit(self._launch, start)
            thread.shutdown(wait=False)

    def take(self, start: Start | None) -> Engines | None:
        """The engines, if they are those of `start`. Afterwards there are none."""
        self.expected = None
        if not self._coming:
            return None
        theirs, launch = self._coming
        launch.exception()  # An interrupt leaves it to the next call.
        self._coming = None
        with contextlib.suppress(Exception):  # A reset of its own will report the cause.
            if theirs == start and launch.result().is_alive():
                return launch.result()
            self._discard(launch.result())
        return None
