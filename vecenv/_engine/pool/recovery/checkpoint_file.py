"""Checkpoint files: the journal's records, and enough about the envs to refuse the wrong ones."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vecenv._base.archive import (
    can_hold,
    read_archive_and_version,
    refusing_to_load,
    refusing_to_save,
    write_archive,
)
from vecenv._base.checks import check_seed, typed, whole_number
from vecenv._base.errors import VecEnvError, name_envs
from vecenv._data.columns import Layout
from vecenv._data.records import (
    Attribute,
    EnvHistory,
    EnvRecord,
    EnvState,
    Event,
    Midway,
    Reseed,
    RestorePoint,
)
from vecenv._data.trees import Tree, object_column
from vecenv._engine.pool.recovery.checkpoint_fields import count, numbers
from vecenv._engine.pool.recovery.checkpoint_state import (
    SharedTable,
    checked_generators,
    state_from_fields,
    state_to_fields,
)
from vecenv._engine.pool.settings import Settings
from vecenv._engine.worker.generators import checked_bit_generator
from vecenv._migrations import replay_migration, upgraded

_KIND = "checkpoint"
_VERSION = 4
_MOST_STEPS = 2_000_000
_MOST_EPISODES = 1 << 63

_ReadState = Callable[[Any], EnvState | None]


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
        tables = SharedTable(), SharedTable()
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
        drawing = [r.env_id for r in records if r.latest and r.latest.uses_globals]
        if drawing and content["workers"] != self._workers:
            raise VecEnvError(
                f"The envs of {path} draw from np.random, random or another generator that those "
                "of a worker share, so they go on exactly only with "
                f"num_workers={len(content['workers'])}. Pass that, or have them draw from "
                "self.np_random.",
                drawing,
            )
        return records

    def _records(self, content: dict[str, Any]) -> list[EnvRecord]:
        envs = content["envs"]
        if len(typed("envs", envs, list)) != self._layout.num_envs:
            raise ValueError(f"it has records of {len(envs)} envs, not {self._layout.num_envs}")
        workers = [
            count("workers", n, len(envs)) for n in typed("workers", content["workers"], list)
        ]
        read_state = functools.partial(
            state_from_fields,
            generators=checked_generators(content["generators"]),
            variables=typed("variables", content["variables"], list),
            adopts=workers == self._workers,
        )
        return [self._record(env_id, fields, read_state) for env_id, fields in enumerate(envs)]

    def _record(self, env_id: int, fields: dict[str, Any], read_state: _ReadState) -> EnvRecord:
        next_episode = count("next_episode", fields["next_episode"], _MOST_EPISODES)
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
        self, episode: dict[str, Any], next_episode: int, read_state: _ReadState
    ) -> EnvHistory:
        place = self._place(episode)
        midway = self._place(episode["midway"]) if episode["midway"] else None
        if episode["generator"] is not None:
            _check_generator(*typed("generator", episode["generator"], tuple))
        events = [*map(self._event, typed("events", episode["events"], list))]
        earlier = count("earlier", episode["earlier"], _MOST_STEPS)
        steps = sum(len(event[0]) for event in events if isinstance(event, list) and event)
        length = place.length - (midway.length if midway and not earlier else 0)
        if not length + earlier <= steps <= (_MOST_STEPS if earlier else length):
            raise ValueError(f"an episode of length {length} has {steps} actions")
        seed, state = check_seed(episode["seed"]), read_state(episode["state"])
        if midway and not state:
            raise ValueError("an episode that begins midway has no state")
        after_reset, stream = read_state(episode["after_reset"]), check_seed(episode["stream"])
        generator, options = episode["generator"], episode["options"]
        info = typed("info", episode["info"], dict)
        return EnvHistory(
            RestorePoint(seed, generator, state, options, after_reset, stream, midway, info),
            next_episode - 1 - earlier,
            events,
            steps,
            called=typed("called", episode["called"], bool),
            **place._asdict(),
        )

    def _place(self, fields: dict[str, Any]) -> Midway:
        observation = typed("observation", fields["observation"], list)
        for leaf, part in zip(self._layout.tree.leaves, observation, strict=True):
            if leaf.fixed:
                numbers("observation", part, leaf.shape)
        return Midway(
            observation,
            numbers("return", fields["return"], self._layout.reward_shape),
            count("length", fields["length"], _MOST_EPISODES),
            typed("finished", fields["finished"], bool),
        )

    def _event(self, stored: Any) -> Event:
        if type(stored) is int:
            return Reseed(count("a seed", stored, _MOST_EPISODES))
        return _unnamed(stored) if isinstance(stored, dict) else self._run(stored)

    def _run(self, columns: Any) -> list[np.ndarray]:
        run = []
        for leaf, column in zip(self._actions.leaves, typed("a run", columns, list), strict=True):
            if leaf.fixed:
                numbers("actions", column, (len(columns[0]), *leaf.shape))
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
    checked_bit_generator(typed("the generator's state", state, dict))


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


def _to_fields(record: EnvRecord, tables: tuple[SharedTable, SharedTable]) -> dict[str, Any]:
    history = record.history
    assert history is not None
    return {
        "root_seed": record.root_seed,
        "next_episode": record.next_episode,
        "task": record.task,
        "attributes": [_named(attribute) for attribute in record.attributes],
        "state": state_to_fields(record.latest, *tables),
        "episode": {
            "seed": history.restore_point.seed,
            "generator": history.restore_point.generator,
            "options": history.restore_point.options,
            "state": state_to_fields(history.restore_point.state, *tables),
            "after_reset": state_to_fields(history.restore_point.after_reset, *tables),
            "earlier": record.next_episode - 1 - history.first_episode,
            "events": _storable(history.events),
            "called": history.called,
            "stream": history.restore_point.stream,
            "midway": history.restore_point.midway and _place_fields(history.restore_point.midway),
            "info": {k: v for k, v in history.restore_point.info.items() if can_hold({k: v})},
            **_place_fields(history),
        },
    }


def _place_fields(place: EnvHistory | Midway) -> dict[str, Any]:
    return {
        "finished": place.finished,
        "observation": place.observation,
        "return": place.total_reward,
        "length": place.length,
    }


def _storable(events: list[Event]) -> list[Any]:
    """Without the calls, which are code. The runs that they parted are joined."""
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
    ((name, setting),) = typed("an attribute", fields, dict).items()
    value, outermost = typed("an attribute's setting", setting, tuple)
    return Attribute(
        typed("an attribute's name", name, str), value, typed("outermost", outermost, bool)
    )
