"""A worker's answer to each command, whatever carries the messages."""

import collections
import contextlib
import mmap
import pickle
import threading
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from gymnasium import Space

from vecenv._core.actions import ActionChecker, StepOrder, StepReader
from vecenv._core.columns import FINAL_INFOS, INFOS, Layout
from vecenv._core.errors import reraise_interrupt
from vecenv._core.messages import (
    CODE_AT,
    PLAIN_STEP_REPLY,
    STEP_CODE,
    TOGETHER,
    Command,
    alone_in,
    frame,
    result_of,
    step_frame,
)
from vecenv._core.pickling import dumps, pack_error
from vecenv._core.processes import CoreClock
from vecenv._core.records import (
    CallResult,
    Description,
    EnvReset,
    Report,
    StepRules,
    WorkerTimes,
)
from vecenv._engine.worker.calls import ReadValue, is_render
from vecenv._engine.worker.collector import Collector
from vecenv._engine.worker.env import ManagedEnv, describe, separate_gl_contexts
from vecenv._engine.worker.generators import GlobalGenerators
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.hosts import ProcessHost, ThreadHost
from vecenv._engine.worker.inheritance import Inheritance
from vecenv._engine.worker.layer_clock import LayerClock
from vecenv._engine.worker.logs import SendLog
from vecenv._engine.worker.output import RowWriter
from vecenv._engine.worker.policy import Regions, WorkerPolicy
from vecenv._engine.worker.status import NO_ENV, PROGRESS, RUNNING
from vecenv._engine.worker.threads import (
    EnvThreads,
    InOrder,
    ThreadedGroup,
)
from vecenv._rollouts.buffer import RolloutOrder, RolloutPart

_AS_USUAL = contextlib.nullcontext()


