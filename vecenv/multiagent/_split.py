"""What was sampled from the joint envs, as the agents' own rollouts and episodes."""

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any, overload

import numpy as np

from vecenv._core.trees import copy_columns, map_leaves, put, take
from vecenv._rollouts.rollout import Rollout, interleave_rollouts
from vecenv._rollouts.turns import (
    MASKS,
    NEVER,
    Move,
    is_in_sight,
    is_joint,
    masks_of,
    moves_of,
    none_open,
    spans_in,
    spans_of,
)
from vecenv.multiagent._policy import extras_suffix
from vecenv.sampling import Episode


@overload
def by_agent(joint: Rollout) -> dict[Any, Rollout]: ...
@overload
def by_agent(joint: Episode) -> dict[Any, Episode]: ...
def by_agent(joint: Rollout | Episode) -> dict[Any, Any]:
    """Split a `Rollout` or an `Episode` of `envs.joint` into one for each agent.

    In a rollout, `valid` is false wherever the agent did not act. An episode holds only the
    agent's own steps, and agents that never acted have none. Where agents take turns, a
    transition runs from a move to the agent's next turn or its end, and comes in the rollout in
    which it is complete.

    Args:
        joint: What a sampler has played on `envs.joint`.

    Returns:
        A dict from each agent to its own `Rollout` or `Episode`.
    """
    if not is_joint(getattr(joint, "observations", None)):
        raise TypeError(
            f"Expected a Rollout or an Episode that was sampled from envs.joint (without flatten), "
            f"not {joint!r:.80}."
        )
    agents = list(joint.observations["agents"])
    if isinstance(joint, Rollout):
        return (_split_turns if joint._turns else _split_rollout)(joint, agents)
    return _split_episode(joint, agents)


def merge_agents(joint: Rollout, agents: Iterable[Any] | None = None) -> Rollout:
    """Join several agents' steps into one rollout, for a shared policy to learn from.

    Args:
        joint: A rollout of `envs.joint`.
        agents: Those to include, by default all. They need equal spaces.

    Returns:
        A rollout in which, with k agents, column `env * k + i` is the i-th agent of that env.
    """
    if not isinstance(joint, Rollout):
        raise TypeError(f"Expected a Rollout of envs.joint, not a {type(joint).__name__}.")
    rollouts = by_agent(joint)
    chosen = list(rollouts if agents is None else agents)
    if not chosen or not rollouts.keys() >= set(chosen):
        raise ValueError(f"agents must be a list with some of {list(rollouts)}, not {agents!r}.")
    parts = [rollouts[agent] for agent in chosen]
    for agent, part in zip(chosen, parts, strict=True):
        if _form(part) != _form(parts[0]):
            raise ValueError(
                f"The rollouts of {chosen[0]!r} and {agent!r} cannot be merged: their "
                f"observations, actions, extras and states have the shapes {_form(parts[0])} and "
                f"{_form(part)}. List only agents that share a policy."
            )
    return interleave_rollouts(parts)


def _form(rollout: Rollout) -> Any:
    columns = rollout.observations, rollout.actions, rollout.extras, rollout.states
    return map_leaves(lambda leaf: np.shape(leaf)[2:], columns)


def _split_rollout(joint: Rollout, agents: list[Any]) -> dict[Any, Rollout]:
    masks = masks_of(joint)
    acted = masks.observations["alive"] & joint.valid[..., None]
    terminated, truncated = _endings(joint, acted, masks.next_observations)
    starts = masks.observations["joined"] & acted
    of_agents = joint.with_observations(operator.itemgetter("agents"))
    return {
        agent: dataclasses.replace(
            of_agents.with_observations(operator.itemgetter(agent)),
            actions=joint.actions[agent],
            rewards=np.where(acted[..., i], joint.rewards[..., i], 0.0),
            terminated=terminated[..., i],
            truncated=truncated[..., i],
            valid=acted[..., i],
            episode_starts=starts[..., i],
            extras=_own_extras(joint.extras, agent, agents),
            states=_own_state(joint.states, agent, agents),
            _next_states=_own_state(joint._next_states, agent, agents),
        )
        for i, agent in enumerate(agents)
    }


