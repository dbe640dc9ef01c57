"""Forks of a worker: when one is safe, the frozen copy, and the throwaway fork of a trial."""

import contextlib
import faulthandler
import fcntl
import gc
import logging
import multiprocessing
import os
import pickle
import select
import signal
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

from vecenv._core import processes, system
from vecenv._core.errors import ignoring, reraise_interrupt
from vecenv._core.messages import READ_BYTES, Command, frame, result_of
from vecenv._core.pickling import dumps
from vecenv._core.records import Frozen
from vecenv._core.sandbox import REACHED_OUTSIDE, STATELESS_DEVICES, Reach, keep_inside
from vecenv._engine.transport.board import Connection
from vecenv._engine.worker.generators import globals_kept
from vecenv._engine.worker.hosts import ForkFailed
from vecenv._engine.worker.logs import claim_logs
from vecenv._engine.worker.status import HAS_COPY, PROGRESS, STACK_AT, SUCCESSOR, WAKE

# The envs' open files, which a frozen copy lets go of and its successor opens again.
#
# A fork shares each open file with the worker: its position, and any lock that is taken on it
# later.


class OpenFile(NamedTuple):
    path: str
    stat: os.stat_result
    flags: int
    position: int
    descriptors: dict[int, bool]
    """All that share the position, and whether each is inheritable."""

    def let_go(self) -> None:
        self.replace_by(os.open(os.devnull, os.O_RDONLY))  # Nothing else may get the numbers.

    def is_unchanged(self) -> bool:
        """Whether `path` is still this file and, if the envs read it, has the same bytes."""
        try:
            return self._is(os.stat(self.path))
        except OSError:
            return False

    def reopen(self) -> None:
        opened = os.open(self.path, self.flags)
        if not self._is(os.fstat(opened)):
            os.close(opened)
            raise OSError(f"{self.path} has changed")
        os.lseek(opened, self.position, os.SEEK_SET)
        self.replace_by(opened)

    def _is(self, now: os.stat_result) -> bool:
        same_bytes = (now.st_size, now.st_ctime_ns) == (self.stat.st_size, self.stat.st_ctime_ns)
        return os.path.samestat(now, self.stat) and (same_bytes or is_write_only(self.flags))

    def replace_by(self, opened: int) -> None:
        for descriptor, inheritable in self.descriptors.items():
            os.dup2(opened, descriptor, inheritable)
        os.close(opened)


def open_files(descriptors: dict[int, os.stat_result]) -> list[OpenFile]:
    """What these descriptors of regular files stand for. Duplicates make one entry."""
    by_inode: dict[tuple[int, int], list[OpenFile]] = {}
    for descriptor, status in descriptors.items():
        others = by_inode.setdefault((status.st_dev, status.st_ino), [])
        file = next((f for f in others if _are_duplicates(descriptor, min(f.descriptors))), None)
        if not file:
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            others.append(
                file := OpenFile(path_of(descriptor), status, flags_of(descriptor), position, {})
            )
        file.descriptors[descriptor] = os.get_inheritable(descriptor)
    return [file for files in by_inode.values() for file in files]


def path_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


def flags_of(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL)


def is_write_only(flags: int) -> bool:
    return flags & os.O_ACCMODE == os.O_WRONLY


def _are_duplicates(first: int, second: int) -> bool:
    """Duplicates share their flags, and to a regular file this one means nothing."""
    blocking = os.get_blocking(first)
    if os.get_blocking(second) != blocking:
        return False
    os.set_blocking(first, not blocking)
    followed = os.get_blocking(second) != blocking
    os.set_blocking(first, blocking)
    return followed


# Whether a fork of this worker would be the whole of it. What is not known to be, is not.

_THREADS = "it runs threads"
_VECENVS_MEMORY = "/memfd:vecenv (deleted)"
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class NotForkable(Exception):
    """Its text follows "was rebuilt, as" in a warning."""


