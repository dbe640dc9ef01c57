"""What Linux's /proc says about processes that are not our children, and about this one."""

import contextlib
import fcntl
import math
import os
import re
import signal
import stat
import struct
import time
from pathlib import Path
from typing import NamedTuple

from vecenv._core.errors import ignoring

UNKNOWN_EXIT = 256
"""Stands for the exit code of a process that someone else has reaped."""
STATE, _EXIT_STATUS = 0, 49
_TICKS = slice(11, 15)
"""A process's own CPU time, and that of the children it has reaped."""
_DYING_SECONDS = 10
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("Q52xi")
"""Which fields are wanted or given, and the exit status."""
_SHARED_MAPPING = re.compile(rb"s [0-9a-f]{8,} \S+ \d+ *(.*)")


def has_proc() -> bool:
    """macOS has none, and that of the BSDs is empty or has other files."""
    return os.path.exists("/proc/self/stat")


def stat_of(pid: int | str, thread_id: int | None = None) -> list[bytes]:
    """The fields that follow the name, which may hold spaces and brackets."""
    folder = pid if thread_id is None else f"{pid}/task/{thread_id}"
    return Path(f"/proc/{folder}/stat").read_bytes().rpartition(b")")[2].split()


def exit_code(pid: int) -> int | None:
    """None while it runs. The code is known until it is reaped."""
    with ignoring(OSError):
        fields = stat_of(pid)
        if fields[STATE] not in b"ZX":
            return None
        return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS]))
    return UNKNOWN_EXIT


def open_pidfd(pid: int) -> int | None:
    with ignoring(OSError):
        return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else None
    return None


def reaped_exit_code(pidfd: int) -> int:
    """The exit code of a process that someone else has reaped.

    From 6.15 on, Linux keeps it for those who opened a pidfd in time.
    """
    with ignoring(OSError):
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        given, status = _PIDFD_INFO.unpack(info)
        if given & _PIDFD_INFO_EXIT:
            return os.waitstatus_to_exitcode(status)
    return UNKNOWN_EXIT


def group_of(pid: int) -> int | None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        return os.getpgid(pid)
    return None


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def signal_thread(pid: int, thread_id: int, number: int) -> None:
    """Linux gives a signal to the thread by whose id it is sent.

    Elsewhere, and once the thread has ended, that id may be a stranger's. Then any thread gets it.
    """
    send_signal(thread_id if os.path.exists(f"/proc/{pid}/task/{thread_id}") else pid, number)


def members_of(group: int) -> list[int]:
    """Empty without /proc."""
    names = os.listdir("/proc") if has_proc() else []
    return [pid for pid in map(int, filter(str.isdigit, names)) if group_of(pid) == group]


def is_strangers_group(leader: int, session: int) -> bool:
    """Whether the id of a group's reaped leader, once of this session, has been given out again."""
    if group_of(leader) is not None:
        return True
    for pid in members_of(leader):  # The stranger may have ended too, as a daemon's parent does.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            return os.getsid(pid) != session
    return False


def empty_group(group: int, but: int | None = None) -> bool:
    """Kill the members of a process group, and wait for them. False if one will not die."""
    deadline = time.monotonic() + _DYING_SECONDS
    while time.monotonic() < deadline:
        members = [pid for pid in members_of(group) if pid != but and exit_code(pid) is None]
        if not members and (not reap_group(group) or but):
            return True
        for pid in members:
            send_signal(pid, signal.SIGKILL)
        time.sleep(0.001)
    return False


def end_member(group: int, pid: int) -> None:
    """Kill a process and wait for it, unless its id has passed to a stranger."""
    deadline = time.monotonic() + _DYING_SECONDS
    while group_of(pid) == group and time.monotonic() < deadline:
        if exit_code(pid) is not None:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
            return
        send_signal(pid, signal.SIGKILL)
        time.sleep(0.0005)


def reap_group(group: int) -> bool:
    """Reap the dead orphans that PID 1 or a subreaper is given. True if living ones remain."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
        return True
    return False


def own_threads() -> set[int]:
    """The ids of this process's threads, besides the first."""
    return set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}


def own_children() -> set[int]:
    """Linux lists each child under the thread that started it."""
    listed = b""
    for thread_id in own_threads():
        with ignoring(OSError):  # It may end meanwhile, and leave its children to the first thread.
            listed += Path(f"/proc/self/task/{thread_id}/children").read_bytes()
    listed += Path(f"/proc/self/task/{os.getpid()}/children").read_bytes()
    return set(map(int, listed.split()))


def own_descriptors() -> dict[int, os.stat_result]:
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with ignoring(OSError):  # The listing's own is closed again.
            found[descriptor] = os.fstat(descriptor)
    return found


def files_written_by(pid: int) -> set[tuple[int, int]]:
    """The device and inode of each regular file that a process has open for writing alone."""
    found = set()
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with ignoring(OSError):  # The link's own mode is that of the open file.
            if link.is_file() and not link.lstat().st_mode & stat.S_IRUSR:
                found.add((link.stat().st_dev, link.stat().st_ino))
    return found


def holds_lock(descriptor: int) -> bool:
    """Any kind: flock, POSIX, OFD or a lease."""
    with open(f"/proc/self/fdinfo/{descriptor}", "rb", buffering=0) as info:
        return b"\nlock:" in info.read()


class SharedMapping(NamedTuple):
    name: str
    writable: bool


class Mappings(NamedTuple):
    listing: bytes
    """It can have thousands of lines, so it is searched and never split."""

    def shared(self) -> list[SharedMapping]:
        return [
            SharedMapping(os.fsdecode(found[1]), self.listing[found.start() - 2] == ord("w"))
            for found in _SHARED_MAPPING.finditer(self.listing)
        ]

    def include(self, path: str) -> bool:
        return b" %b\n" % os.fsencode(path).replace(b"\n", rb"\012") in self.listing


def own_mappings() -> Mappings:
    return Mappings(Path("/proc/self/maps").read_bytes())


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for lack of memory since it started."""
    with ignoring(OSError):
        counts = Path("/proc/vmstat").read_bytes().partition(b"\noom_kill ")[2].split()
        return int(counts[0]) if counts else 0
    return 0


class CoreClock:
    """Counts the time in which this process and its descendants ran, or waited for a core."""

    def __init__(self) -> None:
        self._pid, self._seconds = os.getpid(), _seconds_on_cores()

    def take(self) -> float:
        """The seconds since the last call.

        They are NaN without /proc, and in a fork, whose clocks begin anew.
        """
        before = self._seconds if self._pid == os.getpid() else math.nan
        self._pid, self._seconds = os.getpid(), _seconds_on_cores()
        return self._seconds - before


def _seconds_on_cores() -> float:
    if not os.path.exists("/proc/thread-self/children"):
        return math.nan
    family, ticks, queued = [str(os.getpid())], 0, 0
    for pid in family:
        with contextlib.suppress(OSError):
            ticks += sum(map(int, stat_of(pid)[_TICKS]))
            for thread in Path(f"/proc/{pid}/task").iterdir():
                family += (thread / "children").read_text().split()
                queued += int((thread / "schedstat").read_bytes().split()[1])
    return ticks / os.sysconf("SC_CLK_TCK") + queued / 1e9


def is_computing(pid: int, thread_id: int) -> bool:
    with contextlib.suppress(OSError):
        return stat_of(pid, thread_id)[STATE] == b"R"
    return False
