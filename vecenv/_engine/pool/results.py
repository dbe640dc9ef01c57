"""Accepting the replies to steps and resets, and keeping them until the caller takes them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.infos import InfoPack, WaitingInfos
from vecenv._data.layout import SCRATCH
from vecenv._data.messages import ALONE_HEADER_BYTES, HEADER
from vecenv._data.records import EnvReset, EpisodeEnd, Report, record_of
from vecenv._engine.pool.buffers import Buffers
from vecenv._engine.pool.episodes import EpisodeLog
from vecenv._engine.pool.recovery import Recovery
from vecenv._engine.pool.send_plan import EnvSubset, SendPlanner
from vecenv._engine.pool.state import PoolState

_EMPTY_REPLY_BYTES = HEADER.size


class Batch(NamedTuple):
    """What an adapter makes its result of. `ends` and `infos` number the envs by row."""

    observations: Any
    rewards: np.ndarray
    ends: list[EpisodeEnd]
    infos: list[InfoPack]
    env_ids: np.ndarray


@dataclass(eq=False)
class Results:
    """A reply counts from the moment it is accepted here, and a rebuilt worker resumes after it.

    That is why episodes are logged here and not in the worker: each is counted exactly once.
    """

    state: PoolState
    buffers: Buffers
    recovery: Recovery
    log: EpisodeLog
    planner: SendPlanner
    manual_resets: bool

    def __post_init__(self) -> None:
        self._all_ids = np.arange(self.buffers.layout.num_envs)
        self.slot = SCRATCH
        """Where the latest lock-step call puts its observations."""
        self.clear()

    def clear(self) -> None:
        # Of the pending lock-step call.
        self._ends: list[EpisodeEnd] = []
        self._infos: list[InfoPack] = []
        # Of `send`, with the envs in order of arrival.
        self.ready: list[int] = []
        self._ready_ends: dict[int, EpisodeEnd] = {}
        self._ready_infos = WaitingInfos()

    def accept_step(self, actions: Any, replies: list[bytes]) -> None:
        """`actions` are for the journal, and None if it keeps no episodes."""
        reports = self._read(replies, self.slot)
        if actions is not None:
            self.recovery.note_step(self.slot, actions)
        for report in reports:
            self._note_episodes(report)
            self._ends += report.ends
            if report.infos:
                self._infos.append(report.infos)

    def accept_send(self, subset: EnvSubset, actions: Any, replies: list[bytes]) -> None:
        env_ids, reports = subset.env_ids, self._read(replies, SCRATCH)
        if actions is not None:
            self.recovery.note_send(env_ids, actions)
        for report in reports:
            self._note_episodes(report)
            self.planner.note_time(subset.worker, report.seconds / len(env_ids))
            if report.infos:
                self._ready_infos.add(report.infos)
            for end in report.ends:
                self._ready_ends[end.env_id] = end
        self.ready += env_ids

    def accept_alone(self, subset: EnvSubset, actions: Any, replies: list[bytes]) -> None:
        self.accept_send(subset, actions, [replies[0][ALONE_HEADER_BYTES:]])

    def accept_reset(
        self, share: range, resets: list[EnvReset], as_task: bool, replies: list[bytes]
    ) -> None:
        report = Report.decode(replies[0])
        if report.piped:
            self.buffers.store(self.slot, report.piped._replace(rewards=None))
        self.recovery.note_reset(self.slot, share, resets, report, as_task)
        if report.infos:
            self._infos.append(report.infos)

    def take_all(self) -> Batch:
        buffers, ends, infos = self.buffers, self._ends, self._infos
        self._ends, self._infos = [], []
        return record_of(
            Batch, (buffers.hand_out(self.slot), buffers.rewards.copy(), ends, infos, self._all_ids)
        )

    def take_first(self, count: int) -> Batch:
        env_ids, self.ready = self.ready[:count], self.ready[count:]
        self.state.note_returned(env_ids)
        infos = [self._ready_infos.take(env_ids)] if self._ready_infos else []
        ends, waiting = [], self._ready_ends
        for env_id in waiting.keys() & env_ids if waiting else ():
            ends.append(record_of(EpisodeEnd, (env_ids.index(env_id), *waiting.pop(env_id)[1:])))
        rows = np.fromiter(env_ids, int, count)
        observations, rewards = self.buffers.copy_rows(SCRATCH, rows), self.buffers.rewards[rows]
        return record_of(Batch, (observations, rewards, ends, infos, rows))

    def _read(self, replies: list[bytes], slot: int) -> list[Report]:
        """Before the journal notes the step, for it reads the results from the buffers."""
        reports = []
        for reply in replies:
            if len(reply) > _EMPTY_REPLY_BYTES:
                reports.append(report := Report.decode(reply))
                if report.piped:
                    self.buffers.store(slot, report.piped)
        return reports

    def _note_episodes(self, report: Report) -> None:
        if report.starts or self.recovery.keeps_episodes:
            self.recovery.note_episodes(report)
        for end in report.ends:
            if self.manual_resets:
                self.state.note_over(end.env_id)
            self.log.add(end)
