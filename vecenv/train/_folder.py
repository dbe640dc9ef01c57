"""The files of a run: writing them whole, reading them checked, and keeping other trainers out."""

import contextlib
import io
import os
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vecenv.train._lock import locked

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
