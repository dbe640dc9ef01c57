"""Taking snapshots, and restoring them all or not at all."""

import contextlib
import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import ResetNeeded

from vecenv._base.errors import VecEnvError, explain_by_env, name_envs, reraise_interrupt
from vecenv._data.infos import InfoPack
from vecenv._data.records import (
    Attribute,
    EnvHistory,
    EnvRecord,
    Midway,
    Reseed,
    RestorePoint,
    Taken,
)
from vecenv._data.trees import Tree
from vecenv._engine.pool.recovery.healing import Healer
from vecenv._engine.pool.recovery.rewinder import NoSecondSet, Outcomes, Rewinder, lost_in
from vecenv._engine.pool.recovery.snapshot import PackedState, Snapshot
from vecenv._engine.pool.state import PoolState

_FREE_TO_DIFFER = ("num_envs", "env_index_offset")


class Restoration(NamedTuple):
    """What a sampler must know of an env's latest restore."""

    number: int
    at_start: bool


class Snapshots:
    def __init__(
        self,
        state: PoolState,
        rewinder: Rewinder,
        healer: Healer,
        observations: Tree,
        identity: dict[str, Any],
    ) -> None:
        self._state, self._rewinder, self._healer = state, rewinder, healer
        self._observations, self._first_index = observations, identity["env_index_offset"]
        self._kind = {name: x for name, x in identity.items() if name not in _FREE_TO_DIFFER}
        self._has_replayed = False
        self._numbers = itertools.count()
        self.restorations: dict[int, Restoration] = {}

    def take(self, env_ids: list[int]) -> list[Snapshot]:
        self._rewinder.prepare("snapshot")
        self._state.check_intact("snapshot")
        if fresh := sorted(self._state.unstarted.intersection(env_ids)):
            raise ResetNeeded(f"Cannot snapshot {name_envs(fresh)} before reset().")
        snapshots, problems = self._take_those_that_can_be(env_ids)
        if problems:
            raise VecEnvError(f"Cannot snapshot {explain_by_env(problems)}.", problems)
        return [snapshots[env_id] for env_id in env_ids]

    def restore(self, given: Any, env_ids: list[int], seed: int | None) -> InfoPack:
        """The observations are left in the scratch slot."""
        state, rewinder = self._state, self._rewinder
        rewinder.prepare("restore")
        snapshots = self._checked(given, env_ids)
        if len(env_ids) < len(rewinder.journal.records):
            state.check_intact("restore only some envs")
        records = self._records(dict(zip(env_ids, snapshots, strict=True)), seed)
        if obstacles := rewinder.check(records):
            raise _refusal(obstacles)
        if any(record.hurries for record in records):
            outcomes = self._replay_or_go_back(records)
        else:
            outcomes = rewinder.branch(records)
            if lost := lost_in(outcomes):
                state.fail()
                raise VecEnvError(f"Cannot restore {explain_by_env(lost)}. Call reset().", lost)
        number = next(self._numbers)
        for env_id, snapshot in zip(env_ids, snapshots, strict=True):
            self.restorations[env_id] = Restoration(number, not snapshot.episode_length)
        return InfoPack([], {env_id: outcomes[env_id].info for env_id in sorted(outcomes)})

    def _replay_or_go_back(self, records: list[EnvRecord]) -> Outcomes:
        """Only a replay shows whether it is exact. Going back is one too, so until one has been
        exact, spare workers try first.
        """
        state, rewinder = self._state, self._rewinder
        running = [] if state.failed else {r.env_id for r in records} - state.unstarted
        earlier, problems = self._take_those_that_can_be(sorted(running))
        if problems or (earlier and not self._has_replayed):
            with contextlib.suppress(NoSecondSet):
                _check_exact(rewinder.rehearse(records))
        try:
            _check_exact(outcomes := rewinder.branch(records))
        except Exception as error:
            reraise_interrupt(error)
            state.abort_if_moving()
            self._healer.resync()
            back = rewinder.branch(self._records(earlier, None))
            if len(back) < len(records) or lost_in(back) or state.failed:
                state.fail()
                error.add_note("The envs could not be brought back either. Call reset().")
            raise
        self._has_replayed = True
        return outcomes

    def _take_those_that_can_be(
        self, env_ids: list[int]
    ) -> tuple[dict[int, Snapshot], dict[int, str]]:
        snapshots, problems = {}, {}
        for record, taken in self._rewinder.take_whole(env_ids):
            assert record.history
            if problem := taken.obstacle or (not taken.is_whole and record.history.lost):
                problems[record.env_id] = problem
            else:
                snapshots[record.env_id] = self._snapshot(record, record.history, taken)
        return snapshots, problems

    def _snapshot(self, record: EnvRecord, history: EnvHistory, taken: Taken) -> Snapshot:
        point = history.restore_point
        if taken.is_whole:
            place = Midway(*(getattr(history, name) for name in Midway._fields))
            point = RestorePoint(  # A new env may need a first reset, and that the options.
                None, None, None, point.options, stream=taken.stream, midway=place, info=taken.info
            )
            record.attributes = self._rewinder.journal.latest_attributes(record.env_id)
            history = EnvHistory(point, record.next_episode - 1, **place._asdict())
        elif point.stream is None:
            history.restore_point = point._replace(stream=self._first_index + record.env_id)
        return Snapshot(
            _kind=self._kind,
            _record=replace(record, history=history, hurries=not taken.is_whole),
            _state=PackedState(taken.state),
            _observation=self._observations.join(history.observation),
        )

    def _records(self, snapshots: dict[int, Snapshot], seed: int | None) -> list[EnvRecord]:
        shared: dict[Any, Any] = {}
        states = {snapshot: snapshot._state.unpacked(shared) for snapshot in {*snapshots.values()}}
        records = []
        for env_id, snapshot in sorted(snapshots.items()):
            record, state = replace(snapshot._record, env_id=env_id), states[snapshot]
            assert record.history
            # Envs must not come to share a list that `set_attr` gave one of them.
            record.attributes = [*map(copy.deepcopy, record.attributes)]
            events = [
                copy.deepcopy(event) if isinstance(event, Attribute) else event
                for event in record.history.events
            ]
            record.history = history = replace(record.history, events=events)
            if record.hurries:
                record.latest = state
            else:
                history.restore_point = history.restore_point._replace(state=state)
            if seed is not None:
                sequence = np.random.SeedSequence([seed, self._first_index + env_id])
                record.reseed = Reseed(int(sequence.generate_state(1, np.uint64)[0] >> 1))
            records.append(record)
        return records

    def _checked(self, given: Any, env_ids: list[int]) -> Sequence[Snapshot]:
        snapshots = given if isinstance(given, list | tuple) else [given] * max(len(env_ids), 1)
        for snapshot in snapshots:
            if not isinstance(snapshot, Snapshot):
                raise TypeError(
                    f"restore takes a Snapshot or a list of them, not a {type(snapshot).__name__}. "
                    "They come from envs.snapshot(). For a checkpoint's path, use load_state."
                )
            if snapshot._kind != self._kind:
                differences = [
                    f"{name} is {snapshot._kind.get(name)!r:.200} there and {value!r:.200} here"
                    for name, value in self._kind.items()
                    if snapshot._kind.get(name) != value
                ]
                raise ValueError(
                    f"This snapshot is of other envs: {'; '.join(differences)}. Restore it in envs "
                    "that are made as its own were."
                )
        if isinstance(given, list | tuple) and len(given) != len(env_ids):
            raise ValueError(
                f"There are {len(given)} snapshots for {len(env_ids)} envs. Give one for each of "
                "env_ids, or a single Snapshot, not in a list, for all of them."
            )
        if len(set(env_ids)) < len(env_ids):
            raise ValueError(f"env_ids names an env twice: {env_ids}. Give each one snapshot.")
        return snapshots[: len(env_ids)]


def _check_exact(outcomes: Outcomes) -> None:
    reasons = {env_id: why for env_id, o in outcomes.items() if (why := o.lost or o.doubt)}
    if reasons:
        raise _refusal(reasons)


def _refusal(reasons: dict[int, str]) -> VecEnvError:
    return VecEnvError(f"The restore would not be exact in {explain_by_env(reasons)}.", reasons)
