"""The folder of a run: a stored format, which docs/formats.md describes."""

import dataclasses
import fcntl
import importlib.metadata
import io
import json
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gymnasium.vector import VectorEnv

import vecenv
from vecenv.torch import TorchPolicy
from vecenv.train._agent import Agent
from vecenv.train._settings import Request, Settings
from vecenv.train._spaces import Input, Output, inputs_of, output_of

_FORMAT, _VERSION = "vecenv run", 1
_CONTENTS = (
    "latest.pt",
    "best.pt",
    "resume.pt",
    "logs",
    "tensorboard",
    "curve.png",
    "agent.mp4",
    "score.json",
)


@dataclass(frozen=True)
class Run:
    folder: Path
    request: Request
    settings: Settings
    inputs: list[Input]
    output: Output

    @staticmethod
    def open(folder: str | os.PathLike[str]) -> "Run":
        path = Path(folder, "run.json")
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} has no run.json. Name the --out folder of a vecenv train."
            )
        try:
            saved = json.loads(path.read_bytes())
            if (saved["format"], saved["version"]) == (_FORMAT, _VERSION):
                inputs = [Input(**leaf) for leaf in saved["inputs"]]
                request, settings = Request(**saved["request"]), Settings(**saved["settings"])
                return Run(Path(folder), request, settings, inputs, Output(**saved["output"]))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged or is not vecenv's ({error!r}). Restore it from a copy."
            ) from None
        raise ValueError(
            f"{path} is a {saved['format']!r} of version {saved['version']!r}, and this vecenv "
            f"reads a {_FORMAT!r} up to version {_VERSION}. Upgrade vecenv."
        )

    @staticmethod
    def resumed(folder: Path, request: Request) -> "Run | None":
        """The run that this same request began in `folder`, or None if the folder is free."""
        if not (folder / "run.json").exists():
            if taken := [name for name in _CONTENTS if (folder / name).exists()]:
                raise FileExistsError(
                    f"{folder} is no run, but holds {', '.join(taken)}, which a run would "
                    "overwrite. Choose another --out."
                )
            return None
        run = Run.open(folder)
        there, here = (_flat(each) for each in (run.request, request))
        if differences := [
            f"{name} is {there.get(name, 'not given')} there and {here.get(name, 'not given')} here"
            for name in {**there, **here}
            if there.get(name) != here.get(name)
        ]:
            raise FileExistsError(
                f"{folder} holds another run: {'; '.join(differences)}. To resume it, repeat its "
                "command. For a new run, choose another --out."
            )
        return run

    def write(self) -> None:
        packages = ("gymnasium", "numpy", "torch", "vizdoom")
        versions = {"vecenv": vecenv.__version__, "python": platform.python_version()}
        versions |= {name: importlib.metadata.version(name) for name in packages}
        fields = dataclasses.asdict(self)
        del fields["folder"]
        saved = {"format": _FORMAT, "version": _VERSION, "versions": versions, **fields}
        self.replace_file("run.json", json.dumps(saved, indent=1).encode())

    def check_spaces(self, envs: VectorEnv) -> None:
        inputs = list(inputs_of(envs.single_observation_space))
        if (inputs, output_of(envs.single_action_space)) != (self.inputs, self.output):
            shapes = ", ".join(str(tuple(leaf.shape)) for leaf in self.inputs)
            raise ValueError(
                f"The agent in {self.folder} has other spaces than these envs, which observe "
                f"{envs.single_observation_space} and take {envs.single_action_space}. It was "
                f"trained on shapes {shapes}, with actions from {self.output.low} to "
                f"{self.output.high}. Leave out the options that change them."
            )

    def save(self, name: str, content: Any) -> None:
        data = io.BytesIO()
        torch.save(content, data)
        self.replace_file(name, data.getvalue())

    def load(self, name: str) -> Any:
        path = self.folder / name
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not saved yet. Let vecenv train run for longer.")
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(
                f"{path} is damaged, or holds more than tensors and numbers, and is not loaded. "
                "Restore it from a copy."
            ) from error

    def replace_file(self, name: str, data: bytes) -> None:
        """A kill or a full disk leaves the earlier file whole."""
        draft = self.folder / f".{name}.draft"
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.folder / name)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other trainers out. A new run that fails before it has saved leaves the folder free."""
    was_there, is_new = folder.exists(), not (folder / "run.json").exists()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        try:  # Forked workers do not inherit this kind of lock, and it ends with the process.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise RuntimeError(
                f"Another vecenv train is running in {folder}. Stop it, or choose another --out."
            ) from None
        try:
            yield
        finally:
            if is_new and not (folder / "latest.pt").exists():
                for name in ("logs", "tensorboard"):
                    shutil.rmtree(folder / name, ignore_errors=True)
                for name in ("run.json", ".lock"):
                    (folder / name).unlink(missing_ok=True)
                if not was_there and not any(folder.iterdir()):
                    folder.rmdir()


def load_policy(
    run: str | os.PathLike[str], weights: str = "latest", *, greedy: bool = False
) -> TorchPolicy:
    """The agent that `vecenv train` left in the folder `run`, as a policy for the samplers.

    Args:
        run: The folder. Nothing in it is run as code.
        weights: "latest", or "best" for those with the highest recent return in training.
        greedy: Take the likeliest action, and draw none.
    """
    if weights not in ("latest", "best"):
        raise ValueError(f"weights is 'latest' or 'best', not {weights!r}.")
    saved = Run.open(run)
    with torch.random.fork_rng(
        devices=[]
    ):  # Loading is no reason for the caller's draws to change.
        agent = Agent(saved.inputs, saved.output, saved.settings)
    try:
        agent.load_state_dict(saved.load(f"{weights}.pt"))
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"{weights}.pt in {run} holds another network than run.json describes. Undo any edit "
            "of run.json, or put the run's own weights back."
        ) from error
    agent.greedy = greedy
    return agent.policy()


def _flat(request: Request) -> dict[str, Any]:
    kwargs = {f"--kwarg {name}": value for name, value in request.kwargs.items()}
    return {"ENV": request.env, "--wrapper": request.wrappers, **kwargs, **request.overrides}
