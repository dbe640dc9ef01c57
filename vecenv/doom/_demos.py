"""One ViZDoom demo file for each episode."""

import os
import secrets
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class _Recording:
    draft: Path
    start_checksum: int
    action_checksum: int | None = None
    """None until the first step."""


class Demos:
    """The engine writes a demo when the next episode begins, or when it exits.

    A name follows from the episode's seed and actions. So envs can share a folder, no other
    episode's file is overwritten, and an episode that is replayed after a crash is kept once.
    """

    def __init__(self, folder: Any, scenario: str) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"demo_dir is the path of a folder, not {folder!r}.")
        self._folder = Path(folder).expanduser().absolute()
        self._scenario = scenario
        self._recordings: list[_Recording] = []
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._new_draft()
            draft.touch()
            draft.unlink()
        except OSError as error:
            message = f"Cannot write demos in {self._folder}: {error.strerror}. Correct demo_dir"
            raise OSError(error.errno, message) from None

    def begin(self, start: object) -> Path:
        """Where the engine is to record the episode that `start` determines."""
        self._recordings.append(_Recording(self._new_draft(), zlib.crc32(repr(start).encode())))
        return self._recordings[-1].draft

    def add_step(self, buttons: list[float], tics: int) -> None:
        recording = self._recordings[-1]
        held = repr(buttons).encode() * tics
        recording.action_checksum = zlib.crc32(held, recording.action_checksum or 0)

    @property
    def current(self) -> Path:
        return self._path_of(self._recordings[-1])

    def collect(self, still_recording: bool) -> None:
        """Name the demos that the engine has written. One without a step is no episode."""
        while len(self._recordings) > still_recording:
            recording = self._recordings.pop(0)
            if recording.action_checksum is None:
                recording.draft.unlink(missing_ok=True)
            elif recording.draft.exists():
                recording.draft.replace(self._path_of(recording))
            else:
                warnings.warn(
                    f"The demo {self._path_of(recording)} was not written. Its engine died, the "
                    "disk is full, or the folder is gone.",
                    stacklevel=2,
                )

    def _new_draft(self) -> Path:
        return self._folder / f".{secrets.token_hex(6)}.draft"

    def _path_of(self, recording: _Recording) -> Path:
        checksums = f"{recording.start_checksum:08x}-{recording.action_checksum:08x}"
        return self._folder / f"{self._scenario}-{checksums}.lmp"
