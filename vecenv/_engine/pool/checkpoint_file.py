"""Checkpoint files: the journal's records, and enough about the envs to refuse the wrong ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv._base.archive import read_archive, refusing_to_load, refusing_to_save, write_archive
from vecenv._base.checks import check_seed, whole_number
from vecenv._base.errors import VecEnvError, name_envs
from vecenv._data.layout import Layout
from vecenv._data.records import Attribute, EnvRecord, History
from vecenv._data.trees import Tree, object_column
from vecenv._engine.pool.settings import Settings

_KIND = "checkpoint"
_VERSION = 1
_MOST_STEPS = 2_000_000
_MOST_EPISODES = 1 << 63


class CheckpointFile:
    def __init__(self, env_name: str, layout: Layout, actions: Tree, settings: Settings) -> None:
        self._layout, self._actions = layout, actions
        self._identity = {
            "env": env_name,
            "num_envs": layout.num_envs,
            "observation_space": _describe(layout.tree),
            "action_space": _describe(actions),
            **settings.that_decide_results(),
        }

    def write(self, path: Any, records: list[EnvRecord]) -> None:
        if lost := [r.env_id for r in records if r.history and not r.history.replayable]:
            raise VecEnvError(
                f"Cannot save {path}: the current episode of {name_envs(lost)} outgrew the journal "
                "or could not be reproduced after a restart. Save again once it has ended.",
                lost,
            )
        envs = [_to_fields(record) for record in records]
        with refusing_to_save(path):
            self._records(envs)
        write_archive(path, _KIND, _VERSION, {"identity": self._identity, "envs": envs})

    def read(self, path: Any) -> list[EnvRecord]:
        content = read_archive(path, _KIND, _VERSION)
        with refusing_to_load(path, _KIND):
            differences = [
                f"{name} is {content['identity'][name]!r:.2000} there and {value!r} here"
                for name, value in self._identity.items()
                if content["identity"][name] != value
            ]
            if not differences:
                return self._records(content["envs"])
        raise ValueError(
            f"{path} was saved from other envs: {'; '.join(differences)}. "
            "Make these envs as the saved ones were made."
        )

    def _records(self, envs: Any) -> list[EnvRecord]:
        if len(_typed("envs", envs, list)) != self._layout.num_envs:
            raise ValueError(f"it has records of {len(envs)} envs, not {self._layout.num_envs}")
        return [self._record(env_id, fields) for env_id, fields in enumerate(envs)]

    def _record(self, env_id: int, fields: dict[str, Any]) -> EnvRecord:
        return EnvRecord(
            env_id,
            check_seed(fields["root_seed"]),
            _count("next_episode", fields["next_episode"], _MOST_EPISODES),
            fields["task"],
            [_unnamed(entry) for entry in _typed("attributes", fields["attributes"], list)],
            self._history(fields["episode"]),
        )

    def _history(self, episode: dict[str, Any]) -> History:
        observation = _typed("observation", episode["observation"], list)
        for leaf, part in zip(self._layout.tree.leaves, observation, strict=True):
            if leaf.fixed:
                _check_numbers("observation", part, leaf.shape)
        _check_numbers("return", episode["return"], self._layout.reward_shape)
        if episode["generator"] is not None:
            _check_generator(*_typed("generator", episode["generator"], tuple))
        events = [
            _unnamed(event) if isinstance(event, dict) else self._run(event)
            for event in _typed("events", episode["events"], list)
        ]
        length = _count("length", episode["length"], _MOST_STEPS)
        steps = sum(len(event[0]) for event in events if isinstance(event, list) and event)
        if steps != length:
            raise ValueError(f"an episode of length {length} has {steps} actions")
        return History(
            check_seed(episode["seed"]),
            episode["generator"],
            episode["options"],
            events,
            finished=_typed("finished", episode["finished"], bool),
            observation=observation,
            total_reward=episode["return"],
            length=length,
        )

    def _run(self, columns: Any) -> list[np.ndarray]:
        run = []
        for leaf, column in zip(self._actions.leaves, _typed("a run", columns, list), strict=True):
            if leaf.fixed:
                _check_numbers("actions", column, (len(columns[0]), *leaf.shape))
            elif len(_typed("actions", column, list)) != len(columns[0]):
                raise ValueError("the parts of a run of actions differ in length")
            run.append(np.asarray(column) if leaf.fixed else object_column(column))
        return run


def _describe(tree: Tree) -> list[str]:
    """Stable across processes and versions, which a space's `repr` is not."""
    return [
        f"{leaf.label('')}{type(leaf.space).__name__} {leaf.space.shape} {leaf.space.dtype}"
        for leaf in tree.leaves
    ]


def _typed(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def _count(name: str, value: Any, most: int) -> int:
    if whole_number(name, value, 0) > most:
        raise ValueError(f"{name} must be at most {most:,}")
    return int(value)


def _check_generator(state: Any, seed: Any) -> None:
    if seed is not None:
        whole_number("the generator's seed", seed, -1)  # Gymnasium's mark for an unknown seed.
    name = _typed("the generator's state", state, dict)["bit_generator"]
    if name not in [kind.__name__ for kind in _subclasses(np.random.BitGenerator)]:
        raise ValueError(f"{name!r} is no bit generator of NumPy or of an imported package")
    if hasattr(np.random, name):
        getattr(np.random, name)(0).state = state
        # NumPy would read memory at these two positions unchecked.
        _count("the generator's pos", state["state"].get("pos", 0), 624)
        _count("the generator's buffer_pos", state.get("buffer_pos", 0), 4)


def _subclasses(base: type[Any]) -> Iterator[type[Any]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


def _check_numbers(name: str, value: Any, shape: tuple[int, ...]) -> None:
    if np.shape(value) != shape or np.asarray(value).dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numbers of shape {shape}")


def _to_fields(record: EnvRecord) -> dict[str, Any]:
    history = record.history
    assert history is not None
    return {
        "root_seed": record.root_seed,
        "next_episode": record.next_episode,
        "task": record.task,
        "attributes": [_named(attribute) for attribute in record.attributes],
        "episode": {
            "seed": history.seed,
            "generator": history.generator,
            "options": history.options,
            "events": [
                _named(event)
                if isinstance(event, Attribute)
                else [list(column) if column.dtype.hasobject else column for column in event]
                for event in history.events
            ],
            "finished": history.finished,
            "observation": history.observation,
            "return": history.total_reward,
            "length": history.length,
        },
    }


def _named(attribute: Attribute) -> dict[str, Any]:
    """Keyed by its name, so that a value which cannot be saved is refused by that name."""
    return {attribute.name: (attribute.value, attribute.outermost)}


def _unnamed(fields: dict[str, Any]) -> Attribute:
    ((name, setting),) = _typed("an attribute", fields, dict).items()
    value, outermost = _typed("an attribute's setting", setting, tuple)
    return Attribute(
        _typed("an attribute's name", name, str), value, _typed("outermost", outermost, bool)
    )
