"""Bringing one env back to where its record says it was."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv._core.errors import ignoring, reraise_interrupt
from vecenv._core.records import (
    Attribute,
    EnvHistory,
    EnvRecord,
    EnvState,
    MethodCall,
    Midway,
    Reseed,
    Restored,
)
from vecenv._core.trees import Leaf, Tree, snapshot
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.output import conform
from vecenv._engine.worker.status import PROGRESS, RUNNING
from vecenv._recovery.state.attributes import Unfit
from vecenv._recovery.state.tracker import StateTracker
from vecenv._recovery.state.variables import caches_in, differing
from vecenv._recovery.worker.diagnosis import (
    KEPT_WORLD,
    Findings,
    about_the_outside,
    about_variables,
    shared_generators,
)
from vecenv._recovery.worker.outside import ReplayStopped
from vecenv._recovery.worker.shared import SharedState

Info = dict[str, Any]


class Replay:
    """The env is given its state at the restore point, and plays on through the group's loop."""

    def __init__(
        self,
        env: ManagedEnv,
        tracker: StateTracker,
        record: EnvRecord,
        group: EnvGroup,
        actions: Tree,
        shared: SharedState,
        puts_variables: bool,
    ) -> None:
        assert record.history
        self._env, self._tracker, self._record = env, tracker, record
        self._history, self._point = record.history, record.history.restore_point
        self._group, self._actions, self._shared = group, actions, shared
        self._generators, self._puts_variables = shared.generators, puts_variables
        self._observation_today: list[Any] | None = None
        self._findings = Findings(record)
        self._was_used = tracker.first_reset is not None

    def run(self) -> Restored:
        try:
            history = self._history
            if self._point.midway and not (history.events or history.lost or self._record.latest):
                return Restored(self._begin())  # A copy, of which there is nothing to check.
            with self._group.replaying():
                outcome = self._bring_back()
        except Unfit as error:
            outcome = Restored({}, str(error))
        if outcome.lost:
            self.abandon()
        return outcome

    def abandon(self) -> None:
        """The env's next step ends the episode as truncated, at its last observation."""
        env, history = self._env, self._history
        self._group.status[RUNNING] = env.env_id
        for attribute in history.attributes():  # The replay may have stopped short of some.
            attribute.set_on(env.wrapped)
        even = [part for part in history.observation if not isinstance(part, tuple)]  # No graphs.
        seen = [np.asarray(part).tolist() for part in even if np.size(part) < 1000]
        env.leave_stream((seen, history.total_reward, self._record.next_episode, history.length))
        self._reset(None, env.task)  # Until then the env could not even render.
        self._stand_at(history)
        env.next_episode = self._record.next_episode
        env.flag_restart = history.finished or self._group.resets_in_the_same_step
        env.truncate_next_step()

    def _bring_back(self) -> Restored:
        tracker, findings = self._tracker, self._findings
        state, latest = self._point.state, self._record.latest
        outside = self._shared.outside
        if (
            why := self._history.lost
            or (state and state.error)
            or (outside.look() and about_the_outside(outside.reason))
        ):
            if state:  # It is out of date, but nearer than a new env's.
                self._put(state)
                for attribute in self._record.attributes:
                    attribute.set_on(self._env.wrapped)
            return Restored({}, why)
        info = failure = None
        try:
            with outside.forbidden():
                info = self._replay_somehow()
        except ReplayStopped:
            return Restored({}, about_the_outside(outside.reason))
        except Exception as error:  # In another episode, the actions may not even be allowed.
            reraise_interrupt(error)
            failure = error
        if state:
            last = latest or state
            digests = last.digests
            if last.migration:
                digests = last.migration.digests(tracker.attributes, digests)
            findings.made = tracker.made_differently(digests, before_a_replay=False)
        if failure and not self._latest_state_stands_in():
            raise failure
        if state and (state.first_reset or self._was_used) and tracker.keeps_its_world():
            return Restored({}, KEPT_WORLD)
        if info is None and not self._latest_state_stands_in():
            return Restored(
                {}, findings.cause(self._about_shared_draws() or self._about_variables())
            )
        if latest:
            self._put(latest, after_a_replay=info is not None)
            findings.compare_at_the_end(tracker.take(thorough=True))
            if findings.doubted() and self._record.verdict and tracker.has_structures_of(latest):
                findings.drop_doubts(tracker.keys_of_simulators(tracker.attributes.look()))
        if info is None:
            self._stand_at(self._history)
            self._env.next_episode = self._record.next_episode
        doubts = findings.doubt(), findings.doubted()
        return Restored(snapshot(info or {}), None, *doubts, self._observation_today)

    def _latest_state_stands_in(self) -> bool:
        """Whether the replay was bound to lack something, all of which a checkpoint's state has."""
        latest = self._record.latest
        if not (latest and latest.complete) or self._record.verdict or any(self._findings.made):
            return False
        has_more = self._history.called or latest.state_dicts or differing(latest.variables, None)
        return bool(has_more or self._about_shared_draws())

    def _about_shared_draws(self) -> str:
        latest = self._record.latest
        drew = (latest and latest.uses_globals) or self._generators.drew_since_set()
        return shared_generators(self._shared) if drew else ""

    def _about_variables(self) -> str:
        variables = self._shared.variables.take()
        changed = differing(variables, None) - caches_in(variables)
        return "" if self._shared.has_one_owner else about_variables(changed)

    def _replay_somehow(self) -> Info | None:
        steps_to_render = self._env.hooks.steps_to_render
        to_render = steps_to_render() if steps_to_render and self._record.verdict else 0
        if 0 < to_render < self._history.steps:
            with ignoring(Exception):  # A wrapper may need what is not rendered.
                if (info := self._replay(unrendered=self._history.steps - to_render)) is not None:
                    return info
        if (info := self._replay()) is not None:
            return info
        if self._point.state:
            for _ in self._tracker.try_held_actions(self._point.state):
                if (info := self._replay()) is not None:
                    return info
        if migrate := self._record.migration:
            tree = self._group.output.tree
            if (info := migrate(self._env.unwrapped, tree, self._replay)) is not None:
                self._observation_today = _parts_of(self._env.observation, tree)
                return info
        return None

    def _replay(
        self, unrendered: int = 0, skips: Callable[[Leaf], bool] | None = None
    ) -> Info | None:
        """The env's latest info, or None if it ends up elsewhere.

        It renders nothing in its first `unrendered` steps, and so learns nothing of their rewards.
        `skips` says which leaves of the last observation may differ.
        """
        env, group, last_episode = self._env, self._group, self._record.next_episode
        info, played = self._begin(), 0
        with contextlib.ExitStack() as not_rendering:
            if unrendered and env.hooks.without_rendering:
                not_rendering.enter_context(env.hooks.without_rendering())
            for event in self._history.events:
                if not isinstance(event, list):
                    self.repeat(event)
                    continue
                for action in self._actions.rows(event, len(event[0])):
                    if played == unrendered:
                        not_rendering.close()
                    played += 1
                    group.status[PROGRESS] += 1
                    group.play_again(env, action)
                    info = dict(env.info or {})
                    group.status[RUNNING] = env.env_id
                    if env.finished and not group.has_fillers and env.next_episode < last_episode:
                        info = group.begin_episode(env, None, env.task)  # As the caller did.
        if unrendered or self._a_call_changed_the_rewards():
            env.total_reward = snapshot(self._history.total_reward)
        self._generators.look()
        return info if has_arrived(env, self._record, group.output.tree, skips) else None

    def _a_call_changed_the_rewards(self) -> bool:
        """A checkpoint repeats no call, so the replay then earns another return on the same way."""
        later = [self._record.latest, *self._history.events] if self._history.called else []
        return any(
            value is True and key.endswith("._rewards_changed")
            for state in later
            if isinstance(state, EnvState)
            for key, value in state.attributes.items()
        )

    def _begin(self) -> Info:
        env, point, state = self._env, self._point, self._point.state
        if state:
            self._put(state)
        env.stream = env.index if point.stream is None else point.stream
        env.next_episode = self._history.first_episode + 1
        if not point.midway or self._history.events or (state and state.generators):
            self._shared.adopt(state, self._puts_variables)
        elif state and self._puts_variables:
            self._shared.put_variables(state.variables)
        if state and not point.midway:
            ours = self._shared.variables.take(thorough=not self._record.verdict)
            keys = differing(ours, state.variables, only_unstored=True)
            self._findings.variables = keys - caches_in(ours, state.variables)
        if point.midway:
            self._stand_at(point.midway)
            env.info = snapshot(point.info)
            return env.info
        if point.generator is not None:
            env.set_generator_state(*point.generator)
        info = self._reset(point.seed, point.options)
        if state and (point.after_reset or self._was_used):
            self._findings.compare_after_reset(self._tracker.take(thorough=True), self._was_used)
        if state and state.unstored and point.after_reset:
            self._put(point.after_reset)  # The reset may have read what could not be stored.
        return info

    def repeat(self, event: Attribute | MethodCall | Reseed | EnvState) -> None:
        if isinstance(event, Attribute):
            event.set_on(self._env.wrapped)
        elif isinstance(event, Reseed):
            self._tracker.reseed(event.seed)
            self._env.stream = event.seed
            self._shared.reseed(event.seed)
        elif isinstance(event, EnvState):
            self._put(event, after_a_replay=True)
            self._shared.put_variables(event.variables)
        else:
            with ignoring(Exception):  # If that matters, the env does not arrive.
                pickle.loads(event.function)(self._env.wrapped)

    def _put(self, state: EnvState, after_a_replay: bool = False) -> None:
        sets_up = self._puts_variables and self._shared.needs_a_reset_for(state)
        if sets_up or self._tracker.needs_a_reset_for(state):
            first = state.first_reset or self._point
            self._reset(first.seed, self._point.options)
        self._tracker.put(state, after_a_replay)

    def _reset(self, seed: int | None, options: Any) -> Info:
        info = self._env.reset(seed, options)
        if not self._tracker.first_reset:
            self._tracker.note_first_reset(seed)
            self._shared.variables.note_reset()
        return info

    def _stand_at(self, position: EnvHistory | Midway) -> None:
        env = self._env
        env.observation = self._group.output.tree.join(position.observation)
        env.total_reward, env.length = snapshot(position.total_reward), position.length
        env.finished, env.step = position.finished, env.env_step


