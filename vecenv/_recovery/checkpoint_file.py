"""Checkpoint files: the journal's records, and enough about the envs to refuse the wrong ones."""

import functools
import itertools
import marshal
import pickle
import random
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from vecenv._core.archive import (
    can_hold,
    read_archive_and_version,
    refusing_to_load,
    refusing_to_save,
    write_archive,
)
from vecenv._core.checks import check_seed, typed, whole_number
from vecenv._core.columns import Layout
from vecenv._core.errors import VecEnvError, name_envs
from vecenv._core.pickling import dumps
from vecenv._core.records import (
    Attribute,
    EnvHistory,
    EnvRecord,
    EnvState,
    Event,
    FirstReset,
    Midway,
    Reseed,
    RestorePoint,
)
from vecenv._core.trees import Tree, object_column
from vecenv._engine.pool.settings import Settings
from vecenv._engine.worker.generators import checked_bit_generator
from vecenv._migrations.checkpoints import replay_migration, state_migration, upgraded, version_of

_KIND = "checkpoint"
_VERSION = 4
_MOST_STEPS = 2_000_000
_MOST_EPISODES = 1 << 63

_ReadState = Callable[[Any], EnvState | None]


class _StoredState(msgspec.Struct):
    """An `EnvState` in a file. `generators` and `variables` are rows of the shared tables."""

    attributes: dict[str, Any]
    left: list[str]
    sharing: list[str]
    digests: dict[str, int]
    unstored: dict[str, int]
    set_orders: dict[str, int]
    state_dicts: dict[str, Any]
    first_reset: tuple[Any, bool] | None
    complete: bool
    generators: Annotated[int, msgspec.Meta(ge=0)] | None
    uses_globals: bool
    simulators: dict[str, Any]
    layers: tuple[str, ...]
    caches: tuple[str, ...]
    variables: Annotated[int, msgspec.Meta(ge=0)] | None
    version: int


class _StoredEpisode(msgspec.Struct):
    """An `EnvHistory` in a file, but for its position. What is `Any` may be a NumPy number."""

    seed: Any
    generator: tuple[dict[str, Any], Any] | None
    options: Any
    state: Any
    after_reset: Any
    earlier: Any
    events: list[Any]
    called: bool
    stream: Any
    midway: dict[str, Any] | None
    info: dict[Any, Any]


class _SharedTable:
    """States of the workers' generators or variables. Many records share one, and name its row."""

    def __init__(self) -> None:
        self.rows: list[Any] = []
        self._numbers: dict[bytes, int] = {}

    def row_of(self, states: Any) -> int | None:
        if states is None:
            return None
        number = self._numbers.setdefault(marshal.dumps(states, 2), len(self.rows))
        if number == len(self.rows):
            self.rows.append(states)
        return number


def _checked_generators(rows: Any) -> list[Any]:
    for numpy_state, python_state, torch_state in typed("generators", rows, list):
        checked_bit_generator(numpy_state)
        random.Random().setstate(python_state)
        typed("torch's generator", torch_state or b"", bytes)
    return list(rows)


def _state_to_fields(
    state: EnvState | None, generators: _SharedTable, variables: _SharedTable
) -> dict[str, Any] | None:
    if state is None:
        return None
    fields = state._asdict()
    del fields["error"], fields["hash_seed"], fields["migration"]
    return fields | {
        "state_dicts": {name: pickle.loads(each) for name, each in state.state_dicts.items()},
        "first_reset": state.first_reset and tuple(state.first_reset),
        "generators": generators.row_of(state.generators),
        "variables": variables.row_of(_state_to_fields(state.variables, generators, variables)),
        "layers": [*state.layers],
        "caches": [*state.caches],
        "simulators": dict(state.simulators),
        "version": version_of(state.migration),
    }


def _state_from_fields(
    fields: Any, generators: list[Any], variables: list[Any], adopts: bool
) -> EnvState | None:
    """`adopts`: whether the workers take over the global generators."""
    if fields is None:
        return None
    stored = msgspec.convert(fields, _StoredState)
    states = None if stored.generators is None else generators[stored.generators]
    shared = None if stored.variables is None else variables[stored.variables]
    first = stored.first_reset
    return EnvState(
        stored.attributes,
        stored.left,
        stored.sharing,
        stored.digests,
        stored.unstored,
        stored.set_orders,
        {name: dumps(state) for name, state in stored.state_dicts.items()},
        FirstReset(check_seed(first[0]), first[1]) if first else None,
        stored.complete,
        generators=states if adopts else None,
        uses_globals=stored.uses_globals,
        simulators=stored.simulators,
        layers=stored.layers,
        caches=stored.caches,
        variables=_state_from_fields(shared, [], [], adopts),
        migration=state_migration(stored.version),
    )


