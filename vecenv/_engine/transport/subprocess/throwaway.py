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

from vecenv._base.errors import reraise_interrupt
from vecenv._base.sandbox import REACHED_OUTSIDE, Reach, keep_inside
from vecenv._data.messages import READ_BYTES
from vecenv._engine.transport.subprocess.files import OpenFile, is_write_only
from vecenv._engine.transport.subprocess.forkable import Forkable, NotForkable
from vecenv._engine.transport.subprocess.freezer import end_child, envs_code_held_off, fork
from vecenv._engine.worker.recovery import ForkFailed
from vecenv._engine.worker.status import PROGRESS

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
