"""The parent's side of a rollout in the workers: ordering it, and joining its parts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vecenv._data.layout import SCRATCH, Region, timeline_bytes, timeline_columns
from vecenv._data.messages import Command, frame, result_of
from vecenv._data.pickling import dumps
from vecenv._data.records import EpisodeEnd, record_of
from vecenv._data.trees import map_leaves, take
from vecenv._engine.pool.areas import Areas, Timeline
from vecenv._engine.pool.buffers import Buffers
from vecenv._engine.pool.builder import Builder
from vecenv._engine.pool.episodes import EpisodeLog
from vecenv._engine.pool.journal import Journal
from vecenv._engine.pool.requests import Request
from vecenv._engine.transport.base import Transport
from vecenv._rollouts.combine import join_rollouts
from vecenv._rollouts.records import RolloutOrder, RolloutPart, RolloutTimes
from vecenv._rollouts.rollout import Rollout


class PickledPolicy(NamedTuple):
    """Workers keep their copy for as long as the bytes are the same objects."""

    policy: bytes
    weights: bytes | None
    version: int


class Played(NamedTuple):
    rollout: Rollout
    times: RolloutTimes
    """The mean over the workers."""


@dataclass(eq=False)
class Rollouts:
    transport: Transport
    builder: Builder
    buffers: Buffers
    journal: Journal
    log: EpisodeLog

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

    def requests(self, copy: PickledPolicy, order: RolloutOrder) -> list[Request]:
        shares, self._timeline = self.transport.shares, None
        if self._areas:
            size = timeline_bytes(self._layout.tree, order.steps + 1, self._layout.num_envs)
            self._timeline = self._areas.timeline(size)
        deliveries = self._deliveries(copy)
        self._copy = copy
        self._order = order = order._replace(
            for_journal=self.journal.keeps_episodes,
            weights_number=self._weights_number,
            weights=self._weights,
            timeline=self._timeline and self._timeline.region,
        )
        if order.state is None:
            orders = [_command(Command.ROLLOUT, order)] * len(shares)
        else:
            states = [take(order.state, slice(share.start, share.stop)) for share in shares]
            orders = [_command(Command.ROLLOUT, order._replace(state=own)) for own in states]
        workers = range(len(shares))
        requests = [Request.to(worker, message) for message in deliveries for worker in workers]
        return [*requests, Request(workers, orders, self._accept)]

    def take(self) -> Played:
        """The rollout that was accepted last, or else its policy's error."""
        parts, timeline, self._parts, self._timeline = self._parts, self._timeline, [], None
        for worker, part in enumerate(parts):
            if part.error:
                error = part.error.unpack()
                error.add_note(f"That was in worker {worker}. The envs are unharmed.")
                raise error
        rollouts = [part.rollout for part in parts if part.rollout is not None]
        _check_alike(rollouts)
        tree, columns = self._layout.tree, {}
        if timeline:
            memory = timeline.memory if timeline.lent else timeline.memory.copy()
            shape = self._order.steps + 1, self._layout.num_envs
            columns = dict(enumerate(timeline_columns(tree, *shape, memory)))
        for leaf in parts[0].observations:
            columns[leaf] = np.concatenate([part.observations[leaf] for part in parts], 1)
        return Played(
            join_rollouts(rollouts, tree.join([*columns.values()]), self._copy.version),
            RolloutTimes(
                *(sum(x) / len(parts) for x in zip(*(p.times for p in parts), strict=True))
            ),
        )

    def release(self) -> None:
        self._timeline = None
        if self._areas:
            self._areas.release()

    def _deliveries(self, copy: PickledPolicy) -> list[bytes]:
        """The commands that bring the workers' copies up to date. All workers get the same
        objects, so Ray carries each once to a node.
        """
        delivered, self._delivered, messages = self._delivered, _NOTHING, []
        if copy.policy is not delivered.policy:
            messages.append(_command(Command.POLICY, copy.policy))
            self.builder.policy_set_up, self._weights = messages.copy(), None
        if copy.weights and (messages or copy.weights is not delivered.weights):
            self._weights_number += 1
            if self._areas:
                self._weights = self._areas.put_weights(copy.weights)
            else:
                messages.append(_command(Command.WEIGHTS, copy.weights))
                self.builder.policy_set_up[1:] = messages[-1:]
        return messages

    def _accept(self, replies: list[bytes]) -> None:
        self._delivered, journal = self._copy, self.journal
        self._parts = parts = [result_of(reply) for reply in replies]
        for share, part in zip(self.transport.shares, parts, strict=True):
            if part.latest:
                self.buffers.store(SCRATCH, part.latest)
            journal.note_rollout(share, part.starts, part.open_episodes)
        self.cut_short = {env_id for part in parts for env_id in part.cut_short}
        journal.note_observations(SCRATCH, slice(None))
        # By step and env, as they would have come from `step`.
        for end in sorted(end for part in parts for end in part.ends):
            self.log.add(record_of(EpisodeEnd, end[1:]))


_NOTHING = PickledPolicy(b"", None, 0)


def _command(code: Command, argument: object) -> bytes:
    return frame(code, dumps((argument,)))


def _check_alike(parts: list[Rollout]) -> None:
    forms = [map_leaves(lambda leaf: leaf.shape[2:], part.extras) for part in parts]
    for worker, form in enumerate(forms):
        if form != forms[0]:
            raise ValueError(
                f"The policy's extras have the shapes {forms[0]} in worker 0, but {form} in worker "
                f"{worker}. Return the same ones for every row."
            )