class CheckpointFile:
    """`workers` has the number of envs in each worker process."""

    def __init__(
        self, env_name: str, layout: Layout, actions: Tree, settings: Settings, workers: list[int]
    ) -> None:
        self._layout, self._actions, self._workers = layout, actions, workers
        self.identity = {
            "env": env_name,
            "num_envs": layout.num_envs,
            "observation_space": _describe(layout.tree),
            "action_space": _describe(actions),
            **settings.that_decide_results(),
        }

    def write(
        self, path: Any, records: list[EnvRecord], check: Callable[[Path], None] | None
    ) -> None:
        """`check` sees the whole file before it replaces an earlier one."""
        _check_complete(path, records)
        tables = _SharedTable(), _SharedTable()
        content = {
            "identity": self.identity,
            "envs": [_to_fields(record, tables) for record in records],
            "workers": self._workers,
            "generators": tables[0].rows,
            "variables": tables[1].rows,
        }
        with refusing_to_save(path):
            self._records(content)
        write_archive(path, _KIND, _VERSION, content, check)

    def read(self, path: Any) -> list[EnvRecord]:
        content, version = read_archive_and_version(path, _KIND, _VERSION)
        with refusing_to_load(path, _KIND):
            differences = [
                f"{name} is {content['identity'][name]!r:.2000} there and {value!r} here"
                for name, value in self.identity.items()
                if content["identity"][name] != value
            ]
            if not differences:
                content = upgraded(content, version)
                records = self._records(content)
                for record in records:
                    record.migration = replay_migration(version)
                    record.has_other_neighbours = (
                        len(records) > 1 and content["workers"] != self._workers
                    )
        if differences:
            raise ValueError(
                f"{path} was saved from other envs: {'; '.join(differences)}. "
                "Make these envs as the saved ones were made."
            )
        sharing = [r.env_id for r in records if r.latest and r.latest.uses_globals]
        if sharing and content["workers"] != self._workers:
            raise VecEnvError(
                f"The envs of {path} draw from np.random, random or another generator that those "
                "of a worker share, so they go on exactly only with "
                f"num_workers={len(content['workers'])}. Pass that, or have them draw from "
                "self.np_random.",
                sharing,
            )
        return records

    def _records(self, content: dict[str, Any]) -> list[EnvRecord]:
        envs = content["envs"]
        if len(typed("envs", envs, list)) != self._layout.num_envs:
            raise ValueError(f"it has records of {len(envs)} envs, not {self._layout.num_envs}")
        workers = [
            _count("workers", n, len(envs)) for n in typed("workers", content["workers"], list)
        ]
        read_state = functools.partial(
            _state_from_fields,
            generators=_checked_generators(content["generators"]),
            variables=typed("variables", content["variables"], list),
            adopts=workers == self._workers,
        )
        return [self._record(env_id, fields, read_state) for env_id, fields in enumerate(envs)]

    def _record(self, env_id: int, fields: dict[str, Any], read_state: _ReadState) -> EnvRecord:
        next_episode = _count("next_episode", fields["next_episode"], _MOST_EPISODES)
        return EnvRecord(
            env_id,
            check_seed(fields["root_seed"]),
            next_episode,
            fields["task"],
            [_unnamed(entry) for entry in typed("attributes", fields["attributes"], list)],
            self._history(fields["episode"], next_episode, read_state),
            read_state(fields["state"]),
        )

    def _history(
        self, fields: dict[str, Any], next_episode: int, read_state: _ReadState
    ) -> EnvHistory:
        episode, position = msgspec.convert(fields, _StoredEpisode), self._position(fields)
        midway = self._position(episode.midway) if episode.midway else None
        if episode.generator:
            _check_generator(*episode.generator)
        events = [*map(self._event, episode.events)]
        earlier = _count("earlier", episode.earlier, _MOST_STEPS)
        steps = sum(len(event[0]) for event in events if isinstance(event, list) and event)
        length = position.length - (midway.length if midway and not earlier else 0)
        if not length + earlier <= steps <= (_MOST_STEPS if earlier else length):
            raise ValueError(f"an episode of length {length} has {steps} actions")
        state = read_state(episode.state)
        if midway and not state:
            raise ValueError("an episode that begins midway has no state")
        restore_point = RestorePoint(
            check_seed(episode.seed),
            episode.generator,
            state,
            episode.options,
            read_state(episode.after_reset),
            check_seed(episode.stream),
            midway,
            episode.info,
        )
        first_episode = next_episode - 1 - earlier
        return EnvHistory(
            restore_point, first_episode, events, steps, called=episode.called, **position._asdict()
        )

    def _position(self, fields: dict[str, Any]) -> Midway:
        observation = typed("observation", fields["observation"], list)
        for leaf, part in zip(self._layout.tree.leaves, observation, strict=True):
            if leaf.fixed:
                _numbers_of_shape("observation", part, leaf.shape)
        return Midway(
            observation,
            _numbers_of_shape("return", fields["return"], self._layout.reward_shape),
            _count("length", fields["length"], _MOST_EPISODES),
            typed("finished", fields["finished"], bool),
        )

    def _event(self, stored: Any) -> Event:
        if type(stored) is int:
            return Reseed(_count("a seed", stored, _MOST_EPISODES))
        return _unnamed(stored) if isinstance(stored, dict) else self._run(stored)

    def _run(self, columns: Any) -> list[np.ndarray]:
        run = []
        for leaf, column in zip(self._actions.leaves, typed("a run", columns, list), strict=True):
            if leaf.fixed:
                _numbers_of_shape("actions", column, (len(columns[0]), *leaf.shape))
            elif len(typed("actions", column, list)) != len(columns[0]):
                raise ValueError("the parts of a run of actions differ in length")
            run.append(np.asarray(column) if leaf.fixed else object_column(column))
        return run


