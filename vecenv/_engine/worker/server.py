"""A worker's answer to each command, whatever carries the messages."""

import contextlib
import math
import mmap
import pickle
import threading
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from vecenv._base.errors import reraise_interrupt
from vecenv._base.processes import CoreClock
from vecenv._data.actions import ActionBytes, ActionChecker
from vecenv._data.failures import pack_error
from vecenv._data.layout import Layout
from vecenv._data.messages import (
    ALONE_HEADER_BYTES,
    CODE_AT,
    ENV_ID,
    FULL_BATCH,
    HEADER,
    LISTED,
    PLAIN_STEP_REPLY,
    STEP_CODE,
    STEP_HEADER,
    Command,
    frame,
    result_of,
)
from vecenv._data.pickling import dumps
from vecenv._data.records import (
    CallResult,
    Candidate,
    Description,
    EnvRecord,
    EnvReset,
    Report,
    Restored,
    StepRules,
    WorkerTimes,
)
from vecenv._engine.worker.calls import ReadValue, is_render
from vecenv._engine.worker.collector import Collector
from vecenv._engine.worker.description import describe
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.gl import separate_gl_contexts
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.inheritance import Inheritance
from vecenv._engine.worker.logs import SendLog, logs_muted
from vecenv._engine.worker.output import BatchWriter
from vecenv._engine.worker.policy import Regions, WorkerPolicy
from vecenv._engine.worker.recovery import EnvRecovery, Outside, ProcessHost, SharedState
from vecenv._engine.worker.status import NO_ENV, PROGRESS, RUNNING
from vecenv._engine.worker.threaded import ThreadedGroup, ThreadedRecovery
from vecenv._engine.worker.threads import EnvThreads, InOrder, OnError
from vecenv._rollouts.records import RolloutOrder, RolloutPart

_STEP_HEADER_BYTES = STEP_HEADER.size
_AS_USUAL = contextlib.nullcontext()
_REPORTED = (Command.RESET, Command.STEP_NESTED)


