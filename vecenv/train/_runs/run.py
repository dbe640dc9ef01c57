"""A run as it is stored: `run.json` and the weights. docs/formats.md describes the format."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import vecenv
from vecenv._run_json import FORMAT, VERSION, read_run_json
from vecenv.multiagent import MultiAgentVecEnv
from vecenv.train._networks.agent import Agent
from vecenv.train._networks.encoders import Network
from vecenv.train._networks.team import Team
from vecenv.train._runs.folder import OPPONENTS, STARTING, RunFolder
from vecenv.train._setup.blueprint import MASK_SOURCES, Blueprint, Envs, spaces_of
from vecenv.train._setup.request import RunRequest, Task
from vecenv.train._setup.settings import TrainSettings, checked_overrides, checked_settings
from vecenv.train._setup.spaces import Input, Output
from vecenv.train._setup.wrappers import Statistics

_PACKAGES = ("gymnasium", "numpy", "torch", "vizdoom", "ale-py", "mujoco", "minigrid", "pettingzoo")
_REST_OF_THE_REQUEST = ("kwargs", "wrappers", "overrides", "network", "init", "extensions")
_OF_WRAPPERS = "wrappers."
_OPPONENT = re.compile(rf"{OPPONENTS}/\d+")


class Weights(NamedTuple):
    network: dict[str, Tensor]
    statistics: Statistics
    """The wrappers' own. A file has both in one dict."""

    def joined(self) -> dict[str, Tensor]:
        statistics = self.statistics.items()
        return self.network | {_OF_WRAPPERS + name: torch.tensor(each) for name, each in statistics}

    @staticmethod
    def split(joined: dict[str, Tensor]) -> "Weights":
        network = {name: t for name, t in joined.items() if not name.startswith(_OF_WRAPPERS)}
        others = {name: joined[name] for name in joined if name not in network}
        return Weights(
            network, {n.removeprefix(_OF_WRAPPERS): t.numpy() for n, t in others.items()}
        )


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    request: RunRequest
    settings: TrainSettings
    blueprint: Blueprint
    other_networks: list[Blueprint] = field(default_factory=list)
    """For agents whose spaces differ from the first one's."""

    @property
    def blueprints(self) -> list[Blueprint]:
        return [self.blueprint, *self.other_networks]

    @property
    def agent_counts(self) -> list[int]:
        """How many share each network. It is [0] for a Gymnasium env."""
        return [len(blueprint.agents) for blueprint in self.blueprints]

    @staticmethod
    def open(path: str | os.PathLike[str]) -> "Run":
        folder = RunFolder(path)
        file = folder.path / "run.json"
        if not file.is_file():
            raise FileNotFoundError(f"{path} has no run.json. Name the folder of a training run.")
        return read_run_json(file, functools.partial(_run_from, folder))

    def write(self) -> None:
        versions = {"vecenv": vecenv.__version__, "python": platform.python_version()}
        for name in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[name] = importlib.metadata.version(name)
        tasks, tests = self.request.tasks, self.request.tests
        request = {
            "env": str(tasks[0]) if len(tasks) == 1 else [*map(str, tasks)],
            "test": [*map(str, tests)],
            "names": [task.name for task in (*tasks, *tests)],
            **{name: getattr(self.request, name) for name in _REST_OF_THE_REQUEST},
        }
        saved = {
            "format": FORMAT,
            "version": VERSION,
            "versions": versions,
            "request": request,
            "fingerprints": self.request.fingerprints,
            "settings": dataclasses.asdict(self.settings),
            **dataclasses.asdict(self.blueprint),
            "other_networks": [*map(dataclasses.asdict, self.other_networks)],
        }
        self.folder.replace("run.json", json.dumps(saved, indent=1).encode())
        self.folder.remove(STARTING)

    def check_spaces(self, envs: Envs, tests: Sequence[str] = ()) -> None:
        """`tests` are the names of the held-out tasks that `envs` play, if they do."""
        ours = [name for blueprint in self.blueprints for name in blueprint.agents]
        theirs = [*map(str, envs.possible_agents)] if isinstance(envs, MultiAgentVecEnv) else []
        if sorted(ours) != sorted(theirs):
            misfits = [f"plays {ours or 'alone'}, and these envs have {theirs or 'one agent'}"]
        elif isinstance(envs, MultiAgentVecEnv):
            misfits = [b.misfit(*spaces_of(envs, a)) for b in self.blueprints for a in b.agents]
        else:
            spaces = envs.single_observation_space, envs.single_action_space
            misfits = [self.blueprint.misfit(*spaces)]
        misfit = next(filter(None, misfits), "")
        if misfit and tests:
            raise ValueError(
                f"{' and '.join(tests)} cannot be a test of this run. Its agent {misfit}. Give the "
                "test the same spaces, by an option or a wrapper, or leave it out."
            )
        if misfit:
            raise ValueError(
                f"The agent in {self.folder} {misfit}. Leave out the options that change them."
            )

    def steps_if_unfinished(self) -> int:
        """How far the run has come, or 0 if it has had all its steps, or that is not known."""
        steps = self.folder.load("resume.pt")["steps"] if self.folder.has("resume.pt") else 0
        return steps if steps < self.settings.steps else 0

    def weights(self, which: str) -> Weights:
        if which not in ("latest", "best") and not _OPPONENT.fullmatch(str(which)):
            raise ValueError(
                f"weights is 'latest', 'best' or one of self-play's 'opponents/<steps>', "
                f"not {which!r}."
            )
        joined = self.folder.load(f"{which}.pt")
        if not (isinstance(joined, dict) and all(isinstance(name, str) for name in joined)):
            raise self._another_network(f"{which}.pt")
        return Weights.split(joined)

    def team(self, which: str, network: Network | None) -> Team:
        return self.team_with(self.weights(which), network, f"{which}.pt")

    def team_with(self, weights: Weights, network: Network | None, file: str = "") -> Team:
        with torch.random.fork_rng(devices=[]):  # The caller's draws should not change.
            team = Team(self.blueprints, self.settings, network)
        self.load_into(team, weights, file)
        return team

    def agent(self, which: str, network: Network | None, name: Any = None) -> Agent:
        """The network that plays the agent of this name, or else the only one."""
        names = [blueprint.agents for blueprint in self.blueprints]
        found = [at for at, own in enumerate(names) if name is None or str(name) in own]
        if len(found) != 1:
            raise ValueError(
                f"The run in {self.folder} has a network for each of {names}. Name one of those "
                "agents, with agent= or --agent."
                if names[0]
                else f"The run in {self.folder} has one agent, so leave out its name."
            )
        return self.team(which, network).members[found[0]]

    def load_into(self, team: Team, weights: Weights, file: str) -> None:
        try:
            team.module.load_state_dict(weights.network)
        except (RuntimeError, TypeError) as error:
            raise self._another_network(file) from error

    def _another_network(self, file: str) -> ValueError:
        own = f", pass the {self.request.network} that it was trained with" * bool(
            self.request.network
        )
        return ValueError(
            f"{file} in {self.folder} holds another network than run.json describes. Undo any edit "
            f"of run.json{own}, or put the run's own weights back."
        )


