"""Keeping a second trainer out of a folder, also where `flock` fails or does nothing.

Each trainer writes a *lease*, a file of its own, and only then looks for others. So of two that
start together, at least one sees the other. A lease is void once its process has ended. From
another machine that shows only in a heartbeat which has stopped.
"""

import contextlib
import fcntl
import itertools
import logging
import os
import secrets
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from vecenv._base.processes import stat_of

logger = logging.getLogger("vecenv")
_PREFIX = ".lease-"
_SECONDS_PER_BEAT, _SECONDS_OF_SILENCE = 1.0, 15.0


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Yields the lease. A trainer that takes the folder over removes it."""
    lease = folder / f"{_PREFIX}{_identity(os.getpid())}-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:
        file = stack.enter_context((folder / ".lock").open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Earlier releases know only this.
        except (BlockingIOError, PermissionError):
            raise _in_use(folder) from None
        except OSError:
            pass
        stack.callback(lease.unlink, missing_ok=True)
        lease.touch()
        stop = threading.Event()
        heart = threading.Thread(target=_beat, args=(lease, stop), daemon=True)
        heart.start()
        stack.callback(heart.join)
        stack.callback(stop.set)
        for other in {*folder.glob(f"{_PREFIX}*")} - {lease}:
            if _is_held(other):
                raise _in_use(folder)
            other.unlink(missing_ok=True)
        yield lease


def _in_use(folder: Path) -> RuntimeError:
    return RuntimeError(
        f"Another vecenv train is running in {folder}. Stop it, or choose another folder."
    )


def _beat(lease: Path, stop: threading.Event) -> None:
    for count in itertools.count():
        if stop.wait(_SECONDS_PER_BEAT):
            return
        with contextlib.suppress(OSError), lease.open("r+") as file:
            file.write(str(count))


def _is_held(lease: Path) -> bool:
    identity = lease.name.removeprefix(_PREFIX).rpartition("-")[0]
    machine = _machine()
    if machine and identity.startswith(f"{machine}-"):
        return _identity(int(identity.split("-")[1])) == identity
    logger.warning(
        "Waiting up to %.0f s to see whether the trainer that had %s still runs.",
        *(_SECONDS_OF_SILENCE, lease.parent),
    )
    # The contents are watched and not the file's time, as two machines' clocks may differ.
    with contextlib.suppress(FileNotFoundError):
        beat, deadline = lease.read_bytes(), time.monotonic() + _SECONDS_OF_SILENCE
        while time.monotonic() < deadline:
            time.sleep(_SECONDS_PER_BEAT / 4)
            if lease.read_bytes() != beat:
                return True
    return False


def _machine() -> str:
    """The same for all processes that see the same process ids. Empty without Linux's /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{zlib.crc32((boot + os.readlink('/proc/self/ns/pid')).encode()):x}"
    except OSError:
        return ""


def _identity(pid: int) -> str:
    """With the time of its start, as an id is used again. A zombie has none."""
    with contextlib.suppress(OSError):
        state, *fields = stat_of(pid)
        if state != b"Z":
            return f"{_machine()}-{pid}-{int(fields[18])}"
    return "unknown"
