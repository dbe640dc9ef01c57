"""What a user asked for: as the objects themselves, and as the names that a run can store."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vecenv._core import literals, names
from vecenv._core.literals import texts_of
from vecenv.train._setup.wrappers import STANDARD_ATARI

# A run's tasks, each an env with options of its own, and how the envs are dealt among them.

_CONFIG_FILE = re.compile(r".*?\.cfg(?=\s*,|\s*$)", re.IGNORECASE)
_QUOTED_OR_COMMA = re.compile(r"""'[^']*'|"[^"]*"|(,)(?=\s*[A-Za-z_][\w-]*\s*=)""")


@dataclass(frozen=True)
class Task:
    name: str
    """The text as the user typed it, or the key in a dict."""
    env: str
    """A file has its whole path. What has no importable name is described in angle brackets."""
    options: dict[str, str] = field(default_factory=dict)
    """Each value as a literal."""

    def __str__(self) -> str:
        return ",".join([self.env, *(f"{name}={text}" for name, text in self.options.items())])

    @staticmethod
    def parse(text: str, name: str | None = None) -> "Task":
        """Read a task from "ENV,NAME=VALUE,...". The path of a .cfg file may have commas too."""
        typed = text.strip().rstrip(",")
        found = _CONFIG_FILE.match(typed)
        is_file = found and (os.path.isabs(found[0]) or os.path.isfile(found[0]))
        first = found.end() if found and is_file else 0
        commas = [each.start() for each in _QUOTED_OR_COMMA.finditer(typed, first) if each[1]]
        bounds = zip([-1, *commas], [*commas, len(typed)], strict=True)
        env, *options = (typed[comma + 1 : end].strip() for comma, end in bounds)
        if not env or ("," in env and not is_file and not env.lower().endswith(".cfg")):
            raise ValueError(
                f"Cannot read the task {text!r}. Write ENV,NAME=VALUE,... as in "
                "doom/freedoom2,map=MAP02,skill=1, and give each task as an argument of its own."
            )
        return Task(name or typed, name_of(env), literals.assignments(options, "A task"))


def tasks_in(given: Any, argument: str) -> list[tuple[Task, Any]]:
    """Each task of the argument `env` or `test`, with what `vecenv.make` builds it from."""
    entries: list[tuple[Any, Any]]
    if isinstance(given, Mapping):
        entries = [*given.items()]
        if odd := [name for name in given if not (isinstance(name, str) and name.strip())]:
            raise TypeError(f"The keys of {argument} are the tasks' names, and not {odd[0]!r}.")
    else:
        entries = [(None, each) for each in (given if type(given) in (list, tuple) else [given])]
    tasks = []
    for name, env in entries:
        if isinstance(env, str):
            tasks.append((task := Task.parse(env, name), task.env))
        else:
            typed = os.fspath(env) if isinstance(env, os.PathLike) else name_of(env)
            tasks.append((Task(name or typed, name_of(env)), env))
    return tasks


def check_distinct(tasks: list[Task], tests: list[Task]) -> None:
    if not tasks:
        raise ValueError("There is no task to train on. Name at least one env.")
    for test in tests:
        if not test.env.startswith("<") and any(_is_same(test, task) for task in tasks):
            raise ValueError(
                f"{test.name} is trained on, so it is no held-out test. Leave it out of the tests: "
                "every training task is scored too."
            )
    for name, count in Counter(task.name for task in (*tasks, *tests)).items():
        if count > 1:
            raise ValueError(
                f"{count} tasks are called {name}. Give each task once, or from Python pass a dict "
                "with a name for each."
            )


def _is_same(one: Task, other: Task) -> bool:
    return (one.env, literals.parsed(one.options)) == (other.env, literals.parsed(other.options))


def task_of_each_env(num_envs: int, num_tasks: int) -> np.ndarray:
    """They are dealt in turn, so that every worker has its share of the slow tasks."""
    return np.arange(num_envs) % num_tasks


def name_of(value: Any) -> str:
    """The name under which a run stores an env, a wrapper, a network or an extension."""
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        is_file = text.lower().endswith(".cfg") and os.path.isfile(text)
        return os.path.abspath(text) if is_file else text
    inner = getattr(value, "func", value)
    described = getattr(inner, "__name__", getattr(inner, "id", type(inner).__name__))
    return names.importable_name(value) or f"<{described.strip('<>')}>"


