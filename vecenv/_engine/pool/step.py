"""A step of all envs: posting the actions, waiting, and copying out the results."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from vecenv._core.actions import StepCommands
from vecenv._core.columns import EXTRAS, FINAL, FIRST_FREE_SLOT, SCRATCH, TABLES
from vecenv._core.infos import Form, Infos, InfoTable
from vecenv._core.messages import STEP_TAG, result_of
from vecenv._core.records import FINAL_OBSERVATIONS, EnvReset, Report, record_of
from vecenv._engine.pool.buffers import Buffers
from vecenv._engine.pool.commands import EnvSubset, SendPlanner
from vecenv._engine.pool.episodes import EpisodeLog
from vecenv._engine.pool.profile import Profiler
from vecenv._engine.pool.recovery_hooks import RecoveryHooks
from vecenv._engine.pool.requests import Requests
from vecenv._engine.pool.state import ROLLOUT, PoolState

# The columns after a step: accepting them, and copying them out for the caller.

Rows = np.ndarray | None
"""Some envs' ids, or None for all envs."""
AfterStep = Callable[["Results", Rows], Any]
"""Makes an adapter's result. The pool calls it, so that `profile` counts it as vecenv's time."""


@dataclass(eq=False)
class Results:
    """A step counts from the moment it is accepted here, and a rebuilt worker resumes after it.

    That is why episodes are logged here and not in the worker: each is counted exactly once. An
    env's results then stay in the columns until its next step.
    """

    state: PoolState
    buffers: Buffers
    recovery: RecoveryHooks
    log: EpisodeLog
    planner: SendPlanner
    manual_resets: bool

    def __post_init__(self) -> None:
        layout, columns = self.buffers.layout, self.buffers.columns
        self._memory, self._rewards = self.buffers.memory, columns.rewards
        self._ended_bytes, self._ends_bytes = layout.ended.bytes, layout.ends.bytes
        self._terminated, self._truncated = columns.ends["terminated"], columns.ends["truncated"]
        self._has_journal = self.recovery.keeps_episodes
        self._needs_each_end = self.manual_resets or self.log.writes_files
        is_simple = layout.tree.is_array and layout.slots == FIRST_FREE_SLOT and self.buffers.copies
        self._copy_scratch = columns.slots[SCRATCH][0].copy if is_simple else None
        self._forms: dict[int, Form] = {}
        tables = [InfoTable(self._forms, columns.form_ids[t], columns.tables[t]) for t in TABLES]
        self.infos, self.final_infos, self._extras = tables
        self._final_observations: dict[int, Any] = {}
        self._loose = {number: tables[number].loose for number in TABLES}
        self._loose[FINAL_OBSERVATIONS] = self._final_observations
        self.slot = SCRATCH
        """Where the latest lock-step call puts its observations."""
        self.command = b""
        """That of the latest step of all envs."""
        self.clear()

    def clear(self) -> None:
        self.ready: list[int] = []
        """The envs that have answered a `send`, in order of arrival."""
        self._reset_infos: Infos = {}
        for loose in self._loose.values():
            loose.clear()

    def release(self) -> None:
        """Let go of the shared memory."""
        vars(self).clear()

    # Accepting

    def accept_step(self, replies: list[bytes]) -> None:
        reports = replies and self._read(replies, self.slot)
        ended = self._memory[self._ended_bytes]
        if self._has_journal:
            self.recovery.note_step(self.slot, self.command, ended)
        if 1 in ended:
            if self._needs_each_end or ((self._forms or reports) and self._has_extras()):
                self._note_ends(np.frombuffer(ended, bool).nonzero()[0])
            else:
                self.log.add(self._memory[self._ends_bytes])
        if reports:
            self.recovery.note_starts([start for report in reports for start in report.starts])

    def accept_send(self, subset: EnvSubset, command: bytes, replies: list[bytes]) -> None:
        env_ids, reports = subset.env_ids, self._read(replies, SCRATCH)
        if self._has_journal:
            self.recovery.note_send(env_ids, command)
        flags, first = self._memory, self._ended_bytes.start
        if ended := [env_id for env_id in env_ids if flags[first + env_id]]:
            self._note_ends(np.array(ended))
        for report in reports:
            self.recovery.note_starts(report.starts)
            self.planner.note_time(subset.worker, report.seconds / len(env_ids))
        self.ready += env_ids

    def accept_reset(
        self, share: range, resets: list[EnvReset], as_task: bool, replies: list[bytes]
    ) -> None:
        report: Report = record_of(Report, result_of(replies[0]))
        self.buffers.columns.store(self.slot, report.piped)
        self.recovery.note_reset(self.slot, share, resets, report.starts, as_task)
        self._reset_infos |= {env_id: info for (_, env_id), info in report.loose.items()}

    def _read(self, replies: list[bytes], slot: int) -> list[Report]:
        """Complete the columns, before the journal and the log read them."""
        reports = []
        for reply in replies:
            if len(reply) > STEP_TAG.size:
                reports.append(report := record_of(Report, pickle.loads(reply[STEP_TAG.size :])))
                self._forms |= report.forms
                for (kind, env_id), value in report.loose.items():
                    self._loose[kind][env_id] = value
                if report.piped:
                    self.buffers.columns.store(slot, report.piped)
        return reports

    def _has_extras(self) -> bool:
        form_ids = self.buffers.columns.form_ids[EXTRAS].tobytes()
        return bool(self._extras.loose or form_ids.strip(b"\0"))

    def _note_ends(self, env_ids: np.ndarray) -> None:
        if self._needs_each_end:  # A row of a file may stay unwritten.
            self.state.has_just_stepped = False
        if self.manual_resets:
            self.state.note_over(env_ids.tolist())
        self.log.add(self.buffers.columns.ends[env_ids].tobytes(), self._extras.parts(env_ids))

    # Taking. The caller gets arrays of its own.

    def take_ready(self, count: int) -> np.ndarray:
        env_ids, self.ready = self.ready[:count], self.ready[count:]
        self.state.note_returned(env_ids)
        return np.fromiter(env_ids, int, count)

    def take_reset(self) -> tuple[Any, Infos]:
        infos, self._reset_infos = self._reset_infos, {}
        return self.buffers.hand_out(self.slot), dict(sorted(infos.items()))

    def take(self, env_ids: Rows, infos: Any = None) -> tuple[Any, ...]:
        """Gymnasium's five values. The last is `infos`, if those are given."""
        if infos is None:
            infos = self.infos.batched(env_ids) if self._forms or self.infos.loose else {}
        if env_ids is None:
            observations = (
                self._copy_scratch() if self._copy_scratch else self.buffers.hand_out(self.slot)
            )
            return (
                observations,
                self._rewards.copy(),
                self._terminated.copy(),
                self._truncated.copy(),
                infos,
            )
        flags = self._terminated[env_ids], self._truncated[env_ids]
        return self.buffers.copy_rows(SCRATCH, env_ids), self._rewards[env_ids], *flags, infos

    def ended(self, env_ids: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Whether each of these envs' episodes has ended, and the ids of those whose has."""
        column = self.buffers.columns.ended
        if env_ids is None:
            return column.copy(), column.nonzero()[0]
        return (ended := column[env_ids]), env_ids[ended]

    def final_observations(self, env_ids: np.ndarray) -> list[Any]:
        """The last observations of envs whose episode has ended, in same-step mode."""
        tree, loose = self.buffers.layout.tree, self._final_observations
        columns = [column[env_ids] for column in self.buffers.slots[FINAL]]
        finals = list(tree.rows(columns, len(env_ids)))
        for position, env_id in enumerate(env_ids.tolist() if loose else ()):
            finals[position] = loose.pop(env_id, finals[position])
        return finals


# A step of all envs, from the caller's actions to its results.
#
# A worker has run on this core since the last step, so the caches are cold, and each call here
# costs cheap envs about 1% of their speed. That is why the usual way makes few.

TIMED_OUT = object()
_ONLY_SCRATCH = (SCRATCH, 0)


@dataclass(eq=False)
class LockStep:
    """The step goes by the board if there is one, and becomes a request only if that takes long."""

    state: PoolState
    requests: Requests
    commands: StepCommands
    results: Results
    profiler: Profiler
    check: Callable[[], None]
    """Raises unless all envs may step."""

    def __post_init__(self) -> None:
        self._buffers, self._recovery = self.results.buffers, self.results.recovery
        self._changes_slots = self._buffers.lends or self._recovery.keeps_episodes
        self._board: Any = self.requests.board
        self._posted: tuple[bytes, list[bytes] | None] | None = None

    def start(self, actions: Any, assemble: AfterStep | None) -> Any:
        """Begin a step. With `assemble`, also `finish` it."""
        began, state = perf_counter(), self.state
        if not state.has_just_stepped:
            self.check()
            state.has_just_stepped = True
        if self._changes_slots:
            command, per_worker = step = self._command_for_free_slots(actions)
        else:
            command, per_worker = step = self.commands.for_all(actions, _ONLY_SCRATCH)
        state.moves_of_all += 1
        state.moving = True
        if self._board and not any(self.requests.queues) and self._board.post(command, per_worker):
            self._posted = step
        else:
            self._posted = None
            self.requests.submit([self.requests.for_all(*step, self.results.accept_step)], True)
        if assemble:
            return self.finish(assemble, None, began)
        if self._posted:
            self._board.wake_stragglers()
        self.profiler.in_calls += perf_counter() - began
        return None

    def finish(self, assemble: AfterStep, timeout: float | None, began: float) -> Any:
        """Wait for the step. The result is that of `assemble`, or `TIMED_OUT`."""
        profiler, step, self._posted = self.profiler, self._posted, None
        if step and (replies := self._board.collect(timeout)) is not None:
            profiler.waiting += self._board.waited
            self.results.accept_step(replies)
            if self.requests.accepted is not None:
                self.requests.accepted.append(step[1] or step[0])
            result = assemble(self.results, None)
        else:
            self._posted = step
            self.hand_over()
            left = timeout and max(timeout - (perf_counter() - began), 0.0)
            arrived = self.requests.wait(left)
            profiler.waiting += self.requests.waited + (self._board.waited if step else 0.0)
            result = assemble(self.results, None) if arrived else TIMED_OUT
        profiler.in_calls += perf_counter() - began
        return result

    def hand_over(self) -> None:
        """Let `requests` wait for a step that is on the board, and deal with any fault."""
        step, self._posted = self._posted, None
        if step and self._board.is_posted and self.state.phase is not ROLLOUT:
            self.requests.expect(self.requests.for_all(*step, self.results.accept_step))

    def _command_for_free_slots(self, actions: Any) -> tuple[bytes, list[bytes] | None]:
        """The batch may be lent to the caller, and the journal needs one that nobody edits."""
        slot = self._buffers.free_slot() if self._buffers.lends else SCRATCH
        second_slot = self._recovery.before_step()
        if second_slot and slot == SCRATCH and self._buffers.copies:
            slot, second_slot = second_slot, 0  # The caller gets a copy of the journal's.
        step = self.commands.for_all(actions, (slot, second_slot))
        self.results.slot, self.results.command = slot, step[0]
        return step
