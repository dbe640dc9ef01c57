"""Taking records of chosen envs, and putting chosen envs where records say."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv._base.errors import VecEnvError, reraise_interrupt
from vecenv._data.layout import SCRATCH
from vecenv._data.messages import Command, command, result_of
from vecenv._data.records import Candidate, EnvRecord, Restored, Taken
from vecenv._engine.pool.builder import Builder
from vecenv._engine.pool.recovery.copies import FrozenCopies
from vecenv._engine.pool.recovery.journal import Journal
from vecenv._engine.pool.requests import Request, Requests
from vecenv._engine.pool.settings import Settings
from vecenv._engine.pool.state import PoolState

Outcomes = dict[int, Restored]


class NoSecondSet(Exception):
    """There cannot be two sets of these envs, as when each holds a port."""


@dataclass(eq=False)
class Rewinder:
    state: PoolState
    requests: Requests
    builder: Builder
    journal: Journal
    copies: FrozenCopies
    settings: Settings

    def prepare(self, name: str) -> None:
        if not self.journal.keeps_episodes:
            raise VecEnvError(f"{name} needs the journal. Make the envs with journal=True.")
        if not self.state.failed:
            self.requests.wait()  # An interrupted `set_attr` may not be in the journal yet.

    def take(self) -> list[EnvRecord]:
        """The journal's records, each with its env's present state. After a failure, there are
        only tasks and attributes to take.
        """
        env_ids = range(len(self.journal.records))
        if self.state.failed:
            return self.journal.export(env_ids, with_episodes=False)
        states = self._states_of(env_ids, for_snapshots=False)
        pairs = zip(self.journal.export(env_ids), states, strict=True)
        return [replace(record, latest=state) for record, state in pairs]

    def take_whole(self, env_ids: Iterable[int]) -> list[tuple[EnvRecord, Taken]]:
        """For snapshots, in the order of the envs."""
        chosen = sorted(set(env_ids))
        taken = self._states_of(chosen, for_snapshots=True)
        return [*zip(self.journal.export(chosen), taken, strict=True)]

    def check(self, records: list[EnvRecord]) -> dict[int, str]:
        """What stands against these snapshots' records, by env. It changes nothing."""
        asked = []
        for worker, own in _by_worker(self.requests, records).items():
            candidates = [_candidate(each, self.journal.records[each.env_id]) for each in own]
            message = command(Command.CHECK, candidates)
            asked.append(Request.to(worker, message, expendable=True))
        self.requests.submit(asked, together=True)
        self.requests.wait()
        return {env_id: why for request in asked for env_id, why in request.result.items()}

    def branch(self, records: list[EnvRecord]) -> Outcomes:
        """`restore`, for snapshots. To the frozen copies it is a command like any other."""

        def accept(own: list[EnvRecord], replies: list[bytes]) -> None:
            self.journal.adopt(own)
            self._note_outcomes(own, result_of(replies[0]))

        self.state.moving = True
        if not (self.state.unstarted or self.state.failed):
            self.copies.renew_if_due()
        outcomes = _replay(self.requests, records, accept)
        self.journal.observations.copy_to(SCRATCH)
        if len(records) == len(self.journal.records):
            self.state.note_all_restored()
        self.state.moving = False
        return outcomes

    def restore(self, records: list[EnvRecord], rebuild: bool = False) -> Outcomes:
        """Replay these records in place of the journal's. The other envs stay where they are, and
        all observations are left in the scratch slot. `rebuild` needs records of all envs.
        """
        state, journal = self.state, self.journal
        state.moving = True
        self.copies.forget()
        if len(records) == len(journal.records):
            for worker, share in enumerate(self.requests.transport.shares):
                # A `set_attr` cannot be taken back.
                if rebuild or any(journal.records[env_id].all_attributes() for env_id in share):
                    self.builder.start(self.requests, worker)
        journal.adopt(records)
        outcomes = _replay(self.requests, records)
        self._note_outcomes(records, outcomes)
        state.note_all_restored()
        if not state.unstarted:
            journal.observations.copy_to(SCRATCH)
            self.copies.renew_if_due()
            self.requests.wait()
        state.moving = False
        return outcomes

    def rehearse(self, records: list[EnvRecord]) -> Outcomes:
        """Replay in spare workers, which touches no running episode."""
        with contextlib.ExitStack() as stack:
            try:
                spare = self.requests.transport.spare()
                stack.callback(spare.close, 10)
                requests = Requests(spare, self.settings.max_concurrency)
                for worker in range(len(spare.shares)):
                    self.builder.start(requests, worker)
                requests.wait(until=lambda: False)
            except Exception as error:
                reraise_interrupt(error)
                raise NoSecondSet(repr(error)) from error
            return _replay(requests, records)

    def _states_of(self, env_ids: Iterable[int], for_snapshots: bool) -> list[Any]:
        asked = [
            Request.to(worker, command(Command.GET_STATE, own, for_snapshots), expendable=True)
            for worker, share in enumerate(self.requests.transport.shares)
            if (own := [env_id for env_id in env_ids if env_id in share])
        ]
        self.requests.submit(asked, together=True)
        self.requests.wait()
        return [state for request in asked for state in request.result]

    def _note_outcomes(self, records: list[EnvRecord], outcomes: Outcomes) -> None:
        manual = self.settings.autoreset_mode is AutoresetMode.DISABLED
        for record in records:
            env_id, history = record.env_id, record.history
            if why := outcomes[env_id].lost:
                self.journal.drop_episode(env_id, why)
            elif record.latest and history and history.called and not record.hurries:
                self.journal.note_overwritten(env_id, record.latest)
            over = manual and history is not None and history.finished
            self.state.note_restored(env_id, started=history is not None, over=over)


def lost_in(outcomes: Outcomes) -> dict[int, str]:
    return {env_id: outcome.lost for env_id, outcome in outcomes.items() if outcome.lost}


def doubts_in(outcomes: Outcomes) -> dict[int, str]:
    return {env_id: outcome.doubt for env_id, outcome in outcomes.items() if outcome.doubt}


def _names_set(record: EnvRecord) -> set[str]:
    return {attribute.name for attribute in record.all_attributes()}


def _candidate(record: EnvRecord, present: EnvRecord) -> Candidate:
    state = record.latest or (record.history and record.history.restore_point.state)
    assert state
    return Candidate(
        record.env_id,
        state.digests,
        state.layers,
        {label: taken[0] for label, taken in state.simulators.items()},
        state.uses_globals,
        state.generators is not None,
        record.hurries,
        record.reseed is not None,
        sorted(_names_set(present) - _names_set(record)),
    )


def _by_worker(requests: Requests, records: list[EnvRecord]) -> dict[int, list[EnvRecord]]:
    return {
        worker: own
        for worker, share in enumerate(requests.transport.shares)
        if (own := [record for record in records if record.env_id in share])
    }


def _replay(
    requests: Requests, records: list[EnvRecord], accept: Any = lambda own, replies: None
) -> Outcomes:
    replays = [
        Request.to(worker, command(Command.RESTORE, own), functools.partial(accept, own))
        for worker, own in _by_worker(requests, records).items()
    ]
    requests.submit(replays, together=True)
    requests.wait()
    return {env_id: outcome for replay in replays for env_id, outcome in replay.result.items()}
