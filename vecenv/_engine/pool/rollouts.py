"""The parent's side of a rollout in the workers: ordering it, and joining its parts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vecenv._core.columns import END, EXTRAS, SCRATCH, Region, TimelineLayout
from vecenv._core.messages import Command, frame, result_of
from vecenv._core.pickling import dumps
from vecenv._core.records import FINAL_OBSERVATIONS
from vecenv._core.trees import map_leaves, take
from vecenv._engine.pool.buffers import Areas, Buffers, Timeline
from vecenv._engine.pool.builder import Builder
from vecenv._engine.pool.episodes import EpisodeLog
from vecenv._engine.pool.recovery_hooks import RecoveryHooks
from vecenv._engine.pool.requests import Request
from vecenv._engine.transport.base import Transport
from vecenv._rollouts.buffer import Boundaries, RolloutOrder, RolloutPart, RolloutTimes
from vecenv._rollouts.policy import Decision, unequal_extra
from vecenv._rollouts.rollout import Rollout


class PickledPolicy(NamedTuple):
    """Workers keep what they have loaded for as long as the bytes are the same objects."""

    policy: bytes
    weights: bytes | None
    version: int


class RolloutPlan(NamedTuple):
    deliveries: list[Request]
    order: bytes
    own_orders: list[bytes] | None
    """In its place one for each worker, if they differ."""


class Played(NamedTuple):
    rollout: Rollout
    times: RolloutTimes
    """The mean over the workers."""
    changed_attributes: set[str]


@dataclass(eq=False)
class RolloutOrders:
    transport: Transport
    builder: Builder
    buffers: Buffers
    recovery: RecoveryHooks
    log: EpisodeLog
    has_fillers: bool

    def __post_init__(self) -> None:
        fd, self._layout = self.transport.memory_fd, self.buffers.layout
        self._areas = None if fd is None else Areas(fd, self._layout.total_bytes)
        self._delivered = _NOTHING
        self._weights: Region | None = None
        self._weights_number = 0
        self._timeline: Timeline | None = None
        self._parts: list[RolloutPart] = []
        self.cut_short: set[int] = set()
        """The envs whose episode a restart truncated in the last rollout."""

    def plan(self, pickled: PickledPolicy, order: RolloutOrder) -> RolloutPlan:
        shares, self._timeline = self.transport.shares, None
        self._timeline_layout = TimelineLayout(self._layout, order.steps, self._layout.num_envs)
        if self._areas:
            self._timeline = self._areas.timeline(self._timeline_layout.total_bytes)
        deliveries = self._deliveries(pickled)
        self._pickled = pickled
        self._order = order = order._replace(
            for_journal=self.recovery.keeps_episodes,
            weights_number=self._weights_number,
            weights=self._weights,
            timeline=self._timeline and self._timeline.region,
        )
        orders = None
        if order.state is not None:
            states = [take(order.state, slice(share.start, share.stop)) for share in shares]
            orders = [_command(Command.ROLLOUT, order._replace(state=own)) for own in states]
        workers = range(len(shares))
        requests = [Request.to(worker, message) for message in deliveries for worker in workers]
        return RolloutPlan(requests, b"" if orders else _command(Command.ROLLOUT, order), orders)

    def take(self) -> Played:
        """The rollout that was accepted last, or else its policy's error."""
        parts, timeline, self._parts, self._timeline = self._parts, self._timeline, [], None
        for worker, part in enumerate(parts):
            if part.error:
                error = part.error.unpack()
                error.add_note(f"That was in worker {worker}. The envs are unharmed.")
                raise error
        layout, columns = self._layout, {}
        if timeline:
            memory = timeline.memory if timeline.lent else timeline.memory.copy()
            columns = dict(enumerate(self._timeline_layout.columns(memory)))
        for number in parts[0].piped:
            columns[number] = _side_by_side(*[part.piped[number] for part in parts])
        *observations, rewards = columns.values()
        rollout = self._boundaries(parts).rollout(
            layout.tree,
            layout.tree.join(observations),
            rewards[1:].copy(),  # Or whoever kept them would keep the observations too.
            _joined([part.decisions for part in parts]),
            self._pickled.version,
        )
        times = zip(*[part.times for part in parts], strict=True)
        mean_times = RolloutTimes(*[sum(each) / len(parts) for each in times])
        changed = {name for part in parts for name in part.changed_attributes}
        return Played(rollout, mean_times, changed)

    def reload_policy(self) -> None:
        """The next rollout is played by new copies of the policy, which remember nothing."""
        self._delivered = _NOTHING

    def release(self) -> None:
        self._timeline = None
        if self._areas:
            self._areas.release()

    def _boundaries(self, parts: list[RolloutPart]) -> Boundaries:
        starts = [flag for part in parts for flag in part.began_episode]
        fillers = [flag for part in parts for flag in part.began_with_filler]
        boundaries = Boundaries(starts, fillers, self._order.steps, self.has_fillers)
        steps, ends = self._ends
        boundaries.write_ends(steps, ends["env_id"], ends["terminated"], ends["truncated"])
        for part in parts:
            for (step, kind, env_id), value in part.ended.loose.items():
                if kind == FINAL_OBSERVATIONS:
                    boundaries.finals[step, env_id] = value
        return boundaries

    def _deliveries(self, pickled: PickledPolicy) -> list[bytes]:
        """The commands that bring the workers' policies up to date. All workers get the same
        objects, so Ray carries each once to a node.
        """
        delivered, self._delivered, messages = self._delivered, _NOTHING, []
        if pickled.policy is not delivered.policy or not self.builder.policy_set_up:
            messages.append(_command(Command.POLICY, pickled.policy))
            self.builder.policy_set_up, self._weights = messages.copy(), None
            self.recovery.policy_memory.clear()
        if pickled.weights and (messages or pickled.weights is not delivered.weights):
            self._weights_number += 1
            if self._areas:
                self._weights = self._areas.put_weights(pickled.weights)
            else:
                messages.append(_command(Command.WEIGHTS, pickled.weights))
                self.builder.policy_set_up[1:] = messages[-1:]
        return messages

    def accept(self, replies: list[bytes]) -> None:
        self._delivered = self._pickled
        if self._weights and self._pickled.weights:
            self.recovery.note_weights(self._weights_number, self._pickled.weights)
        self._parts = parts = [result_of(reply) for reply in replies]
        for share, part in zip(self.transport.shares, parts, strict=True):
            self.recovery.policy_memory[share] |= part.changed_attributes
            if part.latest:
                self.buffers.columns.store(SCRATCH, part.latest)
            self.recovery.note_rollout(share, part)
        self.cut_short = {env_id for part in parts for env_id in part.cut_short}
        self._ends = steps, ends = _ends_in(parts)
        loose = {key: value for part in parts for key, value in part.ended.loose.items()}
        keys = zip(steps.tolist(), [EXTRAS] * len(ends), ends["env_id"].tolist(), strict=True)
        extras = [
            (row, loose[key]) for row, key in enumerate(keys if loose else ()) if key in loose
        ]
        self.log.add(ends.tobytes(), extras)


