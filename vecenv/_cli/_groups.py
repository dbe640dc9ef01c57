"""Grouping runs that differ only in their seed, and naming what sets each group apart."""

import os
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv._cli._run_files import RunIdentity
from vecenv.sampling import Evaluation


def seed_groups(identities: Sequence[RunIdentity | None]) -> list[list[int]]:
    """As positions. A seed that comes again is no further evidence, and so begins another group."""
    groups: dict[Any, list[int]] = {}
    seen: Counter[Any] = Counter()
    for position, identity in enumerate(identities):
        key: Any = position
        if identity:
            experiment = repr(sorted(identity.experiment.items()))
            seen[experiment, identity.seed] += 1
            key = experiment, seen[experiment, identity.seed]
        groups.setdefault(key, []).append(position)
    return [*groups.values()]


def settings_apart(identities: Sequence[RunIdentity]) -> list[dict[str, Any]]:
    """For each, its values of what differs among them.

    That is what the users have chosen. What follows from presets comes in only where it is needed.
    """
    experiments = [identity.experiment for identity in identities]

    def kinds(names: list[str]) -> int:
        return len({repr([own.get(name) for name in names]) for own in experiments})

    names = [*dict.fromkeys(name for own in experiments for name in own)]
    given = {name for identity in identities for name in identity.given}
    chosen = [name for name in names if name in given and kinds([name]) > 1]
    for name in names:
        if kinds([*chosen, name]) > kinds(chosen):
            chosen.append(name)
    return [{name: _shown(name, own.get(name)) for name in chosen} for own in experiments]


def label_of(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={in_words(value)}" for name, value in settings.items())


def in_words(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return " + ".join(value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _shown(name: str, value: Any) -> Any:
    if name in ("code", "inputs") and value:  # They are long, and only tell groups apart.
        return f"#{zlib.crc32(repr(value).encode()):08x}"
    if isinstance(value, list):
        return [_shown(name, each) for each in value]
    if isinstance(value, str):
        is_described = value.startswith("<") and value.endswith(">")
        return value[1:-1] if is_described else value.removeprefix(os.getcwd() + os.sep)
    return value


def mean_and_interval(values: Any) -> tuple[Any, Any, Any]:
    """Over the first axis: the mean, and the ends of its 95% interval, or NaN for one seed."""
    seeds = Evaluation(np.asarray(values, float), np.zeros(len(values)))
    return seeds.mean, *seeds.confidence_interval
