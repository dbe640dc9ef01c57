"""A worker's answer to each command, whatever carries the messages."""

import contextlib
import math
import mmap
import pickle
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium import Space

from vecenv._base.errors import reraise_interrupt
from vecenv._data.actions import ActionChecker
from vecenv._data.failures import pack_error
from vecenv._data.layout import Layout
from vecenv._data.messages import (
    CODE_AT,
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
    Description,
    EnvRecord,
    EnvReset,
    Report,
    Restored,
    StepRules,
    WorkerTimes,
)
from vecenv._engine.worker.closing import close_all
from vecenv._engine.worker.collector import Collector
from vecenv._engine.worker.description import describe
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.generators import GlobalGenerators
from vecenv._engine.worker.gl import separate_gl_contexts
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.inheritance import Inheritance
from vecenv._engine.worker.logs import SendLog, logs_muted
from vecenv._engine.worker.output import BatchWriter
from vecenv._engine.worker.policy import Regions, WorkerPolicy
from vecenv._engine.worker.recovery import EnvRecovery
from vecenv._engine.worker.status import NO_ENV, PROGRESS, RUNNING
from vecenv._rollouts.records import RolloutOrder, RolloutPart

_STEP_HEADER_BYTES = STEP_HEADER.size
_REPORTED = (Command.RESET, Command.STEP_NESTED)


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
        in_use: Iterable[ManagedEnv] = (),
    ) -> None:
        self.status = status
        self.envs: dict[int, ManagedEnv] = {}
        self.unprepared: dict[int, ManagedEnv] = {}
        self.attached = self.closed = False
        self._memory_fd = memory_fd
        self._inherited = inherited
        self._send_log = send_log
        self._own_process = send_log is not None
        self._instances = {id(env.unwrapped) for env in in_use}
        self._step_forms: dict[bytes, tuple[Any, ...]] = {}
        self._serving_seconds = 0.0
        self._policy = WorkerPolicy()
        self._handlers: dict[int, Callable[..., Any]] = {
            Command.BUILD: self._build,
            Command.ATTACH: self._attach,
            Command.RESET: self._reset,
            Command.STEP_NESTED: self._step_nested,
            Command.POLICY: self._policy.set_policy,
            Command.WEIGHTS: self._policy.set_weights,
            Command.ROLLOUT: self._rollout,
            Command.CALL: self._call,
            Command.RESTORE: self._restore,
            Command.GET_STATE: lambda *asked: self._recovery.states_of(*asked),
            Command.CHECK: lambda *asked: self._recovery.obstacles_to(*asked),
            Command.CATCH_UP: self._catch_up,
            Command.PROFILE: self._profile,
            Command.ECHO: lambda token: token,
            Command.CLOSE: self.close,
        }
        status[RUNNING] = NO_ENV

    def answer(self, message: bytes) -> bytes:
        """Carry out one command. If that raises, `status` still names the env."""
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
                actions = np.ndarray(shape, dtype, bytearray(message), offset)
            else:
                actions = np.frombuffer(message, dtype, shape[0], offset)
            result = self.group.step(slot, envs, actions, flags)
            reply = PLAIN_STEP_REPLY if result is None else frame(code, _encode(result))
        else:
            result = self._handlers[code](*result_of(message))
            self.status[RUNNING] = NO_ENV
            if code not in _REPORTED:
                return frame(code, dumps(result))
            reply = frame(code, b"" if result is None else _encode(result))
        self._serving_seconds += perf_counter() - began
        return reply

    def explain(self, error: BaseException) -> None:
        """Note on `error` which env raised it, and get ready to go on."""
        env_id, self.status[RUNNING] = self.status[RUNNING], NO_ENV
        if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):
            error.add_note(
                "step() must return five values: observation, reward, terminated, truncated, "
                "info. Four is the old Gym API: update the env, or wrap it with shimmy."
            )
        if env_id >= 0:
            error.add_note(f"Raised in env {env_id}.")

    def recover(self) -> None:
        if self.attached:
            self.group.discard_report()

    def close(self, patience: float) -> None:
        self.closed = True
        close_all(self.envs, patience)

    def _build(
        self,
        env_ids: range,
        factories: Any,
        inheritance: Inheritance | None,
        adapt: Any,
        rules: StepRules,
    ) -> Description:
        if inheritance and self._send_log:
            inheritance.adopt(self._send_log)
        self._rules = rules
        for row, env_id in enumerate(env_ids):
            self.status[RUNNING] = env_id
            factory = self._inherited[row] if factories is None else pickle.loads(factories[row])
            env = ManagedEnv(adapt(factory()), env_id, row, rules)
            if id(env.unwrapped) in self._instances:
                raise ValueError(
                    "Two factories returned the same env object. Build a new env on every call: "
                    "`lambda: gymnasium.make(...)`, not `lambda: env`."
                )
            self._instances.add(id(env.unwrapped))
            self.envs[env_id] = env
            separate_gl_contexts()
        self.status[RUNNING] = NO_ENV
        return describe(list(self.envs.values()), rules.info_keywords)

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
        self._generators = GlobalGenerators(self._own_process)
        self.group = EnvGroup(envs, self._rules, output, self.status)
        self._recovery = EnvRecovery(self.group, self._rules, self._actions, self._generators)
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
            self._generators.seed(entropy)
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

    def _step_nested(
        self, slot: int, env_ids: list[int], characters: str, buffers: list[bytes], flags: int
    ) -> Report | None:
        columns = [
            np.ndarray((len(env_ids), *leaf.shape), character, bytearray(data))
            if leaf.fixed
            else pickle.loads(data)
            for leaf, character, data in zip(self._actions.leaves, characters, buffers, strict=True)
        ]
        envs = [self.envs[env_id] for env_id in env_ids]
        return self.group.step(slot, envs, self._actions.rows(columns, len(envs)), flags)

    def _rollout(self, order: RolloutOrder) -> RolloutPart:
        part = self._collector.play(order)
        self._serving_seconds += part.times.total
        return part

    def _call(self, env_ids: list[int], functions: list[bytes]) -> list[CallResult]:
        """Apply a pickled function to each env. An exception is a result, and harms nothing."""
        results = []
        for env_id, function in zip(env_ids, functions, strict=True):
            self.status[RUNNING] = env_id
            self.status[PROGRESS] += 1
            self.envs[env_id].restore_point_due_at = 0.0  # A checkpoint could not repeat this call.
            try:
                results.append(CallResult(dumps(pickle.loads(function)(self.envs[env_id].wrapped))))
            except Exception as error:
                if not self._own_process:
                    reraise_interrupt(error)
                self.explain(error)
                results.append(CallResult(b"", pack_error(error)))
        return results

    def _restore(self, records: list[EnvRecord]) -> dict[int, Restored]:
        # These steps were logged when they were first taken.
        with logs_muted() if self._own_process else contextlib.nullcontext():
            return self._recovery.restore(records)

    def _catch_up(self, commands: list[bytes], records: list[EnvRecord]) -> dict[int, Restored]:
        """Repeat commands whose results the caller has had, and may still hold in shared memory."""
        output, layout = self.group.output, self._layout
        self.group.write_to(BatchWriter.in_private(layout, len(self.envs), layout.slots, True))
        with logs_muted():
            for message in commands:
                if message[CODE_AT] == Command.ROLLOUT:
                    (order,) = result_of(message)
                    self._rollout(order._replace(weights=None, timeline=None))
                else:
                    self.answer(message)
            self.group.write_to(output)
            return self._recovery.verify(records)

    def _profile(self) -> WorkerTimes:
        group = self.group
        busy, resets, serving = group.busy_seconds, group.reset_seconds, self._serving_seconds
        policy, self._collector.policy_seconds = self._collector.policy_seconds, 0.0
        group.busy_seconds = group.reset_seconds = self._serving_seconds = 0.0
        return WorkerTimes(busy - resets, resets, max(serving - busy - policy, 0.0), policy)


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
