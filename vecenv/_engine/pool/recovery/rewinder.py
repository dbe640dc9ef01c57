"""Taking records of chosen envs, and putting chosen envs where records say."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from gymnasium.vector import AutoresetMode

from vecenv._base.errors import VecEnvError, reraise_interrupt
from vecenv._data.layout import SCRATCH
from vecenv._data.messages import Command, command
from vecenv._data.records import EnvRecord, Restored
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

    def take(self, env_ids: Iterable[int] | None = None) -> list[EnvRecord]:
        """The journal's records, each with its env's present state. After a failure, there are
        only tasks and attributes to take.
        """
        chosen = range(len(self.journal.records)) if env_ids is None else sorted(env_ids)
        if self.state.failed:
            return self.journal.export(chosen, with_episodes=False)
        asked = [
            Request.to(worker, command(Command.GET_STATE, own), expendable=True)
            for worker, share in enumerate(self.requests.transport.shares)
            if (own := [env_id for env_id in chosen if env_id in share])
        ]
        self.requests.submit(asked, together=True)
        self.requests.wait()
        records = self.journal.export(chosen)
        states = [state for request in asked for state in request.result]
        for record, state in zip(records, states, strict=True):
            record.latest = state
        return records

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
        manual = self.settings.autoreset_mode is AutoresetMode.DISABLED
        for record in records:
            env_id, history = record.env_id, record.history
            if why := outcomes[env_id].lost:
                journal.drop_episode(env_id, why)
            elif record.latest and history and history.called:
                journal.note_overwritten(env_id, record.latest)
            over = manual and history is not None and history.finished
            state.note_restored(env_id, started=history is not None, over=over)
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


def lost_in(outcomes: Outcomes) -> dict[int, str]:
    return {env_id: outcome.lost for env_id, outcome in outcomes.items() if outcome.lost}


def doubts_in(outcomes: Outcomes) -> dict[int, str]:
    return {env_id: outcome.doubt for env_id, outcome in outcomes.items() if outcome.doubt}


def _replay(requests: Requests, records: list[EnvRecord]) -> Outcomes:
    replays = [
        Request.to(worker, command(Command.RESTORE, own))
        for worker, share in enumerate(requests.transport.shares)
        if (own := [record for record in records if record.env_id in share])
    ]
    requests.submit(replays, together=True)
    requests.wait()
    return {env_id: outcome for replay in replays for env_id, outcome in replay.result.items()}