def _describe(tree: Tree) -> list[str]:
    """Stable across processes and versions, which a space's `repr` is not."""
    return [
        f"{leaf.label('')}{type(leaf.space).__name__} {leaf.space.shape} {leaf.space.dtype}"
        for leaf in tree.leaves
    ]


def _check_generator(state: Any, seed: Any) -> None:
    if seed is not None:
        whole_number("the generator's seed", seed, -1)  # Gymnasium's mark for an unknown seed.
    checked_bit_generator(state)


def _check_complete(path: Any, records: list[EnvRecord]) -> None:
    if lost := [r.env_id for r in records if r.history and r.history.lost]:
        raise VecEnvError(
            f"Cannot save {path}: the current episode of {name_envs(lost)} outgrew the journal "
            "or could not be reproduced after a restart. Save again once it has ended.",
            lost,
        )
    for record in records:
        for state in (record.latest, record.history and record.history.restore_point.state):
            if state and state.error:
                raise VecEnvError(
                    f"Cannot save {path}: in env {record.env_id}, {state.error}. Have it return "
                    "numbers, strings and NumPy arrays, in lists and dicts.",
                    [record.env_id],
                )


def _to_fields(record: EnvRecord, tables: tuple[_SharedTable, _SharedTable]) -> dict[str, Any]:
    history = record.history
    assert history is not None
    return {
        "root_seed": record.root_seed,
        "next_episode": record.next_episode,
        "task": record.task,
        "attributes": [_named(attribute) for attribute in record.attributes],
        "state": _state_to_fields(record.latest, *tables),
        "episode": {
            "seed": history.restore_point.seed,
            "generator": history.restore_point.generator,
            "options": history.restore_point.options,
            "state": _state_to_fields(history.restore_point.state, *tables),
            "after_reset": _state_to_fields(history.restore_point.after_reset, *tables),
            "earlier": record.next_episode - 1 - history.first_episode,
            "events": _storable(history.events),
            "called": history.called,
            "stream": history.restore_point.stream,
            "midway": history.restore_point.midway
            and _position_fields(history.restore_point.midway),
            "info": {k: v for k, v in history.restore_point.info.items() if can_hold({k: v})},
            **_position_fields(history),
        },
    }


def _position_fields(position: EnvHistory | Midway) -> dict[str, Any]:
    return {
        "finished": position.finished,
        "observation": position.observation,
        "return": position.total_reward,
        "length": position.length,
    }


def _storable(events: list[Event]) -> list[Any]:
    """The events without the calls, which are code.

    Runs of actions that a call has parted are joined.
    """
    stored: list[Any] = []
    plain: list[Any] = [event for event in events if isinstance(event, list | Attribute | Reseed)]
    for dtypes, alike in itertools.groupby(plain, _dtypes_of):
        if dtypes is None:
            stored += [each.seed if isinstance(each, Reseed) else _named(each) for each in alike]
        else:
            columns = map(np.concatenate, zip(*alike, strict=True))
            stored.append(
                [list(column) if column.dtype.hasobject else column for column in columns]
            )
    return stored


def _dtypes_of(event: Event) -> list[Any] | None:
    return [column.dtype for column in event] if isinstance(event, list) else None


def _named(attribute: Attribute) -> dict[str, Any]:
    """Keyed by its name, so that a value which cannot be saved is refused by that name."""
    return {attribute.name: (attribute.value, attribute.outermost)}


def _unnamed(fields: dict[str, Any]) -> Attribute:
    ((name, (value, outermost)),) = msgspec.convert(fields, dict[str, tuple[Any, bool]]).items()
    return Attribute(name, value, outermost)


# Checks of what a checkpoint file holds. Each returns its value, or raises a `ValueError`.


def _count(name: str, value: Any, most: int) -> int:
    if whole_number(name, value, 0) > most:
        raise ValueError(f"{name} must be at most {most:,}")
    return int(value)


def _numbers_of_shape(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    if np.shape(value) != shape or np.asarray(value).dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numbers of shape {shape}")
    return value
