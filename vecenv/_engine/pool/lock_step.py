"""A step of all envs, from the caller's actions to its results.

A worker has run on this core since the last step, so the caches are cold, and each call here costs
cheap envs about 1% of their speed. That is why the usual way makes few.
"""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from vecenv._data.actions import StepCommands
from vecenv._data.columns import SCRATCH
from vecenv._engine.pool.profile import Profiler
from vecenv._engine.pool.requests import Requests
from vecenv._engine.pool.results import AfterStep, Results
from vecenv._engine.pool.state import ROLLOUT, PoolState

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
            command, own = step = self._command_for_free_slots(actions)
        else:
            command, own = step = self.commands.for_all(actions, _ONLY_SCRATCH)
        state.moves_of_all += 1
        state.moving = True
        if self._board and not any(self.requests.queues) and self._board.post(command, own):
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