class Forkable:
    """Make it first of all: what is open by then may be shared with another process."""

    def __init__(self) -> None:
        self._own_descriptors: set[int] = set()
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

    def note_own_descriptors(self, descriptors: list[int]) -> None:
        """Note that these descriptors are vecenv's own, as is whatever has been opened by now."""
        self._own_descriptors = set(descriptors)
        with ignoring(OSError):
            self._own_descriptors |= processes.own_descriptors().keys() - self._inherited.keys()
        if parent := multiprocessing.parent_process():
            self._own_descriptors.add(parent.sentinel)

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
                if descriptor in self._own_descriptors or self._is_stream(descriptor, file):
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
            if (
                descriptor in self._own_descriptors
                or (path := path_of(descriptor)) == _VECENVS_MEMORY
            ):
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


# A worker's frozen copy: a fork that sleeps until the worker is lost, and then forks a new one.
#
# The copy has the worker's pipes, status page and process group, so it dies with the parent as the
# worker does. docs/architecture.md has the steps of a takeover.

EARLIER_COPY_STAYS = Frozen(None, "a command failed", 0)
"""Any other reply to FREEZE means that the earlier copy is needed no longer."""
_ALL_SIGNALS = signal.valid_signals()


class Freezer:
    def __init__(
        self, connection: Connection, status: memoryview, stack_file: int, forkable: Forkable
    ) -> None:
        self.spoiled = False
        """Whether a command has failed, so that the parent may be about to turn to the copy."""
        self._connection, self._status, self._stack_file = connection, status, stack_file
        self._forkable = forkable
        self._cores = system.allowed_cores()
        self.copy: int | None = None
        self._seconds_to_end = 0.0

    def answer(self, message: bytes, why_no_replay: str) -> None:
        """Carry out FREEZE. This returns a second time in the worker that the copy starts."""
        (parent_counts_on_a_copy,) = result_of(message)
        if self.spoiled and parent_counts_on_a_copy:
            return self._reply(EARLIER_COPY_STAYS)
        self.spoiled, began, pid, obstacle = False, perf_counter(), None, ""
        try:
            if why_no_replay:  # A copy would repeat the steps since.
                raise NotForkable(why_no_replay)
            if not (pid := self._freeze()):
                return None
            self._forkable.check_threads()
        except NotForkable as error:
            obstacle = str(error)
        except OSError as error:
            obstacle = f"it cannot be forked here ({error})"
        if pid and obstacle:
            end_child(pid)
            pid = None
        self._reply(Frozen(pid, obstacle, perf_counter() - began + self._seconds_to_end))
        self.discard_copy()  # Only now, as until the reply the parent counts on the earlier one.
        self.copy, self._status[HAS_COPY] = pid, bool(pid)

    def discard_copy(self) -> None:
        began = perf_counter()
        if self.copy:
            end_child(self.copy)
        self.copy, self._seconds_to_end = None, perf_counter() - began

    def _reply(self, frozen: Frozen) -> None:
        self._connection.send(frame(Command.FREEZE, dumps(frozen)))

    def _freeze(self) -> int:
        """The copy's id, or 0 in the worker that takes over."""
        for stream in (sys.stdout, sys.stderr):  # Or the new worker would print it again.
            with contextlib.suppress(Exception):
                stream.flush()
        with envs_code_held_off():
            files, kills = self._forkable.prepare(self.copy), processes.out_of_memory_kills()
            self._status[HAS_COPY] = True
            if pid := _fork_without(files):
                return pid
            try:
                self._sleep(files, kills)
                self._take_over(files)
            except BaseException:
                os._exit(1)
            return 0

    def _sleep(self, files: list[OpenFile], earlier_kills: int) -> None:
        """The copy stays in here, to be woken again if the new worker has no copy of its own."""
        status, successor = self._status, 0
        while True:
            signal.sigwait([signal.SIGCONT])
            if status[WAKE] != os.getpid():
                continue
            status[WAKE] = 0
            if successor:
                _reap(successor)
            if processes.out_of_memory_kills() > earlier_kills:  # A leak is in this copy too.
                os._exit(0)
            if not all(file.is_unchanged() for file in files):
                os._exit(0)
            self._connection.drop_commands()
            if not (successor := fork()):
                return
            status[SUCCESSOR] = successor

    def _take_over(self, files: list[OpenFile]) -> None:
        self.copy = None
        for file in files:
            file.reopen()
        os.lseek(self._stack_file, STACK_AT, os.SEEK_SET)
        system.pin_to(*self._cores)  # The worker may have been giving way to the learner.
        claim_logs()


