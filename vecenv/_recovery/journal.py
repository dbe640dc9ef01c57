"""What the parent remembers of each env, so that a new worker can take it over."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._core.actions import StepReader
from vecenv._core.columns import SCRATCH, Layout
from vecenv._core.pickling import dumps
from vecenv._core.records import (
    Attribute,
    EnvHistory,
    EnvRecord,
    EnvReset,
    EnvState,
    EpisodeStart,
    Event,
    MethodCall,
)
from vecenv._core.trees import Tree
from vecenv._engine.pool.buffers import Buffers
from vecenv._engine.pool.settings import Settings
from vecenv._rollouts.buffer import RolloutPart

# The latest steps, before the journal sorts them into the envs' histories.

_MOST_STEPS = 4096
_MOST_BYTES = 32 << 20


class EnvSteps(NamedTuple):
    """One env's part of the recent steps, with a row for each that it took."""

    env_id: int
    numbers: np.ndarray
    """Their positions among all recent steps."""
    actions: list[np.ndarray]
    rewards: np.ndarray
    ended: np.ndarray


class RecentSteps:
    """A step is kept as the bytes that it was anyway, so that it costs next to nothing.

    Actions are replayed in the caller's dtypes, so all steps must have the same ones.
    """

    def __init__(self, layout: Layout, actions: Tree) -> None:
        self.steps: list[tuple[bytes, bytes, bytes]] = []
        """The command, and the rewards and the flags `ended` of its envs."""
        self._layout = layout
        self._reader = StepReader(actions, range(layout.num_envs))
        self._dtypes, self._room = b"", 0

    def add(self, command: bytes, rewards: bytes, ended: bytes) -> bool:
        """False if the earlier steps must be taken first."""
        if self._room <= 0 or command[self._reader.dtypes] != self._dtypes:
            if self.steps:
                return False
            self._dtypes, self._room = command[self._reader.dtypes], _MOST_BYTES
        self._room -= _MOST_BYTES // _MOST_STEPS + len(command) + len(rewards)
        self.steps.append((command, rewards, ended))
        return True

    def take(self) -> Iterator[EnvSteps]:
        """Hand over the recorded steps of each env that has stepped, and forget them."""
        steps, self.steps, self._room = self.steps, [], 0
        if not steps:
            return
        commands, rewards, ended = zip(*steps, strict=True)
        listed, actions = self._reader.read_all(commands)
        columns = [
            *actions,
            np.frombuffer(b"".join(rewards)).reshape(-1, *self._layout.reward_shape),
            np.frombuffer(b"".join(ended), bool),
        ]
        for env_id, numbers, rows in self._rows_by_env(listed):
            *own_actions, own_rewards, own_ended = (column[rows].copy() for column in columns)
            yield EnvSteps(env_id, numbers, own_actions, own_rewards, own_ended)

    def _rows_by_env(
        self, listed: Sequence[Sequence[int] | None]
    ) -> Iterator[tuple[int, np.ndarray, slice | np.ndarray]]:
        count, numbers = self._layout.num_envs, np.arange(len(listed))
        if not any(listed):
            yield from ((env_id, numbers, slice(env_id, None, count)) for env_id in range(count))
            return
        stepped = [ids or range(count) for ids in listed]
        env_ids = np.fromiter(itertools.chain(*stepped), int)
        numbers, order = numbers.repeat([*map(len, stepped)]), env_ids.argsort(kind="stable")
        present, firsts = np.unique(env_ids[order], return_index=True)
        for env_id, rows in zip(present.tolist(), np.split(order, firsts[1:]), strict=True):
            yield env_id, numbers[rows], rows


# The journal.

MAX_EPISODE_STEPS = 200_000
MAX_EPISODE_BYTES = 32 << 20
_EVENT_OVERHEAD_BYTES = 128
_OUTGROWN = "its episode outgrew the journal"


