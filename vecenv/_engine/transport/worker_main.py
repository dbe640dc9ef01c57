"""The life of a worker process."""

import builtins
import faulthandler
import gc
import io
import mmap
import multiprocessing
import os
import random
import signal
import sys
import traceback
from typing import Any, NamedTuple, NoReturn

import numpy as np

from vecenv._core import system
from vecenv._core.messages import FAILED, frame
from vecenv._core.pickling import dumps, pack_error
from vecenv._core.records import Failure
from vecenv._engine.transport.board import BoardConnection, BoardFiles, Connection
from vecenv._engine.transport.forks import Forkable, Freezer, in_throwaway_fork
from vecenv._engine.worker.hosts import ProcessHost, ThreadHost
from vecenv._engine.worker.server import Server
from vecenv._engine.worker.status import (
    PAGE_BYTES,
    RUNNING,
    STACK_AT,
    WorkerPosition,
    position_in,
    status_of,
)

STACK_SIGNAL = signal.SIGUSR2
"""Makes a worker write its stack to its status page, even while an env holds the GIL."""
READ_THE_TERMINAL = 128 + signal.SIGTTIN
"""An exit code."""


class Descriptors(NamedTuple):
    commands: int
    replies: int
    lifeline: int
    status: int
    memory: int | None
    board: BoardFiles | None

    def listed(self) -> list[int]:
        return [fd for fd in (*self[:-1], *(self.board or ())) if fd is not None]


class WorkerOptions(NamedTuple):
    worker: int
    core: int | None
    spin: bool
    threads: int
    """The most that any library may use."""
    foreign_files: frozenset[tuple[int, int]] = frozenset()
    """For a spare worker, the device and inode of each file that the running envs write."""
    of_other_workers: tuple[int, ...] = ()
    """The parent's descriptors for them, which a fork inherits."""


def run_interpreter(authkey: bytes, descriptors: Descriptors, options: WorkerOptions) -> None:
    multiprocessing.current_process().authkey = authkey  # A `Manager` serves only those with it.
    run(descriptors, options)


def run(descriptors: Descriptors, options: WorkerOptions, inherited: Any = None) -> None:
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    system.die_with_parent(descriptors.lifeline)
    if options.core is not None:
        system.pin_to(options.core)  # Before any env is built, so that their children inherit it.
    for descriptor in descriptors.listed():
        os.set_inheritable(descriptor, False)
    os.lseek(descriptors.status, STACK_AT, os.SEEK_SET)
    faulthandler.disable()  # In a fork it may be on, with its signals since taken by a library.
    faulthandler.enable(descriptors.status)
    faulthandler.register(STACK_SIGNAL, descriptors.status)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # To its terminal this is a background job, which would be stopped for using it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.signal(signal.SIGTTIN, _exit_for_reading_the_terminal)
    if options.foreign_files:
        _divert_writes(options.foreign_files)
    # A fork would otherwise repeat its parent's draws.
    np.random.seed()
    random.seed()
    # Imports live for ever. Unless they are set aside, every full collection walks them, the
    # last one most of all. In a fork this also leaves the parent's garbage to the parent.
    gc.freeze()
    _work(descriptors, options, inherited)


def _divert_writes(files: frozenset[tuple[int, int]]) -> None:
    """A factory that opens its log, as SB3's `Monitor` does, would empty the running env's."""
    plain_open = open

    def diverting_open(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(file, int) and mode.strip("bt") in ("w", "a") and os.path.isfile(file):
            found = os.stat(file)
            file = os.devnull if (found.st_dev, found.st_ino) in files else file
        return plain_open(file, mode, *arguments, **keywords)

    builtins.open = io.open = diverting_open


def _work(descriptors: Descriptors, options: WorkerOptions, inherited: Any) -> None:
    """Serve commands until the envs are closed.

    It is apart from `run`, whose frozen variables would keep the envs from ever being finalised.
    """
    forkable = Forkable()
    page = mmap.mmap(descriptors.status, 0)
    status = status_of(page)
    pipes = descriptors.commands, descriptors.replies, options.spin
    board = descriptors.board
    connection = BoardConnection(*pipes, board, options.worker) if board else Connection(*pipes)
    forkable.note_own_descriptors([*descriptors.listed(), *options.of_other_workers])
    freezer = Freezer(connection, status, descriptors.status, forkable)

    def prepare_for_threads(count: int) -> memoryview:
        connection.stop_spinning()  # It would take the GIL from the envs.
        # Only the stack of the thread that has crashed, or that the parent has picked.
        faulthandler.enable(descriptors.status, all_threads=False)
        faulthandler.register(STACK_SIGNAL, descriptors.status, all_threads=False)
        return memoryview(page)[PAGE_BYTES:]

    def fail_in_thread(env_id: int, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            status[RUNNING] = env_id
            _leave(error, descriptors.status)
        server.explain(error, env_id)
        connection.send_aside(_failure(error, WorkerPosition(env_id, 0)))

    host = ThreadHost(prepare_for_threads, connection.send_aside, fail_in_thread)

    process = ProcessHost(
        lambda work, fatal: in_throwaway_fork(forkable, status, freezer.copy, work, fatal),
        lambda allows_engines: forkable.way_out(freezer.copy, allows_engines),
    )
    server = Server(status, descriptors.memory, inherited, connection.send_aside, host, process)
    server.freeze = freezer.answer
    try:
        _serve(server, connection, freezer)
    except SystemExit as request:
        _leave(request, descriptors.status)


def _leave(request: SystemExit, stack_file: int) -> NoReturn:
    """End the process as a crash would, with a stack, and without waiting for the envs' threads."""
    os.write(stack_file, "".join(traceback.format_exception(request)).encode())
    sys.stdout.flush()
    sys.stderr.flush()
    code = request.code
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def _failure(error: BaseException, position: WorkerPosition) -> bytes:
    return frame(FAILED, dumps(Failure(pack_error(error), *position)))


def _exit_for_reading_the_terminal(*_: object) -> None:
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    sys.exit(READ_THE_TERMINAL)  # On the way out, `getpass` turns the terminal's echo back on.


def _serve(server: Server, connection: Connection, freezer: Freezer) -> None:
    while not server.closed:
        try:
            if not server.unprepared:
                connection.serve(server)
            elif not connection.answer_next(server):
                system.yield_core()  # The parent may share this core, and has a reply to read.
                server.group.prepare_one_reset()
        except SystemExit:
            raise
        except BaseException as error:
            position = position_in(server.status)
            server.explain(error)
            server.recover()
            freezer.spoiled = True
            connection.send_failure(_failure(error, position))
    freezer.discard_copy()