# The request.


class BuiltDoom(NamedTuple):
    """The Doom game that a factory has turned out to build."""

    name: str
    """As "doom/<scenario>", or "" if the tasks have several."""
    is_match: bool
    skips_frames: bool


@dataclass(frozen=True)
class RunRequest:
    """Whatever has no name or literal is described in angle brackets, and must be given again."""

    tasks: list[Task]
    kwargs: dict[str, str] = field(default_factory=dict)
    """For every task. Each value is a literal."""
    wrappers: list[str] = field(default_factory=list)
    overrides: dict[str, Any] = field(default_factory=dict)
    network: str = ""
    init: str = ""
    tests: list[Task] = field(default_factory=list)
    extensions: list[str] = field(default_factory=list)
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of what is described in angle brackets, and of .cfg files. Earlier runs have none."""
    built_doom: BuiltDoom | None = None
    inherited_frames: dict[str, Any] | None = None
    """Doom's options for observations and actions, as in the run that `init` names. This and
    `built_doom` only choose the settings of a new run, and are not stored."""

    @property
    def title(self) -> str:
        return self.tasks[0].name if len(self.tasks) == 1 else f"{len(self.tasks)} tasks"

    @property
    def is_doom(self) -> bool:
        return all(is_named_doom(task.env) for task in self.tasks) or bool(self.built_doom)

    @property
    def scenario(self) -> str:
        """The Doom scenario that all tasks play, or "" if they differ."""
        games = {self.built_doom.name} if self.built_doom else {task.env for task in self.tasks}
        return games.pop().removeprefix("doom/") if len(games) == 1 else ""

    @property
    def is_bundled_doom(self) -> bool:
        """Whether all tasks are bundled scenarios, with nothing of the user's own in them or around
        them.
        """
        envs = [task.env for task in self.tasks]
        is_named = all(env.startswith("doom/") and not env.lower().endswith(".cfg") for env in envs)
        return is_named and not (self.wrappers or self.extensions or any(self.options_by_task))

    @property
    def is_match(self) -> bool:
        if self.built_doom:
            return self.built_doom.is_match
        return self.is_doom and any("players" in options for options in self.options_by_task)

    @property
    def is_plain_atari(self) -> bool:
        """Whether the tasks are Atari games whose frames the user has not begun to prepare."""
        has_own_frames = bool(self.wrappers) or any(
            literals.parsed(options).get(name, value) != value
            for options in self.options_by_task
            for name, value in STANDARD_ATARI.items()
        )
        return all(
            names.is_standard_atari(task.env) or (not has_own_frames and names.is_atari(task.env))
            for task in self.tasks
        )

    @property
    def options_by_task(self) -> list[dict[str, str]]:
        return [self.kwargs | task.options for task in self.tasks]

    @property
    def stored_options(self) -> list[dict[str, Any]]:
        """For each task, the values of those options that have a literal."""
        return [
            literals.parsed({name: text for name, text in texts.items() if text[:1] != "<"})
            for texts in self.options_by_task
        ]

    def differences_from(self, other: "RunRequest") -> dict[str, str]:
        here, there = self._flat(), other._flat()
        return {
            name: f"{there.get(name, 'not given')} there and {here.get(name, 'not given')} here"
            for name in there | here
            if there.get(name) != here.get(name)
        }

    def changed_contents(self, other: "RunRequest") -> list[str]:
        """The arguments that are described alike, but hold other code or values."""
        theirs = other.fingerprints
        return [name for name, own in self.fingerprints.items() if theirs.get(name, own) != own]

    def _flat(self) -> dict[str, Any]:
        kwargs = {f"the env's {name}": value for name, value in self.kwargs.items()}
        parts = {
            "ENV": " ".join(map(str, self.tasks)),
            "--test": " ".join(map(str, self.tests)),
            "--wrapper": self.wrappers,
            "--network": self.network,
            "--extension": self.extensions,
            "--init": self.init,
        }
        return {name: value for name, value in parts.items() if value} | kwargs | self.overrides


@dataclass(frozen=True)
class EnvSource:
    """What `vecenv.make` builds the envs of one task from."""

    task: Task
    env: Any
    kwargs: dict[str, Any]
    wrappers: list[Any]
    number: int | None
    """Among the training tasks. It is None for a task that is held out."""

    @property
    def description(self) -> str:
        """The task as it is typed, with all the options that the user has given it."""
        typed = {name: _as_typed(value) for name, value in self.kwargs.items()}
        is_file = os.path.isabs(self.task.env)
        typed_env = self.task.name.partition(",")[0].strip()
        is_as_typed = is_file and os.path.basename(typed_env) == os.path.basename(self.task.env)
        return str(Task("", typed_env if is_as_typed else self.task.env, typed))

    @staticmethod
    def of(
        task: Task, env: Any, kwargs: Mapping[str, Any], wrappers: list[Any], number: int | None
    ) -> "EnvSource":
        """The env and each wrapper may be given by name. The task's options prevail."""
        return EnvSource(
            task,
            names.resolve_env(env) if isinstance(env, str) else env,
            {**kwargs, **literals.parsed(task.options)},
            [names.resolve_wrapper(each) if isinstance(each, str) else each for each in wrappers],
            number,
        )


