"""The files of a run: writing them whole, reading them checked, and keeping other trainers out."""

import contextlib
import fcntl
import io
import itertools
import logging
import os
import secrets
import shutil
import threading
import time
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vecenv._core.processes import stat_of

RESULTS = ("score.json", "curve.png", "agent.mp4")
"""They describe the weights at the end, and go when training goes on."""
OPPONENTS = "opponents"
STARTING = ".starting"
"""Marks a folder as a trainer's until it has a run.json, so that its logs are known to be ours."""
_LOGS = ("logs", "tensorboard")
_CONTENTS = (
    *("latest.pt", "best.pt", "resume.pt", "curve.json", *_LOGS),
    *(OPPONENTS, *RESULTS),
)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._lease: Path | None = None

    def __str__(self) -> str:
        return str(self.path)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def remove(self, *names: str) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def save(self, name: str, content: Any) -> None:
        import torch  # Only now, as a new run imports it while its envs start.

        torch.save(content, data := io.BytesIO())
        self.replace(name, data.getvalue())

    def keep_opponents(self, weights: dict[int, Any]) -> None:
        """Have a file for each of these versions, by their steps, and for no other."""
        names = {f"{steps}.pt": own for steps, own in weights.items()}
        with self._naming(OPPONENTS):
            (self.path / OPPONENTS).mkdir(exist_ok=True)
        for name, own in names.items():
            if not self.has(f"{OPPONENTS}/{name}"):
                self.save(f"{OPPONENTS}/{name}", own)
        for path in (self.path / OPPONENTS).glob("*.pt"):
            if path.stem.isdecimal() and path.name not in names:
                path.unlink()

    def load(self, name: str) -> Any:
        import torch

        path = self.path / name
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not saved yet. Let the training run for longer.")
        data = io.BytesIO(path.read_bytes())
        try:
            if damaged := zipfile.ZipFile(data).testzip():  # torch does not look at the checksums.
                raise zipfile.BadZipFile(damaged)
            data.seek(0)
            return torch.load(data, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(
                f"{path} is damaged, or holds more than tensors and numbers, and is not loaded. "
                "Restore it from a copy."
            ) from error

    def replace(self, name: str, data: bytes) -> None:
        """A kill or a full disk leaves the earlier file whole."""
        if self._has_lost_its_lease():
            raise RuntimeError(
                f"Another vecenv train has taken {self} over while this one stood still, or the "
                "folder was removed. This one stops, and saves nothing more there."
            )
        draft = (self.path / name).with_name(f".{Path(name).name}.draft")
        try:
            with self._naming(name), draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)

    def append(self, name: str, data: bytes) -> None:
        with self._naming(name):
            (self.path / name).parent.mkdir(exist_ok=True)
            with (self.path / name).open("ab") as file:
                file.write(data)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other trainers out. A new run that fails before it has saved leaves it free."""
        was_there, had_lock = self.path.exists(), self.has(".lock")
        ours = _LOGS if self.has(STARTING) else ()
        taken = [name for name in _CONTENTS if name not in ours and self.has(name)]
        if taken and not self.has("run.json"):
            raise FileExistsError(
                f"{self} is no run, but holds {', '.join(taken)}, which a run would overwrite. "
                "Choose another folder."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with locked(self.path) as self._lease:
                if is_new := not self.has("run.json"):
                    (self.path / STARTING).touch()
                try:
                    yield
                except BaseException:
                    if not self._has_lost_its_lease():
                        if is_new and not self.has("resume.pt"):
                            self.forget_logs()
                            self.remove("run.json", STARTING)
                        if not had_lock:
                            self.remove(".lock")
                    raise
        finally:
            self._lease = None
            if not was_there:
                with contextlib.suppress(OSError):  # Only an empty folder goes.
                    self.path.rmdir()

    def forget_logs(self) -> None:
        for name in _LOGS:
            shutil.rmtree(self.path / name, ignore_errors=True)

    def _has_lost_its_lease(self) -> bool:
        return self._lease is not None and not self._lease.exists()

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write {self.path / name}: {error.strerror}. The last save is whole, and "
                "the same command resumes from it",
            ) from error


# Keeping a second trainer out of a folder, also where `flock` fails or does nothing.
#
# Each trainer writes a *lease*, a file of its own, and only then looks for others. So of two that
# start together, at least one sees the other. A lease is void once its process has ended. From
# another machine that shows only in a heartbeat which has stopped.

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
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Where it works, it is at once.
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
    """Name a process by its machine, its id and the time of its start, as an id is used again.

    A zombie is "unknown".
    """
    with contextlib.suppress(OSError):
        state, *fields = stat_of(pid)
        if state != b"Z":
            return f"{_machine()}-{pid}-{int(fields[18])}"
    return "unknown"
