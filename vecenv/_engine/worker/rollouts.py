"""A rollout in a worker: the policy and the stepping loop take turns, and nothing is sent."""

from time import perf_counter
from typing import Any

import numpy as np

from vecenv._base import system
from vecenv._base.errors import name_envs, reraise_interrupt
from vecenv._data.actions import ActionChecker
from vecenv._data.failures import pack_error
from vecenv._data.layout import SCRATCH, timeline_bytes, timeline_columns
from vecenv._data.trees import copy_columns, snapshot, to_batch
from vecenv._engine.worker.generators import SecondGenerators
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.policy import PolicyCopy, Regions
from vecenv._engine.worker.status import BEAT, IN_POLICY, LOADING_POLICY, NO_ENV, RUNNING
from vecenv._rollouts.buffer import ALL, Position, RolloutBuffer
from vecenv._rollouts.combine import without_timeline
from vecenv._rollouts.policy import Actor
from vecenv._rollouts.records import OpenEpisodes, RolloutOrder, RolloutPart, RolloutTimes


class RolloutPlayer:
    """`num_envs` counts those of all workers."""

    def __init__(
        self,
        group: EnvGroup,
        actions: ActionChecker,
        policy: PolicyCopy,
        regions: Regions,
        num_envs: int,
        own_process: bool,
    ) -> None:
        self.policy_seconds = 0.0
        self._group, self._actions, self._policy, self._regions = group, actions, policy, regions
        self._num_envs, self._own_process = num_envs, own_process
        self._env_ids = range(group.envs[0].env_id, group.envs[-1].env_id + 1)
        self._may_give_way = own_process

    def play(self, order: RolloutOrder) -> RolloutPart:
        began, group = perf_counter(), self._group
        policy_before, env_before = self.policy_seconds, group.busy_seconds
        if order.gives_way and self._may_give_way:
            self._may_give_way = False
            system.lower_group_priority()
        cut_short = [env.env_id for env in group.envs if env.given_up and not env.finished]
        timeline = self._timeline(order)
        buffer = self._new_buffer(order, timeline)
        self._ends: list[tuple[Any, ...]] = []
        self._kept_actions: list[list[np.ndarray]] = []
        self._step, error = 0, None
        try:
            with group.in_rollout():
                self._play(order, self._load_actor(order), buffer)
        except Exception as failure:
            if group.status[RUNNING] not in (IN_POLICY, LOADING_POLICY):
                raise
            if not self._own_process:
                reraise_interrupt(failure)
            error = pack_error(self._explained(failure))
        report = group.report(SCRATCH, group.envs)
        leaves = enumerate(group.output.tree.leaves)
        return RolloutPart(
            None if error else without_timeline(buffer.rollout()),
            error,
            {
                i: timeline[i]
                for i, leaf in leaves
                if not (error or (leaf.fixed and order.timeline))
            },
            self._ends,
            list({start.env_id: start for start in report.starts}.values()),
            self._open_episodes() if self._kept_actions else None,
            report.piped,
            cut_short,
            RolloutTimes(
                self.policy_seconds - policy_before,
                group.busy_seconds - env_before,
                perf_counter() - began,
            ),
        )

    def _play(self, order: RolloutOrder, actor: Actor, buffer: RolloutBuffer) -> None:
        group, output, envs = self._group, self._group.output, self._group.envs
        status, ends, check, tree = (
            group.status,
            group.ends,
            self._actions.check,
            self._actions.tree,
        )
        env_ids, count = np.array(self._env_ids), len(envs)
        latest, rewards = output.tree.join(output.slots[SCRATCH]), output.reward_array
        is_array, has_rows = output.tree.is_array, not tree.is_array or tree.leaves[0].shape
        swap = SecondGenerators((*order.entropy, envs[0].index)).swap
        for t in range(order.steps):
            self._step = t
            status[RUNNING] = IN_POLICY
            status[BEAT] += 1
            observations = latest.copy() if is_array else to_batch(copy_columns(latest))
            began = perf_counter()
            swap()
            try:
                decision = actor.decide(observations, env_ids, buffer.starts[t])
            finally:
                swap()
            self.policy_seconds += perf_counter() - began
            columns = check(
                decision.actions if tree.is_array else to_batch(decision.actions), count
            )
            buffer.write_decision(t, ALL, decision)
            if order.for_journal:
                self._kept_actions.append([*map(snapshot, columns)])
            # An env may keep or edit its row, but a number is a copy.
            actions = tree.rows([*map(snapshot, columns)], count) if has_rows else columns[0]
            group.step(SCRATCH, envs, actions)
            buffer.write_step(t, ALL, latest, rewards)
            while ends:
                end = ends.pop()
                buffer.write_end(t, end.env_id - self._env_ids.start, end)
                self._ends.append((t, *end[:-2], None, None))

    def _load_actor(self, order: RolloutOrder) -> Actor:
        self._group.status[RUNNING] = LOADING_POLICY
        weights = order.weights and self._regions.view(order.weights)
        actor = self._policy.actor(
            self._actions.tree.space, self._env_ids, order.weights_number, weights
        )
        if actor.memory:
            actor.memory.columns = order.state
        return actor

    def _timeline(self, order: RolloutOrder) -> list[np.ndarray]:
        tree, rows, env_ids = self._group.output.tree, order.steps + 1, self._env_ids
        if not order.timeline:
            memory = np.empty(timeline_bytes(tree, rows, len(env_ids)), np.uint8)
            return timeline_columns(tree, rows, len(env_ids), memory)
        memory = np.frombuffer(self._regions.view(order.timeline), np.uint8)
        columns = timeline_columns(tree, rows, self._num_envs, memory)
        return [column[:, env_ids.start : env_ids.stop] for column in columns]

    def _new_buffer(self, order: RolloutOrder, timeline: list[np.ndarray]) -> RolloutBuffer:
        group, output = self._group, self._group.output
        for env in group.envs:  # The last call may have filled another slot.
            group.status[RUNNING] = env.env_id
            output.write(SCRATCH, env.row, env.observation)
        position = Position(
            output.tree.join(output.slots[SCRATCH]),
            np.array([not env.length for env in group.envs]),
            np.array([env.finished for env in group.envs]),
        )
        columns = output.tree.join(timeline)
        return RolloutBuffer(output.tree, position, order.steps, group.has_fillers, columns)

    def _open_episodes(self) -> OpenEpisodes:
        envs, steps = self._group.envs, self._kept_actions
        return OpenEpisodes(
            [np.stack(column) for column in zip(*steps, strict=True)],
            [min(env.length, len(steps)) for env in envs],
            [env.total_reward for env in envs],
            [env.finished for env in envs],
        )

    def _explained(self, error: Exception) -> Exception:
        status = self._group.status
        doing = f"at step {self._step} of the rollout"
        if status[RUNNING] == LOADING_POLICY:
            doing = "while it loaded the policy or its weights"
        status[RUNNING] = NO_ENV
        error.add_note(f"Raised by the policy of {name_envs(self._env_ids)}, {doing}.")
        return error
