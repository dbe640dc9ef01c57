"""What a worker does to go back in time: taking envs' state, and restoring them."""

from typing import Any

from vecenv._data.records import Candidate, EnvRecord, Restored, StepRules, Taken
from vecenv._data.trees import Tree, snapshot
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.generators import GlobalGenerators, globals_kept
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.recovery.diagnosis import SHARED_GENERATORS, obstacle_to
from vecenv._engine.worker.recovery.replay import Replay, has_arrived
from vecenv._engine.worker.recovery.restore_points import RestorePoints
from vecenv._engine.worker.recovery.state.tracker import StateTracker
from vecenv._engine.worker.status import RUNNING


class EnvRecovery:
    """Make it once all envs of the worker are built. Each is taken and restored on its own."""

    def __init__(
        self,
        group: EnvGroup,
        rules: StepRules,
        actions: Tree,
        generators: GlobalGenerators,
        in_worker: int,
    ) -> None:
        """`in_worker` counts the envs that share the global generators."""
        self._is_alone = in_worker == 1
        self._group, self._actions, self._generators = group, actions, generators
        self._envs = {env.env_id: env for env in group.envs}
        self._trackers: dict[int, StateTracker] = {}
        for env in group.envs if rules.keeps_episodes else ():
            group.status[RUNNING] = env.env_id
            self._trackers[env.env_id] = StateTracker(env.wrapped)
        self._points = RestorePoints(self._trackers, generators, group.has_fillers, in_worker)
        if rules.keeps_episodes:
            group.restore_points = self._points

    def states_of(self, env_ids: list[int], for_snapshots: bool) -> list[Any]:
        envs = [self._envs[env_id] for env_id in env_ids]
        if for_snapshots:
            return [*map(self._taken, envs)]
        return [self._points.state_of(env, thorough=True) for env in envs]

    def obstacles_to(self, candidates: list[Candidate]) -> dict[int, str]:
        """Against snapshots, by env."""
        obstacles, draws = {}, self._generators.are_in_use()
        for candidate in candidates:
            env_id = self._group.status[RUNNING] = candidate.env_id
            if (draws or candidate.uses_globals) and not (candidate.has_globals and self._is_alone):
                obstacles[env_id] = SHARED_GENERATORS
            elif why := obstacle_to(candidate, self._envs[env_id], self._trackers[env_id]):
                obstacles[env_id] = why
        return obstacles

    def _taken(self, env: ManagedEnv) -> Taken:
        self._group.status[RUNNING] = env.env_id
        state, is_whole = self._trackers[env.env_id].take_whole()
        state, obstacle = self._points.with_generators(state), state.error or ""
        if not self._is_alone:
            state = state._replace(generators=None)
            obstacle = SHARED_GENERATORS if state.uses_globals else obstacle
        if env.abandoned:
            obstacle = "a restart could not bring its episode back. Try again once that has ended"
        env.restore_point_every_episode |= not is_whole  # So that later replays are short.
        return Taken(state, is_whole, env.stream, snapshot(env.info), obstacle)

    def restore(self, records: list[EnvRecord]) -> dict[int, Restored]:
        """An env that ends up elsewhere has its episode truncated."""
        outcomes = {record.env_id: self._restore(record) for record in records}
        if latest := records[0].latest:
            self._generators.adopt(latest.generators, latest.uses_globals)
        elif self._generators.in_use and not self._is_alone:
            # Each env has replayed its own draws, but where they left off together is lost.
            for record in records:
                history = record.history
                if history and history.restore_point.state and not outcomes[record.env_id].lost:
                    self._replay_of(record).abandon()
                    outcomes[record.env_id] = Restored({}, SHARED_GENERATORS)
        for record in records:
            if record.reseed and not outcomes[record.env_id].lost:
                self._replay_of(record).repeat(record.reseed)
        return outcomes

    def verify(self, records: list[EnvRecord]) -> dict[int, Restored]:
        """For envs that should be there already. Those that are not are restored."""
        outcomes = {}
        for record in records:
            env = self._envs[record.env_id]
            env.restore_point_due_at = 0.0  # The journal lacks those that it has just made.
            if record.history is None:
                continue
            env.steps_before = record.history.steps - record.history.length
            if not has_arrived(env, record, self._group.output.tree):
                with globals_kept():
                    outcomes[record.env_id] = self._restore(record)
        return outcomes

    def _restore(self, record: EnvRecord) -> Restored:
        env = self._envs[record.env_id]
        self._group.status[RUNNING] = env.env_id
        env.root_seed, env.task, env.flag_restart = record.root_seed, record.task, False
        env.stream = env.index
        for attribute in record.attributes:
            attribute.set_on(env.wrapped)
        outcome = Restored({})
        if record.history:
            outcome = self._replay_of(record).run()
            env.steps_before = record.history.steps - record.history.length
        elif record.latest:
            self._trackers[env.env_id].put(record.latest)
        env.next_episode, env.restore_point_due_at = record.next_episode, 0.0
        self._group.unprepared.pop(env.env_id, None)
        return outcome

    def _replay_of(self, record: EnvRecord) -> Replay:
        env, tracker = self._envs[record.env_id], self._trackers[record.env_id]
        return Replay(env, tracker, record, self._group, self._actions, self._generators)
