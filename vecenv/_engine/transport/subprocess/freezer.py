"""A worker's frozen copy: a fork that sleeps until the worker is lost, and then forks a new one.

The copy has the worker's pipes, status page and process group, so it dies with the parent as the
worker does. docs/architecture.md has the steps of a takeover.
"""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Iterator
from time import perf_counter

from vecenv._base import processes, system
from vecenv._data.messages import Command, frame, result_of
from vecenv._data.pickling import dumps
from vecenv._data.records import Frozen
from vecenv._engine.transport.subprocess.connection import Connection
from vecenv._engine.transport.subprocess.files import OpenFile
from vecenv._engine.transport.subprocess.forkable import Forkable, NotForkable
from vecenv._engine.worker.generators import globals_kept
from vecenv._engine.worker.logs import claim_logs
from vecenv._engine.worker.status import HAS_COPY, STACK_AT, SUCCESSOR, WAKE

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
    """In the copy, a signal handler or a finalizer could act on what the worker still uses."""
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