class ThreadHost(NamedTuple):
    """What a server needs of its process if its envs are to run on threads."""

    prepare: Callable[[int], Any]
    """Readies the process for so many, and gives the memory for their table."""
    send: Callable[[bytes], None]
    fail: OnError
    """These two answer a `STEP_ALONE`, from its env's thread."""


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
        self._send_log, self._host, self._process = send_log, host, process
        self.threads: EnvThreads | None = None
        self._runner: InOrder | EnvThreads = InOrder(status)
        self._own_process = send_log is not None
        self._instances = {id(env.unwrapped): env for env in in_use}
        self._step_forms: dict[bytes, tuple[Any, ...]] = {}
        self._serving_seconds = 0.0
        self._takes_snapshots = False
        self._policy = WorkerPolicy()
        self._handlers: dict[int, Callable[..., Any]] = {
            Command.BUILD: self._build,
            Command.ATTACH: self._attach,
            Command.RESET: self._reset,
            Command.STEP_NESTED: lambda *step: self._step_nested(self.group, *step),
            Command.POLICY: self._set_policy,
            Command.WEIGHTS: self._policy.set_weights,
            Command.ROLLOUT: self._rollout,
            Command.LOCATE: lambda: self._collector.position(),
            Command.CALL: self._call,
            Command.RESTORE: self._restore,
            Command.GET_STATE: self._get_state,
            Command.TRY: lambda ways: self._recovery.verdicts(ways, process.in_fork),
            Command.WHY_NO_REPLAY: self.why_no_replay,
            Command.CHECK: self._check,
            Command.CATCH_UP: self._catch_up,
            Command.PROFILE: self._profile,
            Command.ECHO: lambda token: token,
            Command.CLOSE: self.close,
        }
        status[RUNNING] = NO_ENV

    def answer(self, message: bytes) -> bytes:
        """Carry out one command. If that raises, `status` still names the env.

        The answer to a `STEP_ALONE` is empty, and its reply goes to the host.
        """
        began = perf_counter()
        self.status[PROGRESS] += 1
        code = message[CODE_AT]
        if code == STEP_CODE:  # The hot path: its actions are raw bytes, so it bypasses the table.
            header = message[:_STEP_HEADER_BYTES]
            slot, dtype, shape, offset, flags = self._step_forms.get(header) or self._learn(header)
            envs = self.group.envs
            if flags & LISTED:
                env_ids = memoryview(message)[-4 * shape[0] :].cast("i")
                envs = list(map(self.envs.__getitem__, env_ids))
            if self._action_shape:  # An env may keep or edit its row, but a number is a copy.
                actions = np.ndarray(shape, dtype, ActionBytes(message), offset)
            else:
                actions = np.frombuffer(message, dtype, shape[0], offset)
            result = self.group.step(slot, envs, actions, flags)
            reply = PLAIN_STEP_REPLY if result is None else frame(code, _encode(result))
        elif code == Command.STEP_ALONE:
            return self._start_alone(message)
        else:
            if self.threads and code != Command.CLOSE:
                self.threads.wait()  # The replies to earlier commands come first.
            result = self._handlers[code](*result_of(message))
            self.status[RUNNING] = NO_ENV
            if code not in _REPORTED:
                return frame(code, dumps(result))
            reply = frame(code, b"" if result is None else _encode(result))
        self._serving_seconds += perf_counter() - began
        return reply

    def answer_caller(self, message: bytes) -> bytes:
        """`answer`, in a process whose global generators others draw from too."""
        if self._takes_snapshots:
            return self._shared.generators.noticing_draws(self.answer, message)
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
        return self._shared.outside.look() if self.attached else ""

    def recover(self) -> None:
        if self.attached:
            self.group.discard_report()

    def close(self, patience: float) -> None:
        self.closed = True
        self._runner.close(self.envs, patience)

    def _build(
        self,
        env_ids: range,
        factories: Any,
        inheritance: Inheritance | None,
        adapt: Any,
        rules: StepRules,
        at_once: int | None,
    ) -> Description:
        """`at_once` is how many envs may run on their threads, or None if they have none."""
        if inheritance and self._send_log:
            inheritance.adopt(self._send_log)
        self._rules = rules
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
            output = BatchWriter.in_private(layout, count, slots=1, shared=False)
        else:
            memory = mmap.mmap(self._memory_fd, layout.total_bytes)
            output = BatchWriter(layout, memory, slice(first, first + count), shared=True)
        checker = ActionChecker(action_space)
        self._actions = checker.tree
        self._action_shape = action_space.shape or ()
        replay = self._rules.replay if self._rules.keeps_episodes else False
        outside = Outside(replay, envs, self._process, self.status)
        self._shared = SharedState(envs, self._own_process, self._rules.keeps_episodes, outside)
        self.group: EnvGroup
        self._recovery: Any
        for_recovery = self._rules, self._actions, self._shared
        if self.threads:
            self.group = ThreadedGroup(envs, self._rules, output, self.status, self.threads)
            self._recovery = ThreadedRecovery(self.group, *for_recovery, self.threads)
        else:
            self.group = EnvGroup(envs, self._rules, output, self.status)
            self._recovery = EnvRecovery(self.group, *for_recovery)
        self.group.take_times()
        self._cores = CoreClock()
        self.unprepared = self.group.unprepared
        self._collector = Collector(
            self.group, checker, self._policy, Regions(self._memory_fd), layout, self._own_process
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
            self._shared.generators.seed(entropy)
        return self.group.reset(slot, {reset.env_id: reset for reset in resets})

    def _learn(self, header: bytes) -> tuple[Any, ...]:
        """How to read every STEP that has this header."""
        size, _, slot, character, flags = STEP_HEADER.unpack(header)
        dtype, envs = np.dtype(character), self.group.envs
        row_bytes = dtype.itemsize * math.prod(self._action_shape)
        count, offset = len(envs), STEP_HEADER.size
        if flags & LISTED:
            count = (HEADER.size + size - offset) // (row_bytes + 4)
        if flags & FULL_BATCH:
            offset += envs[0].env_id * row_bytes
        form = slot, dtype, (count, *self._action_shape), offset, flags
        return self._step_forms.setdefault(header, form)

    def _start_alone(self, message: bytes) -> bytes:
        assert self.threads and isinstance(self.group, ThreadedGroup)
        tag = message[HEADER.size : ALONE_HEADER_BYTES]
        single = self.group.singles[env_id := ENV_ID.unpack(tag)[0]]

        # In the caller's own process, the caller may draw while this step runs.
        watch = self.threads.draws.noticed() if self._own_process else contextlib.nullcontext()

        def step() -> None:
            with watch:
                report = self._step_nested(single, *pickle.loads(message[ALONE_HEADER_BYTES:]))
            reply = PLAIN_STEP_REPLY if report is None else frame(STEP_CODE, _encode(report))
            self._host.send(frame(Command.STEP_ALONE, tag + reply))

        self.threads.submit(env_id, step, self._host.fail)
        return b""

    def _step_nested(
        self,
        group: EnvGroup,
        slot: int,
        env_ids: list[int],
        characters: str,
        buffers: list[bytes],
        flags: int,
    ) -> Report | None:
        columns = [
            np.ndarray((len(env_ids), *leaf.shape), character, ActionBytes(data))
            if leaf.fixed
            else pickle.loads(data)
            for leaf, character, data in zip(self._actions.leaves, characters, buffers, strict=True)
        ]
        envs = [self.envs[env_id] for env_id in env_ids]
        return group.step(slot, envs, self._actions.rows(columns, len(envs)), flags)

    def _set_policy(self, pickled: bytes) -> None:
        self._shared.generators.expects_a_policy = True
        self._policy.set_policy(pickled)

    def _rollout(self, order: RolloutOrder) -> RolloutPart:
        part = self._collector.play(order)
        self._serving_seconds += part.times.total
        return part

    def _call(self, env_ids: list[int], functions: list[bytes]) -> list[CallResult]:
        """Apply a pickled function to each env. An exception is a result, and harms nothing."""

        def call(position: int) -> CallResult:
            env = self.envs[env_ids[position]]
            try:
                function = pickle.loads(functions[position])
                with self._shared.variables.drawing() if is_render(function) else _AS_USUAL:
                    result = function(env.wrapped)
                if type(result) is ReadValue:
                    return CallResult(dumps(result.value), only_read=True)
                self._recovery.note_call(env.env_id)
                return CallResult(dumps(result))
            except Exception as error:
                self._recovery.note_call(env.env_id)
                if not self._own_process:
                    reraise_interrupt(error)
                self.explain(error, env.env_id)
                return CallResult(b"", pack_error(error))

        return self._runner.map(env_ids, call)

    def _get_state(self, env_ids: list[int], for_snapshots: bool) -> list[Any]:
        self._takes_snapshots |= for_snapshots
        return list(self._recovery.states_of(env_ids, for_snapshots))

    def _check(self, candidates: list[Candidate]) -> dict[int, str]:
        self._takes_snapshots = True
        return dict(self._recovery.obstacles_to(candidates))

    def _restore(self, records: list[EnvRecord]) -> dict[int, Restored]:
        # These steps were logged when they were first taken.
        with logs_muted() if self._own_process else contextlib.nullcontext():
            return self._recovery.restore(records)

    def _catch_up(self, commands: list[bytes], records: list[EnvRecord]) -> dict[int, Restored]:
        """Repeat commands whose results the caller has had, and may still hold in shared memory."""
        output, layout = self.group.output, self._layout
        self.group.write_to(BatchWriter.in_private(layout, len(self.envs), layout.slots, True))
        with logs_muted():
            with self._shared.outside.forbidden():  # If it stops this, the worker is rebuilt.
                for message in commands:
                    if message[CODE_AT] == Command.ROLLOUT:
                        (order,) = result_of(message)
                        self._rollout(order._replace(weights=None, timeline=None))
                    else:
                        self.answer(message)
            self.group.write_to(output)
            return self._recovery.verify(records)

    def _profile(self) -> WorkerTimes:
        steps, resets = self.group.take_times()
        policy, self._collector.policy_seconds = self._collector.policy_seconds, 0.0
        transport = max(self._serving_seconds - steps - resets - policy, 0.0)
        self._serving_seconds = 0.0
        return WorkerTimes(steps, resets, transport, policy, self._cores.take())


def _encode(report: Report) -> bytes:
    try:
        return report.encode()
    except Exception as error:
        infos = [*report.infos.others.items()] if report.infos else []
        for env_id, info in infos + [(end.env_id, end.final_info or {}) for end in report.ends]:
            for key, value in info.items():
                try:
                    dumps(value)
                except Exception:
                    raise TypeError(
                        f"info[{key!r}] of env {env_id} cannot be pickled ({error}), so it cannot "
                        "leave the worker. Remove it from the info, or convert it."
                    ) from error
        raise
