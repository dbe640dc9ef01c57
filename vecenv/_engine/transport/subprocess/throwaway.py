"""Work in a throwaway fork, of which nothing but the result reaches the world."""

import contextlib
import faulthandler
import logging
import os
import pickle
import select
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from vecenv._data.messages import READ_BYTES
from vecenv._engine.transport.subprocess.files import OpenFile, is_write_only
from vecenv._engine.transport.subprocess.forkable import Forkable, NotForkable
from vecenv._engine.transport.subprocess.freezer import end_child, envs_code_held_off, fork
from vecenv._engine.worker.recovery import ForkFailed
from vecenv._engine.worker.status import PROGRESS

_CHECK_SECONDS, _STALL_SECONDS = 0.01, 20.0
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_REACHING_OUT = frozenset(
    {"socket.__new__", "socket.getaddrinfo", "socket.gethostbyname", "subprocess.Popen"}
    | {"os.system", "os.fork", "os.forkpty", "os.posix_spawn", "os.exec", "os.kill", "os.killpg"}
    | {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink", "os.truncate"}
    | {"os.chmod", "os.chown", "os.utime", "syslog.syslog"}
)
"""Python's audit events that come before something is done outside the process."""


def in_throwaway_fork(
    forkable: Forkable, status: memoryview, frozen_copy: int | None, work: Callable[[], Any]
) -> Any:
    """The result of `work`, which raises `status[PROGRESS]` as it goes on."""
    pid = None
    try:
        with contextlib.ExitStack() as stack:
            with envs_code_held_off():
                files = forkable.prepare(frozen_copy)
                reading, writing = os.pipe()
                stack.callback(os.close, reading)
                try:
                    if not (pid := fork()):
                        _work_and_exit(work, files, writing)
                finally:
                    os.close(writing)
            forkable.check_threads()
            result = _read_to_the_end(reading, status)
    except (NotForkable, OSError) as error:
        raise ForkFailed(crashed=False) from error
    finally:
        if pid:
            end_child(pid)
    try:
        [value] = pickle.loads(result)
    except (EOFError, pickle.UnpicklingError):
        raise ForkFailed(crashed=True) from None
    except ValueError:
        raise ForkFailed(crashed=False) from None
    return value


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


def _work_and_exit(work: Callable[[], Any], files: list[OpenFile], writing: int) -> NoReturn:
    """It sends a list with the result, or an empty one if the envs would reach outside."""

    def send_and_exit(result: list[Any]) -> NoReturn:
        data = memoryview(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
        while data:
            data = data[os.write(writing, data) :]
        os._exit(0)

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & _WRITES and arguments[0] != os.devnull
        opens_database = event == "sqlite3.connect" and arguments[0] != ":memory:"
        if writes or opens_database or event in _REACHING_OUT:
            send_and_exit([])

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
        sys.addaudithook(watch)
        send_and_exit([work()])
    finally:
        os._exit(1)
