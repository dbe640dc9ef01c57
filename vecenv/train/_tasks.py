"""A run's tasks, each an env with options of its own, and how the envs are dealt among them."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecenv._base import literals, names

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
        """From "ENV,NAME=VALUE,...". The path of a .cfg file may have commas too."""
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
    """Of an env, a wrapper, a network or an extension."""
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        is_file = text.lower().endswith(".cfg") and os.path.isfile(text)
        return os.path.abspath(text) if is_file else text
    inner = getattr(value, "func", value)
    described = getattr(inner, "__name__", getattr(inner, "id", type(inner).__name__))
    return names.importable_name(value) or f"<{described.strip('<>')}>"
