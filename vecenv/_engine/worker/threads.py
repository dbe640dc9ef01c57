"""Where a worker runs its envs: one after another, or each on a thread of its own."""

import functools
import queue
import threading
import time
import types
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vecenv._core.errors import VecEnvError
from vecenv._core.records import EnvReset, StepRules
from vecenv._engine.worker.env import ManagedEnv, close_all, close_one
from vecenv._engine.worker.generators import GlobalDraws
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.output import RowWriter, Slot
from vecenv._engine.worker.status import (
    BEGAN,
    CANCELLED,
    CLOSING,
    HAS_THREADS,
    NO_ENV,
    PROGRESS,
    RUNNING,
    THREAD_ID,
    THREAD_NAME,
    thread_status,
)

# Where a worker runs its envs' code: one after another, or each env on a thread of its own.

Result = TypeVar("Result")
OnError = Callable[[int, BaseException], None]
_LOOK_SECONDS = 0.05


class InOrder:
    def __init__(self, status: memoryview) -> None:
        self._status = status

    def map(self, env_ids: Sequence[int], work: Callable[[int], Result]) -> list[Result]:
        """`work` gets each position in `env_ids`. If it raises, the status names that env."""
        results = []
        for position, env_id in enumerate(env_ids):
            self._status[RUNNING] = env_id
            self._status[PROGRESS] += 1
            results.append(work(position))
        self._status[RUNNING] = NO_ENV
        return results

    def close(self, envs: dict[int, ManagedEnv], patience: float) -> None:
        close_all(envs, patience)


class _Job(NamedTuple):
    work: Callable[[], Any]
    on_error: OnError
    generation: int


