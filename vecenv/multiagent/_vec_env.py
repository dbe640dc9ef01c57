"""`MultiAgentVecEnv`: the joint envs' batches, keyed by agent."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from vecenv._base.checks import whole_number
from vecenv._base.masks import ORIGINS, flatten_mask
from vecenv._engine.pool.pool import Pool
from vecenv._engine.pool.recovery import Snapshot
from vecenv._engine.pool.settings import Settings
from vecenv._rollouts.turns import TAKES_TURNS
from vecenv._vector.adapter import EnvIds, PoolAdapter, Snapshots
from vecenv._vector.vec_env import Options, Seed, VecEnv
from vecenv.multiagent._joint import JointEnv, JointOptions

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

    def _make_pool(self, env_fns: Any, settings: Settings) -> Pool:
        options = JointOptions(settings.frame_skip, settings.max_pool, *self._own_options)
        return Pool(env_fns, settings, functools.partial(JointEnv, options=options))


class MultiAgentVecEnv(PoolAdapter):
    """PettingZoo envs, parallel or turn-based, in worker processes. Results are dicts by agent.

    `keywords` are those of `vecenv.VecEnv`. `with_state` adds `infos["state"]` to every result,
    and `max_episode_steps` truncates episodes. docs/multiagent.md has the details.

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
        """Reset all envs, or those in `options["reset_mask"]`. A list has options for each."""
        return self._reset_result(*self.joint.reset(seed=seed, options=options))

    def reset_task(self, tasks: Options, *, seed: Seed = None) -> ResetResult:
        """Like `reset(options=tasks)`, but every later reset gets these options too."""
        return self._reset_result(*self.joint.reset_task(tasks, seed=seed))

    def load_state(self, path: Any) -> ResetResult:
        """Continue from a checkpoint, and return its observations and infos."""
        return self._reset_result(*self.joint.load_state(path))

    def snapshot(self, env_ids: EnvIds = None) -> list[Snapshot]:
        """One for each of these envs, whose `observation` is a dict by agent."""
        taken = self.joint.snapshot(env_ids)
        return [dataclasses.replace(s, _observation=s._observation["agents"]) for s in taken]

    def restore(
        self, snapshots: Snapshots, env_ids: EnvIds = None, *, seed: int | None = None
    ) -> ResetResult:
        """Make these envs what a snapshot's was, or each its own. Return the whole batch."""
        return self._reset_result(*self.joint.restore(snapshots, env_ids, seed=seed))

    def step(self, actions: Mapping[Any, Any]) -> StepResult:
        """Step every env with a batch for each possible agent. Absent agents' rows are ignored."""
        return self._step_result(*self.joint.step(self._checked(actions)))

    def step_async(self, actions: Mapping[Any, Any]) -> None:
        self.joint.step_async(self._checked(actions))

    def step_wait(self, timeout: float | None = None) -> StepResult:
        return self._step_result(*self.joint.step_wait(timeout))

    def send(self, actions: Mapping[Any, Any], env_ids: EnvIds = None) -> None:
        """Start a step in these envs, and return at once."""
        self.joint.send(self._checked(actions), env_ids)

    def recv(
        self, batch_size: int | None = None, timeout: float | None = None
    ) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, dict[Any, Any], np.ndarray]:
        """The first `batch_size` steps to finish (default: all): `step`'s values and `env_ids`."""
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
        """Call a method of every env, or read an attribute that is not callable."""
        return self.joint.call(name, *args, **kwargs)

    def call_envs(
        self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`call`, for some envs."""
        return self.joint.call_envs(env_ids, name, *args, **kwargs)

    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Read an attribute of each env, through its wrappers."""
        return self.joint.get_attr(name, env_ids)

    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None) -> None:
        """Set an attribute. A list or tuple has a value for each env; anything else goes to all."""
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