def _ends_in(parts: list[RolloutPart]) -> tuple[np.ndarray, np.ndarray]:
    """The episodes that ended and their steps, in the order in which `step` would give them."""
    steps = np.array([step for part in parts for step in part.ended.steps], int)
    order = steps.argsort(kind="stable")
    return steps[order], np.frombuffer(b"".join(part.ended.ends for part in parts), END)[order]


_NOTHING = PickledPolicy(b"", None, 0)


def _command(code: Command, argument: object) -> bytes:
    return frame(code, dumps((argument,)))


def _side_by_side(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, 1)


def _joined(parts: list[Any]) -> Decision:
    for name in parts[0].extras:
        shapes = {part.extras[name].shape[2:] for part in parts if name in part.extras}
        if len(shapes) > 1:
            raise unequal_extra(name, *sorted(shapes))
    try:
        if any(part.extras.keys() != parts[0].extras.keys() for part in parts):
            raise ValueError("their extras have other names")
        fields = zip(*parts, strict=True)
        return Decision._make(
            f[0] if f[0] is None else map_leaves(_side_by_side, *f) for f in fields
        )
    except ValueError as error:
        raise ValueError(
            f"The workers' policies returned arrays that do not fit together: {error}. Return the "
            "same extras for every batch, with shapes that differ only in their rows."
        ) from error