class Journal:
    """Seeds, tasks and attributes are always kept. Episodes are kept if `keeps_episodes`.

    Steps are gathered for all envs at once, and sorted into their histories only now and then. An
    autoreset follows from the end before it, so workers report only those with a restore point.
    """

    def __init__(self, buffers: Buffers, settings: Settings, actions: Tree) -> None:
        count = buffers.layout.num_envs
        self.keeps_episodes = settings.journal
        self.records = [EnvRecord(env_id) for env_id in range(count)]
        self._finished: set[int] = set()
        """The envs that stood between two episodes before the recent steps."""
        self.observations = LastObservations(buffers)
        self._lag = 1 if settings.autoreset_mode is AutoresetMode.SAME_STEP else 2
        """From an episode's last step to the next one's first. A filler may lie between."""
        self._latest_attributes: dict[int, dict[Any, Attribute]] = {}
        self._buffers = buffers
        self._recent = RecentSteps(buffers.layout, actions)
        self._point_at: dict[int, int] = {}
        """For an env with a new restore point, the first of the recent steps after it."""
        self._episode_at: dict[int, int] = {}
        """And for one with a new episode, its first step."""
        self._last_call = MethodCall(b"")
        self._bytes = [0] * count
        self._totals = np.zeros_like(buffers.columns.rewards)

    def note_step(self, slot: int, command: bytes, ended: bytes) -> None:
        """A step of all envs."""
        while not self._recent.add(command, self._buffers.columns.rewards.tobytes(), ended):
            self._sort()
        self.observations.note_step(slot)

    def note_send(self, env_ids: list[int], command: bytes) -> None:
        columns, rows = self._buffers.columns, np.array(env_ids)
        rewards, ended = columns.rewards[rows].tobytes(), columns.ended[rows].tobytes()
        while not self._recent.add(command, rewards, ended):
            self._sort()
        self.observations.note_rows(SCRATCH, rows)

    def note_reset(
        self,
        slot: int,
        share: range,
        resets: list[EnvReset],
        starts: list[EpisodeStart],
        as_task: bool,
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
        self.observations.note_rows(slot, slice(share.start, share.stop))

    def note_start(self, start: EpisodeStart, options: Any) -> None:
        env_id, number, point = start
        record = self.records[env_id]
        record.next_episode = number + 1
        if point:
            record.history = EnvHistory(point._replace(options=options), number)
            if env_id in self._latest_attributes:
                record.attributes = list(self._latest_attributes[env_id].values())
            self._point_at[env_id], self._bytes[env_id] = len(self._recent.steps), 0
        if record.history:
            self._finished.discard(env_id)
            self._episode_at[env_id] = len(self._recent.steps)

    def note_rollout(self, env_ids: range, part: RolloutPart) -> None:
        self.note_starts(part.starts)
        self._sort()
        self.observations.note_rows(SCRATCH, slice(env_ids.start, env_ids.stop))
        if (episodes := part.open_episodes) is None:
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
                self._finished.add(env_id)
        for env_id in part.unreplayable:
            self.drop_episode(env_id, "its last action would crash a replay")

    def note_starts(self, starts: list[EpisodeStart]) -> None:
        """Note the episodes that autoresets have begun."""
        for start in starts:
            self.note_start(start, self.records[start.env_id].task)

    def note_attribute(self, env_id: int, attribute: Attribute) -> None:
        latest = self._remember(env_id, attribute)
        record = self.records[env_id]
        if record.history is None:
            record.attributes = list(latest.values())
        else:
            self._sort()
            self._extend(env_id, attribute, len(dumps(attribute)) + _EVENT_OVERHEAD_BYTES)

    def lasting_settings(self) -> list[tuple[Any, dict[str, Any]]]:
        """For each env, the options of `reset_task` and the latest value of each `set_attr`."""
        latest = [self._latest_attributes.get(env_id, {}) for env_id in range(len(self.records))]
        return [
            (record.task, {each.name: each.value for each in attributes.values()})
            for record, attributes in zip(self.records, latest, strict=True)
        ]

    def note_call(self, env_id: int, function: bytes) -> None:
        is_new = function != self._last_call.function  # Some loops make the same one every step.
        if is_new:
            self._last_call = MethodCall(function)
        self._note_change(env_id, self._last_call, len(function) * is_new)

    def note_overwritten(self, env_id: int, state: EnvState) -> None:
        """A checkpoint's state stands in for the calls that it has not kept."""
        self._note_change(env_id, state, 0)

    def drop_episode(self, env_id: int, why: str, with_state: bool = False) -> bool:
        """Stop keeping the env's current episode. False if there was none to stop keeping.

        `with_state`: also forget the state that the env had before it.
        """
        history = self.records[env_id].history
        if history is None or history.lost:
            return False
        history.lost, history.events = why, []
        if with_state:
            history.restore_point = history.restore_point._replace(state=None, after_reset=None)
        return True

    def export(self, env_ids: Iterable[int], with_episodes: bool = True) -> list[EnvRecord]:
        self._sort()
        records = []
        for env_id in env_ids:
            record = dataclasses.replace(self.records[env_id])
            if not (with_episodes and record.history and not record.history.lost):
                record.attributes = self.latest_attributes(env_id)
            if with_episodes and record.history:
                total = self._totals[env_id]
                record.history = dataclasses.replace(
                    record.history,
                    events=list(record.history.events),
                    finished=env_id in self._finished,
                    observation=self.observations.of(env_id),
                    total_reward=total.copy() if total.ndim else float(total),
                )
            else:
                record.history = None
            records.append(record)
        return records

    def events_of(self, env_id: int) -> list[Event]:
        return self._history(env_id).events

    def latest_attributes(self, env_id: int) -> list[Attribute]:
        return list(self._latest_attributes.get(env_id, {}).values())

    def adopt(self, records: list[EnvRecord]) -> None:
        """Go on from what `export` gave for these envs."""
        self._sort()
        for record in records:
            env_id = record.env_id
            self.records[env_id] = EnvRecord(
                env_id,
                record.root_seed,
                record.next_episode,
                record.task,
                record.attributes,
                record.history,
            )
            self._latest_attributes.pop(env_id, None)
            self._finished.discard(env_id)
            for attribute in record.all_attributes():
                self._remember(env_id, attribute)
            if history := record.history:
                self._totals[env_id] = history.total_reward
                if history.finished:
                    self._finished.add(env_id)
                if record.reseed:
                    history.events = [*history.events, record.reseed]
                self._bytes[env_id] = len(dumps(history.events)) if history.steps else 0
                self.observations.put(env_id, history.observation)

    def _remember(self, env_id: int, attribute: Attribute) -> dict[Any, Attribute]:
        latest = self._latest_attributes.setdefault(env_id, {})
        key = attribute.name, attribute.outermost
        latest.pop(key, None)  # Setters may depend on their order.
        latest[key] = attribute
        return latest

    def _sort(self) -> None:
        for env_id in self._episode_at:
            self._history(env_id).length = self._totals[env_id] = 0
        for steps in self._recent.take():
            length = self._follow_episodes(steps)
            first = steps.numbers.searchsorted(self._point_at.get(steps.env_id, 0))
            if first < len(steps.numbers):
                actions = [column[first:].copy() if first else column for column in steps.actions]
                self._extend_run(steps.env_id, actions, length)
        self._point_at, self._episode_at = {}, {}

    def _follow_episodes(self, steps: EnvSteps) -> int:
        """Count the env's autoresets, and sum its current episode. The result is its length."""
        env_id, totals = steps.env_id, self._totals
        first = steps.numbers.searchsorted(self._episode_at.get(env_id, 0))
        rewards, length = steps.rewards[first:], self._history(env_id).length
        starts = [1] * (env_id in self._finished)
        starts += (steps.ended[first:].nonzero()[0] + self._lag).tolist()
        self._finished.discard(env_id)
        if starts and starts[-1] > len(rewards):
            self._finished.add(env_id)
            starts.pop()
        if starts:
            self.records[env_id].next_episode += len(starts)
            rewards, length, totals[env_id] = rewards[starts[-1] :], 0, 0
        if len(rewards):
            rewards[0] += totals[env_id]
            totals[env_id] = rewards.cumsum(0)[-1]  # `sum` would round unlike the worker.
        return length + len(rewards)

    def _extend_run(self, env_id: int, actions: list[np.ndarray], episode_length: int) -> None:
        history = self._history(env_id)
        history.steps, history.length = history.steps + len(actions[0]), episode_length
        size = sum(len(dumps(c)) if c.dtype.hasobject else c.nbytes for c in actions)
        self._extend(env_id, actions, size + _EVENT_OVERHEAD_BYTES)

    def _note_change(self, env_id: int, event: MethodCall | EnvState, size: int) -> None:
        if history := self.records[env_id].history:
            self._sort()
            history.called = True
            self._extend(env_id, event, size)

    def _extend(self, env_id: int, event: Any, size: int) -> None:
        history = self._history(env_id)
        self._bytes[env_id] += size
        if history.length > MAX_EPISODE_STEPS or self._bytes[env_id] > MAX_EPISODE_BYTES:
            self.drop_episode(env_id, _OUTGROWN)
        if not history.lost:
            history.events.append(event)

    def _history(self, env_id: int) -> EnvHistory:
        history = self.records[env_id].history
        assert history is not None
        return history


# The journal's copy of each env's last observation.


class LastObservations:
    """A copy, because the caller may edit its batch, and a dying worker may half write one.

    In a step of all envs the workers make it, side by side. They fill the `spare` slot, which
    changes places with the other one when the step is accepted.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._slot, self.spare = buffers.journal_slot, buffers.spare_journal_slot

    def note_step(self, slot: int) -> None:
        if self.spare:
            self._slot, self.spare = self.spare, self._slot
        else:
            self.note_rows(slot, slice(None))

    def note_rows(self, slot: int, rows: Any) -> None:
        if self._slot:
            for kept, column in zip(self._columns, self._buffers.slots[slot], strict=True):
                kept[rows] = copy.deepcopy(column[rows]) if kept.dtype.hasobject else column[rows]

    def copy_to(self, slot: int) -> None:
        for kept, column in zip(self._columns, self._buffers.slots[slot], strict=True):
            column[:] = copy.deepcopy(kept)

    def of(self, env_id: int) -> list[Any]:
        return [copy.deepcopy(kept[env_id]) for kept in self._columns]

    def put(self, env_id: int, parts: list[Any]) -> None:
        for kept, part in zip(self._columns, parts, strict=True):
            kept[env_id] = part

    @property
    def _columns(self) -> list[np.ndarray]:
        return self._buffers.slots[self._slot]
