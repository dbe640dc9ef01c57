"""Bringing envs back to where their records say they were."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._base.errors import ignoring, reraise_interrupt
from vecenv._data.records import (
    Attribute,
    EnvRecord,
    EnvState,
    History,
    MethodCall,
    Restored,
    StepRules,
)
from vecenv._data.trees import Tree, snapshot
from vecenv._engine.worker.env import ManagedEnv, one_number
from vecenv._engine.worker.generators import GlobalGenerators, globals_kept
from vecenv._engine.worker.output import conform
from vecenv._engine.worker.recovery.diagnosis import KEPT_WORLD, SHARED_GENERATORS, diagnose
from vecenv._engine.worker.recovery.state.tracker import Unfit
from vecenv._engine.worker.status import PROGRESS, RUNNING

Info = dict[str, Any]


@dataclass(frozen=True)
class Replayer:
    envs: dict[int, ManagedEnv]
    observations: Tree
    actions: Tree
    rules: StepRules
    status: memoryview
    generators: GlobalGenerators

    def restore(self, records: list[EnvRecord]) -> dict[int, Restored]:
        """An env that ends up elsewhere is given up."""
        outcomes = {record.env_id: self._restore(record) for record in records}
        if latest := records[0].latest:
            self.generators.adopt(latest.generators, latest.drawn)
        elif self.generators.drawn and len(records) > 1:
            # Each env has replayed its own draws, but where they left off together is lost.
            for record in records:
                history = record.history
                if history and history.restore_point.carried and not outcomes[record.env_id].lost:
                    self._give_up(self.envs[record.env_id], record)
                    outcomes[record.env_id] = Restored({}, SHARED_GENERATORS)
        return outcomes

    def verify(self, records: list[EnvRecord]) -> dict[int, Restored]:
        """For envs that should be there already. Those that are not are replayed."""
        outcomes = {}
        for record in records:
            env = self.envs[record.env_id]
            env.restore_point_due_at = 0.0  # The journal lacks those just made.
            if record.history is None:
                continue
            env.steps_before = record.history.steps - record.history.length
            if not self._arrived(env, record):
                with globals_kept():
                    outcomes[record.env_id] = self._restore(record)
        return outcomes

    def _restore(self, record: EnvRecord) -> Restored:
        env, history = self.envs[record.env_id], record.history
        self.status[RUNNING] = env.env_id
        env.root_seed, env.task, env.flag_restart = record.root_seed, record.task, False
        env.restore_point_due_at = 0.0
        for attribute in record.attributes:
            attribute.set_on(env.wrapped)
        if history is None:
            env.next_episode = record.next_episode
            if record.latest:
                env.put(record.latest, None)
            return Restored({})
        env.steps_before = history.steps - history.length
        try:
            outcome = self._bring_back(env, record, history)
        except Unfit as error:
            outcome = Restored({}, str(error))
        if outcome.lost:
            self._give_up(env, record)
        return outcome

    def _bring_back(self, env: ManagedEnv, record: EnvRecord, history: History) -> Restored:
        assert env.state
        carried, latest = history.restore_point.carried, record.latest
        if why := history.lost or (carried and carried.error):
            if carried:  # It is out of date, but nearer than a new env's.
                env.put(carried, history.restore_point.options)
                for attribute in record.attributes:
                    attribute.set_on(env.wrapped)
            return Restored({}, why)
        differences = env.state.made_differently(latest) if latest else []
        can_overwrite = latest is not None and latest.whole and not differences
        has_a_past = carried is not None and (carried.started or env.state.started)
        info = None
        try:
            info = self._replay_somehow(env, record, history)
        except Exception as error:  # In another episode, the actions may not even be allowed.
            reraise_interrupt(error)
            if not (can_overwrite and self._was_to_be_expected(record, history)):
                raise
        if has_a_past and env.state.keeps_its_world():
            return Restored({}, KEPT_WORLD)
        if info is None and not (can_overwrite and self._was_to_be_expected(record, history)):
            drew = self.generators.drew_since_set() or bool(latest and latest.drawn)
            return Restored({}, diagnose(record, differences, drew))
        if latest:
            env.put(latest, history.restore_point.options)
        if info is None:
            self._stand_at_the_end(env, record)
        return Restored(snapshot(info or {}))

    def _was_to_be_expected(self, record: EnvRecord, history: History) -> bool:
        """Whether a replay lacks something that the env's latest state has."""
        assert record.latest
        drew = record.latest.drawn or self.generators.drew_since_set()
        return drew or history.called or bool(record.latest.state_dicts)

    def _replay_somehow(self, env: ManagedEnv, record: EnvRecord, history: History) -> Info | None:
        assert env.state
        if (info := self._replay(env, record, history)) is not None:
            return info
        if carried := history.restore_point.carried:
            for _ in env.state.try_held_actions(carried):
                if (info := self._replay(env, record, history)) is not None:
                    break
        elif as_of_old := getattr(env.unwrapped, "_as_in_old_checkpoints", None):
            with as_of_old():
                info = self._replay(env, record, history)
        return info

    def _replay(self, env: ManagedEnv, record: EnvRecord, history: History) -> Info | None:
        """The env's latest info, or None if it ends up elsewhere."""
        seed, generator, carried, options = history.restore_point
        if carried:
            env.put(carried, options)
        self.generators.adopt(carried and carried.generators, bool(carried and carried.drawn))
        if generator is not None:
            env.set_generator_state(*generator)
        env.next_episode = history.first_episode + 1
        info = env.reset(seed, options)
        has_fillers = self.rules.autoreset_mode is AutoresetMode.NEXT_STEP
        for event in history.events:
            if not isinstance(event, list):
                _repeat(event, env)
                continue
            for action in self.actions.rows(event, len(event[0])):
                self.status[PROGRESS] += 1
                if not env.finished:
                    info = _step(env, action)
                    if has_fillers or not env.finished or env.next_episode == record.next_episode:
                        continue
                elif env.next_episode == record.next_episode:
                    return None
                seed = env.next_seed()
                env.next_episode += 1
                info = env.reset(seed, env.task)
        self.generators.look()
        return (info or {}) if self._arrived(env, record) else None

    def _arrived(self, env: ManagedEnv, record: EnvRecord) -> bool:
        history = record.history
        assert history
        place = env.next_episode, env.length, env.finished
        if place != (record.next_episode, history.length, history.finished):
            return False
        for leaf, expected in zip(self.observations.leaves, history.observation, strict=True):
            part = leaf.pick(env.observation, "observation")
            if leaf.fixed:
                part = conform(leaf, part).astype(leaf.space.dtype)
            if not _same(part, expected):
                return False
        return _same(np.broadcast_to(env.total_reward, env.reward_shape), history.total_reward)

    def _give_up(self, env: ManagedEnv, record: EnvRecord) -> None:
        """The env's next step ends the episode as truncated, at its last observation."""
        history = record.history
        assert history
        for attribute in history.attributes():  # The replay may have stopped short of some.
            attribute.set_on(env.wrapped)
        seen = [np.asarray(part).tolist() for part in history.observation if np.size(part) < 1000]
        env.leave_stream((seen, history.total_reward, record.next_episode, history.length))
        env.reset(None, env.task)  # Until then the env could not even render.
        self._stand_at_the_end(env, record)
        env.flag_restart = history.finished or self.rules.autoreset_mode is AutoresetMode.SAME_STEP
        env.truncate_next_step()

    def _stand_at_the_end(self, env: ManagedEnv, record: EnvRecord) -> None:
        history = record.history
        assert history
        env.observation = self.observations.join(history.observation)
        env.total_reward, env.length = history.total_reward, history.length
        env.finished, env.next_episode = history.finished, record.next_episode


def _step(env: ManagedEnv, action: Any) -> Info:
    env.observation, reward, terminated, truncated, info = env.step(action)
    if env.reward_shape:
        env.total_reward += np.asarray(reward, float)
    else:
        env.total_reward += one_number(reward) if np.ndim(reward) else float(reward)
    env.length += 1
    env.finished = bool(terminated or truncated)
    return info


def _repeat(event: Attribute | MethodCall | EnvState, env: ManagedEnv) -> None:
    if isinstance(event, Attribute):
        event.set_on(env.wrapped)
    elif isinstance(event, EnvState):
        env.put(event, env.task)
    else:
        with ignoring(Exception):  # If that matters, the env does not arrive.
            pickle.loads(event.function)(env.wrapped)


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
