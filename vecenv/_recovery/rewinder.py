"""Taking records of chosen envs, and putting chosen envs where records say."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv._core.columns import SCRATCH
from vecenv._core.errors import VecEnvError, reraise_interrupt
from vecenv._core.messages import Command, command, frame, result_of
from vecenv._core.pickling import dumps, dumps_with_code
from vecenv._core.records import Candidate, EnvRecord, Restored, Taken, Verdict
from vecenv._engine.pool.builder import Builder
from vecenv._engine.pool.requests import Request, Requests
from vecenv._engine.pool.settings import Settings
from vecenv._engine.pool.state import PoolState
from vecenv._engine.transport.base import Fault
from vecenv._recovery.frozen_copies import FrozenCopies
from vecenv._recovery.journal import Journal

Outcomes = dict[int, Restored]
_Accept = Callable[[list[Any], list[bytes]], None]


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
        """The record and the present state of each of these envs, for snapshots, in the order of
        the envs.
        """
        chosen = sorted(set(env_ids))
        taken = self._states_of(chosen, for_snapshots=True)
        return [*zip(self.journal.export(chosen), taken, strict=True)]

    def why_no_replay(self) -> str:
        if self.settings.replay is True:
            return ""
        workers = range(len(self.requests.transport.shares))
        asked = [Request.to(w, command(Command.WHY_NO_REPLAY), expendable=True) for w in workers]
        self.requests.submit(asked, together=True)
        self.requests.wait()
        return next(filter(None, (request.result for request in asked)), "")

    def try_out(self, ways: dict[int, list[EnvRecord]]) -> dict[int, Verdict | None]:
        """Have the workers try snapshots that they have just taken, each in every possible way."""
        found = _ask(self.requests, Command.TRY, dict(sorted(ways.items())), expendable=True)
        return dict(zip(sorted(ways), itertools.chain(*found), strict=True))

    def check(self, records: list[EnvRecord]) -> dict[int, str]:
        """What stands against these snapshots' records, by env. It changes nothing."""
        present = self.journal.records
        candidates = {r.env_id: _candidate(r, present[r.env_id]) for r in records}
        found = _ask(self.requests, Command.CHECK, candidates, expendable=True)
        return {env_id: why for obstacles in found for env_id, why in obstacles.items()}

    def branch(self, records: list[EnvRecord]) -> Outcomes:
        """Restore some envs from snapshots. To the frozen copies it is a command like any other."""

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
        """Replay the records of all envs in place of the journal's. The observations are left in
        the scratch slot.
        """
        state, journal = self.state, self.journal
        state.moving = True
        self.copies.forget()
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
            requests.on_fault = partial(self._retry_in_spare, requests, [])
            return _replay(requests, records)

    def _retry_in_spare(
        self, requests: Requests, earlier: list[Any], worker: int, fault: Fault
    ) -> None:
        """Only a fault that comes again at the same place speaks against the records."""
        place = worker, fault.position, fault.cause
        if place in earlier or len(earlier) >= self.settings.max_restarts:
            raise fault.error
        earlier.append(place)
        replays = [request for request in requests.pending(worker) if not request.internal]
        self.builder.start(requests, worker)
        requests.submit(replays, only=worker)

    def _states_of(self, env_ids: Iterable[int], for_snapshots: bool) -> list[Any]:
        chosen = {env_id: env_id for env_id in env_ids}
        found = _ask(self.requests, Command.GET_STATE, chosen, for_snapshots, expendable=True)
        return [state for states in found for state in states]

    def _note_outcomes(self, records: list[EnvRecord], outcomes: Outcomes) -> None:
        manual = self.settings.autoreset_mode is AutoresetMode.DISABLED
        for record in records:
            env_id, history = record.env_id, record.history
            outcome = outcomes[env_id]
            if outcome.observation:
                self.journal.observations.put(env_id, outcome.observation)
            if outcome.lost:
                self.journal.drop_episode(env_id, outcome.lost)
            elif record.latest and history and history.called and not record.verdict:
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
    state, verdict = record.state, record.verdict
    assert state and verdict
    return Candidate(
        record.env_id,
        state.digests,
        state.layers,
        {label: taken[0] for label, taken in state.simulators.items()},
        state.uses_globals,
        state.generators is not None,
        state.variables and state.variables._replace(attributes={}),
        state.hash_seed,
        verdict,
        record.reseed is not None,
        sorted(_names_set(present) - _names_set(record)) if verdict.is_replayed else [],
    )


def _ignore(own: list[Any], replies: list[bytes]) -> None:
    pass


def _ask(
    requests: Requests,
    code: Command,
    by_env: dict[int, Any],
    *arguments: Any,
    accept: _Accept = _ignore,
    expendable: bool = False,
) -> list[Any]:
    """Give each worker the values of its own envs, and wait for the result of each that has any."""
    # Only records can hold the user's own objects, which need the slower pickler.
    pickled = dumps_with_code if code in (Command.RESTORE, Command.TRY) else dumps
    asked = [
        Request.to(
            worker,
            frame(code, pickled((own, *arguments))),
            partial(accept, own),
            expendable=expendable,
        )
        for worker, share in enumerate(requests.transport.shares)
        if (own := [value for env_id, value in by_env.items() if env_id in share])
    ]
    requests.submit(asked, together=True)
    requests.wait()
    return [request.result for request in asked]


def _replay(requests: Requests, records: list[EnvRecord], accept: _Accept = _ignore) -> Outcomes:
    by_env = {record.env_id: record for record in records}
    found = _ask(requests, Command.RESTORE, by_env, accept=accept)
    return {env_id: outcome for outcomes in found for env_id, outcome in outcomes.items()}
