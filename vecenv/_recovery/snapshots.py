"""`Snapshot`, taking snapshots, and restoring them all or not at all."""

import contextlib
import copy
import io
import operator
import pickle
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from vecenv._core.errors import VecEnvError, explain_by_env, name_envs, reraise_interrupt
from vecenv._core.infos import Infos
from vecenv._core.pickling import dumps
from vecenv._core.records import (
    Attribute,
    EnvHistory,
    EnvRecord,
    EnvState,
    Event,
    Midway,
    Reseed,
    RestorePoint,
    Taken,
    Verdict,
)
from vecenv._core.trees import Tree
from vecenv._core.trees import snapshot as copy_of
from vecenv._engine.pool.state import PoolState
from vecenv._recovery.healing import Healer
from vecenv._recovery.rewinder import NoSecondSet, Outcomes, Rewinder, lost_in

# `Snapshot`: one env's record, in a form of which thousands can be held.

_WORTH_SHARING_BYTES = 200


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Snapshot:
    """One env at one moment. `envs.snapshot()` takes it, and `envs.restore` puts envs back there.

    It is immutable, and serves in any vector env of the same kind. It can be pickled, but only for
    the same versions of vecenv and of the env.
    """

    _kind: dict[str, Any]
    """What envs must agree in to take it."""
    _record: EnvRecord
    """Without its state and its events."""
    _state: "PackedState"
    _observation: Any

    @property
    def observation(self) -> Any:
        """What the env had last returned."""
        return copy_of(self._observation)

    @property
    def episode_return(self) -> Any:
        """The episode's rewards so far."""
        assert self._record.history
        return copy_of(self._record.history.total_reward)

    @property
    def episode_length(self) -> int:
        """The episode's steps so far."""
        assert self._record.history
        return self._record.history.length

    @property
    def _is_at_episode_end(self) -> bool:
        assert self._record.history
        return self._record.history.finished

    def __repr__(self) -> str:
        way = "replayed" if self._record.is_replayed_snapshot else "copied"
        return (
            f"Snapshot({self._kind['env']}, {way}, episode_length={self.episode_length}, "
            f"episode_return={self.episode_return})"
        )


class EventChain:
    """The events of a replay. Snapshots of one episode share those that they have in common."""

    __slots__ = ("_earlier", "_own", "length")

    def __init__(self, own: list[Event], earlier: "EventChain | None" = None) -> None:
        self._own, self._earlier = tuple(own), earlier
        self.length: int = len(own) + (earlier.length if earlier else 0)

    def listed(self) -> list[Event]:
        parts, link = [], self
        while link._earlier:
            parts.append(link._own)
            link = link._earlier
        return [event for part in (link._own, *reversed(parts)) for event in part]

    def __reduce__(self) -> Any:
        return EventChain, (self.listed(),)  # Link by link, a long one would overflow the stack.