class EnvThreads:
    """Clients of databases and browsers must stay on the thread that made them. So each env has
    its own, even if fewer may run `at_once`, and none is stuck behind a slow neighbour.
    """

    def __init__(self, env_ids: range, at_once: int, status: memoryview, table: Any) -> None:
        self.busy_seconds = 0.0
        """With any env at work."""
        self.statuses = {env_id: thread_status(table, row) for row, env_id in enumerate(env_ids)}
        self.draws = GlobalDraws(env_ids)
        self._status, status[HAS_THREADS] = status, True
        self._inboxes = {env_id: queue.SimpleQueue[_Job | None]() for env_id in env_ids}
        self._permits = queue.SimpleQueue[None]()
        self._permit(at_once)
        self._lock, self._changed = threading.Lock(), threading.Event()
        self._unfinished, self._busy_since = 0, 0.0
        self._generation = 0
        self._numpy_errors = np.geterr()
        self._close: Callable[[int], None] = lambda env_id: None
        self._threads = {env_id: self._start(env_id) for env_id in env_ids}

    def submit(self, env_id: int, work: Callable[[], Any], on_error: OnError) -> None:
        with self._lock:
            if not self._unfinished:
                self._busy_since = time.perf_counter()
            self._unfinished += 1
        self._inboxes[env_id].put(_Job(work, on_error, self._generation))

    def map(self, env_ids: Sequence[int], work: Callable[[int], Result]) -> list[Result]:
        """Do `work` for each env on its thread.

        The first error is raised at once, while other envs may go on.
        """
        results: list[Any] = [None] * len(env_ids)
        errors: list[tuple[int, BaseException]] = []

        def keep(position: int) -> None:
            results[position] = work(position)

        def fail(env_id: int, error: BaseException) -> None:
            errors.append((env_id, error))
            self._changed.set()

        self._status[RUNNING] = NO_ENV
        try:
            for position, env_id in enumerate(env_ids):
                self.submit(env_id, functools.partial(keep, position), fail)
            self.wait(unless=errors)
            if errors:
                self._status[RUNNING], error = errors[0]
                raise error
        except BaseException:
            self.cancel()
            raise
        return results

    def cancel(self) -> None:
        """The jobs that have not begun never will."""
        self._generation += 1

    def wait(self, unless: Sequence[Any] = ()) -> None:
        """Wait until no env is at work."""
        while self._unfinished and not unless:
            if self._status[CANCELLED] == CLOSING:
                raise VecEnvError("The envs are being closed.")
            self._changed.wait(_LOOK_SECONDS)
            self._changed.clear()

    def close(self, envs: dict[int, ManagedEnv], patience: float) -> None:
        """An env that is still at work after `patience` is not waited for."""
        self.cancel()
        self._close = functools.partial(close_one, envs)
        at_work = {env_id for env_id, status in self.statuses.items() if status[BEGAN]}
        self._permit(len(self._threads))
        for inbox in self._inboxes.values():
            inbox.put(None)
        deadline = time.monotonic() + patience
        for env_id, thread in self._threads.items():
            thread.join(max(deadline - time.monotonic(), 0) if env_id in at_work else None)

    def _permit(self, count: int) -> None:
        for _ in range(count):
            self._permits.put(None)

    def _start(self, env_id: int) -> threading.Thread:
        # A crash leaves only a stack, so the name of its outermost function tells the env.
        name = THREAD_NAME.format(env_id)
        serve = types.FunctionType(_serve.__code__.replace(co_name=name), globals())
        thread = threading.Thread(target=serve, args=(self, env_id), name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            for inbox in self._inboxes.values():
                inbox.put(None)
            raise VecEnvError(
                f"With threads above 1 each env has a thread, and the system refuses that of env "
                f"{env_id}. Use fewer envs, or raise the limit on processes (ulimit -u)."
            ) from error
        return thread

    def _carry_out(self, env_id: int) -> None:
        inbox, status = self._inboxes[env_id], self.statuses[env_id]
        status[THREAD_ID] = threading.get_native_id()
        np.seterr(**self._numpy_errors)  # Each thread has its own.
        while job := inbox.get():
            self._permits.get()
            status[PROGRESS] += 1
            status[BEGAN] = time.monotonic_ns()
            try:
                if job.generation == self._generation:
                    job.work()
            except BaseException as error:
                try:
                    job.on_error(env_id, error)
                except Exception as second:  # A frozen exception takes no note.
                    job.on_error(env_id, second)
            status[BEGAN], job = 0, None
            self._permits.put(None)
            with self._lock:
                self._unfinished -= 1
                if not self._unfinished:
                    self.busy_seconds += time.perf_counter() - self._busy_since
                    self._changed.set()
        self._close(env_id)


def _serve(threads: EnvThreads, env_id: int) -> None:
    from vecenv._engine.worker.event_loop import event_loop

    with event_loop():
        threads._carry_out(env_id)


# A worker's envs on threads. Each thread runs the one loop, on a group of its own env alone.


class ThreadedGroup(EnvGroup):
    """It gathers what the `singles` report, in the order of the envs."""

    def __init__(
        self,
        envs: list[ManagedEnv],
        rules: StepRules,
        output: RowWriter,
        status: memoryview,
        threads: EnvThreads,
    ) -> None:
        super().__init__(envs, rules, output, status)
        self._threads, rules = threads, rules._replace(reset_ahead=False)
        self.singles = {
            env.env_id: EnvGroup([env], rules, output, threads.statuses[env.env_id]) for env in envs
        }

    def take_times(self) -> tuple[float, float]:
        """The time with any env at work, of which resets get their share of all envs' work."""
        busy, self._threads.busy_seconds = self._threads.busy_seconds, 0.0
        steps, resets = map(sum, zip(*[s.take_times() for s in self.singles.values()], strict=True))
        in_resets = busy * resets / (steps + resets) if resets else 0.0
        return busy - in_resets, in_resets

    def discard_report(self) -> None:
        super().discard_report()
        for single in self.singles.values():
            single.discard_report()

    def play(self, slot: Slot, envs: Sequence[ManagedEnv], actions: Any) -> object:
        def play(position: int) -> None:
            self.singles[envs[position].env_id].play_for(self, slot, actions[position])

        began, env_ids = perf_counter(), [env.env_id for env in envs]
        with self._threads.draws.noticed(env_ids):
            self._threads.map(env_ids, play)
        self._gather(envs)
        self.busy_seconds += perf_counter() - began
        return True

    def reset_unreported(self, slot: Slot, chosen: dict[int, EnvReset]) -> None:
        singles = [*self.singles.values()]
        with self._threads.draws.noticed([*chosen]):
            self._threads.map(
                [*self.singles], lambda at: singles[at].reset_unreported(slot, chosen)
            )
        self._gather(self.envs)

    def _gather(self, envs: Sequence[ManagedEnv]) -> None:
        for env in envs:
            self.take_over_report(self.singles[env.env_id])
