"""Entering workers' reports into the batches, the episode log and the journal."""

from typing import Any

import numpy as np

from vecenv._engine.pool.batches import SCRATCH, Batches
from vecenv._engine.pool.episodes import EpisodeLog
from vecenv._engine.pool.flights import Flights
from vecenv._engine.pool.journal import Journal
from vecenv._engine.protocol.infos import InfoPack
from vecenv._engine.protocol.messages import PLAIN_STEP_REPLY, Report, result_of

_ALL = slice(None)


class Ledger:
    """A reply counts from the moment it is entered here, and a rebuilt worker resumes after it.

    That is why episodes are logged here and not in the worker: each is counted exactly once.
    """

    def __init__(
        self, batches: Batches, journal: Journal, log: EpisodeLog, shares: list[range]
    ) -> None:
        self.flights = Flights(shares)
        self.finished: set[int] = set()
        """Envs whose episode has ended, and that have had no explicit reset since."""
        self.infos: list[InfoPack] = []
        self.ends: list[tuple[Any, ...]] = []
        """With `infos`, what the current lock-step call has gathered."""
        self._batches = batches
        self._journal = journal
        self._log = log
        self._spans = [(np.array(share), slice(share.start, share.stop)) for share in shares]
        self._all_ids = np.arange(shares[-1].stop)

    def on_steps(self, replies: list[bytes], context: tuple[int, Any]) -> None:
        slot, actions = context
        if actions is not None or replies.count(PLAIN_STEP_REPLY) < len(replies):
            self._enter(replies, slot, self._all_ids, _ALL, actions, self.infos, self.ends)

    def on_step(self, reply: bytes, context: tuple[int, tuple[int, Any]]) -> None:
        worker, (slot, actions) = context
        env_ids, rows = self._spans[worker]
        own = actions and [column[rows] for column in actions]
        self._enter([reply], slot, env_ids, rows, own, self.infos, self.ends)

    def on_sent_step(self, reply: bytes, context: tuple[list[int], Any]) -> None:
        env_ids, actions = context
        if actions is not None or reply != PLAIN_STEP_REPLY:
            infos: list[InfoPack] = []
            ends: list[tuple[Any, ...]] = []
            seconds = self._enter([reply], SCRATCH, env_ids, env_ids, actions, infos, ends)
            self.flights.keep(env_ids, infos, ends, seconds)
        self.flights.landed += env_ids

    def on_reset(self, reply: bytes, context: tuple[int, int, list[Any], bool]) -> None:
        worker, slot, orders, keep_as_task = context
        env_ids, rows = self._spans[worker]
        report = Report._make(result_of(reply))
        if report.piped:
            self._batches.store(slot, *report.piped[:2], None)
        options = {}
        for env_id, _, root_seed, options[env_id] in orders:
            record = self._journal.records[env_id]
            self.finished.discard(env_id)
            if root_seed is not None:
                record.root_seed = root_seed
            if keep_as_task:
                record.task = options[env_id]
        for env_id, episode, seed, generator in report.starts:
            self._journal.note_start(env_id, episode, seed, generator, options[env_id])
        self._journal.note_observations(slot, env_ids, rows)
        if report.infos:
            self.infos.append(report.infos)

    def _enter(
        self,
        replies: list[bytes],
        slot: int,
        env_ids: Any,
        rows: Any,
        actions: Any,
        infos: list[InfoPack],
        ends: list[tuple[Any, ...]],
    ) -> float:
        """Enter the steps of these envs, extend `infos` and `ends`, and return the time taken."""
        journal, seconds = self._journal, 0.0
        new_ends: list[tuple[Any, ...]] = []
        starts: list[tuple[Any, ...]] = []
        for reply in replies:
            if reply != PLAIN_STEP_REPLY and (report := result_of(reply)):
                pack, own_ends, own_starts, piped, seconds = report
                if piped:
                    self._batches.store(slot, *piped)
                if pack:
                    infos.append(pack)
                new_ends += own_ends
                starts += own_starts
        if actions is not None:
            journal.note_steps(env_ids, rows, actions)
            journal.note_observations(slot, env_ids, rows)
        for env_id, _, _, total, length, extras, _ in new_ends:
            self.finished.add(env_id)
            journal.note_end(env_id)
            self._log.add(env_id, total, length, extras)
        for env_id, episode, seed, generator in starts:
            journal.note_start(env_id, episode, seed, generator, journal.records[env_id].task)
        ends += new_ends
        return seconds
