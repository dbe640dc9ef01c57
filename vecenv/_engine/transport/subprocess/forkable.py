"""Whether a fork of this worker would be the whole of it. What is not known to be, is not."""

import multiprocessing
import os
import signal
import stat
import threading
import time

from vecenv._base import processes
from vecenv._base.errors import ignoring
from vecenv._base.sandbox import STATELESS_DEVICES
from vecenv._engine.transport.subprocess.files import (
    OpenFile,
    flags_of,
    is_write_only,
    open_files,
    path_of,
)

_THREADS = "it runs threads"
_VECENVS_MEMORY = "/memfd:vecenv (deleted)"
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class NotForkable(Exception):
    """Its text follows "was rebuilt, as" in a warning."""


class Forkable:
    """Make it first of all: what is open by then may be shared with another process."""

    def __init__(self) -> None:
        self._vecenvs: set[int] = set()
        """By number, since all eventfds and epolls have one inode."""
        self._inherited: dict[int, os.stat_result] = {}
        self._streams: list[os.stat_result] = []
        """Those that have no state to bring back, under whichever descriptor."""
        self._lasting_threads: set[int] = set()
        with ignoring(OSError):
            self._inherited = processes.own_descriptors()
            self._streams = list(map(os.stat, STATELESS_DEVICES))
        for descriptor, file in self._inherited.items():
            is_output = stat.S_ISFIFO(file.st_mode) and is_write_only(flags_of(descriptor))
            if descriptor <= 2 or is_output:
                self._streams.append(file)

    def note_vecenvs(self, descriptors: list[int]) -> None:
        """These are vecenv's own, and so is whatever has been opened by now."""
        self._vecenvs = set(descriptors)
        with ignoring(OSError):
            self._vecenvs |= processes.own_descriptors().keys() - self._inherited.keys()
        if parent := multiprocessing.parent_process():
            self._vecenvs.add(parent.sentinel)

    def prepare(self, copy: int | None) -> list[OpenFile]:
        """The files that a fork must let go of. `check_threads` has the last word."""
        if threading.active_count() > 1 or self._lasting_threads & processes.own_threads():
            raise NotForkable(_THREADS)
        if processes.own_children() - {copy}:
            raise NotForkable("it has child processes")
        if callable(signal.getsignal(signal.SIGCHLD)):
            raise NotForkable("it has a handler for SIGCHLD")
        if any(signal.getitimer(timer)[0] for timer in _TIMERS):
            raise NotForkable("it has a timer running")
        files, mappings = open_files(self._envs_files()), processes.own_mappings()
        for name, writable in mappings.shared():
            if name != _VECENVS_MEMORY and (writable or not os.path.isfile(name)):
                what = "anonymous memory" if name == "/dev/zero (deleted)" else name
                raise NotForkable(f"it has a shared mapping of {what}")
        for file in files:
            # A fork's mapping would hold the open file, and so any lock that is taken on it.
            if mappings.include(file.path):
                file.reopen()
        return files

    def way_out(self, copy: int | None, allows_engines: bool) -> str:
        """Something that the envs hold and that leads out of this process, or nothing.

        Doom's engines are child processes with pipes, and do nothing outside.
        """
        try:
            if not allows_engines and processes.own_children() - {copy}:
                return "it has a child process"
            for descriptor, file in processes.own_descriptors().items():
                if descriptor in self._vecenvs or self._is_stream(descriptor, file):
                    continue
                if stat.S_ISSOCK(file.st_mode):
                    return "it holds a socket"
                if stat.S_ISFIFO(file.st_mode) and not allows_engines:
                    return "it holds a pipe"
                if stat.S_ISCHR(file.st_mode) or stat.S_ISBLK(file.st_mode):
                    return f"it holds the device {path_of(descriptor)}"
        except OSError:
            return "this system does not tell what it holds"
        return ""

    def check_threads(self) -> None:
        """Ask just after a fork, for which OpenBLAS ends its threads, to start them again later."""
        if processes.own_threads():
            time.sleep(0.005)  # One that has been joined can be listed for a moment longer.
        self._lasting_threads = processes.own_threads()
        if self._lasting_threads:
            raise NotForkable(_THREADS)

    def _envs_files(self) -> dict[int, os.stat_result]:
        files = {}
        for descriptor, file in processes.own_descriptors().items():
            if descriptor in self._vecenvs or (path := path_of(descriptor)) == _VECENVS_MEMORY:
                continue
            if processes.holds_lock(descriptor):
                raise NotForkable(f"it holds a lock on {path}")
            if not self._is_stream(descriptor, file):
                self._check_reopens(descriptor, file, path)
                files[descriptor] = file
        return files

    def _is_stream(self, descriptor: int, file: os.stat_result) -> bool:
        inherited = self._inherited.get(descriptor)
        if stat.S_ISREG(file.st_mode) and not (inherited and os.path.samestat(file, inherited)):
            return False  # Opened anew, the file behind stdin or stdout has a position of its own.
        return any(os.path.samestat(file, stream) for stream in self._streams)

    def _check_reopens(self, descriptor: int, file: os.stat_result, path: str) -> None:
        flags = flags_of(descriptor)
        if stat.S_ISDIR(file.st_mode):
            raise NotForkable(f"it has the folder {path} open")
        is_stored = path.startswith("/") and not path.startswith(("/proc/", "/sys/"))
        if not (stat.S_ISREG(file.st_mode) and is_stored) or flags & os.O_PATH:
            raise NotForkable(f"it has {path} open")
        if flags & os.O_ACCMODE == os.O_RDWR:
            raise NotForkable(f"it has {path} open for both reading and writing")
        if not (os.path.exists(path) and os.path.samestat(os.stat(path), file)):
            raise NotForkable(f"it has {path} open, which cannot be opened again")
        appends = is_write_only(flags) and flags & os.O_APPEND
        if not appends and any(os.path.samestat(file, f) for f in self._inherited.values()):
            raise NotForkable(f"it may share its position in {path} with another process")