@contextlib.contextmanager
def envs_code_held_off() -> Iterator[None]:
    """Block signals and garbage collection.

    In the copy, a signal handler or a finalizer could act on what the worker still uses.
    """
    collects, mask = gc.isenabled(), signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _fork_without(files: list[OpenFile]) -> int:
    """The worker goes on only once the fork has let go of `files`, as an env may lock one next."""
    if not files:
        return fork()
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as closed_by_the_fork:
        try:
            if not (pid := fork()):
                _let_go_or_exit(files)
        finally:
            os.close(writing)
        if pid:
            closed_by_the_fork.read()
    return pid


def _let_go_or_exit(files: list[OpenFile]) -> None:
    try:
        for file in files:
            file.let_go()
    except BaseException:
        os._exit(1)


def fork() -> int:
    with globals_kept():  # Python reseeds `random` in a child.
        return os.fork()


def end_child(child: int) -> None:
    with contextlib.suppress(ChildProcessError):  # An env has reaped it, so the id is not ours.
        if not os.waitpid(child, os.WNOHANG)[0]:
            os.kill(child, signal.SIGKILL)
            _reap(child)


def _reap(child: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)


# Work in a throwaway fork, of which nothing but the result reaches the world.

_CHECK_SECONDS, _STALL_SECONDS = 0.01, 20.0
_NO_SANDBOX = 125


def in_throwaway_fork(
    forkable: Forkable,
    status: memoryview,
    frozen_copy: int | None,
    work: Callable[[], Any],
    fatal: Reach,
) -> Any:
    """The result of `work`, which raises `status[PROGRESS]` as it goes on.

    It cannot write a file, connect or start a process. A `fatal` attempt ends it, and others fail.
    """
    pid = None
    try:
        with contextlib.ExitStack() as stack:
            with envs_code_held_off():
                files = forkable.prepare(frozen_copy)
                reading, writing = os.pipe()
                stack.callback(os.close, reading)
                try:
                    if not (pid := fork()):
                        _work_and_exit(work, files, writing, fatal)
                finally:
                    os.close(writing)
            forkable.check_threads()
            result = _read_to_the_end(reading, status)
            ending, pid = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), None
    except (NotForkable, OSError) as error:
        reraise_interrupt(error)
        raise ForkFailed from error
    finally:
        if pid:
            end_child(pid)
    if ending:
        raise ForkFailed(
            crashed=ending not in (REACHED_OUTSIDE, _NO_SANDBOX),
            reached_out=ending == REACHED_OUTSIDE,
        )
    return pickle.loads(result)


def _read_to_the_end(reading: int, status: memoryview) -> bytes:
    """Meanwhile the parent must not take this worker for stuck."""
    parts, poller = [], select.poll()
    poller.register(reading, select.POLLIN)
    progress, deadline = status[PROGRESS], time.monotonic() + _STALL_SECONDS
    while time.monotonic() < deadline:
        if poller.poll(1000 * _CHECK_SECONDS):
            parts.append(os.read(reading, READ_BYTES))
            if not parts[-1]:
                return b"".join(parts)
        if status[PROGRESS] != progress:
            deadline = time.monotonic() + _STALL_SECONDS
        status[PROGRESS] = progress = status[PROGRESS] + 1
    raise TimeoutError


def _work_and_exit(
    work: Callable[[], Any], files: list[OpenFile], writing: int, fatal: Reach
) -> NoReturn:
    ending = _NO_SANDBOX
    try:
        faulthandler.disable()
        logging.disable(logging.CRITICAL)
        warnings.simplefilter("ignore")
        sys.dont_write_bytecode = True
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nowhere, descriptor)
        for file in files:  # A fork would share its position in each with the worker.
            if is_write_only(file.flags):
                file.replace_by(os.dup(nowhere))
            else:
                file.reopen()
        keep_inside(fatal)
        ending = 1
        with open(writing, "wb") as pipe:
            pickle.dump(work(), pipe, pickle.HIGHEST_PROTOCOL)
        ending = 0
    finally:
        os._exit(ending)