class WorkerRecoveryHooks(Protocol):
    """What a server asks of recovery. `vecenv._recovery.worker.commands` implements this."""

    handlers: dict[int, Callable[..., Any]]
    """For the commands that take and restore envs' state."""

    def why_no_replay(self) -> str:
        """How the envs reach outside this process, or nothing."""

    def note_call(self, env_id: int) -> None:
        """A method of this env has been called, and may have changed anything."""

    def rendering(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a call of `render`."""


MakeWorkerRecovery = Callable[["Server"], WorkerRecoveryHooks]


class Server:
    """`inherited` holds the factories if they reached this process without being pickled.

    `send_log` is None in the caller's own process.
    `in_use` holds the envs of another server in this process, which no factory may return.
    """

    def __init__(
        self,
        status: memoryview,
        memory_fd: int | None,
        inherited: Any,
        send_log: SendLog | None,
        host: ThreadHost,
        process: ProcessHost,
        in_use: Iterable[ManagedEnv] = (),
    ) -> None:
        self.status = status
        self.envs: dict[int, ManagedEnv] = {}
        self.unprepared: dict[int, ManagedEnv] = {}
        self.attached = self.closed = False
        self._memory_fd = memory_fd
        self._inherited = inherited
        self._send_log, self._host, self.process = send_log, host, process
        self.threads: EnvThreads | None = None
        self._runner: InOrder | EnvThreads = InOrder(status)
        self.own_process = send_log is not None
        self._instances = {id(env.unwrapped): env for env in in_use}
        self._layer_clocks: list[LayerClock] = []
        self._usual_steps: dict[bytes, tuple[Any, ...]] = {}
        """How to read the steps of all envs whose actions are one array, by their `_beginning`."""
        self._beginning = slice(0)
        self.freeze: Callable[[bytes, str], None]
        """Answers a FREEZE itself, where the worker has a process of its own."""
        self._transport_seconds = 0.0
        self.watches_generators = False
        """Whether to note the envs' use of the caller's global generators, as snapshots need."""
        self._policy = WorkerPolicy()
        self._handlers: dict[int, Callable[..., Any]] = {
            # `answer` handles STEP itself, for speed.
            Command.BUILD: self._build,
            Command.ATTACH: self._attach,
            Command.RESET: self._reset,
            Command.POLICY: self._set_policy,
            Command.WEIGHTS: self._policy.set_weights,
            Command.ROLLOUT: self._rollout,
            Command.LOCATE: lambda: self._collector.position(),
            Command.CALL: self._call,
            Command.WHY_NO_REPLAY: self.why_no_replay,
            Command.PROFILE: self._profile,
            Command.ECHO: self._echo,
            Command.CLOSE: self.close,
        }
        status[RUNNING] = NO_ENV

    def answer(self, message: bytes) -> bytes:
        """Carry out one command. If that raises, `status` still names the env.

        The answer is empty if the reply takes another way, as that of an env that steps alone.
        """
        self.status[PROGRESS] += 1
        if usual := self._usual_steps.get(message[self._beginning]):
            order, group, slot, envs, part, memory, actions, has_rows = usual
            memory[:] = message[part]
            if has_rows:  # An env may keep or edit its row, but a number is a copy.
                actions = actions.copy()
        elif message[CODE_AT] == STEP_CODE:
            order, envs, actions = self._read_step(message)
            if self.threads and (alone := alone_in(message)) != TOGETHER:
                return self._step_alone(alone, order, actions)
            group, slot = self.group, self.group.output.slots[order.slot]
        else:
            return self._answer_other(message)
        if group.play(slot, envs, actions) or order.needs_more:
            began = perf_counter()
            report = group.finish_step(order, envs)
            reply = step_frame(TOGETHER, _pickled(report)) if report else PLAIN_STEP_REPLY
            self._transport_seconds += perf_counter() - began
            return reply
        return PLAIN_STEP_REPLY

    def _read_step(self, message: bytes) -> tuple[StepOrder, list[ManagedEnv], Any]:
        order, listed, columns = self._steps.read(message)
        envs = [*map(self.envs.__getitem__, listed)] if listed else self.group.envs
        if not self.action_tree.is_array:
            return order, envs, self.action_tree.rows(columns, len(envs))
        if not listed and (array := order.arrays[0]):
            shape, dtype, part = array
            slot, memory = self.group.output.slots[order.slot], bytearray(message[part])
            reading = part, memory, np.ndarray(shape, dtype, memory), len(shape) > 1
            self._usual_steps[message[self._beginning]] = order, self.group, slot, envs, *reading
        return order, envs, columns[0]

    def _answer_other(self, message: bytes) -> bytes:
        code = message[CODE_AT]
        if code == Command.FREEZE:
            self.freeze(message, self.why_no_replay())
            return b""
        if self.threads and code != Command.CLOSE:
            self.threads.wait()  # The replies to earlier commands come first.
        result = self._handlers[code](*result_of(message))
        self.status[RUNNING] = NO_ENV
        return frame(code, _pickled(result) if code == Command.RESET else dumps(result))

    def answer_caller(self, message: bytes) -> bytes:
        """`answer`, in a process whose global generators others draw from too."""
        if self.watches_generators:
            return self.generators.noticing_draws(self.answer, message)
        return self.answer(message)

    def explain(self, error: BaseException, env_id: int | None = None) -> None:
        """Note on `error` which env raised it, by default the one that `status` names."""
        if env_id is None:
            env_id, self.status[RUNNING] = self.status[RUNNING], NO_ENV
        if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):
            error.add_note(
                "step() must return five values: observation, reward, terminated, truncated, "
                "info. Four is the old Gym API: update the env, or wrap it with shimmy."
            )
        if env_id >= 0:
            error.add_note(f"Raised in env {env_id}.")

    def why_no_replay(self) -> str:
        return self._recovery.why_no_replay() if self.attached else ""

    def recover(self) -> None:
        """Discard any half-made report, after a failure, or once the parent has dropped replies."""
        if self.attached:
            self.group.discard_report()

    def close(self, patience: float) -> None:
        self.closed = True
        self._stop_layer_clocks()
        self._runner.close(self.envs, patience)

    def _build(
        self,
        env_ids: range,
        factories: Any,
        inheritance: Inheritance | None,
        adapt: Any,
        make_recovery: MakeWorkerRecovery,
        rules: StepRules,
        at_once: int | None,
    ) -> Description:
        """`at_once` is how many envs may run on their threads, or None if they have none."""
        if inheritance and self._send_log:
            inheritance.adopt(self._send_log)
        self.rules, self._make_recovery = rules, make_recovery
        if at_once:
            table = self._host.prepare(len(env_ids))
            self._runner = self.threads = EnvThreads(env_ids, at_once, self.status, table)
        unpickling = threading.Lock()  # It may fill in a class that other factories use.

        def build(row: int) -> None:
            with unpickling:
                factory = pickle.loads(factories[row]) if factories else self._inherited[row]
            env = ManagedEnv(adapt(factory()), env_ids[row], row, rules)
            if self._instances.setdefault(id(env.unwrapped), env) is not env:
                raise ValueError(
                    "Two factories returned the same env object. Build a new env on every call: "
                    "`lambda: gymnasium.make(...)`, not `lambda: env`."
                )
            self.envs[env.env_id] = env
            separate_gl_contexts()

        # The first alone, as threads that import one package at once can see half of it.
        self._runner.map(env_ids[:1], build)
        with self.threads.draws.noticed(env_ids[1:]) if self.threads else contextlib.nullcontext():
            self._runner.map(env_ids[1:], lambda position: build(position + 1))
        envs = [self.envs[env_id] for env_id in env_ids]
        self.envs.clear()
        self.envs.update(zip(env_ids, envs, strict=True))
        return self._runner.map(env_ids[:1], lambda _: describe(envs, rules.info_keywords))[0]

    def _attach(self, layout: Layout, action_space: Space[Any]) -> None:
        envs = list(self.envs.values())
        first, count, self._layout = envs[0].env_id, len(envs), layout
        if self._memory_fd is None:
            output = RowWriter.in_private(layout, count, shared=False)
        else:
            memory = mmap.mmap(self._memory_fd, layout.total_bytes)
            output = RowWriter(layout, memory, slice(first, first + count), shared=True)
        checker = ActionChecker(action_space)
        self.action_tree = checker.tree
        self._steps = StepReader(checker.tree, range(first, first + count), output.needs_pipe)
        self._beginning = self._steps.beginning
        self.generators = GlobalGenerators(self.own_process)
        self.group: EnvGroup
        if self.threads:
            self.group = ThreadedGroup(envs, self.rules, output, self.status, self.threads)
        else:
            self.group = EnvGroup(envs, self.rules, output, self.status)
        self._recovery = self._make_recovery(self)
        self._handlers |= self._recovery.handlers
        self.group.take_times()
        self._cores = CoreClock()
        self.unprepared = self.group.unprepared
        self._collector = Collector(
            self.group, checker, self._policy, Regions(self._memory_fd), layout, self.own_process
        )
        self.attached = True

    def _reset(self, slot: int, resets: list[EnvReset], as_task: bool) -> Report:
        entropy = None
        for env_id, seed, root_seed, options in resets:
            env = self.envs[env_id]
            if root_seed is not None:
                env.root_seed, env.stream, env.next_episode = root_seed, env.index, 0
            if as_task:
                env.task, env.restore_point_due_at = options, 0.0
            if entropy is None and (own := root_seed if seed is None else seed) is not None:
                entropy = [own, env.index]
        if entropy:
            self.generators.seed(entropy)
        return self.group.reset(slot, {reset.env_id: reset for reset in resets})

    def _step_alone(self, env_id: int, order: StepOrder, actions: Any) -> bytes:
        assert self.threads and isinstance(self.group, ThreadedGroup)
        single = self.group.singles[env_id]

        # In the caller's own process, the caller may draw while this step runs.
        watch = self.threads.draws.noticed() if self.own_process else contextlib.nullcontext()

        def step() -> None:
            with watch:
                single.play(single.output.slots[order.slot], single.envs, actions)
            report = single.finish_step(order, single.envs)
            self._host.send(step_frame(env_id, _pickled(report) if report else b""))

        self.threads.submit(env_id, step, self._host.fail)
        return b""

    def _echo(self, token: bytes) -> bytes:
        self.recover()
        return token

    def _set_policy(self, pickled: bytes) -> None:
        self.generators.expects_a_policy = True
        self._policy.set_policy(pickled)

    def _rollout(self, order: RolloutOrder) -> RolloutPart:
        part = self._collector.play(order)
        self._transport_seconds += part.times.total - part.times.env - part.times.policy
        return part

    def _call(self, env_ids: list[int], functions: list[bytes]) -> list[CallResult]:
        """Apply a pickled function to each env. An exception is a result, and harms nothing."""

        def call(position: int) -> CallResult:
            env = self.envs[env_ids[position]]
            try:
                function = pickle.loads(functions[position])
                with self._recovery.rendering() if is_render(function) else _AS_USUAL:
                    result = function(env.wrapped)
                if type(result) is ReadValue:
                    return CallResult(dumps(result.value), only_read=True)
                self._recovery.note_call(env.env_id)
                return CallResult(dumps(result))
            except Exception as error:
                self._recovery.note_call(env.env_id)
                if not self.own_process:
                    reraise_interrupt(error)
                self.explain(error, env.env_id)
                return CallResult(b"", pack_error(error))

        return self._runner.map(env_ids, call)

    def repeat(self, commands: list[bytes]) -> None:
        """Carry out commands again, into private memory. The caller may hold the shared batches."""
        output = self.group.output
        self._write_to(RowWriter.in_private(self._layout, len(self.envs), shared=True))
        for message in commands:
            if message[CODE_AT] == Command.ROLLOUT:
                (order,) = result_of(message)
                self._rollout(order._replace(weights=None, timeline=None))
            else:
                self.answer(message)
        self._write_to(output)

    def _write_to(self, output: RowWriter) -> None:
        self.group.output, self._usual_steps = output, {}
        self.group.discard_report()
        output.needs_clearing = True

    def _profile(self, times_layers: bool) -> WorkerTimes:
        """`times_layers` holds from now until the next call."""
        steps, resets = self.group.take_times()
        policy, self._collector.policy_seconds = self._collector.policy_seconds, 0.0
        transport, self._transport_seconds = self._transport_seconds, 0.0
        layers = self._stop_layer_clocks()
        self._layer_clocks = [*map(LayerClock, self.group.envs)] if times_layers else []
        return WorkerTimes(steps, resets, transport, policy, self._cores.take(), layers)

    def _stop_layer_clocks(self) -> dict[str, float]:
        seconds = collections.Counter[str]()
        while self._layer_clocks:
            (clock := self._layer_clocks.pop(0)).stop()
            seconds.update(clock.seconds)
        return dict(seconds)


def _pickled(report: Report) -> bytes:
    try:
        return dumps(tuple(report))  # Pickling a class takes longer than stepping some envs.
    except Exception as error:
        for (kind, env_id), info in report.loose.items():
            for key, value in info.items() if kind in (INFOS, FINAL_INFOS) else ():
                try:
                    dumps(value)
                except Exception:
                    raise TypeError(
                        f"info[{key!r}] of env {env_id} cannot be pickled ({error}), so it cannot "
                        "leave the worker. Remove it from the info, or convert it."
                    ) from error
        raise
