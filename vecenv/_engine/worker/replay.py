"""Bringing an env back to where its record says it was."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data.records import Attribute, EnvRecord, History, StepRules
from vecenv._data.trees import Tree, snapshot
from vecenv._engine.worker.env import ManagedEnv, one_number
from vecenv._engine.worker.output import conform
from vecenv._engine.worker.status import BEAT, RUNNING


@dataclass(frozen=True)
class Replayer:
    observations: Tree
    actions: Tree
    rules: StepRules
    status: memoryview

    def restore(self, env: ManagedEnv, record: EnvRecord) -> dict[str, Any] | None:
        """Return the env's latest info, or None if it ended up elsewhere and is given up."""
        self.status[RUNNING] = env.env_id
        env.root_seed, env.next_episode = record.root_seed, record.next_episode
        env.task = record.task
        env.flag_restart = False
        for attribute in record.attributes:
            attribute.set_on(env.wrapped)
        if record.history is None:
            return {}
        info = self._replay(env, record.history) if record.history.replayable else None
        as_of_old = getattr(env.unwrapped, "_as_in_old_checkpoints", None)
        if info is None and record.history.replayable and as_of_old:
            with as_of_old():
                info = self._replay(env, record.history)
        if info is None:
            self._give_up(env, record.history)
        return snapshot(info)

    def _replay(self, env: ManagedEnv, history: History) -> dict[str, Any] | None:
        if history.generator is not None:
            env.set_generator_state(*history.generator)
        info = env.reset(history.seed, history.options)
        for event in history.events:
            if isinstance(event, Attribute):
                event.set_on(env.wrapped)
                continue
            for action in self.actions.rows(event, len(event[0])):
                if env.finished:
                    return None
                self.status[BEAT] += 1
                env.observation, reward, terminated, truncated, info = env.step(action)
                env.total_reward += _as_floats(reward, env.reward_shape)
                env.length += 1
                env.finished = bool(terminated or truncated)
        return (info or {}) if self._arrived(env, history) else None

    def _arrived(self, env: ManagedEnv, history: History) -> bool:
        if (env.length, env.finished) != (history.length, history.finished):
            return False
        for leaf, expected in zip(self.observations.leaves, history.observation, strict=True):
            part = leaf.pick(env.observation, "observation")
            if leaf.fixed:
                part = conform(leaf, part).astype(leaf.space.dtype)
            if not _same(part, expected):
                return False
        return _same(np.broadcast_to(env.total_reward, env.reward_shape), history.total_reward)

    def _give_up(self, env: ManagedEnv, history: History) -> None:
        """The env's next step ends the episode as truncated, at its last observation."""
        for attribute in history.attributes():  # The replay may have stopped short of some.
            attribute.set_on(env.wrapped)
        env.leave_stream((history.seed, history.generator, history.length, env.index))
        env.reset(None, env.task)  # Until then the env could not even render.
        env.observation = self.observations.join(history.observation)
        env.total_reward, env.length = history.total_reward, history.length
        env.finished = history.finished
        env.flag_restart = history.finished or self.rules.autoreset_mode is AutoresetMode.SAME_STEP
        env.truncate_next_step()


def _as_floats(reward: Any, shape: tuple[int, ...]) -> Any:
    if shape:
        return np.asarray(reward, float)
    return one_number(reward) if np.ndim(reward) else float(reward)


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