def has_arrived(
    env: ManagedEnv,
    record: EnvRecord,
    observations: Tree,
    skips: Callable[[Leaf], bool] | None = None,
) -> bool:
    history = record.history
    assert history
    position = env.next_episode, env.length, env.finished
    if position != (record.next_episode, history.length, history.finished):
        return False
    parts = _parts_of(env.observation, observations)
    for leaf, part, expected in zip(observations.leaves, parts, history.observation, strict=True):
        if not (_same(part, expected) or (skips and skips(leaf))):
            return False
    total = np.broadcast_to(env.total_reward, env.reward_shape)
    if record.verdict and record.verdict.harmless and is_rounding(total, history.total_reward):
        env.total_reward = snapshot(history.total_reward)
        return True
    return _same(total, history.total_reward)


def is_rounding(ours: Any, theirs: Any) -> bool:
    """An env that sums over a set of new objects, as PushT does, does so in an order of their
    addresses. The last bit of its rewards then differs between any two plays from one seed.
    """
    return np.shape(ours) == np.shape(theirs) and np.allclose(ours, theirs, rtol=1e-12, atol=0)


def _parts_of(observation: Any, tree: Tree) -> list[Any]:
    """The leaves of an observation, as the journal holds them."""
    picked = ((leaf, leaf.pick(observation, "observation")) for leaf in tree.leaves)
    return [conform(x, part).astype(x.space.dtype) if x.fixed else part for x, part in picked]


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_same(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, tuple | list) and isinstance(theirs, tuple | list):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, np.ndarray | np.generic | float):
        return np.array_equal(ours, theirs, equal_nan=np.asarray(ours).dtype.kind == "f")
    if type(ours).__eq__ is object.__eq__ and hasattr(ours, "__dict__"):
        return type(ours) is type(theirs) and _same(vars(ours), vars(theirs))
    return bool(ours == theirs)
