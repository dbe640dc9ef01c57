"""Engines wait for ever for a dead peer, and ViZDoom waits for ever for them."""

import signal
import threading

from vecenv.doom._launch import EngineLauncher

_LIFE_CHECK_SECONDS = 0.1


class EngineWatchdog:
    """Kills all the engines of a match once one has died, so that every call to them fails."""

    def __init__(self, launchers: list[EngineLauncher]) -> None:
        self.first_dead: int | None = None
        """A position in `launchers`."""
        self._launchers = launchers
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
            dead = (seat for seat, each in enumerate(self._launchers) if each.process_has_ended())
            self.first_dead = next(dead, None)
        for launcher in self._launchers:
            launcher.signal_engine(signal.SIGKILL)
