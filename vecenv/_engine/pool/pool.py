"""The pool: every adapter's one way to reset, step and call envs."""

import abc
import multiprocessing
import os
import pickle
import warnings
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NoReturn, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._core.actions import StepCommands
from vecenv._core.checks import whole_number
from vecenv._core.columns import SCRATCH
from vecenv._core.errors import ignoring
from vecenv._core.infos import Infos
from vecenv._core.messages import TOGETHER, Command, command
from vecenv._core.pickling import dumps_with_code
from vecenv._core.records import Attribute
from vecenv._core.trees import Tree, map_leaves
from vecenv._engine.pool.buffers import Buffers
from vecenv._engine.pool.builder import Builder, agreed_spaces, checked_factories
from vecenv._engine.pool.commands import Call, SendPlanner, plan_resets
from vecenv._engine.pool.episodes import EpisodeLog, MonitorFiles
from vecenv._engine.pool.profile import Profile, Profiler
from vecenv._engine.pool.recovery_hooks import RecoveryHooks
from vecenv._engine.pool.requests import Request, Requests
from vecenv._engine.pool.rollouts import PickledPolicy, Played, RolloutOrders
from vecenv._engine.pool.settings import Settings, local_transport
from vecenv._engine.pool.state import (
    CALL,
    CLOSED,
    IDLE,
    RESET,
    ROLLOUT,
    STEP,
    PoolState,
    exclusive,
    noun_for,
)
from vecenv._engine.pool.step import TIMED_OUT, AfterStep, LockStep, Results
from vecenv._engine.transport.base import Transport
from vecenv._engine.worker.server import MakeWorkerRecovery
from vecenv._rollouts.buffer import Position, RolloutOrder

Result = TypeVar("Result")
AfterReset = Callable[[Any, Infos], Result]
"""Makes an adapter's result of the observations and the infos."""
EnvFunction = Callable[[Any], Any]

_LARGEST_ON_THE_BOARD, _LARGEST_BY_PIPE = 32_000, 4000
"""Above so many bytes of actions, it pays to cut a step into a command for each worker."""
_DRAIN_SECONDS = 3.0
_LOADING_SECONDS = 30.0
"""A rollout that is cancelled may be importing torch for its policy."""