def _run_from(folder: RunFolder, saved: dict[str, Any]) -> Run:
    request = _request_from(dict(saved["request"]), _fingerprints_from(saved))
    settings = saved["settings"]
    if missing := vars(TrainSettings()).keys() - settings.keys():
        raise KeyError(min(missing))
    blueprint, *others = map(_blueprint_from, [saved, *saved["other_networks"]])
    return Run(folder, request, checked_settings(settings), blueprint, others)


def _request_from(saved: dict[str, Any], fingerprints: dict[str, str]) -> RunRequest:
    env, tests = saved.pop("env"), saved.pop("test", [])
    trained = env if isinstance(env, list) else [env]
    names = saved.pop("names", [*trained, *tests])
    request = RunRequest([], **saved, fingerprints=fingerprints)
    texts = [*trained, *tests, *names, request.network, request.init, *request.wrappers]
    if not all(isinstance(x, str) for x in (*texts, *request.extensions, *request.kwargs.values())):
        raise ValueError("the request's env, kwargs, wrappers, network and init must be text")
    if not trained or len(names) != len(trained) + len(tests):
        raise ValueError("the request needs an env, and one of its names for each env and test")
    tasks = [*map(Task.parse, [*trained, *tests], names)]
    return dataclasses.replace(
        request,
        tasks=tasks[: len(trained)],
        tests=tasks[len(trained) :],
        overrides=checked_overrides(request.overrides),
    )


def _fingerprints_from(saved: dict[str, Any]) -> dict[str, str]:
    """They hold bytecode, and so say nothing to another version of Python."""
    python = saved.get("versions", {}).get("python", "").split(".")[:2]
    is_ours = python == platform.python_version().split(".")[:2]
    return dict(saved.get("fingerprints", {})) if is_ours else {}


def _blueprint_from(saved: dict[str, Any]) -> Blueprint:
    inputs = [Input(**leaf) for leaf in saved["inputs"]]
    outputs = [Output(**leaf) for leaf in saved["outputs"]]
    if not (inputs and outputs and all(map(str, [*inputs, *outputs]))):  # It reads every field.
        raise ValueError("it has no inputs or no outputs")
    if saved["masks"] not in MASK_SOURCES:
        raise ValueError(f"masks must be one of {[*MASK_SOURCES]}")
    agents = saved["agents"]
    if not (isinstance(agents, list) and all(isinstance(name, str) for name in agents)):
        raise ValueError("agents must be a list of names")
    hidden = [[*path] for path in saved.get("privileged", [])]
    return Blueprint(inputs, outputs, saved["masks"], saved["observation_space"], agents, hidden)
