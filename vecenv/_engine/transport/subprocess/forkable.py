"""Whether a fork of this worker would be the whole of it."""

import fcntl
import os
import stat
import threading
import time

from vecenv._base import processes
from vecenv._base.errors import ignoring

THREADS = "it runs threads"
_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


class Forkable:
    """Make it before the envs: what is open by then is not theirs."""

    def __init__(self) -> None:
        self._harmless: set[tuple[int, int]] = set()
        self._lasting_threads: set[int] = set()
        with ignoring(OSError):
            files = [*processes.own_descriptors().values(), *map(os.stat, _STATELESS_DEVICES)]
            self._harmless = {(file.st_dev, file.st_ino) for file in files}

    def obstacle(self, copy: int | None) -> str:
        """Empty if there is none so far. `threads_remain` has the last word."""
        if threading.active_count() > 1 or self._lasting_threads & processes.own_threads():
            return THREADS
        if processes.own_children() - {copy}:
            return "it has child processes"
        for descriptor, file in self._envs_files().items():
            if not (stat.S_ISREG(file.st_mode) or stat.S_ISDIR(file.st_mode)):
                return f"it has {os.readlink(f'/proc/self/fd/{descriptor}')} open"
        return ""

    def threads_remain(self) -> bool:
        """Ask just after a fork, for which OpenBLAS ends its threads, to start them again later."""
        if processes.own_threads():
            time.sleep(0.005)  # One that has been joined can be listed for a moment longer.
        self._lasting_threads = processes.own_threads()
        return bool(self._lasting_threads)

    def read_positions(self) -> dict[int, int]:
        """Where the envs are in the files that they read. A fork shares these, and moves along."""
        return {
            descriptor: os.lseek(descriptor, 0, os.SEEK_CUR)
            for descriptor, file in self._envs_files().items()
            if stat.S_ISREG(file.st_mode)
            and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        }

    def _envs_files(self) -> dict[int, os.stat_result]:
        files = processes.own_descriptors().items()
        return {fd: file for fd, file in files if (file.st_dev, file.st_ino) not in self._harmless}
