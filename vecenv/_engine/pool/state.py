"""Which calls the pool takes right now. Nothing else decides that, or changes it."""

import enum
import functools
import os
import weakref
from collections.abc import Callable, Collection, Iterable
from threading import get_ident
from typing import Any, NoReturn, TypeVar, cast

from gymnasium.error import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    ResetNeeded,
)

from vecenv._core.errors import VecEnvError, name_envs

Method = TypeVar("Method", bound=Callable[..., Any])
Result = TypeVar("Result")


class Phase(enum.Enum):
    """Idle, closed, or between a call's `_async` and `_wait` halves."""

    IDLE, STEP, RESET, CALL, CLOSED = "idle", "step", "reset", "call", "closed"
    ROLLOUT = "steps"


IDLE, STEP, RESET, CALL, CLOSED, ROLLOUT = Phase


def noun_for(pending: str) -> str:
    return "rollout" if pending == ROLLOUT.value else pending


class FailedEngine(VecEnvError, ResetNeeded):
    """`step` after a failure."""


def exclusive(method: Method) -> Method:
    """Carry this method of the pool out through `PoolState.run`."""
    name = method.__name__.lstrip("_")

    def call(args: Any, kwargs: Any) -> Any:
        args[0].state.has_just_stepped = False
        return method(*args, **kwargs)

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return args[0].state.run(name, call, args, kwargs)

    return cast(Method, guarded)


