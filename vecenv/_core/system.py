"""Calls that only Linux has, each with a fallback for other POSIX systems."""

import contextlib
import ctypes
import fcntl
import functools
import math
import os
import resource
import select
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from vecenv._core.errors import ignoring

yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))

HAS_WAKEUPS = hasattr(os, "eventfd")
STORES_KEEP_ORDER = os.uname().machine == "x86_64"
"""Whether other cores see writes in the order of the program. Python cannot ask for that."""
_FENCE = threading.Lock()
_LIBC = ctypes.CDLL(None)
_CLOSE_ON_EXEC = 1


def allowed_cores() -> list[int]:
    """The cores in this process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_quota() -> float:
    """How many cores' worth of time this process's cgroup may use."""
    limits = _cgroup_values("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((int(w[0]) / int(w[1]) for w in limits if w[0].isdigit()), default=math.inf)


def usable_cores() -> int:
    """How many cores this process can keep busy, given its affinity and its cgroup's quota."""
    return math.ceil(min(len(allowed_cores()), cpu_quota()))


def total_memory() -> int:
    """Bytes of memory in the machine, or in this process's cgroup if that is less."""
    limits = _cgroup_values("memory", ["memory.max"], ["memory.limit_in_bytes"])
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(words[0]) for words in limits if words[0].isdigit())])


def _cgroup_values(
    controller: str, v2_files: list[str], v1_files: list[str], root: Path = Path("/")
) -> Iterator[list[str]]:
    """The words in these files, for this process's cgroup and for each one above it."""
    lines = []
    with ignoring(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with ignoring(OSError):
                files = v1_files if controllers else v2_files
                yield " ".join((mount / folder / name).read_text() for name in files).split()


def pin_to(*cores: int) -> None:
    """Keep this process, and those that it starts from now on, on these cores."""
    if hasattr(os, "sched_setaffinity"):
        with ignoring(OSError):  # A cpuset can shrink at any time.
            os.sched_setaffinity(0, cores)


def current_core() -> int | None:
    """The core on which this thread runs at the moment, if the system tells."""
    getcpu = getattr(_LIBC, "sched_getcpu", None)
    return core if getcpu and (core := getcpu()) >= 0 else None


def move_family(pid: int, origin: set[int], target: set[int]) -> None:
    """Give `target` to those threads of a process and its descendants whose cores are `origin`."""
    with ignoring(OSError):  # They may end at any time.
        for thread in os.listdir(f"/proc/{pid}/task"):
            if os.sched_getaffinity(int(thread)) == origin:
                os.sched_setaffinity(int(thread), target)
            for child in Path(f"/proc/{pid}/task/{thread}/children").read_bytes().split():
                move_family(int(child), origin, target)


def free_descriptors(wanted: int) -> int:
    """How many more file descriptors can be opened. The soft limit is raised to fit `wanted`."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    used, (soft, hard) = 0, [1 << 30 if x == resource.RLIM_INFINITY else x for x in limits]
    with ignoring(OSError):
        used = len(os.listdir("/dev/fd"))
    if soft < (enough := min(used + wanted, hard)):
        with ignoring(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (enough, limits[1]))
            soft = enough
    return soft - used


def nameless_file() -> int:
    """A descriptor for shared memory. It has no name, so it cannot outlive its users."""
    # Through the C library, as a Python that was built on an old one has no `os.memfd_create`.
    create = getattr(_LIBC, "memfd_create", None)
    if create and (descriptor := create(b"vecenv", _CLOSE_ON_EXEC)) >= 0:
        return int(descriptor)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def fence() -> None:
    """Keep later reads of shared memory behind earlier writes. On x86, any atomic will do."""
    if _FENCE.acquire(False):
        _FENCE.release()


def new_wakeup() -> int:
    """An eventfd, which is readable from `wake` until `clear_wakeup`. It needs `HAS_WAKEUPS`."""
    return os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)


def wake(wakeup: int) -> None:
    os.eventfd_write(wakeup, 1)


def clear_wakeup(wakeup: int) -> None:
    try:  # noqa: SIM105 (This is on the path of a step.)
        os.eventfd_read(wakeup)
    except BlockingIOError:
        pass


def sleeper(pipe: int, wakeup: int | None) -> Callable[[], object]:
    """A call that blocks until `pipe` is readable, or `wakeup` was woken since the last call."""
    if wakeup is None:
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        return poller.poll
    # Edge-triggered, so that one write wakes every sleeper, and none has to clear it.
    watcher = select.epoll()
    watcher.register(pipe, select.EPOLLIN)
    watcher.register(wakeup, select.EPOLLIN | select.EPOLLET)
    return functools.partial(watcher.poll, None, 2)


def kill_group(leader: int) -> None:
    """Kill a process group: a worker and everything that its envs started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def die_with_parent(lifeline: int) -> None:
    """Kill this process's group once nobody holds the other end of the pipe `lifeline`."""
    group = os.getpid()
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends the signal, so an env that holds the GIL cannot delay it. Unlike
        # PR_SET_PDEATHSIG, this reaches the whole group and ignores which thread started us.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
        already_closed = select.poll()
        already_closed.register(lifeline, select.POLLIN)
        if already_closed.poll(0):
            kill_group(group)
        return

    def watch() -> None:
        os.read(lifeline, 1)
        kill_group(group)

    threading.Thread(target=watch, name="vecenv lifeline", daemon=True).start()
