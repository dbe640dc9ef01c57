"""What the parent remembers of each env, so that a new worker can take it over."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecenv._data.pickling import dumps
from vecenv._data.records import (
    Attribute,
    Carried,
    EnvRecord,
    EnvReset,
    EpisodeStart,
    History,
    MethodCall,
)
from vecenv._engine.pool.buffers import Buffers
from vecenv._rollouts.records import OpenEpisodes

MAX_EPISODE_STEPS = 200_000
MAX_EPISODE_BYTES = 32 << 20
_SORT_AFTER_ENTRIES = 1024
_SORT_AFTER_BYTES = 4 << 20
_EVENT_OVERHEAD_BYTES = 128
_OUTGROWN = "its episode outgrew the journal"


class Journal:
    """Seeds, tasks and attributes are always kept. Episodes are kept if `keeps_episodes`.

    Steps are noted a reply at a time, and sorted into the envs' histories only now and then, so
    that a step costs a few array operations however many envs there are.
    """

    def __init__(self, buffers: Buffers, keeps_episodes: bool, entry_bytes: int) -> None:
        count = buffers.layout.num_envs
        self.keeps_episodes = keeps_episodes
        self.records = [EnvRecord(env_id) for env_id in range(count)]
        self._latest_attributes: dict[int, dict[Any, Attribute]] = {}
        self._buffers = buffers
        self._unsorted: list[tuple[Sequence[int], list[Any]]] = []
        self._sort_after = max(min(_SORT_AFTER_BYTES // (entry_bytes + 1), _SORT_AFTER_ENTRIES), 1)
        self._anchor_at = np.zeros(count, np.int64)
        """For each env, the first entry of `_unsorted` that came after its anchor."""
        self._episode_at = [0] * count
        """And the first that belongs to its current episode."""
        self._last_call = MethodCall(b"")
        self._bytes = [0] * count
        self._totals = np.zeros_like(buffers.rewards)
        self._observations = copy.deepcopy(buffers.slots[0]) if keeps_episodes else []

    def note_steps(self, env_ids: Sequence[int], rows: Any, actions: list[Any]) -> None:
        self._totals[rows] += self._buffers.rewards[rows]
        if len(self._unsorted) >= self._sort_after:
            self._sort()
        self._unsorted.append((env_ids, actions))

    def note_observations(self, slot: int, rows: Any) -> None:
        # A copy, because the caller may edit its batch, and a dying worker may half write one.
        for kept, column in zip(self._observations, self._buffers.slots[slot]):  # noqa: B905
            kept[rows] = copy.deepcopy(column[rows]) if kept.dtype.hasobject else column[rows]

    def copy_observations_to(self, columns: list[np.ndarray]) -> None:
        for kept, column in zip(self._observations, columns, strict=True):
            column[:] = copy.deepcopy(kept)

    def note_resets(
        self, resets: list[EnvReset], starts: list[EpisodeStart], as_task: bool
    ) -> None:
        for reset in resets:
            record = self.records[reset.env_id]
            if reset.root_seed is not None:
                record.root_seed = reset.root_seed
            if as_task:
                record.task = reset.options
        options = {reset.env_id: reset.options for reset in resets}
        for start in starts:
            self.note_start(start, options[start.env_id])

    def note_start(self, start: EpisodeStart, options: Any) -> None:
        env_id, number, anchor = start
        record = self.records[env_id]
        record.next_episode = number + 1
        if anchor:
            record.history = History(anchor._replace(options=options), number)
            if env_id in self._latest_attributes:
                record.attributes = list(self._latest_attributes[env_id].values())
            self._anchor_at[env_id], self._bytes[env_id] = len(self._unsorted), 0
        if history := record.history:
            history.finished, history.length = False, 0
            self._episode_at[env_id], self._totals[env_id] = len(self._unsorted), 0

    def note_rollout(
        self, env_ids: range, starts: list[EpisodeStart], episodes: OpenEpisodes | None
    ) -> None:
        self._sort()
        for start in starts:
            self.note_start(start, self.records[start.env_id].task)
        if episodes is None:
            return
        self._totals[env_ids.start : env_ids.stop] = [
            np.broadcast_to(total, self._totals.shape[1:]) if self._totals.ndim > 1 else total
            for total in episodes.total_rewards
        ]
        for row, (env_id, steps) in enumerate(zip(env_ids, episodes.steps, strict=True)):
            if steps:
                actions = [column[-steps:, row].copy() for column in episodes.actions]
                self._extend_run(env_id, actions, episodes.lengths[row])
            if episodes.finished[row]:
                self.note_end(env_id)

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
            self._extend(env_id, attribute, len(dumps(attribute)) + _EVENT_OVERHEAD_BYTES)

    def note_call(self, env_id: int, function: bytes) -> None:
        is_new = function != self._last_call.function  # Some loops make the same one every step.
        if is_new:
            self._last_call = MethodCall(function)
        self._note_change(env_id, self._last_call, len(function) * is_new)

    def note_overwritten(self, env_id: int, carried: Carried) -> None:
        """A checkpoint's state stands in for the calls that it has not kept."""
        self._note_change(env_id, carried, 0)

    def give_up(self, env_id: int, why: str, with_anchor: bool = False) -> bool:
        """Stop keeping the env's current episode. False if there was none to stop keeping.

        `with_anchor`: also forget the state that the env had before it.
        """
        history = self.records[env_id].history
        if history is None or history.lost:
            return False
        history.lost, history.events = why, []
        if with_anchor:
            history.anchor = history.anchor._replace(carried=None)
        return True

    def export(self, env_ids: Iterable[int], with_episodes: bool = True) -> list[EnvRecord]:
        self._sort()
        records = []
        for env_id in env_ids:
            record = dataclasses.replace(self.records[env_id])
            if not (with_episodes and record.history and not record.history.lost):
                record.attributes = list(self._latest_attributes.get(env_id, {}).values())
            if with_episodes and record.history:
                total = self._totals[env_id]
                record.history = dataclasses.replace(
                    record.history,
                    events=list(record.history.events),
                    observation=[copy.deepcopy(kept[env_id]) for kept in self._observations],
                    total_reward=total.copy() if total.ndim else float(total),
                )
            else:
                record.history = None
            records.append(record)
        return records

    def adopt(self, records: list[EnvRecord]) -> None:
        """Go on from what `export` gave for all envs."""
        self._sort()
        self.records = [dataclasses.replace(record, latest=None) for record in records]
        self._latest_attributes = {}
        for env_id, record in enumerate(records):
            for attribute in record.all_attributes():
                self._remember(env_id, attribute)
            if history := record.history:
                self._totals[env_id] = history.total_reward
                self._bytes[env_id] = len(dumps(history.events))
                for kept, part in zip(self._observations, history.observation, strict=True):
                    kept[env_id] = part

    def _remember(self, env_id: int, attribute: Attribute) -> dict[Any, Attribute]:
        latest = self._latest_attributes.setdefault(env_id, {})
        key = attribute.name, attribute.outermost
        latest.pop(key, None)  # Setters may depend on their order.
        latest[key] = attribute
        return latest

    def _sort(self) -> None:
        entries, self._unsorted = self._unsorted, []
        first = 0
        for _, grouped in itertools.groupby(entries, _dtypes):
            run = list(grouped)
            self._sort_run(run, first)
            first += len(run)
        if entries:
            self._anchor_at[:] = 0
            self._episode_at = [0] * len(self.records)

    def _sort_run(self, run: list[tuple[Sequence[int], list[Any]]], first: int) -> None:
        """Sort entries whose actions have the same dtypes."""
        env_ids = np.concatenate([ids for ids, _ in run])
        entry = np.repeat(np.arange(first, first + len(run)), [len(ids) for ids, _ in run])
        current = np.flatnonzero(entry >= self._anchor_at[env_ids])
        current = current[np.argsort(env_ids[current], kind="stable")]
        columns = [np.concatenate(c) for c in zip(*(actions for _, actions in run), strict=True)]
        owners, starts = np.unique(env_ids[current], return_index=True)
        in_episode = entry >= np.array(self._episode_at)[env_ids]
        new_steps = np.bincount(env_ids[in_episode], minlength=len(self.records)).tolist()
        for env_id, rows in zip(owners.tolist(), np.split(current, starts[1:]), strict=False):
            length = self._history(env_id).length + new_steps[env_id]
            self._extend_run(env_id, [column[rows] for column in columns], length)

    def _extend_run(self, env_id: int, actions: list[np.ndarray], episode_length: int) -> None:
        history = self._history(env_id)
        history.steps, history.length = history.steps + len(actions[0]), episode_length
        size = sum(len(dumps(c)) if c.dtype.hasobject else c.nbytes for c in actions)
        self._extend(env_id, actions, size + _EVENT_OVERHEAD_BYTES)

    def _note_change(self, env_id: int, event: MethodCall | Carried, size: int) -> None:
        if history := self.records[env_id].history:
            self._sort()
            history.called = True
            self._extend(env_id, event, size)

    def _extend(self, env_id: int, event: Any, size: int) -> None:
        history = self._history(env_id)
        self._bytes[env_id] += size
        if history.length > MAX_EPISODE_STEPS or self._bytes[env_id] > MAX_EPISODE_BYTES:
            self.give_up(env_id, _OUTGROWN)
        if not history.lost:
            history.events.append(event)

    def _history(self, env_id: int) -> History:
        history = self.records[env_id].history
        assert history is not None
        return history


def _dtypes(entry: tuple[Sequence[int], list[Any]]) -> list[Any]:
    return [column.dtype.char for column in entry[1]]