class PoolState:
    def __init__(self, num_envs: int, has_workers: bool, on_abort: Callable[[], None]) -> None:
        self.running: str | None = None
        """The call that is being carried out at this moment."""
        self.moving = False
        """Whether it has moved the envs, so that an exception would lose their results."""
        self.phase = IDLE
        self.failed = False
        """Whether a call left the envs half way, so that all of them need a reset."""
        self.has_just_stepped = False
        """Whether a step of all envs was the last thing to happen, so the next needs no checks."""
        self.forked = False
        self.unstarted = set(range(num_envs))
        self.over: set[int] = set()
        """Envs whose episode has ended, where autoreset is disabled."""
        self.in_flight: set[int] = set()
        """Envs that `send` has started, and `recv` has not returned."""
        self.moves_of_all = 0
        """The steps and rollouts of all envs. One number, so that `step` pays next to nothing."""
        self._other_moves = [0] * num_envs
        self._on_abort = on_abort
        self._thread = 0
        self._deferred: Callable[[], None] | None = None
        if has_workers:
            _states.add(self)

    # Transitions

    def run(self, name: str, call: Callable[[Any, Any], Result], first: Any, second: Any) -> Result:
        """Make a call, unless another is running, in any thread or below a signal handler.

        Not a context manager, since an interrupt can stop `__exit__` before its first line. It
        takes two arguments, since `*args` would cost cheap envs 3% of their speed.
        """
        thread = get_ident()
        # Python switches threads only at calls and loops, so none comes between these lines.
        if self.running or self.forked:
            self._refuse_entry(name)
        try:
            self.running, self._thread = name, thread
            return call(first, second)
        except BaseException:
            self.has_just_stepped = False
            self.abort_if_moving()
            raise
        finally:
            self.running, self.moving = None, False
            if self._deferred:
                deferred, self._deferred = self._deferred, None
                deferred()

    def abort_if_moving(self) -> None:
        if self.moving:
            self._on_abort()
            self.fail()
            self.moving = False

    def begin(self, phase: Phase) -> None:
        self.phase, self.has_just_stepped = phase, False

    def end(self) -> None:
        self.phase = IDLE

    def begin_reset(self, env_ids: Collection[int]) -> None:
        self.phase, self.failed = RESET, False
        self.unstarted.difference_update(env_ids)
        self.over.difference_update(env_ids)
        self.note_moved(env_ids)

    def note_moved(self, env_ids: Iterable[int]) -> None:
        for env_id in env_ids:
            self._other_moves[env_id] += 1

    def note_over(self, env_ids: Iterable[int]) -> None:
        self.over.update(env_ids)

    def note_sent(self, env_ids: Collection[int]) -> None:
        self.has_just_stepped = False
        self.in_flight.update(env_ids)
        self.note_moved(env_ids)

    def note_returned(self, env_ids: Iterable[int]) -> None:
        self.in_flight.difference_update(env_ids)

    def note_restored(self, env_id: int, started: bool, over: bool) -> None:
        (self.unstarted.discard if started else self.unstarted.add)(env_id)
        (self.over.add if over else self.over.discard)(env_id)

    def note_all_restored(self) -> None:
        self.failed = False

    def discard_pending(self) -> None:
        self.phase, self.in_flight = IDLE, set()

    def fail(self) -> None:
        self.failed = True
        self.discard_pending()

    def close(self) -> None:
        self.phase, self.failed = CLOSED, True

    def defer(self, action: Callable[[], None]) -> bool:
        """In a signal handler, put `action` off until the interrupted call ends.

        Returns False if no call was interrupted.
        """
        if not (self.running and self._thread == get_ident()):
            return False
        self._deferred = action
        return True

    # Checks

    def move_counts(self) -> list[int]:
        """For each env, a number that rises whenever a call steps, resets or restores it."""
        return [self.moves_of_all + own for own in self._other_moves]

    def pending(self, env_ids: Iterable[int] = ()) -> str | None:
        """The call whose results have not been fetched: any `_async`, or a `send` to these envs."""
        if self.phase not in (IDLE, CLOSED):
            return self.phase.value
        return None if self.in_flight.isdisjoint(env_ids) else "send"

    def check_open(self, name: str) -> None:
        if self.phase is CLOSED:
            raise ClosedEnvironmentError(f"Cannot {name}: these envs are closed.")

    def check_idle(self, name: str, env_ids: Iterable[int] = ()) -> None:
        self.check_open(name)
        if pending := self.pending(env_ids):
            finish = "recv" if pending == "send" else f"{pending}_wait"
            raise AlreadyPendingCallError(
                f"Cannot {name} while a {noun_for(pending)} is pending. "
                f"Call {finish}() or reset() first.",
                pending,
            )

    def check_intact(self, name: str) -> None:
        if self.failed:
            raise FailedEngine(
                f"Cannot {name}: an earlier call failed or was interrupted, and left the envs half "
                "way. Call reset() on all of them first."
            )

    def check_can_step(self, name: str, env_ids: Collection[int]) -> None:
        if self.phase is not IDLE or self.failed or self.unstarted or self.over:
            self.check_idle(name)
            self.check_intact(name)
            if fresh := self.unstarted.intersection(env_ids):
                raise ResetNeeded(f"Cannot {name} before reset(): {len(fresh)} envs have had none.")
            if over := self.over.intersection(env_ids):
                raise ResetNeeded(
                    f"The episode of {name_envs(sorted(over))} is over, and autoreset is disabled. "
                    'Call reset(options={"reset_mask": terminated | truncated}) first.'
                )
        if self.in_flight and (busy := self.in_flight.intersection(env_ids)):
            if name != "send":
                self.check_idle(name, busy)
            raise AlreadyPendingCallError(
                f"Cannot send to {name_envs(sorted(busy))}, still in flight. "
                "Send only to envs that recv() has returned.",
                "send",
            )

    def check_can_receive(self, rows: int) -> None:
        if not self.in_flight:
            raise NoAsyncCallError("recv() needs a send() before it: no env is in flight.", "send")
        if rows > len(self.in_flight):
            raise ValueError(
                f"recv() was asked for {rows} rows, but only {len(self.in_flight)} envs are in "
                "flight. Send to more envs first, or lower batch_size."
            )

    def check_awaited(self, phase: Phase) -> None:
        if self.phase is not phase:
            name = phase.value
            self.check_open(f"{name}_wait")
            self.check_intact(f"{name}_wait")
            raise NoAsyncCallError(f"{name}_wait() needs a {name}_async() before it.", name)

    def _refuse_entry(self, name: str) -> NoReturn:
        if self.forked:
            raise VecEnvError(
                "These envs belong to the process that this one was forked from. "
                "Make new envs here, or use them only there."
            )
        running = self.running or "another call"
        raise AlreadyPendingCallError(
            f"Cannot {name} while {running} is running, in another thread or below this signal "
            "handler. Nothing was changed. Set a flag, and act on it between calls.",
            running,
        )


def _after_fork() -> None:
    for state in list(_states):
        state.forked = True


_states: weakref.WeakSet[PoolState] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
