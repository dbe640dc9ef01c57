"""What was sampled from the joint envs, as the agents' own rollouts and episodes."""

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any, overload

import numpy as np

from vecenv._data.trees import map_leaves, take
from vecenv._rollouts.combine import interleave_rollouts, with_observations
from vecenv._rollouts.rollout import Rollout
from vecenv.multiagent._joint import MASKS
from vecenv.multiagent._policy import extras_suffix
from vecenv.sampling import Episode


@overload
def by_agent(joint: Rollout) -> dict[Any, Rollout]: ...
@overload
def by_agent(joint: Episode) -> dict[Any, Episode]: ...
def by_agent(joint: Rollout | Episode) -> dict[Any, Any]:
    """Split a `Rollout` or an `Episode` of `envs.joint` into one for each agent.

    In a rollout, `valid` is false wherever the agent did not act. An episode holds only the
    agent's own steps, and agents that never acted have none.
    """
    observations = getattr(joint, "observations", None)
    if not (isinstance(observations, dict) and observations.keys() >= {"agents", *MASKS}):
        raise TypeError(
            f"Expected a Rollout or an Episode that was sampled from envs.joint (without flatten), "
            f"not {joint!r:.80}."
        )
    agents = list(observations["agents"])
    if isinstance(joint, Rollout):
        return _split_rollout(joint, agents)
    return _split_episode(joint, agents)


def merge_agents(joint: Rollout, agents: Iterable[Any] | None = None) -> Rollout:
    """One rollout for a shared policy to learn from: that of `agents`, by default all.

    With k agents, column `env * k + i` is the i-th.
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
                f"observations, actions and extras have the shapes {_form(parts[0])} and "
                f"{_form(part)}. List only agents that share a policy."
            )
    return interleave_rollouts(parts)


def _form(rollout: Rollout) -> Any:
    columns = rollout.observations, rollout.actions, rollout.extras
    return map_leaves(lambda leaf: leaf.shape[2:], columns)


def _split_rollout(joint: Rollout, agents: list[Any]) -> dict[Any, Rollout]:
    masks = with_observations(joint, lambda seen: {name: seen[name] for name in MASKS})
    acted = masks.observations["alive"] & joint.valid[..., None]
    terminated, truncated = _endings(joint, acted, masks.next_observations)
    starts = masks.observations["joined"] & acted
    return {
        agent: with_observations(
            with_observations(joint, operator.itemgetter("agents")),
            operator.itemgetter(agent),
            actions=joint.actions[agent],
            rewards=np.where(acted[..., i], joint.rewards[..., i], 0.0),
            terminated=terminated[..., i],
            truncated=truncated[..., i],
            valid=acted[..., i],
            episode_starts=starts[..., i],
            extras=_own_extras(joint.extras, agent, agents),
        )
        for i, agent in enumerate(agents)
    }


def _split_episode(joint: Episode, agents: list[Any]) -> dict[Any, Episode]:
    masks = {name: joint.observations[name] for name in MASKS}
    acted = masks["alive"][:-1]
    terminated, truncated = _endings(joint, acted, take(masks, np.s_[1:]))
    episodes = {}
    for i, agent in enumerate(agents):
        if not acted[:, i].any():
            continue
        ends = np.flatnonzero(terminated[:, i] | truncated[:, i])
        if len(ends) > 1:
            raise ValueError(
                f"{agent!r} lived {len(ends)} lives in this episode, which one Episode cannot "
                "hold. Sample with Sampler.steps, whose rollouts can."
            )
        first, stop = acted[:, i].argmax(), ends[0] + 1
        steps, states = np.s_[first:stop], np.s_[first : stop + 1]
        episodes[agent] = dataclasses.replace(
            joint,
            observations=take(joint.observations["agents"][agent], states),
            actions=take(joint.actions[agent], steps),
            rewards=joint.rewards[steps, i],
            terminated=terminated[steps, i],
            truncated=truncated[steps, i],
            infos=take(joint.infos.get(str(agent), {}), steps),
            extras=take(_own_extras(joint.extras, agent, agents), steps),
            frames=None if joint.frames is None else joint.frames[states],
            attributes=take(joint.attributes, steps),
            reset_info={} if first else joint.reset_info.get(str(agent), {}),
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