class Pool(abc.ABC):
    """Each method checks with `state`, submits requests, waits, and takes the results.

    Once a method has set `state.moving`, an exception leaves the envs in need of a reset.
    Adapters build a `RecoveringPool`, which adds healing, checkpoints and snapshots.
    """

    _worker_recovery: MakeWorkerRecovery
    """It is sent to each worker, which calls it once its envs are built."""

    def __init__(
        self,
        factories: Any,
        settings: Settings,
        adapt: EnvFunction,
        make_transport: Callable[[int, Settings], Transport] = local_transport,
    ) -> None:
        """`adapt` runs in the worker, on whatever a factory returns."""
        self.factories = checked_factories(factories)
        self.num_envs = len(self.factories)
        self.settings = settings
        self._owner = os.getpid()
        self._call: Call | None = None
        self.transport = make_transport(self.num_envs, settings)
        try:
            self._make_parts(adapt)
        except BaseException:
            self.transport.close(timeout=0.3)  # Not long, as another worker may still be starting.
            raise

    def _make_parts(self, adapt: EnvFunction) -> None:
        settings, transport = self.settings, self.transport
        self._env_ids, self._workers = range(self.num_envs), range(len(transport.shares))
        self._requests = requests = Requests(transport, settings.max_concurrency)
        self.state = state = PoolState(self.num_envs, not transport.in_process, requests.lose_track)
        builder = Builder(transport, self.factories, adapt, settings, self._worker_recovery)
        self.description = about = builder.build_all(requests)
        self.observation_space, self.action_space = agreed_spaces(about, settings.observation_mode)
        largest = _LARGEST_ON_THE_BOARD if transport.board else _LARGEST_BY_PIPE
        self._commands = StepCommands(
            self.action_space, transport.shares, largest, settings.journal
        )
        tree, fd = Tree(self.observation_space), transport.memory_fd
        self._buffers = buffers = Buffers(tree, about.reward_shape, self.num_envs, fd, settings)
        builder.attach_all(requests, buffers.layout, self.action_space)
        self._monitor = MonitorFiles(settings, about, self.factories)
        self.log = EpisodeLog(self._monitor, about.extra_names)
        self._recovery = recovery = self._make_recovery(builder)
        self._planner = SendPlanner(transport.shares, settings.threads > 1)
        manual = settings.autoreset_mode is AutoresetMode.DISABLED
        self._results = Results(state, buffers, recovery, self.log, self._planner, manual)
        self._profiler = Profiler(transport.shares, settings.threads)
        check = partial(self._prepare_to_step, "step", self._env_ids)
        self._lock_step = LockStep(
            state, requests, self._commands, self._results, self._profiler, check
        )
        self.step = partial(state.run, "step", self._lock_step.start)
        """Takes the actions and an `AfterStep`."""
        fillers = settings.autoreset_mode is AutoresetMode.NEXT_STEP
        self.rollouts = RolloutOrders(transport, builder, buffers, recovery, self.log, fillers)

    @abc.abstractmethod
    def _make_recovery(self, builder: Builder) -> RecoveryHooks:
        """Called once the envs are built, and the buffers laid out."""

    # Lock-step. `step` itself is a `partial`, which `_make_parts` sets, as that saves a call.

    @exclusive
    def step_async(self, actions: Any) -> None:
        self._lock_step.start(actions, None)
        self.state.begin(STEP)

    @exclusive
    def step_wait(self, assemble: AfterStep, timeout: float | None = None) -> Any:
        self.state.check_awaited(STEP)
        self.state.moving = True
        result = self._lock_step.finish(assemble, timeout, perf_counter())
        if result is TIMED_OUT:
            self.state.moving = False
            _time_out("step_wait", timeout)
        self.state.end()
        return result

    @exclusive
    def reset(
        self,
        seed: Any,
        options: dict[int, Any],
        assemble: AfterReset[Result],
        as_task: bool = False,
    ) -> Result:
        """Reset the envs that are keys of `options`, and discard whatever is in the way."""
        began = perf_counter()
        self._start_reset(seed, options, as_task, discard=True)
        self._profiler.start(began)
        return self._finish_reset(assemble, None, began)

    @exclusive
    def reset_async(self, seed: Any, options: dict[int, Any]) -> None:
        began = perf_counter()
        self._start_reset(seed, options, as_task=False, discard=False)
        self._profiler.start(began)
        self._profiler.in_calls += perf_counter() - began

    @exclusive
    def reset_wait(self, assemble: AfterReset[Result], timeout: float | None = None) -> Result:
        self.state.check_awaited(RESET)
        return self._finish_reset(assemble, timeout, perf_counter())

    @exclusive
    def read_observations(self) -> Any:
        """A copy of the batch that the last lock-step call filled."""
        self.state.check_open("read observations")
        return self._buffers.copy_rows(self._results.slot, np.arange(self.num_envs))

    @exclusive
    def position(self) -> Position:
        """Where the envs stand. The workers are asked, since the caller may have edited a batch."""
        self._settle("go on from where the envs stand", self._env_ids)
        asked = [Request.to(w, command(Command.LOCATE), expendable=True) for w in self._workers]
        self._requests.submit(asked, together=True)
        self._requests.wait()
        parts = [request.result for request in asked]
        return Position(*map_leaves(lambda *rows: np.concatenate(rows), *parts))

    def _start_reset(
        self, seed: Any, options: dict[int, Any], as_task: bool, discard: bool
    ) -> None:
        resets = plan_resets(self._recovery.records, self.settings, seed, options, as_task)
        state, of_all = self.state, len(options) == self.num_envs
        state.check_open("reset")
        slot, requests = self._buffers.free_slot(), []
        for worker, share in enumerate(self.transport.shares):
            own = [resets[env_id] for env_id in share if env_id in resets]
            accept = partial(self._results.accept_reset, share, own, as_task)
            requests.append(Request.to(worker, command(Command.RESET, slot, own, as_task), accept))
        if not discard:
            state.check_idle("reset", options)
        if pending := state.pending(options):
            message = f"reset() discards the results of a pending {noun_for(pending)}."
            warnings.warn(message, stacklevel=7)
        if pending or of_all:
            self._drain()
        self._recovery.resync()
        if not of_all:
            state.check_intact("reset only some envs")
        self.state.moving = True
        self._results.slot = slot
        state.begin_reset(options)
        self._requests.submit(requests, together=True)
        self._recovery.before_command()  # Afterwards, as a first reset may be slow or random.

    def _drain(self) -> None:
        """Cancel a rollout, let the workers finish anything else, and drop the results."""
        state, transport, cancels = self.state, self.transport, self.state.phase is ROLLOUT
        transport.take_back_cores()
        state.moving = True
        self._lock_step.hand_over()
        with ignoring(Exception):  # The reset deals with whatever failed.
            if cancels:
                self._recovery.before_cancelling()
                transport.cancel_rollouts(True)
            patience = _DRAIN_SECONDS + cancels * _LOADING_SECONDS
            if self._requests.wait(None if self.settings.worker_timeout else patience):
                if cancels:
                    transport.cancel_rollouts(False)
                state.moving = False
        state.discard_pending()
        self._results.clear()
        state.abort_if_moving()

    def _finish(self, take: Callable[[], Result], timeout: float | None, began: float) -> Result:
        profiler = self._profiler
        self.state.moving = True
        arrived = self._requests.wait(timeout)
        profiler.waiting += self._requests.waited
        if arrived:
            result = take()
            if self.state.phase is not IDLE:
                self.state.end()
        self.state.moving = False
        profiler.in_calls += perf_counter() - began
        return result if arrived else _time_out(f"{self.state.pending()}_wait", timeout)

    def _finish_reset(
        self, assemble: AfterReset[Result], timeout: float | None, began: float
    ) -> Result:
        result = self._finish(lambda: assemble(*self._results.take_reset()), timeout, began)
        self._recovery.note_reset_finished()
        return result

    def _prepare_to_step(self, name: str, env_ids: Any) -> None:
        if not (self._requests.in_sync or self.state.failed):
            self._recovery.resync()
        self.state.check_can_step(name, env_ids)
        if self._monitor.unwritten and env_ids:
            self._monitor.write()

    # First-ready

    def send(self, actions: Any, env_ids: list[int]) -> None:
        self.state.run("send", self._send, actions, env_ids)

    def _send(self, actions: Any, env_ids: list[int]) -> None:
        began = perf_counter()
        self._prepare_to_step("send", env_ids)
        if len(set(env_ids)) < len(env_ids):
            raise ValueError(f"env_ids names an env twice: {env_ids}. Send one action to each.")
        columns = self._commands.check(actions, len(env_ids))
        requests, timed = [], self._planner.wants_times()
        for subset in self._planner.split(env_ids):
            own = columns
            if len(subset.env_ids) < len(env_ids):
                own = [column.take(subset.positions, 0) for column in columns]
            alone = subset.env_ids[0] if self.settings.threads > 1 else TOGETHER
            message = self._commands.for_some(subset.env_ids, own, SCRATCH, 0, timed, alone)
            accept = partial(self._results.accept_send, subset, message)
            requests.append(Request(range(subset.worker, subset.worker + 1), [message], accept))
        self.state.moving = True
        self.state.note_sent(env_ids)
        self._recovery.before_command()
        self._requests.submit(requests)
        self._profiler.in_calls += perf_counter() - began

    def recv(self, assemble: AfterStep, count: int | None, timeout: float | None) -> Any:
        return self.state.run("recv", self._recv, assemble, (count, timeout))

    def _recv(self, assemble: AfterStep, wanted: tuple[int | None, float | None]) -> Any:
        began, state, results, (count, timeout) = perf_counter(), self.state, self._results, wanted
        if state.phase is not IDLE or not (state.in_flight and self._requests.in_sync):
            self._prepare_to_step("recv", ())
        in_flight = len(state.in_flight)
        rows = in_flight if count is None else count
        if not (type(rows) is int and 0 < rows <= in_flight):
            rows = in_flight if count is None else whole_number("batch_size", count, 1)
            state.check_can_receive(rows)
        state.moving = True
        if not (arrived := len(results.ready) >= rows):
            until = None if rows == in_flight else lambda: len(results.ready) >= rows
            arrived = self._requests.wait(timeout, until) or len(results.ready) >= rows
            self._profiler.waiting += self._requests.waited
        if arrived:
            result = assemble(results, results.take_ready(rows))
        state.moving = False
        self._profiler.in_calls += perf_counter() - began
        return result if arrived else _time_out("recv", timeout)

    # Rollouts in the workers

    @exclusive
    def steps_async(self, policy: PickledPolicy, order: RolloutOrder, gives_way: bool) -> None:
        began = perf_counter()
        self._prepare_to_step("steps_async", self._env_ids)
        plan = self.rollouts.plan(policy, order)
        self.state.moving = True
        self._results.slot = SCRATCH
        self.state.moves_of_all += 1
        self.state.begin(ROLLOUT)
        self._recovery.before_command()
        if gives_way:
            self.transport.give_way()
        requests, board = self._requests, self._requests.board
        request = requests.for_all(plan.order, plan.own_orders, self.rollouts.accept)
        is_free = not (plan.deliveries or any(requests.queues))
        if is_free and board and board.post(plan.order, plan.own_orders):
            requests.expect(request)
            board.wake_stragglers()
        else:
            requests.submit([*plan.deliveries, request], together=True)
        self.transport.finish_sending()
        self._profiler.in_calls += perf_counter() - began

    @exclusive
    def steps_wait(self, timeout: float | None) -> Played:
        self.state.check_awaited(ROLLOUT)
        self.transport.take_back_cores()
        self._finish(lambda: None, timeout, perf_counter())
        began = perf_counter()
        played = self.rollouts.take()
        self._profiler.in_calls += perf_counter() - began
        return played

    # Calls. One that is interrupted stays pending, and its replies are dropped when they come.

    @exclusive
    def call(self, env_ids: list[int], function: EnvFunction, changes: bool = False) -> list[Any]:
        """Apply `function` to each of these envs, in its worker.

        `changes`: whether it may change them, so that a replay must repeat it.
        """
        call = self._start_function(env_ids, function, changes)
        self._requests.wait(until=call.answered)
        return call.values()

    @exclusive
    def call_async(self, env_ids: list[int], function: EnvFunction, changes: bool) -> None:
        self._call = self._start_function(env_ids, function, changes)
        self.state.begin(CALL)

    @exclusive
    def call_wait(self, timeout: float | None = None) -> list[Any]:
        self.state.check_awaited(CALL)
        self.state.end()
        call, self._call = self._call, None
        assert call is not None
        if self._requests.wait(timeout, call.answered):
            return call.values()
        self._call = call
        self.state.begin(CALL)
        _time_out("call_wait", timeout)

    @exclusive
    def set_attr(self, env_ids: list[int], attributes: list[Attribute]) -> None:
        setters = [dumps_with_code(attribute.set_on) for attribute in attributes]

        def note(position: int) -> None:
            self._recovery.note_attribute(
                env_ids[position], pickle.loads(setters[position]).__self__
            )

        call = self._start_call(env_ids, setters, note, expendable=False)
        self._requests.wait(until=call.answered)
        call.values()

    @exclusive
    def profile(self, wrappers: bool) -> Profile:
        self._settle("profile")
        return self._profiler.take(self._requests, wrappers)

    def _start_function(self, env_ids: list[int], function: EnvFunction, changes: bool) -> Call:
        pickled = dumps_with_code(function)

        def note(position: int) -> None:
            self._recovery.note_call(env_ids[position], pickled)

        on_success = note if changes and self._recovery.keeps_episodes else None
        return self._start_call(env_ids, [pickled] * len(env_ids), on_success, expendable=True)

    def _start_call(
        self, env_ids: list[int], functions: list[bytes], on_success: Any, expendable: bool
    ) -> Call:
        self._settle("call")
        call = Call(self._planner.split(env_ids, whole=True), functions, on_success, expendable)
        if not (self.state.unstarted or self.state.failed):
            self._recovery.before_command()
        self._requests.submit(call.requests, together=True)
        return call

    def _settle(self, name: str, env_ids: Any = ()) -> None:
        self.state.check_idle(name, env_ids)
        self._recovery.resync()

    # Closing

    def close(self, timeout: float = 10) -> None:
        """End the workers. If this is interrupted or raises, calling it again finishes it."""
        if os.getpid() == self._owner and not self.state.defer(partial(self.close, timeout)):
            self._close(timeout)

    @exclusive
    def _close(self, timeout: float) -> None:
        again = self.state.phase is CLOSED
        self.state.close()
        self.transport.close(0 if again else timeout)
        self._buffers.release()
        self._results.release()
        self.rollouts.release()
        self._monitor.write()


def _time_out(name: str, timeout: float | None) -> NoReturn:
    raise multiprocessing.TimeoutError(
        f"{name}() timed out after {timeout} s. The envs are still at work: call it again."
    )
