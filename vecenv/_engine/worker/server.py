"""A worker's answer to each command, whatever carries the messages."""

import copy
import math
import mmap
import pickle
import random
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecenv._engine.protocol.failures import pack_error
from vecenv._engine.protocol.layout import Layout
from vecenv._engine.protocol.leaves import Tree
from vecenv._engine.protocol.messages import (
    CODE_AT,
    HEADER,
    LISTED,
    PLAIN_STEP_REPLY,
    STEP_CODE,
    STEP_HEADER,
    TIMED,
    WHOLE,
    Attribute,
    Command,
    Description,
    EnvRecord,
    Rules,
    dumps,
    frame,
    result_of,
)
from vecenv._engine.protocol.status import BEAT, NO_ENV, RUNNING
from vecenv._engine.worker import replay
from vecenv._engine.worker.closing import close_all
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.member import Member
from vecenv._engine.worker.output import Output
from vecenv._engine.worker.registry import adopt_registry

_STEP_HEADER_BYTES = STEP_HEADER.size
_DTYPES = {ord(character): np.dtype(character) for character in "?bBhHiIlLqQefdg"}


class Server:
    """`inherited` holds the factories if they reached this process without being pickled."""

    def __init__(
        self, status: memoryview, memory_fd: int | None, inherited: Any, own_process: bool
    ) -> None:
        self.status = status
        self.unprepared: dict[int, Member] = {}
        self.attached = self.closed = False
        self._memory_fd = memory_fd
        self._inherited = inherited
        self._own_process = own_process
        self._members: dict[int, Member] = {}
        self._steps: dict[bytes, tuple[Any, ...]] = {}
        self._serving_seconds = 0.0
        self._handlers: dict[int, Callable[..., Any]] = {
            Command.GET_SPACES: self._get_spaces,
            Command.ATTACH: self._attach,
            Command.RESET: self._reset,
            Command.STEP_NESTED: self._step_nested,
            Command.RENDER: self._render,
            Command.CALL: self._call,
            Command.SET_ATTR: self._set_attr,
            Command.RESTORE: self._restore,
            Command.PROFILE: self._profile,
            Command.ECHO: lambda token: token,
            Command.CLOSE: self.close,
        }
        status[RUNNING] = NO_ENV

    def answer(self, message: bytes) -> bytes:
        """Carry out one command. If that raises, `status` still names the env."""
        began = perf_counter()
        self.status[BEAT] += 1
        code = message[CODE_AT]
        if code == STEP_CODE:  # The hot path: its actions are raw bytes, so it bypasses the table.
            header = message[:_STEP_HEADER_BYTES]
            slot, dtype, shape, offset, flags = self._steps.get(header) or self._learn(header)
            members = self.group.members
            if flags & LISTED:
                env_ids = memoryview(message)[-4 * shape[0] :].cast("i")
                members = list(map(self._members.__getitem__, env_ids))
            # An env may keep or edit a row of actions, but a number is a copy anyway.
            buffer = bytearray(message) if self._action_shape else message
            actions = np.ndarray(shape, dtype, buffer, offset)
            result = self.group.step(slot, members, actions, flags & TIMED)
            reply = PLAIN_STEP_REPLY if result is None else frame(code, _dumps_report(result))
        else:
            result = self._handlers[code](*result_of(message))
            self.status[RUNNING] = NO_ENV
            if code not in (Command.STEP_NESTED, Command.RESET):
                return frame(code, dumps(result))
            reply = frame(code, dumps(None) if result is None else _dumps_report(result))
        self._serving_seconds += perf_counter() - began
        return reply

    def explain(self, error: BaseException) -> int:
        """Note on `error` which env raised it, return that env, and get ready to go on."""
        env_id, self.status[RUNNING] = self.status[RUNNING], NO_ENV
        if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):
            error.add_note(
                "step() must return five values: observation, reward, terminated, truncated, "
                "info. Four is the old Gym API: update the env, or wrap it with shimmy."
            )
        if isinstance(error, TypeError) and str(error).startswith("memoryview: invalid type"):
            error.add_note("A reward must be one number, unless the env has a `reward_space`.")
        if env_id != NO_ENV:
            error.add_note(f"Raised in env {env_id}.")
        return env_id

    def recover(self) -> None:
        if self.attached:
            self.group.discard_report()

    def close(self, patience: float) -> None:
        members, self._members, self.closed = list(self._members.values()), {}, True
        close_all(members, patience)

    def _get_spaces(
        self, env_ids: range, factories: Any, registry: Any, adapt: Any, rules: Rules
    ) -> Description:
        if registry:
            adopt_registry(registry)
        self._rules = rules
        instances = set()
        for row, env_id in enumerate(env_ids):
            self.status[RUNNING] = env_id
            factory = self._inherited[row] if factories is None else pickle.loads(factories[row])
            member = self._members[env_id] = Member(adapt(factory()), env_id, row, rules)
            if id(member.unwrapped) in instances:
                del self._members[env_id]
                raise ValueError(
                    "Two factories returned the same env object. Build a new env on every call: "
                    "`lambda: gymnasium.make(...)`, not `lambda: env`."
                )
            instances.add(id(member.unwrapped))
        self.status[RUNNING] = NO_ENV
        envs = [member.env for member in self._members.values()]
        first = self._members[env_ids[0]]
        spec = first.unwrapped.spec
        return Description(
            _shared_if_equal([env.observation_space for env in envs]),
            _shared_if_equal([env.action_space for env in envs]),
            first.reward_shape,
            dict(first.env.metadata),
            first.env.render_mode,
            spec.id if spec else type(first.unwrapped).__name__,
            list(first.episode_extras()) if first.episode_extras else [],
        )

    def _attach(self, layout: Layout, action_space: Space[Any]) -> None:
        members = list(self._members.values())
        first, count = members[0].env_id, len(members)
        if self._memory_fd is None:
            layout = Layout(layout.tree, layout.reward_shape, count, slots=1)
            output = Output(layout, bytearray(layout.total_bytes), slice(None), shared=False)
        else:
            memory = mmap.mmap(self._memory_fd, layout.total_bytes)
            output = Output(layout, memory, slice(first, first + count), shared=True)
        self._actions = Tree(action_space)
        self._action_shape = action_space.shape or ()
        self.group = EnvGroup(members, self._rules, output, self.status)
        self.unprepared = self.group.unprepared
        self.attached = True

    def _reset(self, slot: int, orders: list[tuple[Any, ...]], keep_as_task: bool) -> Any:
        chosen = {}
        entropy = None
        for env_id, seed, root_seed, options in orders:
            member = self._members[env_id]
            if root_seed is not None:
                member.root_seed, member.next_episode = root_seed, 0
            if keep_as_task:
                member.task = copy.deepcopy(options)
            if entropy is None and (seed, root_seed) != (None, None):
                entropy = [root_seed if seed is None else seed, member.index]
            chosen[env_id] = (seed, copy.deepcopy(options))
        if entropy and self._own_process:
            numpy_seed, python_seed = np.random.SeedSequence(entropy).generate_state(2).tolist()
            np.random.seed(numpy_seed)
            random.seed(python_seed)
        return self.group.reset(slot, chosen)

    def _learn(self, header: bytes) -> tuple[Any, ...]:
        """The slot, dtype, shape, offset and flags of every STEP with this header."""
        size, _, slot, character, flags = STEP_HEADER.unpack(header)
        dtype, members = _DTYPES[ord(character)], self.group.members
        row_bytes = dtype.itemsize * math.prod(self._action_shape)
        count, offset = len(members), STEP_HEADER.size
        if flags & LISTED:
            count = (HEADER.size + size - offset) // (row_bytes + 4)
        if flags & WHOLE:
            offset += members[0].env_id * row_bytes
        self._steps[header] = (slot, dtype, (count, *self._action_shape), offset, flags)
        return self._steps[header]

    def _step_nested(self, slot: int, env_ids: Any, packed: list[Any], timed: bool) -> Any:
        columns = [
            np.ndarray((len(env_ids), *leaf.shape), _DTYPES[part[0]], bytearray(part[1]))
            if leaf.fixed
            else pickle.loads(part)
            for leaf, part in zip(self._actions.leaves, packed, strict=True)
        ]
        members = [self._members[env_id] for env_id in env_ids]
        return self.group.step(slot, members, self._actions.rows(columns, len(members)), timed)

    def _render(self, env_ids: list[int]) -> list[tuple[bool, Any]]:
        return self._call(env_ids, lambda env: env.render())

    def _call(self, env_ids: list[int], function: Callable[[Any], Any]) -> list[tuple[bool, Any]]:
        return [self._attempt(env_id, lambda member: function(member.env)) for env_id in env_ids]

    def _set_attr(self, env_ids: list[int], pickled: list[bytes]) -> list[tuple[bool, Any]]:
        def assign(member: Member) -> None:
            attribute: Attribute = pickle.loads(next(remaining))
            member.set_attribute(attribute)

        remaining = iter(pickled)
        return [self._attempt(env_id, assign) for env_id in env_ids]

    def _attempt(self, env_id: int, action: Callable[[Member], Any]) -> tuple[bool, Any]:
        """Whether `action` worked, and its pickled result or its error. Neither harms stepping."""
        self.status[RUNNING] = env_id
        self.status[BEAT] += 1
        try:
            return True, dumps(action(self._members[env_id]))
        except Exception as error:
            self.explain(error)
            return False, pack_error(error)

    def _restore(self, records: list[EnvRecord]) -> dict[int, dict[str, Any] | None]:
        self.unprepared.clear()
        observations = self.group.output.tree
        same_step = self._rules.autoreset_mode is AutoresetMode.SAME_STEP
        infos = {}
        for record in records:
            member = self._members[record.env_id]
            self.status[RUNNING] = record.env_id
            info = replay.restore(member, record, observations, self._actions, self.status)
            if info is None and record.history is not None:
                replay.abandon(member, record.history, observations, same_step)
            infos[record.env_id] = copy.deepcopy(info)
        return infos

    def _profile(self) -> tuple[float, float, float]:
        """Seconds in steps, in resets and in handling their messages, since the last time."""
        group = self.group
        busy, resets, serving = group.busy_seconds, group.reset_seconds, self._serving_seconds
        group.busy_seconds = group.reset_seconds = self._serving_seconds = 0.0
        return busy - resets, resets, max(serving - busy, 0.0)


def _shared_if_equal(spaces: list[Space[Any]]) -> list[Space[Any]]:
    return [spaces[0] if space is spaces[0] or space == spaces[0] else space for space in spaces]


def _dumps_report(report: tuple[Any, ...]) -> bytes:
    try:
        return dumps(report)
    except Exception as error:
        infos = [*(report[0][1] if report[0] else ())]
        infos += [(end[0], end[6][1]) for end in report[1] if end[6]]
        for env_id, info in infos:
            for key, value in info.items():
                try:
                    dumps(value)
                except Exception:
                    raise TypeError(
                        f"info[{key!r}] of env {env_id} cannot be pickled ({error}), so it cannot "
                        "leave the worker. Remove it from the info, or convert it."
                    ) from error
        raise
