"""A page that a worker shares with its parent, to say what it is doing even after it dies."""

import struct
from typing import Any, NamedTuple

RUNNING = 0
"""Index of the env whose code is running, or one of the negative values below."""
PROGRESS = 1
"""Index of a count that rises whenever the worker moves on without changing env."""
STEP = 2
"""Index of the step within a rollout."""
CANCELLED = 3
"""Index of a flag that the parent sets, so that a rollout which nobody wants stops early."""
CLOSING = 2
"""A value of that flag, at which a worker also stops waiting for its envs' threads."""
HAS_COPY = 4
"""Index of a flag that the worker sets, so that its crash does not end its process group."""
WAKE = 5
"""Index of the process id of the frozen copy that is to start a new worker."""
SUCCESSOR = 6
"""Index of that new worker's process id."""
HAS_THREADS = 7
"""Index of a flag that the worker sets if each env has a thread, and a row in the table."""
REACHED_OUTSIDE = 8
"""Index of a flag that an env has acted outside the process. A worker's successors inherit it."""
NO_ENV, IN_POLICY, LOADING_POLICY, ONE_OF_SEVERAL = -1, -2, -3, -4

STACK_AT = 128
"""faulthandler writes the worker's last stack from this byte on."""
PAGE_BYTES = 1 << 16
"""The table of threads follows."""

THREAD_ID, BEGAN = 2, 3
"""Indexes of a row, after `RUNNING` and `PROGRESS`. `BEGAN` is a time, or 0 while it is idle."""
ROW_BYTES = 32
THREAD_NAME = "env_{}"


class WorkerPosition(NamedTuple):
    env_id: int
    progress: int
    step: int = 0


def position_in(page: Any) -> WorkerPosition:
    return WorkerPosition(*struct.unpack_from("qqq", page))


def set_in(page: Any, index: int, value: int) -> None:
    """Write a field from the parent.

    It uses no view, as one that an interrupt left open would keep the page from closing.
    """
    struct.pack_into("q", page, 8 * index, value)


def read_in(page: Any, index: int) -> int:
    return int(struct.unpack_from("q", page, 8 * index)[0])


def status_of(page: Any) -> memoryview:
    return memoryview(page)[:STACK_AT].cast("q")


def thread_status(table: Any, row: int) -> memoryview:
    return memoryview(table)[row * ROW_BYTES : (row + 1) * ROW_BYTES].cast("q")


class BusyThread(NamedTuple):
    began: int
    row: int
    progress: int
    thread_id: int


def busy_threads_in(page: Any) -> list[BusyThread]:
    """The one that has been at work for longest comes first."""
    rows = enumerate(struct.iter_unpack("qqqq", page[PAGE_BYTES:]))
    return sorted(BusyThread(r[BEGAN], at, r[PROGRESS], r[THREAD_ID]) for at, r in rows if r[BEGAN])
