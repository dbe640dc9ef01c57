"""What a worker does to go back in time: taking envs' state, and restoring them."""

import itertools
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from vecenv._core.records import (
    Candidate,
    EnvRecord,
    EnvState,
    Restored,
    RestorePoint,
    StepRules,
    Taken,
    Verdict,
)
from vecenv._core.trees import Tree, snapshot
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.hosts import InFork
from vecenv._engine.worker.status import RUNNING
from vecenv._recovery.state.tracker import StateTracker
from vecenv._recovery.state.variables import caches_in, differing
from vecenv._recovery.worker.diagnosis import (
    HASH_SEED,
    about_the_outside,
    about_unstored,
    about_variables,
    is_made_alike,
    obstacle_to,
    shared_generators,
)
from vecenv._recovery.worker.replay import Replay, has_arrived
from vecenv._recovery.worker.shared import SharedState
from vecenv._recovery.worker.trial import SnapshotTrial
from vecenv._recovery.worker.trial_play import TrialPlayer


class EnvRecovery:
    """Make it once all envs of the worker are built. Each is taken and restored on its own."""

    def __init__(
        self, group: EnvGroup, rules: StepRules, actions: Tree, shared: SharedState
    ) -> None:
        self._group, self._actions, self._shared = group, actions, shared
        self._envs = {env.env_id: env for env in group.envs}
        self._trackers: dict[int, StateTracker] = {}
        self._harmless_variables: set[str] = set()
        """As trials have found. Snapshots leave them out, since a cache can be slow to take."""
        for env in group.envs if rules.keeps_episodes else ():
            group.status[RUNNING] = env.env_id
            self._trackers[env.env_id] = StateTracker(env.wrapped)
        self._points = RestorePoints(self._trackers, shared, group.has_fillers)
        if rules.keeps_episodes:
            group.restore_points = self._points

    def states_of(self, env_ids: list[int], for_snapshots: bool) -> list[Any]:
        envs = [self._envs[env_id] for env_id in env_ids]
        if for_snapshots:
            variables = self._shared.variables.take(without=self._harmless_variables)
            return [self._taken(env, variables) for env in envs]
        return [self._points.state_of(env, thorough=True) for env in envs]

    def note_call(self, env_id: int) -> None:
        """Note that a method of this env was called, which may have changed anything."""
        self._envs[env_id].restore_point_due_at = 0.0  # A checkpoint could not repeat it.
        if tracker := self._trackers.get(env_id):
            tracker.forget_assets()

    def verdicts(self, ways: list[list[EnvRecord]], in_fork: InFork) -> list[Verdict | None]:
        """Try snapshots that have just been taken. Each comes as a record for each possible way."""
        verdicts = []
        for records in ways:
            env, state = self._envs[records[0].env_id], records[0].state
            assert state
            alike = (
                other
                for other in self._envs.values()
                if other is not env and is_made_alike(state, self._trackers[other.env_id])
            )
            targets = [env, *itertools.islice(alike, 1)]
            player = TrialPlayer(
                self._group, targets, self._trackers, self._shared, self._actions, self.restore
            )
            verdicts.append(SnapshotTrial(player, self._shared, in_fork).verdict(records))
        return verdicts

    def obstacles_to(self, candidates: list[Candidate]) -> dict[int, str]:
        """For each env, what stands against restoring its snapshot, if anything does."""
        shared, obstacles = self._shared, {}
        self._harmless_variables.update(*(c.verdict.harmless_variables for c in candidates))
        variables = shared.variables.take(without=self._harmless_variables)
        draws = shared.is_drawn_from()
        puts_variables = self._puts_variables([(c.variables, c.verdict) for c in candidates])
        for candidate in candidates:
            env_id = self._group.status[RUNNING] = candidate.env_id
            owns_generators = candidate.has_globals and shared.has_one_owner
            if candidate.verdict.is_replayed and (why := shared.outside.look()):
                obstacles[env_id] = about_the_outside(why)
            elif candidate.verdict.refusal_if_shared and not shared.has_one_owner:
                obstacles[env_id] = candidate.verdict.refusal_if_shared
            elif (draws or candidate.uses_globals) and not owns_generators:
                obstacles[env_id] = shared_generators(shared)
            elif why := obstacle_to(candidate, self._envs[env_id], self._trackers[env_id]):
                obstacles[env_id] = why
            elif variables or candidate.variables:
                keys = differing(variables, candidate.variables, only_unstored=puts_variables)
                if not candidate.verdict.was_tried:
                    keys -= caches_in(variables) | (
                        caches_in(candidate.variables) - differing(variables, None)
                    )
                if keys := keys - self._harmless_variables:
                    obstacles[env_id] = (about_unstored if puts_variables else about_variables)(
                        keys
                    )
        return obstacles

    def restore(self, records: list[EnvRecord]) -> dict[int, Restored]:
        """An env that ends up elsewhere has its episode truncated."""
        shared, first = self._shared, records[0]
        puts_variables = not first.verdict or self._puts_variables(
            [(record.state and record.state.variables, record.verdict) for record in records]
        )
        outcomes = {r.env_id: self._restore(r, puts_variables) for r in records}
        if first.latest:
            shared.adopt(first.latest, puts_variables)
        elif shared.generators.in_use and not shared.has_one_owner:
            # Each env has replayed its own draws, but where they left off together is lost.
            for record in records:
                if record.state and not outcomes[record.env_id].lost:
                    self._replay_of(record).abandon()
                    outcomes[record.env_id] = Restored({}, shared_generators(shared))
        if not first.verdict and (first.latest or not shared.has_one_owner):
            self._doubt_variables(records, outcomes)
        for record in records:
            if record.reseed and not outcomes[record.env_id].lost:
                self._replay_of(record).repeat(record.reseed)
        return outcomes

    def verify(self, records: list[EnvRecord]) -> dict[int, Restored]:
        """Check envs that should already be where their records say.

        Those that are not are restored.
        """
        outcomes = {}
        for record in records:
            env = self._envs[record.env_id]
            env.restore_point_due_at = 0.0  # The journal lacks those that it has just made.
            if record.history is None:
                continue
            env.steps_before = record.history.steps - record.history.length
            if not has_arrived(env, record, self._group.output.tree):
                with self._shared.kept():
                    outcomes[record.env_id] = self._restore(record, puts_variables=True)
        return outcomes

    def _taken(self, env: ManagedEnv, variables: EnvState | None) -> Taken:
        self._group.status[RUNNING] = env.env_id
        shared, tracker = self._shared, self._trackers[env.env_id]
        copy = tracker.take_copy()
        state, obstacle = shared.added_to(copy.state, variables), copy.state.error or ""
        if not shared.has_one_owner:
            state = state._replace(generators=None)
            obstacle = shared_generators(shared) if shared.is_drawn_from() else obstacle
        if env.abandoned:
            obstacle = "a restart could not bring its episode back. Try again once that has ended"
        env.restore_point_every_episode |= not copy.is_whole  # So that later replays are short.
        keys = frozenset({*copy.lacks, *state.unstored, *differing(state.variables, None)})
        # An engine may begin its first episode from the seed, and later ones from its own past.
        moment = env.finished, env.length > 0, not copy.is_whole and env.next_episode > 1
        doubts = tracker.kind, keys, moment, copy.is_possible, state.uses_globals
        state = state._replace(hash_seed=HASH_SEED if copy.hashes_text else None)
        ways = copy.is_possible, copy.is_whole
        return Taken(state, *ways, doubts, env.stream, snapshot(env.info), obstacle)

    def _puts_variables(self, of_snapshots: Sequence[tuple[EnvState | None, Any]]) -> bool:
        """Snapshots bring their variables along only if no other env counts on the present ones.

        Several envs can share them only if a trial has seen that they do not move each other.
        """
        shared, (first, _) = self._shared, of_snapshots[0]
        if not (shared.own_process and len(of_snapshots) == shared.env_count):
            return False
        return shared.variables.can_hold(first) and (
            shared.has_one_owner
            or all(verdict.was_tried and not differing(own, first) for own, verdict in of_snapshots)
        )

    def _doubt_variables(self, records: list[EnvRecord], outcomes: dict[int, Restored]) -> None:
        """Several envs have brought their own, and only one state of them can be left."""
        variables = self._shared.variables.take(thorough=True)
        for record in records:
            outcome, state = outcomes[record.env_id], record.state
            if state and not (outcome.lost or outcome.doubt):
                keys = differing(variables, state.variables)
                if record.has_other_neighbours and record.history:  # Now others move them too.
                    earlier = record.history.restore_point.state
                    moved = differing(state.variables, earlier and earlier.variables)
                    trees = state.variables.attributes if state.variables else {}
                    keys |= {key for key in moved if trees.get(key) is not True}  # A flag stays.
                keys -= caches_in(variables, state.variables)
                outcomes[record.env_id] = outcome._replace(doubt=about_variables(keys) or None)

    def _restore(self, record: EnvRecord, puts_variables: bool) -> Restored:
        env = self._envs[record.env_id]
        self._group.status[RUNNING] = env.env_id
        env.root_seed, env.task, env.flag_restart = record.root_seed, record.task, False
        env.stream = env.index
        for attribute in record.attributes:
            attribute.set_on(env.wrapped)
        outcome = Restored({})
        if record.history:
            outcome = self._replay_of(record, puts_variables).run()
            env.steps_before = record.history.steps - record.history.length
        elif record.latest:
            self._trackers[env.env_id].put(record.latest)
        env.next_episode, env.restore_point_due_at = record.next_episode, 0.0
        env.restore_point_every_episode |= record.is_replayed_snapshot
        self._group.unprepared.pop(env.env_id, None)
        return outcome

    def _replay_of(self, record: EnvRecord, puts_variables: bool = False) -> Replay:
        env, tracker = self._envs[record.env_id], self._trackers[record.env_id]
        return Replay(
            env, tracker, record, self._group, self._actions, self._shared, puts_variables
        )


