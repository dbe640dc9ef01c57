"""Where the envs and the sampler stand, so that a resumed run goes on from that very step."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vecenv import VecEnv
from vecenv.sampling import Rollout, Sampler, WorkerSampler
from vecenv.train._report import say
from vecenv.train._settings import TrainSettings


class Place:
    """A checkpoint is loaded by a replay, so envs that must not be replayed have none."""

    def __init__(
        self,
        envs: VecEnv,
        sampler: Sampler | WorkerSampler,
        settings: TrainSettings,
        known_to_load: bool,
    ) -> None:
        self._envs, self._sampler = envs, sampler
        self._verifies = not known_to_load
        """The first checkpoint only: verifying takes a second set of envs."""
        self._why_no_replay = ""
        if settings.replay is False:
            self._why_no_replay = "replay is false"
        elif settings.replay == "auto" and not settings.max_restarts:
            self._why_no_replay = "max_restarts is 0"

    def say_if_it_never_replays(self) -> str:
        """Once, as soon as that is known. The result is the cause, or nothing."""
        if not self._why_no_replay and (why := self._envs.why_no_replay()):
            self._why_no_replay = f"an env reaches outside its process: {why}"
            say(
                f"No action is played twice, since {self._why_no_replay}. After a crash or a "
                "resume, the envs begin new episodes. If a replay does no harm, set replay=true."
            )
        return self._why_no_replay and f"no action is played twice, since {self._why_no_replay}"

    def take(self) -> dict[str, Any]:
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

    def go_back_to(self, place: dict[str, Any]) -> bool:
        """False if the envs need a reset instead."""
        self._verifies = False
        why_not = self.say_if_it_never_replays() or place.get("why_not")
        if why_not is None:
            with tempfile.TemporaryDirectory() as folder:
                place["envs"].numpy().tofile(path := Path(folder, "envs.checkpoint"))
                try:
                    self._sampler.resume(self._envs.load_state(path)[0], place["sampler"])
                    return True
                except Exception as error:  # An env may raise anything in a replay.
                    why_not = _cause(error, path)
        say(
            "The weights are resumed, but the envs begin new episodes, so this run will differ "
            f"from one that was never stopped. The cause: {why_not}"
        )
        return False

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
    """For one that was played and not yet learned from, in a file that holds no NumPy."""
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
