"""Resuming at the very step of the last save: the envs, the sampler and the logs."""

import dataclasses
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vecenv import VecEnv
from vecenv.sampling import Rollout, Sampler, WorkerSampler
from vecenv.train._networks.attributes import Packer
from vecenv.train._runs.report import say
from vecenv.train._setup.envs import env_seeds
from vecenv.train._setup.settings import TrainSettings

# Where the envs and the sampler stand, so that a resumed run goes on from that very step.


class EnvCheckpoints:
    """A checkpoint is loaded by a replay, so envs that must not be replayed have none."""

    def __init__(
        self,
        envs: VecEnv,
        sampler: Sampler | WorkerSampler,
        settings: TrainSettings,
        known_to_load: bool,
        has_curriculum: bool,
    ) -> None:
        self._envs, self._sampler, self._settings = envs, sampler, settings
        self._has_curriculum = has_curriculum
        self._verifies = not known_to_load
        """The first checkpoint only: verifying takes a second set of envs."""
        self._why_no_replay = ""
        if settings.replay is False:
            self._why_no_replay = "replay is false"
        elif settings.replay == "auto" and not settings.max_restarts:
            self._why_no_replay = "max_restarts is 0"

    def say_if_it_never_replays(self) -> str:
        """Tell the user once if actions are never replayed, as soon as that is known.

        Returns the cause, or nothing.
        """
        if not self._why_no_replay and (why := self._envs.why_no_replay()):
            self._why_no_replay = f"an env reaches outside its process: {why}"
            say(
                f"No action is played twice, since {self._why_no_replay}. After a crash or a "
                "resume, the envs begin new episodes. If a replay does no harm, set replay=true."
            )
        return self._why_no_replay and f"no action is played twice, since {self._why_no_replay}"

    def take(self) -> dict[str, Any]:
        saved = self._checkpoint()
        if self._has_curriculum and (packer := Packer()).can_pack(
            own := self._envs._lasting_settings()
        ):
            saved["curriculum"] = packer.pack(own)
        return saved

    def _checkpoint(self) -> dict[str, Any]:
        if why_not := self.say_if_it_never_replays():
            return {"why_not": why_not}
        verifies, self._verifies = self._verifies, False
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "envs.checkpoint")
            why_not = self._save(path, verifies)
            if why_not and verifies:
                say(
                    "If this run is stopped, its weights will resume, but its envs may have to "
                    f"begin new episodes. The cause: {why_not}"
                )
                why_not = self._save(path, verify=False)
            if why_not:
                return {"why_not": why_not}
            checkpoint = torch.from_numpy(np.fromfile(path, np.uint8))
        return {"envs": checkpoint, "sampler": self._sampler.state_dict()}

    def go_back_to(self, saved: dict[str, Any], steps: int) -> None:
        self._verifies = False
        why_not = self.say_if_it_never_replays() or saved.get("why_not")
        if why_not is None:
            with tempfile.TemporaryDirectory() as folder:
                saved["envs"].numpy().tofile(path := Path(folder, "envs.checkpoint"))
                try:
                    self._sampler.resume(self._envs.load_state(path)[0], saved["sampler"])
                    return
                except Exception as error:  # An env may raise anything in a replay.
                    why_not = _cause(error, path)
        say(
            "The weights are resumed, but the envs begin new episodes, so this run will differ "
            f"from one that was never stopped. The cause: {why_not}"
        )
        seeds = env_seeds(self._settings.seed, self._envs.num_envs, steps)
        self._sampler.resume(self._reset(saved, seeds))

    def _reset(self, saved: dict[str, Any], seeds: list[int]) -> Any:
        """Reset the envs with the tasks and attributes that a curriculum had given the envs."""
        if "curriculum" not in saved:
            if self._has_curriculum:
                say("The envs lack what between_rollouts had set, as that could not be saved.")
            return self._envs.reset(seed=seeds)[0]
        tasks, attributes = zip(*Packer().unpack(saved["curriculum"]), strict=True)
        for env_id, own in enumerate(attributes):
            for name, value in own.items():
                self._envs.set_attr(name, [value], env_id)
        return self._envs.reset_task(tasks, seed=seeds)[0]

    def _save(self, path: Path, verify: bool) -> str:
        try:
            self._envs.save_state(path, verify)
        except (RuntimeError, TypeError, ValueError) as error:
            return _cause(error, path)
        return ""


def _cause(error: Exception, path: Path) -> str:
    text = str(error) or type(error).__name__
    return text.replace(str(path), "the checkpoint").removesuffix(" No file was changed.")


def rollout_to_tensors(rollout: Rollout) -> dict[str, Any]:
    """Convert a rollout that is not yet learned from, for a file that holds no NumPy."""
    return {each.name: _stored(getattr(rollout, each.name)) for each in dataclasses.fields(rollout)}


def rollout_from_tensors(stored: dict[str, Any]) -> Rollout:
    return Rollout(**{name: _loaded(value) for name, value in stored.items()})


def _stored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stored(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_stored, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [value.shape, [*map(str, value.flat)]]
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _loaded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _loaded(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_loaded, value))
    if isinstance(value, list):
        return np.array(value[1], object).reshape(value[0])
    return value.numpy() if isinstance(value, torch.Tensor) else value


# Taking a run's logs back to its last save, so that a resume logs no episode a second time.

LogEnds = dict[str, tuple[int, int]]
"""For each log, its size and a checksum of its last bytes."""
_NAMES = {
    "logs": re.compile(r"\d+(\.\d+)?\.monitor\.csv"),
    "tensorboard": re.compile(r"events\.out\.tfevents\.[\d.]+\.vecenv"),
}
_CHECKED_BYTES = 64


def log_ends(folder: Path, subfolder: str = "") -> LogEnds:
    names = [name for name in _logs_in(folder) if name.startswith(subfolder)]
    sizes = {name: (folder / name).stat().st_size for name in names}
    return {name: (size, _checksum(folder / name, size)) for name, size in sizes.items()}


def rewind_logs(folder: Path, ends: LogEnds | None) -> None:
    """Call it before new envs begin their own files. Saves of earlier releases have no `ends`."""
    if ends is None:
        return
    for name in _logs_in(folder):
        path = folder / name
        if name not in ends:
            path.unlink()
            continue
        size, checksum = ends[name]
        # A file that was edited since would be cut in the wrong place.
        if path.stat().st_size > size and _checksum(path, size) == checksum:
            with path.open("r+b") as file:
                file.truncate(size)


def _logs_in(folder: Path) -> list[str]:
    """The log files that the trainer has written there."""
    return [
        f"{subfolder}/{path.name}"
        for subfolder, pattern in _NAMES.items()
        for path in (folder / subfolder).glob("*")
        if pattern.fullmatch(path.name)
    ]


def _checksum(path: Path, end: int) -> int:
    with path.open("rb") as file:
        start = file.seek(max(end - _CHECKED_BYTES, 0))
        return zlib.crc32(file.read(end - start))
