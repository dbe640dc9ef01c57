"""Engines wait for ever for a dead peer, and ViZDoom waits for ever for them."""

import signal
import threading

from vecenv.doom._launch import is_running_child, signal_engine

_LIFE_CHECK_SECONDS = 0.1


class EngineWatchdog:
    """Kills all the engines of a match once one has died, so that every call to them fails."""

    def __init__(self, pids: list[int]) -> None:
        self.first_dead: int | None = None
        """A position in `pids`."""
        self._pids = pids
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="vecenv-doom-match", daemon=True)
        self._thread.start()

    def dismiss(self) -> None:
        self._dismissed.set()
        self._thread.join()

    def _watch(self) -> None:
        while self.first_dead is None:
            if self._dismissed.wait(_LIFE_CHECK_SECONDS):
                return
            dead = (seat for seat, pid in enumerate(self._pids) if not is_running_child(pid))
            self.first_dead = next(dead, None)
        for pid in self._pids:
            signal_engine(pid, signal.SIGKILL)