# Restore points: the starts of episodes from which a replay can begin.

_WORK_PER_POINT = 300
"""How many times as long as their restore points take the envs run between them."""
_MOST_STEPS_BETWEEN = 10_000


class RestorePoints:
    """Taking an env's state costs as much as whole episodes of a cheap env, so not every episode
    begins with a restore point. A replay plays through those that do not.
    """

    def __init__(
        self,
        trackers: dict[int, StateTracker],
        shared: SharedState,
        has_fillers: bool,
    ) -> None:
        self._trackers, self._shared, self._has_fillers = trackers, shared, has_fillers
        self._spacing = _WORK_PER_POINT * shared.env_count

    def before_reset(self, env: ManagedEnv, seed: int | None) -> RestorePoint | None:
        began = perf_counter()
        env.steps_before += env.length + self._has_fillers
        # With global generators, an episode depends on what the other envs drew before it.
        if not (
            began >= env.restore_point_due_at
            or env.steps_before > _MOST_STEPS_BETWEEN
            or self._shared.generators.in_use
            or env.restore_point_every_episode
        ):
            return None
        generator = env.generator_state() if seed is None else None
        state = self.state_of(env)
        env.steps_before = 0
        # Only the second one has what a first reset sets up, such as an unseeded generator.
        if state.first_reset:
            now, looks = perf_counter(), 1 + _needs_a_second_look(state)
            env.restore_point_due_at = now + (now - began) * looks * self._spacing
        return RestorePoint(seed, generator, state, stream=env.stream)

    def after_reset(self, env: ManagedEnv, seed: int | None, point: RestorePoint) -> RestorePoint:
        tracker = self._trackers[env.env_id]
        if not tracker.first_reset:
            tracker.note_first_reset(seed)
            self._shared.variables.note_reset()
        if point.state and _needs_a_second_look(point.state):
            return point._replace(after_reset=tracker.take()._replace(digests={}))
        return point

    def state_of(self, env: ManagedEnv, thorough: bool = False) -> EnvState:
        state = self._trackers[env.env_id].take(thorough)
        return self._shared.added_to(state, self._shared.variables.take(thorough))


def _needs_a_second_look(state: EnvState) -> bool:
    """Whether there may be something that a replay cannot be given, and that a reset makes anew."""
    return bool(state.unstored or state.set_orders or not state.first_reset)
