"""Bringing an env back to where its record says it was."""

import copy
import zlib
from typing import Any

import numpy as np

from vecenv._engine.protocol.leaves import Tree
from vecenv._engine.protocol.messages import EnvRecord, History
from vecenv._engine.protocol.status import BEAT
from vecenv._engine.worker.member import Member
from vecenv._engine.worker.output import conform


def restore(
    member: Member, record: EnvRecord, observations: Tree, actions: Tree, status: memoryview
) -> dict[str, Any] | None:
    """Replay the record. Return the env's latest info, or None if it ended up elsewhere."""
    member.root_seed, member.next_episode = record.root_seed, record.next_episode
    member.task = record.task
    member.flag_restart = False
    for attribute in record.attributes:
        member.set_attribute(attribute)
    history = record.history
    if history is None:
        return {}
    if not history.replayable:
        return None
    if history.generator is not None:
        member.set_generator_state(*history.generator)
    info = member.reset(history.seed, history.options)
    for event in history.events:
        if isinstance(event, tuple):
            member.set_attribute(event)
            continue
        for action in actions.rows(event, len(event[0])):
            if member.finished:
                return None
            status[BEAT] += 1
            member.observation, reward, terminated, truncated, info = member.step(action)
            member.total += np.asarray(reward, float) if member.reward_shape else float(reward)
            member.length += 1
            member.finished = bool(terminated or truncated)
    return (info or {}) if _arrived(member, history, observations) else None


def abandon(member: Member, history: History, observations: Tree, same_step: bool) -> None:
    """Give the episode up: the env's next step ends it as truncated, at its last observation."""
    for event in history.events:  # The replay may have stopped short of some.
        if isinstance(event, tuple):
            member.set_attribute(event)
    # A new stream, so that a fatal episode is not played again, and the same one in every run.
    origin = repr((history.seed, history.generator, history.length, member.index))
    member.set_generator_state(np.random.PCG64(zlib.crc32(origin.encode())).state, -1)
    member.reset(None, copy.deepcopy(member.task))  # Until then the env could not even render.
    member.observation = last = observations.join(history.observation)
    member.total, member.length, member.finished = history.total, history.length, history.finished
    member.flag_restart = same_step or history.finished
    reward = np.zeros(member.reward_shape) if member.reward_shape else 0.0
    member.step = lambda action: (last, reward, False, True, {"restarted": True})


def _arrived(member: Member, history: History, observations: Tree) -> bool:
    if (member.length, member.finished) != (history.length, history.finished):
        return False
    for leaf, expected in zip(observations.leaves, history.observation, strict=True):
        part = leaf.pick(member.observation, "observation")
        if not _same(
            conform(leaf, part).astype(leaf.space.dtype) if leaf.fixed else part, expected
        ):
            return False
    return _same(np.broadcast_to(member.total, member.reward_shape), history.total)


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
