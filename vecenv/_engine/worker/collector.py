"""A rollout in a worker: the policy and the stepping loop take turns, and nothing is sent."""

from time import perf_counter
from typing import Any

import numpy as np

from vecenv._core.actions import ActionChecker
from vecenv._core.columns import END, FINAL_INFOS, SCRATCH, Layout, TimelineLayout
from vecenv._core.errors import name_envs, reraise_interrupt
from vecenv._core.pickling import pack_error
from vecenv._core.records import EpisodeStart
from vecenv._core.trees import copy_columns, snapshot, to_batch
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.output import Slot
from vecenv._engine.worker.policy import Regions, WorkerPolicy
from vecenv._engine.worker.status import (
    CANCELLED,
    IN_POLICY,
    LOADING_POLICY,
    NO_ENV,
    PROGRESS,
    RUNNING,
    STEP,
)
from vecenv._rollouts.buffer import (
    ALL,
    Decisions,
    EndedEpisodes,
    OpenEpisodes,
    RolloutOrder,
    RolloutPart,
    RolloutTimes,
)
from vecenv._rollouts.policy import Actor


class Collector:
    """`layout` is that of all workers' envs."""

    def __init__(
        self,
        group: EnvGroup,
        actions: ActionChecker,
        policy: WorkerPolicy,
        regions: Regions,
        layout: Layout,
        own_process: bool,
    ) -> None:
        self.policy_seconds = 0.0
        self._group, self._actions, self._policy, self._regions = group, actions, policy, regions
        self._layout, self._own_process = layout, own_process
        self._env_ids = range(group.envs[0].env_id, group.envs[-1].env_id + 1)

    def play(self, order: RolloutOrder) -> RolloutPart:
        began, group = perf_counter(), self._group
        policy_before, env_before = self.policy_seconds, group.busy_seconds
        group.status[STEP] = 0
        cut_short = [env.env_id for env in group.envs if env.abandoned and not env.finished]
        timeline = self._timeline(order)
        began_episode = [not env.length for env in group.envs]
        began_with_filler = [env.finished for env in group.envs]
        decisions = Decisions(order.steps, len(group.envs))
        # As in `Boundaries`, an end shows here one step later, or two with a filler between.
        starts = np.zeros((order.steps + 2, len(group.envs)), bool)
        starts[:2] = began_episode, began_with_filler
        self._ends: dict[int, bytes] = {}
        self._loose: dict[tuple[int, int, int], Any] = {}
        self._kept_actions: list[list[np.ndarray]] = []
        error = None
        changed: set[str] = set()
        try:
            with group.in_rollout():
                actor = self._load_actor(order)
                # Without a journal there is no rebuild or checkpoint that could lose a memory.
                checksums = self._policy.checksums if order.for_journal else dict
                before = checksums()
                self._play(order, actor, timeline, decisions, starts)
                changed = {name for name, _ in before.items() ^ checksums().items()}
        except Exception as failure:
            if group.status[RUNNING] not in (IN_POLICY, LOADING_POLICY):
                raise
            if not self._own_process:
                reraise_interrupt(failure)
            error = pack_error(self._explained(failure))
        first = self._env_ids.start
        report = group.report(group.output.piped_observations(SCRATCH, first))
        return RolloutPart(
            None if error or group.status[CANCELLED] else decisions.stacked(),
            error,
            {i: c for i, c in enumerate(timeline) if c.dtype.hasobject or not order.timeline},
            began_episode,
            began_with_filler,
            self._ended_episodes(),
            _latest(report.starts),
            self._open_episodes() if self._kept_actions else None,
            report.piped,
            cut_short + [truncation.env_id for truncation in order.truncations],
            [
                env_id
                for step, env_id in order.truncations
                if step == order.steps - 1 and group.envs[env_id - first].finished
            ],
            changed,
            RolloutTimes(
                self.policy_seconds - policy_before,
                group.busy_seconds - env_before,
                perf_counter() - began,
            ),
        )

    def position(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """This worker's rows of a `Position`."""
        envs, output = self._group.envs, self._group.output.private
        for env in envs:
            if env.observation is not None:
                output.slots[SCRATCH].write(env.row, env.observation)
        return (
            output.tree.join(output.slots[SCRATCH].columns),
            np.array([not env.length for env in envs]),
            np.array([env.finished and self._group.has_fillers for env in envs]),
        )

    def _play(
        self,
        order: RolloutOrder,
        actor: Actor,
        timeline: list[np.ndarray],
        decisions: Decisions,
        starts: np.ndarray,
    ) -> None:
        group, output, envs = self._group, self._group.output, self._group.envs
        status, check, tree = group.status, self._actions.check, self._actions.tree
        env_ids, count, lag = np.array(self._env_ids), len(envs), 1 + group.has_fillers
        *observed, rewards = timeline
        slot = scratch = output.slots[SCRATCH]
        # Flat rows are quicker to write in the scratch slot and copy. The rest goes straight home.
        is_flat = type(scratch.targets[0]) is memoryview
        is_array = output.tree.is_array
        usual = None  # The dtype and shape of actions that have passed the checks unchanged.
        swap = self._policy.seed((*order.entropy, envs[0].index))
        try:
            for t in range(order.steps):
                if status[CANCELLED]:
                    return
                status[STEP] = t
                status[RUNNING] = IN_POLICY
                status[PROGRESS] += 1
                if is_array:
                    observations = slot.columns[0].copy()
                else:
                    observations = to_batch(copy_columns(output.tree.join(slot.columns)))
                began = perf_counter()
                swap()
                try:
                    decision = actor.decide(observations, env_ids, starts[t])
                finally:
                    swap()
                self.policy_seconds += perf_counter() - began
                actions = decision.actions
                if type(actions) is np.ndarray and (actions.dtype, actions.shape) == usual:
                    columns, rows = [actions], actions.copy()  # An env may keep or edit its row.
                else:
                    columns = check(actions if tree.is_array else to_batch(actions), count)
                    rows = tree.rows([*map(snapshot, columns)], count)
                    if tree.is_array and columns[0] is actions:
                        usual = actions.dtype, actions.shape
                decisions.write(t, ALL, decision)
                if order.for_journal:
                    self._kept_actions.append([*map(snapshot, columns)])
                if order.truncations:
                    self._truncate(order, t)
                if not is_flat:
                    slot = Slot(output.tree, [column[t + 1] for column in observed], count)
                group.play(slot, envs, rows)
                if is_flat:
                    observed[0][t + 1] = slot.columns[0]
                rewards[t + 1] = output.columns.rewards
                if output.needs_clearing and 1 in output.ended.tobytes():
                    starts[t + lag], self._ends[t] = output.columns.ended, output.ends.tobytes()
                    while group.loose:
                        (kind, env_id), value = group.loose.popitem()
                        if kind != FINAL_INFOS:
                            self._loose[t, kind, env_id] = value
        finally:
            for latest, column in zip(scratch.columns, slot.columns, strict=True):
                latest[...] = column

    def _truncate(self, order: RolloutOrder, step: int) -> None:
        for truncation in order.truncations:
            if truncation.step == step:
                env = self._group.envs[truncation.env_id - self._env_ids.start]
                env.leave_stream((order.entropy, truncation))
                env.truncate_next_step()

    def _load_actor(self, order: RolloutOrder) -> Actor:
        self._group.status[RUNNING] = LOADING_POLICY
        weights = order.weights and self._regions.view(order.weights)
        space, entropy = (
            self._actions.tree.space,
            (*order.weights_entropy, self._group.envs[0].index),
        )
        has_lost_memory = order.keeps_memory and not self._policy.is_loaded
        actor = self._policy.actor(space, self._env_ids, order.weights_number, weights, entropy)
        if actor.memory:
            actor.memory.columns = order.state
        actor.restored = [env_id for env_id in order.restored if env_id in self._env_ids]
        if has_lost_memory and actor.passes_episode_starts:
            actor.restored = [*self._env_ids]
        return actor

    def _timeline(self, order: RolloutOrder) -> list[np.ndarray]:
        """This worker's part of the columns, with the first observations in place."""
        group, output, env_ids = self._group, self._group.output, self._env_ids
        if order.timeline:
            layout = TimelineLayout(self._layout, order.steps, self._layout.num_envs)
            whole = layout.columns(np.frombuffer(self._regions.view(order.timeline), np.uint8))
            columns = [column[:, env_ids.start : env_ids.stop] for column in whole]
        else:
            layout = TimelineLayout(self._layout, order.steps, len(env_ids))
            columns = layout.columns(np.zeros(layout.total_bytes, np.uint8))
        for env in group.envs:  # The last call may have filled another slot.
            group.status[RUNNING] = env.env_id
            output.slots[SCRATCH].write(env.row, env.observation)
        for column, values in zip(columns, output.slots[SCRATCH].columns, strict=False):
            column[0] = values
        return columns

    def _ended_episodes(self) -> EndedEpisodes:
        ends = np.frombuffer(b"".join(self._ends.values()), END)
        steps, ended = np.repeat([*self._ends], len(self._env_ids)), ends["length"] > 0
        return EndedEpisodes(ends[ended].tobytes(), steps[ended].tolist(), self._loose)

    def _open_episodes(self) -> OpenEpisodes:
        envs, steps = self._group.envs, self._kept_actions
        return OpenEpisodes(
            [np.stack(column) for column in zip(*steps, strict=True)],
            [min(env.steps_before + env.length, len(steps)) for env in envs],
            [env.length for env in envs],
            [env.total_reward for env in envs],
            [env.finished for env in envs],
        )

    def _explained(self, error: Exception) -> Exception:
        status = self._group.status
        doing = f"at step {status[STEP]} of the rollout"
        if status[RUNNING] == LOADING_POLICY:
            doing = "while it loaded the policy or its weights"
        status[RUNNING] = NO_ENV
        error.add_note(f"Raised by the policy of {name_envs(self._env_ids)}, {doing}.")
        return error


def _latest(starts: list[EpisodeStart]) -> list[EpisodeStart]:
    """Each env's latest start with a restore point, and its latest without."""
    kept = {(start.env_id, start.restore_point is None): start for start in starts}
    return sorted(kept.values(), key=lambda start: start.number)