def _split_turns(joint: Rollout, agents: list[Any]) -> dict[Any, Rollout]:
    (before, earlier), after = joint._turns, masks_of(joint).next_observations
    (spans, _), carried = spans_in(joint, before), before.is_open
    ends = _endings(joint, is_in_sight(after), after)
    _, envs, positions = np.indices(spans.last_steps.shape)
    outcomes = spans.last_steps, envs, positions
    # A restart can cut an episode off while an agent waits, and then it never sees the outcome.
    valid = (spans.last_steps != NEVER) & is_in_sight(after)[outcomes]
    terminated, truncated = (valid & flags[outcomes] for flags in ends)
    rollouts = {}
    for i, agent in enumerate(agents):
        moves: Move = copy_columns(moves_of(joint, i))
        put(moves, (0, carried[:, i]), take(earlier[i], carried[:, i]))
        steps, env_ids = np.nonzero(valid[..., i])
        last_steps = spans.last_steps[steps, env_ids, i]
        # The row after a move is free for its outcome, unless that is there already.
        seen = take(joint._timeline["agents"][agent], (last_steps + 1, env_ids))
        put(moves.observations, (steps + 1, env_ids), seen)
        final_rows = np.full_like(joint._final_rows, -1)
        final_rows[steps, env_ids] = joint._final_rows[last_steps, env_ids]
        rollouts[agent] = Rollout(
            actions=moves.actions,
            rewards=np.where(valid[..., i], spans.rewards[..., i], 0.0),
            terminated=terminated[..., i],
            truncated=truncated[..., i],
            valid=valid[..., i],
            episode_starts=moves.joined[:-1] & valid[..., i],
            extras=_own_extras(moves.extras, agent, agents),
            _timeline=moves.observations,
            _finals=joint._finals["agents"][agent],
            _final_rows=final_rows,
            states=_own_state(moves.states, agent, agents),
            version=joint.version,
            _next_states=_own_state(moves.next_states, agent, agents),
            _waits=True,
        )
    return rollouts


def _split_episode(joint: Episode, agents: list[Any]) -> dict[Any, Episode]:
    masks = {name: joint.observations[name] for name in MASKS}
    acted, after = masks["alive"][:-1], take(masks, np.s_[1:])
    in_sight = is_in_sight(after)
    terminated, truncated = _endings(joint, in_sight, after)
    spans, _ = spans_of(acted, in_sight, joint.rewards, none_open(acted.shape[1:]))
    episodes = {}
    for i, agent in enumerate(agents):
        steps = np.flatnonzero(spans.last_steps[:, i] != NEVER)
        if not len(steps):
            continue
        last_steps = spans.last_steps[steps, i]
        own_terminated, own_truncated = terminated[last_steps, i], truncated[last_steps, i]
        own_truncated[-1] |= not own_terminated[-1]  # It may have been cut off while it waited.
        if (lives := np.count_nonzero(own_terminated | own_truncated)) > 1:
            raise ValueError(
                f"{agent!r} lived {lives} lives in this episode, which one Episode cannot "
                "hold. Sample with Sampler.steps, whose rollouts can."
            )
        states = np.append(steps, last_steps[-1] + 1)
        episodes[agent] = dataclasses.replace(
            joint,
            observations=take(joint.observations["agents"][agent], states),
            actions=take(joint.actions[agent], steps),
            rewards=spans.rewards[steps, i],
            terminated=own_terminated,
            truncated=own_truncated,
            infos=take(joint.infos.get(str(agent), {}), last_steps),
            extras=take(_own_extras(joint.extras, agent, agents), steps),
            frames=None if joint.frames is None else joint.frames[states],
            attributes=take(joint.attributes, steps),
            reset_info={} if steps[0] else joint.reset_info.get(str(agent), {}),
        )
    return episodes


def _endings(joint: Rollout | Episode, acted: np.ndarray, after: Any) -> tuple[Any, Any]:
    """Each agent's flags. An episode can also be cut off from outside, with agents still alive."""
    cut_off = joint.truncated[..., None] & after["alive"]
    return acted & after["terminated"], acted & (after["truncated"] | cut_off)


def _own_extras(extras: dict[str, Any], agent: Any, agents: list[Any]) -> dict[str, Any]:
    """The agent's own extras, and those of a central policy, which belong to all."""
    suffix, suffixes = extras_suffix(agent), tuple(map(extras_suffix, agents))
    return {
        name.removesuffix(suffix): values
        for name, values in extras.items()
        if name.endswith(suffix) or not name.endswith(suffixes)
    }


def _own_state(states: Any, agent: Any, agents: list[Any]) -> Any:
    """Its own of a `TeamPolicy`, or all of a central policy's."""
    if isinstance(states, dict) and states.keys() <= set(agents):
        return states.get(agent)
    return None if isinstance(states, tuple) and not states else states
