"""What Linux's /proc says about processes that are not our children, and about this one."""

import contextlib
import os
import signal
import time
from pathlib import Path

from vecenv._base.errors import ignoring

_STATE, _EXIT_STATUS = 0, 49
_DYING_SECONDS = 10


def exit_code(pid: int) -> int | None:
    """None while it runs. The code is known until it is reaped, and after that is taken for 0."""
    with ignoring(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[_STATE] not in b"ZX":
            return None
        return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS]))
    return 0


def group_of(pid: int) -> int | None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        return os.getpgid(pid)
    return None


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def empty_group(group: int, but: int | None = None) -> bool:
    """Kill the members of a process group, and wait for them. False if one will not die."""
    deadline = time.monotonic() + _DYING_SECONDS
    while time.monotonic() < deadline:
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        members = [p for p in pids if p != but and group_of(p) == group and exit_code(p) is None]
        if not members:
            return True
        for pid in members:
            send_signal(pid, signal.SIGKILL)
        time.sleep(0.001)
    return False


def own_threads() -> set[int]:
    """Besides the first."""
    return set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}


def own_children() -> set[int]:
    return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_bytes().split()))


def own_descriptors() -> dict[int, os.stat_result]:
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with ignoring(OSError):  # The listing's own is closed again.
            found[descriptor] = os.fstat(descriptor)
    return found


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for lack of memory since it started."""
    with ignoring(OSError):
        counts = Path("/proc/vmstat").read_bytes().partition(b"\noom_kill ")[2].split()
        return int(counts[0]) if counts else 0
    return 0
