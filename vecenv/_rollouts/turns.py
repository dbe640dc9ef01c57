"""Following agents that take turns through the rollouts of their joint envs.

A move's transition lasts until the agent's next turn or its end, which may be in a later rollout.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vecenv._core.trees import map_leaves, put, take
from vecenv._rollouts.rollout import Rollout

TAKES_TURNS = "agents_take_turns"
"""The key of `metadata` by which joint envs say so."""
MASKS = ("alive", "joined", "terminated", "truncated")
NEVER = -1


class Move(NamedTuple):
    """What a rollout knows of one agent before the env answers, as columns."""

    observations: Any
    joined: np.ndarray
    actions: Any
    extras: dict[str, np.ndarray]
    states: Any
    next_states: Any


class OpenMoves(NamedTuple):
    """Moves that wait for their outcome. Both arrays have the shape (envs, agents)."""

    is_open: np.ndarray
    paid: np.ndarray


class Spans(NamedTuple):
    """Arrays of (steps, envs, agents), at the step of each move. One that was open before the
    first step stands at that step, where its agent waits.
    """

    last_steps: np.ndarray
    """`NEVER` where there is no move, or where it is still open."""
    rewards: np.ndarray


class Turns(NamedTuple):
    """What a sampler adds to a rollout of turn-based envs."""

    before: OpenMoves
    """The moves that were open before the first step."""
    earlier: list[Move]
    """Those moves, for each agent."""


def spans_of(
    moved: np.ndarray, closes: np.ndarray, rewards: np.ndarray, before: OpenMoves
) -> tuple[Spans, OpenMoves]:
    """`closes` says of each step whether it brings an agent's next turn or its end."""
    spans = Spans(np.full(moved.shape, NEVER), np.zeros(moved.shape))
    first_steps, paid = np.where(before.is_open, 0, NEVER), before.paid.copy()
    for t in range(len(moved)):
        first_steps[moved[t]], paid[moved[t]] = t, 0
        paid += rewards[t]
        closed = np.nonzero(closes[t] & (first_steps != NEVER))
        spans.last_steps[first_steps[closed], *closed] = t
        spans.rewards[first_steps[closed], *closed] = paid[closed]
        first_steps[closed] = NEVER
    return spans, OpenMoves(first_steps != NEVER, paid)


def spans_in(joint: Rollout, before: OpenMoves) -> tuple[Spans, OpenMoves]:
    ended = (joint.terminated | joint.truncated)[..., None]
    closes = joint.valid[..., None] & (is_in_sight(masks_of(joint).next_observations) | ended)
    return spans_of(_moved_in(joint), closes, joint.rewards, before)


def _moved_in(joint: Rollout) -> np.ndarray:
    return joint.observations["alive"] & joint.valid[..., None]


def is_joint(observations: Any) -> bool:
    return isinstance(observations, dict) and observations.keys() >= {"agents", *MASKS}


def none_open(shape: tuple[int, ...]) -> OpenMoves:
    return OpenMoves(np.zeros(shape, bool), np.zeros(shape))


def is_in_sight(masks: Mapping[str, np.ndarray]) -> np.ndarray:
    """Whether a joint observation holds an agent's own, at its turn or its end."""
    return masks["alive"] | masks["terminated"] | masks["truncated"]


def masks_of(joint: Rollout) -> Rollout:
    """It observes only the `MASKS`, whose `next_observations` cost little."""
    return joint.with_observations(lambda seen: {name: seen[name] for name in MASKS})


def moves_of(joint: Rollout, position: int) -> Move:
    """The observations and `joined` have a row more than there are steps."""
    agent, observations = [*joint._timeline["agents"].items()][position]
    states = ((), ()) if joint.states is None else (joint.states, joint._next_states)
    joined = joint._timeline["joined"][..., position]
    return Move(observations, joined, joint.actions[agent], joint.extras, *states)


class TurnFollower:
    """Keeps the open moves between a sampler's rollouts. It leaves those of other envs alone."""

    def __init__(self, envs: Any, saved: Mapping[str, Any] | None = None) -> None:
        self._is_needed = bool(envs.metadata.get(TAKES_TURNS))
        self._open: OpenMoves | None = None
        self._moves: list[list[np.ndarray]] = []
        """The leaves of each agent's, since a `state_dict` has no place for their nesting."""
        if stored := (saved or {}).get("open_moves"):
            self._open = OpenMoves(*map(np.array, stored[0]))
            self._moves = [[np.array(*leaf) for leaf in leaves] for leaves in stored[1]]

    def state_dict(self) -> dict[str, Any]:
        if self._open is None:
            return {}
        moves = [[[leaf.tolist(), leaf.dtype.str] for leaf in leaves] for leaves in self._moves]
        return {"open_moves": [[part.tolist() for part in self._open], moves]}

    def forget(self, env_ids: list[int]) -> None:
        if self._open is not None:
            self._open.is_open[env_ids] = False

    def follow(self, joint: Rollout) -> Rollout:
        if not (self._is_needed and is_joint(joint._timeline)):
            return joint
        moved = _moved_in(joint)
        before = self._open or none_open(moved.shape[1:])
        _, self._open = spans_in(joint, before)

        last_moves, envs = len(moved) - 1 - moved[::-1].argmax(0), np.arange(moved.shape[1])
        earlier, kept = [], []
        for position, has_moved in enumerate(np.transpose(moved.any(0))):
            latest = take(moves_of(joint, position), (last_moves[:, position], envs))
            earlier.append(_nested_like(latest, self._moves[position]) if self._moves else latest)
            put(latest, ~has_moved, take(earlier[-1], ~has_moved))
            kept.append(_leaves_of(latest))
        self._moves = kept
        return replace(joint, _turns=Turns(before, earlier))


def _leaves_of(move: Move) -> list[np.ndarray]:
    leaves: list[np.ndarray] = []
    map_leaves(leaves.append, move)
    return leaves


def _nested_like(move: Move, leaves: list[np.ndarray]) -> Move:
    if [*map(np.shape, _leaves_of(move))] != [*map(np.shape, leaves)]:
        raise ValueError(
            "The moves that were open before this rollout have other extras or states than it. "
            "Resume with the same policy."
        )
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), move)