class PackedState:
    """An `EnvState` as bytes. Its larger values are kept once for all states that have them."""

    __slots__ = ("_pieces", "_rest", "events")

    def __init__(self, state: EnvState, events: EventChain | None) -> None:
        self.events = events
        """Those of a replay that leads to it."""
        parts = [part for taken in state.simulators.values() for part in taken]
        parts += [*state.attributes.values(), *state.state_dicts.values()]
        pickles = {
            id(part): dumps(part)
            for part in (*parts, state.digests, state.generators, state.variables)
        }
        large = [key for key, data in pickles.items() if len(data) >= _WORTH_SHARING_BYTES]
        self._pieces = tuple(_piece(pickles[key]) for key in large)
        positions = {key: position for position, key in enumerate(large)}
        pickler: Any = _WithStandIns(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.positions = positions
        pickler.dump(state)
        self._rest = file.getvalue()

    def unpacked(self, values: dict[Any, Any]) -> EnvState:
        """States that are given the same `values` have their equal pieces in common."""
        for piece in self._pieces:
            if piece not in values:
                values[piece] = pickle.loads(piece.data)
        unpickler: Any = _FromPieces(io.BytesIO(self._rest))
        unpickler.values = [values[piece] for piece in self._pieces]
        return unpickler.load()


class _WithStandIns(pickle.Pickler):
    positions: dict[int, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.positions.get(id(value))


class _FromPieces(pickle.Unpickler):
    values: list[Any]

    def persistent_load(self, position: int) -> Any:
        return self.values[position]


class _Piece:
    __slots__ = ("__weakref__", "data")

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __reduce__(self) -> Any:
        return _piece, (self.data,)


_pieces = weakref.WeakValueDictionary[bytes, _Piece]()


def _piece(data: bytes) -> _Piece:
    return _pieces.setdefault(data, _Piece(data))


# Taking snapshots, and restoring them all or not at all.

_FREE_TO_DIFFER = ("num_envs", "env_index_offset")
# `dataclasses.replace` would take a twentieth of a cheap env's restore.
_fields_of_record = operator.attrgetter(*EnvRecord.__match_args__)
_fields_of_history = operator.attrgetter(*EnvHistory.__match_args__)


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
        self._verdicts: dict[Any, Verdict | None] = {}
        """By the doubts that a trial has answered. None where there could be no trial."""
        self._harmless_variables = frozenset[str]()
        self._chains: dict[int, tuple[list[Event], EventChain]] = {}
        """For each env, the journal's list of events, and a chain of its beginning."""

    def take(self, env_ids: list[int]) -> list[Snapshot]:
        self._rewinder.prepare("snapshot")
        self._state.check_intact("snapshot")
        if fresh := sorted(self._state.unstarted.intersection(env_ids)):
            raise ResetNeeded(f"Cannot snapshot {name_envs(fresh)} before reset().")
        snapshots, problems = self._take_those_that_can_be(env_ids)
        if problems:
            raise VecEnvError(f"Cannot snapshot {explain_by_env(problems)}.", problems)
        return [snapshots[env_id] for env_id in env_ids]

    def restore(self, given: Any, env_ids: list[int], seed: int | None) -> Infos:
        """The observations are left in the scratch slot."""
        state, rewinder = self._state, self._rewinder
        rewinder.prepare("restore")
        snapshots = self._checked(given, env_ids)
        if len(env_ids) < len(rewinder.journal.records):
            state.check_intact("restore only some envs")
        by_env = dict(zip(env_ids, snapshots, strict=True))
        records = self._records_if_fit(by_env, seed)
        if any(record.is_replayed_snapshot for record in records):
            outcomes = self._replay_or_go_back(records)
        else:
            outcomes = rewinder.branch(records)
            if lost := lost_in(outcomes):
                state.fail()
                raise VecEnvError(f"Cannot restore {explain_by_env(lost)}. Call reset().", lost)
        for env_id, snapshot in by_env.items():
            if snapshot._state.events:
                self._chains[env_id] = rewinder.journal.events_of(env_id), snapshot._state.events
        return {env_id: outcomes[env_id].info for env_id in sorted(outcomes)}

    def _records_if_fit(self, snapshots: dict[int, Snapshot], seed: int | None) -> list[EnvRecord]:
        if refusals := {i: why for i, each in snapshots.items() if (why := _refusal_of(each))}:
            raise _refusal(refusals)
        records = self._records(snapshots, seed)
        if obstacles := self._rewinder.check(records):
            # A variable may have changed for the first time, and so not have been tried.
            known = self._harmless_variables
            self._take_those_that_can_be(self._running(obstacles))
            if self._harmless_variables == known:
                raise _refusal(obstacles)
            return self._records_if_fit(snapshots, seed)
        return records

    def _running(self, env_ids: Iterable[int]) -> list[int]:
        return [] if self._state.failed else sorted(set(env_ids) - self._state.unstarted)

    def _replay_or_go_back(self, records: list[EnvRecord]) -> Outcomes:
        """Replay the records, and go back to the running episodes if that is not exact.

        Going back is a replay too, and may fail. So spare workers try first, unless a trial or an
        earlier restore has shown that it works.
        """
        state, rewinder = self._state, self._rewinder
        earlier, problems = self._take_those_that_can_be(self._running(r.env_id for r in records))
        verdicts = [_verdict_of(snapshot) for snapshot in earlier.values()]
        is_known = self._has_replayed or all(verdict.was_tried for verdict in verdicts)
        if problems or any(verdict.refusal for verdict in verdicts) or not is_known:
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
        taken = self._rewinder.take_whole(env_ids)
        self._try_new_doubts([(record, own) for record, own in taken if not own.obstacle])
        snapshots, problems = {}, {}
        for record, own in taken:
            assert record.history
            verdict = self._verdicts.get(own.doubts) or Verdict(not own.is_whole, was_tried=False)
            if problem := own.obstacle or (verdict.is_replayed and record.history.lost):
                problems[record.env_id] = problem
            else:
                snapshots[record.env_id] = self._snapshot(record, own, verdict)
        for _, own in taken:  # The cause of a refusal may end with the episode.
            if (known := self._verdicts.get(own.doubts)) and known.refusal:
                del self._verdicts[own.doubts]
        return snapshots, problems

    def _try_new_doubts(self, taken: list[tuple[EnvRecord, Taken]]) -> None:
        """One snapshot is tried for all that have the same doubts."""
        doubts, ways = {}, {}
        for record, own in taken:
            if own.doubts in self._verdicts or own.doubts in doubts:
                continue
            assert record.history
            possible = [False] * own.can_be_copied + [True] * (not record.history.lost)
            snapshots = [self._snapshot(record, own, Verdict(way)) for way in possible]
            if records := [self._records({record.env_id: each}, None)[0] for each in snapshots]:
                doubts[own.doubts], ways[record.env_id] = record.env_id, records
        verdicts = self._rewinder.try_out(ways) if ways else {}
        for doubt, env_id in doubts.items():
            verdict = self._verdicts[doubt] = verdicts[env_id]
            self._harmless_variables |= verdict.harmless_variables if verdict else frozenset()

    def _snapshot(self, record: EnvRecord, taken: Taken, verdict: Verdict) -> Snapshot:
        history, attributes, events = record.history, record.attributes, None
        assert history
        point = history.restore_point
        if verdict.is_replayed:
            if point.stream is None:
                point = point._replace(stream=self._first_index + record.env_id)
            history, events = replace(history, restore_point=point, events=[]), self._chain(record)
        else:
            midway = Midway(*(getattr(history, name) for name in Midway._fields))
            point = RestorePoint(  # A new env may need a first reset, and that the options.
                None, None, None, point.options, stream=taken.stream, midway=midway, info=taken.info
            )
            attributes = self._rewinder.journal.latest_attributes(record.env_id)
            history = EnvHistory(point, record.next_episode - 1, **midway._asdict())
        return Snapshot(
            _kind=self._kind,
            _record=replace(record, attributes=attributes, history=history, verdict=verdict),
            _state=PackedState(taken.state, events),
            _observation=self._observations.join(history.observation),
        )

    def _chain(self, record: EnvRecord) -> EventChain:
        """The journal only appends to a list of events, or begins another."""
        events = self._rewinder.journal.events_of(record.env_id)
        known, chain = self._chains.get(record.env_id, (None, None))
        if known is not events or chain is None:
            chain = EventChain(events)
        elif chain.length < len(events):
            chain = EventChain(events[chain.length :], chain)
        self._chains[record.env_id] = events, chain
        return chain

    def _records(self, snapshots: dict[int, Snapshot], seed: int | None) -> list[EnvRecord]:
        shared: dict[Any, Any] = {}
        states = {snapshot: snapshot._state.unpacked(shared) for snapshot in {*snapshots.values()}}
        records = []
        for env_id, snapshot in sorted(snapshots.items()):
            record, state = EnvRecord(*_fields_of_record(snapshot._record)), states[snapshot]
            record.env_id = env_id
            assert record.history and record.verdict
            if not self._harmless_variables <= (own := record.verdict.harmless_variables):
                harmless = own | self._harmless_variables
                record.verdict = record.verdict._replace(harmless_variables=harmless)
            # Envs must not come to share a list that `set_attr` gave one of them.
            record.attributes = [*map(copy.deepcopy, record.attributes)]
            events = [
                copy.deepcopy(event) if isinstance(event, Attribute) else event
                for event in (snapshot._state.events.listed() if snapshot._state.events else ())
            ]
            record.history = history = EnvHistory(*_fields_of_history(record.history))
            history.events = events
            if record.is_replayed_snapshot:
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


def _verdict_of(snapshot: Snapshot) -> Verdict:
    assert snapshot._record.verdict
    return snapshot._record.verdict


def _refusal_of(snapshot: Snapshot) -> str:
    return _verdict_of(snapshot).refusal


def _check_exact(outcomes: Outcomes) -> None:
    reasons = {env_id: why for env_id, o in outcomes.items() if (why := o.lost or o.doubt)}
    if reasons:
        raise _refusal(reasons)


def _refusal(reasons: dict[int, str]) -> VecEnvError:
    return VecEnvError(f"The restore would not be exact in {explain_by_env(reasons)}.", reasons)
