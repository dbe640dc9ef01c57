"""An engine's process. ViZDoom reaps it unseen, and its id may then go to a stranger."""

import contextlib
import os
import signal
import weakref
from pathlib import Path
from typing import NamedTuple

from vecenv._base.processes import group_of, send_signal

INSTANCE_FILE, LIFE_PIPE = "instance", "alive"


class Instance(NamedTuple):
    instance_id: str
    pid: int


class EngineProcess:
    """The engine that is about to start in `folder`. Any thread may ask about it.

    Its launcher script opens the named pipe `LIFE_PIPE`, and then writes its ids to
    `INSTANCE_FILE`. The pipe stays open for as long as the engine runs, on any POSIX system.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._group = folder, os.getpgrp()
        self._instance: Instance | None = None
        self._pipe: int | None = None
        with contextlib.suppress(OSError):  # Some file systems have no pipes.
            os.mkfifo(folder / LIFE_PIPE)
            self._pipe = os.open(folder / LIFE_PIPE, os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, self._pipe).atexit = False  # Envs close at exit too.

    def instance(self) -> Instance | None:
        """None until the script has run. Ask once before the folder is removed."""
        if self._instance is None:
            with contextlib.suppress(FileNotFoundError, ValueError):
                instance_id, pid = (self._folder / INSTANCE_FILE).read_text().split()
                self._instance = Instance(instance_id, int(pid))
        return self._instance

    def has_ended(self) -> bool:
        if not (instance := self.instance()):
            return False
        if self._pipe is None:
            return group_of(instance.pid) != self._group
        with contextlib.suppress(BlockingIOError):
            if not os.read(self._pipe, 1):
                return True
        # A script at vizdoom_path may lead a group, and may leave a child that holds the pipe.
        return group_of(instance.pid) not in (self._group, instance.pid)

    def send_signal(self, number: signal.Signals) -> None:
        if (instance := self.instance()) and not self.has_ended():
            send_signal(instance.pid, number)
