"""`MultiAgentVecEnv` and `make`: the joint envs' batches, keyed by agent."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from vecenv._core.checks import whole_number
from vecenv._core.masks import ORIGINS, flatten_mask
from vecenv._core.trees import take
from vecenv._engine.pool.settings import Settings
from vecenv._recovery.pool import RecoveringPool
from vecenv._recovery.snapshots import Snapshot
from vecenv._rollouts.turns import TAKES_TURNS
from vecenv._vector.adapter import EnvIds, PoolAdapter, Snapshots
from vecenv._vector.make import make_factory
from vecenv._vector.vec_env import Options, Seed, VecEnv
from vecenv.multiagent._joint import JointEnv, JointOptions

# `MultiAgentVecEnv`: the joint envs' batches, keyed by agent.

ByAgent = dict[Any, Any]
ResetResult = tuple[ByAgent, dict[Any, Any]]
StepResult = tuple[ByAgent, ByAgent, ByAgent, ByAgent, dict[Any, Any]]


class JointVecEnv(VecEnv):
    """A VecEnv of `JointEnv`s."""

    def __init__(
        self, env_fns: Any, with_state: bool, max_episode_steps: int | None, **keywords: Any
    ) -> None:
        self._own_options = with_state, max_episode_steps
        super().__init__(env_fns, **keywords)

    def _make_pool(self, env_fns: Any, settings: Settings) -> RecoveringPool:
        options = JointOptions(settings.frame_skip, settings.max_pool, *self._own_options)
        return RecoveringPool(env_fns, settings, functools.partial(JointEnv, options=options))


class MultiAgentVecEnv(PoolAdapter):
    """PettingZoo envs, parallel or turn-based, in worker processes.

    Actions and results are dicts with a batch for every possible agent. `infos["alive"]` says which
    agents are to act.

    Args:
        env_fns: One function for each env, which builds it. All need the same `possible_agents`.
        with_state: Add each env's global state to every result, as `infos["state"]`.
        max_episode_steps: Truncate every agent after so many steps.
        keywords: Those of `vecenv.VecEnv`.

    >>> from mpe2 import simple_spread_v4
    >>> with MultiAgentVecEnv([simple_spread_v4.parallel_env] * 4) as envs:
    ...     observations, infos = envs.reset(seed=0)
    ...     observations, rewards, terminated, truncated, infos = envs.step(envs.sample_actions())
    >>> observations["agent_0"].shape, infos["alive"]["agent_0"]
    ((4, 18), array([ True,  True,  True,  True]))
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        *,
        with_state: bool = False,
        max_episode_steps: int | None = None,
        **keywords: Any,
    ) -> None:
        if max_episode_steps is not None:
            max_episode_steps = whole_number("max_episode_steps", max_episode_steps, 1)
        self.joint: VecEnv = JointVecEnv(env_fns, bool(with_state), max_episode_steps, **keywords)
        """The same envs as a Gymnasium vector env in which one row holds all agents."""
        self._share_pool_of(self.joint)
        try:
            self.possible_agents = self._agreed_agents()
        except BaseException:
            self.close()
            raise
        self.num_envs = self.joint.num_envs
        self.metadata, self.render_mode = self.joint.metadata, self.joint.render_mode
        self.autoreset_mode = self.joint.autoreset_mode
        joint_space: Any = self.joint.single_observation_space
        self._observation_spaces, self._state_space = (
            joint_space["agents"],
            joint_space.get("state"),
        )
        self._action_spaces: Any = self.joint.single_action_space
        self._batched_action_spaces: Any = self.joint.action_space

    def single_observation_space(self, agent: Any) -> Space[Any]:
        """The agent's observation space in one env."""
        return self._observation_spaces[self._known(agent)]

    def single_action_space(self, agent: Any) -> Space[Any]:
        """The agent's action space in one env."""
        return self._action_spaces[self._known(agent)]

    def observation_space(self, agent: Any) -> Space[Any]:
        """The space of the agent's batches of observations."""
        return batch_space(self.single_observation_space(agent), self.num_envs)

    def action_space(self, agent: Any) -> Space[Any]:
        """The space of the agent's batches of actions."""
        return self._batched_action_spaces[self._known(agent)]

    def sample_actions(self) -> ByAgent:
        """A batch from each agent's `action_space`, without regard to action masks."""
        return {agent: self.action_space(agent).sample() for agent in self.possible_agents}

    def reset(self, *, seed: Seed = None, options: Options = None) -> ResetResult:
        """Begin new episodes. It takes the same arguments as `VecEnv.reset`.

        Returns:
            A batch of observations for each agent, and the infos.
        """
        return self._reset_result(*self.joint.reset(seed=seed, options=options))

    def reset_task(self, tasks: Options, *, seed: Seed = None) -> ResetResult:
        """Reset with options that last. It takes the same arguments as `VecEnv.reset_task`."""
        return self._reset_result(*self.joint.reset_task(tasks, seed=seed))

    def load_state(self, path: Any) -> ResetResult:
        """Continue from the checkpoint at `path`, and return its observations and infos."""
        return self._reset_result(*self.joint.load_state(path))

    def snapshot(self, env_ids: EnvIds = None) -> list[Snapshot]:
        """Take a snapshot of each of `env_ids`. Its `observation` is a dict by agent."""
        taken = self.joint.snapshot(env_ids)
        return [dataclasses.replace(s, _observation=s._observation["agents"]) for s in taken]

    def restore(
        self, snapshots: Snapshots, env_ids: EnvIds = None, *, seed: int | None = None
    ) -> ResetResult:
        """Put envs into a snapshot's state. It takes the same arguments as `VecEnv.restore`."""
        return self._reset_result(*self.joint.restore(snapshots, env_ids, seed=seed))

    def step(self, actions: Mapping[Any, Any]) -> StepResult:
        """Take one step in every env.

        Args:
            actions: A batch for each possible agent. The rows of absent agents are ignored.

        Returns:
            The observations, rewards, `terminated`, `truncated` and infos, each a dict by agent.
        """
        return self._step_result(*self.joint.step(self._checked(actions)))

    def step_async(self, actions: Mapping[Any, Any]) -> None:
        """Start `step` with these `actions`, and return at once."""
        self.joint.step_async(self._checked(actions))

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """Wait for `step_async`, for at most `timeout` seconds, and return what `step` does."""
        return self._step_result(*self.joint.step_wait(timeout))

    def send(self, actions: Mapping[Any, Any], env_ids: EnvIds = None) -> None:
        """Start a step in the envs `env_ids`, with a batch of `actions` for each agent."""
        self.joint.send(self._checked(actions), env_ids)

    def recv(
        self, batch_size: int | None = None, timeout: float | None = None
    ) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, dict[Any, Any], np.ndarray]:
        """Collect the steps that finish first. It takes the same arguments as `VecEnv.recv`.

        Returns:
            The five dicts of `step`, and `env_ids`.
        """
        results = self.joint.recv(batch_size, timeout)
        return *self._step_result(*results[:5]), results[5]

    def state(self) -> Any:
        """A batch of each env's global `state()`."""
        states = self.call("state")
        try:
            (space,) = self.get_attr("state_space", [0])
        except AttributeError:
            return np.stack(states)
        return _batch(space, states)

    def action_masks(self) -> ByAgent:
        """Each agent's batch of allowed actions, whether observations or infos hold them.

        A batch has a flat row of bools for each env, with an entry for each choice. Where an agent
        has no mask, or is not to act, every action is allowed.

        Raises:
            ValueError: A mask does not fit the agent's action space.
        """
        rows = self._pool.call(self._ids(None), JointEnv.action_masks)
        return {
            agent: _mask_batch(agent, self._action_spaces[agent], masks)
            for agent, masks in zip(self.possible_agents, zip(*rows, strict=True), strict=True)
        }

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env. It takes the same arguments as `VecEnv.call`."""
        return self.joint.call(name, *args, **kwargs)

    def call_envs(
        self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Call a method of some envs. It takes the same arguments as `VecEnv.call_envs`."""
        return self.joint.call_envs(env_ids, name, *args, **kwargs)

    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Read the attribute `name` of the envs `env_ids`, or of all, through their wrappers."""
        return self.joint.get_attr(name, env_ids)

    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None) -> None:
        """Set an attribute of the envs. It takes the same arguments as `VecEnv.set_attr`."""
        self.joint.set_attr(name, values, env_ids)

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return self.joint.render()

    def close(self, timeout: float = 10) -> None:
        """Give the envs `timeout` seconds to close, then kill the workers."""
        self._release(timeout)
        self.joint.close()

    def _agreed_agents(self) -> list[Any]:
        first, *others = self._pool.call(self._ids(None), operator.attrgetter("agents"))
        for env_id, agents in enumerate(others, 1):
            if agents != first:
                raise RuntimeError(
                    f"Env {env_id} has the possible_agents {agents}, but env 0 has {first}. "
                    "All envs need the same ones, in the same order."
                )
        return first

    def _known(self, agent: Any) -> Any:
        if agent not in self._action_spaces.spaces:
            raise KeyError(f"There is no agent {agent!r}. The agents are {self.possible_agents}.")
        return agent

    def _checked(self, actions: Any) -> Any:
        if not isinstance(actions, Mapping):
            raise TypeError(
                f"actions must be a dict with a batch for each of {self.possible_agents}, not a "
                f"{type(actions).__name__}."
            )
        if actions.keys() != self._action_spaces.spaces.keys():
            raise ValueError(
                f"actions has batches for {list(actions)}, but needs one for each of "
                f"{self.possible_agents}. Rows in which an agent is absent can hold anything."
            )
        return actions

    def _reset_result(self, joint: Any, infos: dict[Any, Any]) -> ResetResult:
        return joint["agents"], self._infos(joint, ~joint["alive"].any(axis=1), infos)

    def _step_result(
        self, joint: Any, rewards: Any, terminated: Any, truncated: Any, infos: dict[Any, Any]
    ) -> StepResult:
        over = terminated | truncated
        flags = _agent_flags(joint, over, infos, TAKES_TURNS in self.metadata)
        if "final_obs" in infos:
            self._unpack_finals(infos, over)
        elif over.any():
            joint["alive"] = joint["alive"] & ~over[:, None]
        rewards, terminated, truncated = map(self._columns, (rewards, *flags))
        return joint["agents"], rewards, terminated, truncated, self._infos(joint, over, infos)

    def _unpack_finals(self, infos: dict[Any, Any], over: np.ndarray) -> None:
        finals, final_info = infos["final_obs"], self._keyed(infos["final_info"])
        if self._state_space is not None:
            spare = finals[over][0]  # For the masked rows.
            states = [(final or spare)["state"] for final in finals]
            final_info["state"] = _batch(self._state_space, states)
            final_info["_state"] = over.copy()
        for row in np.flatnonzero(over):
            finals[row] = finals[row]["agents"]

    def _infos(self, joint: Any, over: np.ndarray, infos: dict[Any, Any]) -> dict[Any, Any]:
        infos = self._keyed(infos)
        infos["alive"], infos["episode_over"] = self._columns(joint["alive"]), over
        if "state" in joint:
            infos["state"] = joint["state"]
        return infos

    def _keyed(self, infos: dict[Any, Any]) -> dict[Any, Any]:
        """Give every agent an entry, under its own id."""
        for agent in self.possible_agents:
            infos[agent] = infos.pop(str(agent), {})
        return infos

    def _columns(self, table: np.ndarray) -> ByAgent:
        return dict(zip(self.possible_agents, table.T.copy(), strict=True))


def _agent_flags(joint: Any, over: np.ndarray, infos: Any, takes_turns: bool) -> list[np.ndarray]:
    """`terminated` and `truncated` of shape (envs, agents), for a step of the joint envs."""
    terminated, truncated = joint["terminated"].copy(), joint["truncated"].copy()
    for row in over.nonzero()[0]:
        if "final_obs" in infos:
            last = infos["final_obs"][row]
        else:
            last = {name: joint[name][row] for name in ("alive", "terminated", "truncated")}
        if last["alive"].any():  # A restart gave the episode up, and repeats an old observation.
            terminated[row], truncated[row] = False, last["alive"] | takes_turns
        else:
            terminated[row], truncated[row] = last["terminated"], last["truncated"]
    return [terminated, truncated]


def _batch(space: Space[Any], items: Sequence[Any]) -> Any:
    empty: Any = create_empty_array(space, len(items))
    return concatenate(space, items, empty)


def _mask_batch(agent: Any, space: Space[Any], found: Sequence[tuple[str, Any]]) -> np.ndarray:
    origins = {source: f"The {origin} of {agent!r}" for source, origin in ORIGINS.items()}
    return np.array([flatten_mask(mask, space, origins.get(source, "")) for source, mask in found])


# `vecenv.multiagent.make`: a MultiAgentVecEnv from a factory or a Doom scenario's name.


def make(
    env: Any,
    num_envs: int,
    *,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Iterable[Callable[[Any], Any]] = (),
    render_mode: str | None = None,
    **keywords: Any,
) -> MultiAgentVecEnv:
    """Run several copies of a PettingZoo env, and return the `MultiAgentVecEnv`.

    It takes the same arguments as `vecenv.make`. `env` is a factory, or a Doom scenario with
    `players` in `env_kwargs`. Frames are skipped outside the `wrappers`.
    """
    factory = make_factory(env, env_kwargs=env_kwargs, wrappers=wrappers, render_mode=render_mode)
    return MultiAgentVecEnv([factory] * whole_number("num_envs", num_envs, 1), **keywords)


# Between a batch for each agent, and one batch with a row for each agent of each env.
#
# With k agents, row `env * k + i` belongs to agent i.


def deal(rows: Any, agents: Sequence[Any]) -> dict[Any, Any]:
    """The reverse of `interleave`."""
    return {agent: take(rows, np.s_[i :: len(agents)]) for i, agent in enumerate(agents)}


def common_spaces(envs: MultiAgentVecEnv, agents: Sequence[Any]) -> tuple[Space[Any], Space[Any]]:
    """The observation space and the action space that these agents all have."""
    lookups = {"observation": envs.single_observation_space, "action": envs.single_action_space}
    for kind, space_of in lookups.items():
        for agent in agents:
            if space_of(agent) != space_of(agents[0]):
                raise ValueError(
                    f"Agents that share a policy need equal spaces, but the {kind} space of "
                    f"{agents[0]!r} is {space_of(agents[0])} and that of {agent!r} is "
                    f"{space_of(agent)}. Pad them in a wrapper, or give each kind of agent its "
                    "own policy with TeamPolicy(envs, {agent: policy, ...})."
                )
    return envs.single_observation_space(agents[0]), envs.single_action_space(agents[0])


def agents_of(envs: Any) -> list[Any]:
    if not isinstance(envs, MultiAgentVecEnv):
        raise TypeError(f"Expected a MultiAgentVecEnv, not a {type(envs).__name__}.")
    return envs.possible_agents