def stored_sources(
    request: RunRequest,
    tasks: list[tuple[Task, Any]],
    kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Any] | None = None,
) -> list[EnvSource]:
    """The sources of these tasks, which may be new ones.

    Each comes with its env, or with None for the one that it names.

    `wrappers` take the place of the request's, and `kwargs` come on top of all other options.
    """
    kwargs = dict(kwargs or {})
    texts = {name: text for name, text in request.kwargs.items() if name not in kwargs}
    needed = {
        "env=": [task.env for task, env in tasks if env is None],
        "wrappers=": request.wrappers * (wrappers is None),
        **{f"env_kwargs={{{name!r}: ...}}": [text] for name, text in texts.items()},
    }
    for keyword, stored in needed.items():
        if nameless := [text for text in stored if text.startswith("<")]:
            raise ValueError(
                f"This run was given {nameless[0]}, which has no importable name. From "
                f"Python, pass it again as {keyword} to vecenv.train.load_envs."
            )
    wrappers = request.wrappers if wrappers is None else listed(wrappers, "wrappers")
    numbers = {task.name: number for number, task in enumerate(request.tasks)}
    sources = []
    for task, env in tasks:
        env = task.env if env is None else env
        source = EnvSource.of(task, env, literals.parsed(texts), wrappers, numbers.get(task.name))
        sources.append(replace(source, kwargs=source.kwargs | kwargs))
    return sources


def is_named_doom(env: str) -> bool:
    return names.is_doom(env) or "vecenv/Doom" in env


def listed(values: Any, argument: str) -> list[Any]:
    if callable(values) or isinstance(values, str):
        raise TypeError(f"{argument} must be a list. Pass [{values!r}].")
    return list(values)


def fingerprints_of(arguments: Mapping[str, Any], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Fingerprints of the arguments of `train` that have no name, and of the kwargs that have no
    literal.
    """
    nameless = {key: value for key, value in arguments.items() if name_of(value).startswith("<")}
    for key, text in texts_of(kwargs).items():
        if text.startswith("<"):
            nameless[f"env_kwargs[{key!r}]"] = kwargs[key]
    if not nameless:
        return {}
    from vecenv.train._setup.fingerprint import fingerprint

    # A network's first weights may be chance, and a resume replaces them.
    return {key: fingerprint(value, weights=key != "network") for key, value in nameless.items()}


def scenario_fingerprints(tasks: list[Task]) -> dict[str, str]:
    """Fingerprints of the user's own Doom scenarios, as an edit leaves their names the same."""
    files = [Path(task.env) for task in tasks if task.env.lower().endswith(".cfg")]
    if not (files := [*filter(Path.is_file, files)]):
        return {}
    from vecenv.doom import scenario_digest

    digests = defaultdict[str, str](str)
    for file in dict.fromkeys(files):
        digests[f"scenario {file.name}"] += scenario_digest(file)
    return dict(digests)


def _as_typed(value: Any) -> str:
    is_word = isinstance(value, str) and value.isidentifier()
    needs_no_quotes = is_word and literals.parsed({"": value})[""] == value
    return value if needs_no_quotes else texts_of({"": value})[""]
