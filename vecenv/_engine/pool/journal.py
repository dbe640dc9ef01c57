"""What the parent remembers of each env, so that a new worker can take it over."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecenv._engine.pool.actions import take
from vecenv._engine.pool.batches import Batches
from vecenv._engine.protocol.messages import Attribute, EnvRecord, History, dumps

MAX_EPISODE_STEPS = 200_000
MAX_EPISODE_BYTES = 32 << 20
_SORT_AFTER_ENTRIES = 1024
_SORT_AFTER_BYTES = 4 << 20
_EVENT_OVERHEAD_BYTES = 128


class Journal:
    """Seeds, tasks and attributes are always kept. Episodes are kept if `keeps_episodes`.

    Steps are noted a reply at a time, and sorted into the envs' histories only now and then, so
    that a step costs a few array operations however many envs there are.
    """

    def __init__(self, batches: Batches, keeps_episodes: bool, entry_bytes: int) -> None:
        count = batches.layout.num_envs
        self.keeps_episodes = keeps_episodes
        self.records = [EnvRecord(env_id) for env_id in range(count)]
        self._latest_attributes: dict[int, dict[Any, Attribute]] = {}
        self._batches = batches
        self._unsorted: list[tuple[Sequence[int], list[Any]]] = []
        self._sort_after = max(min(_SORT_AFTER_BYTES // (entry_bytes + 1), _SORT_AFTER_ENTRIES), 1)
        self._episode_from = np.zeros(count, np.int64)
        """For each env, the first entry of `_unsorted` that belongs to its current episode."""
        self._bytes = [0] * count
        self._totals = np.zeros_like(batches.rewards)
        self._observations = copy.deepcopy(batches.slots[0]) if keeps_episodes else []

    def note_steps(self, env_ids: Sequence[int], rows: Any, actions: list[Any]) -> None:
        self._totals[rows] += self._batches.rewards[rows]
        if len(self._unsorted) >= self._sort_after:
            self._sort()
        self._unsorted.append((env_ids, actions))

    def note_observations(self, slot: int, env_ids: Any, rows: Any) -> None:
        # A copy, because the caller may edit its batch, and a dying worker may half write one.
        for kept, column in zip(self._observations, self._batches.slots[slot]):  # noqa: B905
            if isinstance(kept, list):
                for env_id in env_ids:
                    kept[env_id] = copy.deepcopy(column[env_id])
            else:
                kept[rows] = column[rows]

    def note_start(
        self, env_id: int, episode: int, seed: Any, generator: Any, options: Any
    ) -> None:
        record = self.records[env_id]
        record.next_episode = episode + 1
        if self.keeps_episodes:
            record.history = History(seed, generator, options)
            if env_id in self._latest_attributes:
                record.attributes = list(self._latest_attributes[env_id].values())
            self._episode_from[env_id] = len(self._unsorted)
            self._totals[env_id] = self._bytes[env_id] = 0

    def note_end(self, env_id: int) -> None:
        if history := self.records[env_id].history:
            history.finished = True

    def note_attribute(self, env_id: int, attribute: Attribute) -> None:
        latest = self._remember(env_id, attribute)
        record = self.records[env_id]
        if record.history is None:
            record.attributes = list(latest.values())
        else:
            self._sort()
            self._extend(env_id, attribute, 0, len(dumps(attribute)))

    def give_up(self, env_id: int) -> bool:
        """Stop keeping the env's current episode. False if there was none to stop keeping."""
        record = self.records[env_id]
        if record.history is None or not record.history.replayable:
            return False
        record.history.replayable, record.history.events = False, []
        return True

    def export(self, env_ids: Iterable[int], with_episodes: bool = True) -> list[EnvRecord]:
        self._sort()
        records = []
        for env_id in env_ids:
            record = dataclasses.replace(self.records[env_id])
            if not (with_episodes and record.history and record.history.replayable):
                record.attributes = list(self._latest_attributes.get(env_id, {}).values())
            if with_episodes and record.history:
                total = self._totals[env_id]
                record.history = dataclasses.replace(
                    record.history,
                    events=list(record.history.events),
                    observation=[copy.deepcopy(kept[env_id]) for kept in self._observations],
                    total=total.copy() if total.ndim else float(total),
                )
            else:
                record.history = None
            records.append(record)
        return records

    def adopt(self, records: list[EnvRecord]) -> None:
        """Go on from what `export` gave for all envs."""
        self._sort()
        self.records, self._latest_attributes = records, {}
        for env_id, record in enumerate(records):
            for attribute in attributes_of(record):
                self._remember(env_id, attribute)
            if history := record.history:
                self._totals[env_id] = history.total
                self._bytes[env_id] = len(dumps(history.events))
                for kept, part in zip(self._observations, history.observation, strict=True):
                    kept[env_id] = part

    def _remember(self, env_id: int, attribute: Attribute) -> dict[Any, Attribute]:
        latest = self._latest_attributes.setdefault(env_id, {})
        name, _, outermost = attribute
        latest.pop((name, outermost), None)  # Setters may depend on their order.
        latest[name, outermost] = attribute
        return latest

    def _sort(self) -> None:
        entries, self._unsorted = self._unsorted, []
        first = 0
        for _, grouped in itertools.groupby(entries, _dtypes):
            run = list(grouped)
            self._sort_run(run, first)
            first += len(run)
        if entries:
            self._episode_from[:] = 0

    def _sort_run(self, run: list[tuple[Sequence[int], list[Any]]], first: int) -> None:
        """Sort entries whose actions have the same dtypes."""
        env_ids = np.concatenate([ids for ids, _ in run])
        entry = np.repeat(np.arange(first, first + len(run)), [len(ids) for ids, _ in run])
        current = np.flatnonzero(entry >= self._episode_from[env_ids])
        current = current[np.argsort(env_ids[current], kind="stable")]
        columns = [
            np.concatenate(parts)
            if isinstance(parts[0], np.ndarray)
            else [*itertools.chain(*parts)]
            for parts in zip(*(actions for _, actions in run), strict=True)
        ]
        owners, starts = np.unique(env_ids[current], return_index=True)
        for env_id, rows in zip(owners.tolist(), np.split(current, starts[1:]), strict=False):
            actions = take(columns, rows)
            size = sum(c.nbytes if isinstance(c, np.ndarray) else len(dumps(c)) for c in actions)
            self._extend(env_id, actions, len(rows), size)

    def _extend(self, env_id: int, event: Any, steps: int, size: int) -> None:
        history = self.records[env_id].history
        assert history is not None
        history.length += steps
        self._bytes[env_id] += size + _EVENT_OVERHEAD_BYTES
        if history.length > MAX_EPISODE_STEPS or self._bytes[env_id] > MAX_EPISODE_BYTES:
            self.give_up(env_id)
        if history.replayable:
            history.events.append(event)


def attributes_of(record: EnvRecord) -> list[Attribute]:
    events = record.history.events if record.history else []
    return [*record.attributes, *(event for event in events if isinstance(event, tuple))]


def _dtypes(entry: tuple[Sequence[int], list[Any]]) -> list[Any]:
    return [column.dtype.char for column in entry[1] if isinstance(column, np.ndarray)]
