"""Training agents with shared parameters in Stable-Baselines3."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._core.imports import require
from vecenv._core.trees import put, take, to_batch
from vecenv._vector.adapter import checked_env_ids
from vecenv.multiagent._rows import RowLayout
from vecenv.multiagent._vec_env import MultiAgentVecEnv

if TYPE_CHECKING:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import VecEnv
else:
    BaseCallback = require("stable_baselines3.common.callbacks", "sb3").BaseCallback
    VecEnv = require("stable_baselines3.common.vec_env", "sb3").VecEnv

__all__ = ["SB3AgentRows", "SkipAbsentAgents"]

_SAMPLE_FIELDS = (
    "observations",
    "actions",
    "values",
    "log_probs",
    "advantages",
    "returns",
    "action_masks",
)


class SB3AgentRows(VecEnv):
    """`envs` as an SB3 VecEnv: with k agents, row `env * k + i` is agent i of that env.

    The envs must use same-step autoreset. A row is done once for each life of its agent. While
    the agent is absent, the row earns nothing and has `info["acted"]` false.
    """

    def __init__(self, envs: MultiAgentVecEnv) -> None:
        self._layout = layout = RowLayout(envs, AutoresetMode.SAME_STEP, "SB3AgentRows")
        self.envs = envs
        super().__init__(layout.count, layout.observation_space, layout.action_space)
        self.metadata = envs.metadata

    def reset(self) -> Any:
        """Reset all envs, and return one row of observations for each agent of each."""
        options = [own or None for own in self._options[:: len(self._layout.agents)]]
        observations, infos = self.envs.reset(seed=self._seeds[0], options=options)
        self._layout.follow(infos)
        self.reset_infos = self._listed(infos)
        self._reset_seeds()
        self._reset_options()
        return self._layout.observations(observations)

    def step_async(self, actions: Any) -> None:
        """Start a step with one row of `actions` for each agent of each env."""
        if self.action_space.shape is None:  # SB3 indexes nested actions by row first.
            actions = to_batch(self._layout.action_tree.stack(actions))
        self.envs.step_async(self._layout.actions(actions))

    def step_wait(self) -> Any:
        """Wait for the step, and return the observations, rewards, dones and infos of all rows."""
        layout = self._layout
        observations, *by_agent, batched = self.envs.step_wait()
        rewards, terminated, truncated = map(layout.rows, by_agent)
        acted, was_present = layout.alive, layout.present
        layout.follow(batched, terminated | truncated)
        dones = was_present & (terminated | truncated)
        observations, infos = layout.observations(observations), self._listed(batched)
        if "final_info" in batched:
            last_infos = layout.infos(batched["final_info"])
            for row in np.flatnonzero(batched["episode_over"].repeat(len(layout.agents))).tolist():
                self.reset_infos[row], infos[row] = infos[row], last_infos.get(row, {})
        timeouts = dones & ~terminated
        for info, has_acted, timeout in zip(infos, acted.tolist(), timeouts.tolist(), strict=True):
            info["acted"], info["TimeLimit.truncated"] = has_acted, timeout
        for row in np.flatnonzero(dones).tolist():
            infos[row]["terminal_observation"] = self._last_observation(row, observations, batched)
        return observations, np.where(was_present, rewards, 0).astype(np.float32), dones, infos

    def close(self) -> None:
        """Close the envs."""
        self.envs.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """One frame for each env, not for each row."""
        return self.envs.render()

    def has_attr(self, attr_name: str) -> bool:
        """Say whether every env has the attribute `attr_name`."""
        return attr_name == "action_masks" or all(self._ask(None, "has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """Read `attr_name` from the env of each of the rows `indices`, by default of all."""
        if attr_name == "render_mode":  # A ParallelEnv need not have one.
            return [self.envs.render_mode] * len(self._env_ids(indices))
        return self._ask(indices, "get_wrapper_attr", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Set `attr_name` to `value` in the envs of the rows `indices`, by default of all."""
        env_ids = sorted(set(self._env_ids(indices)))
        self.envs.set_attr(attr_name, [value] * len(env_ids), env_ids)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method once in each env that has one of the rows `indices`.

        It takes the same arguments as `SB3VecEnv.env_method`, and returns one result for each row.
        """
        if method_name == "action_masks":
            masks = self._layout.rows(self.envs.action_masks())
            return list(masks[checked_env_ids(indices, self.num_envs)])
        env_ids = self._env_ids(indices)
        called = sorted(set(env_ids))
        results = self.envs.call_envs(called, method_name, *method_args, **method_kwargs)
        return [results[called.index(env_id)] for env_id in env_ids]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Return False for the rows `indices`, as PettingZoo envs have no such `wrapper_class`."""
        return [False] * len(self._env_ids(indices))

    def _ask(self, indices: Any, method: str, name: str) -> list[Any]:
        return list(self.envs.call_envs(self._env_ids(indices), method, name))

    def _env_ids(self, indices: Any) -> list[int]:
        return [row // len(self._layout.agents) for row in checked_env_ids(indices, self.num_envs)]

    def _listed(self, infos: dict[Any, Any]) -> list[dict[str, Any]]:
        found = self._layout.infos(infos)
        return [found.get(row, {}) for row in range(self.num_envs)]

    def _last_observation(self, row: int, observations: Any, infos: dict[Any, Any]) -> Any:
        env_id, position = divmod(row, len(self._layout.agents))
        if infos["episode_over"][env_id]:
            return infos["final_obs"][env_id][self._layout.agents[position]]
        return copy.deepcopy(take(self._layout.observation_tree.columns(observations), row))


class SkipAbsentAgents(BaseCallback):
    """Keeps the steps of absent agents out of what PPO, A2C or MaskablePPO learns from.

    SB3's buffer has a fixed size, so once the advantages are known, each such step is replaced
    by a real one, drawn at random from the same rollout.
    """

    def _on_training_start(self) -> None:
        buffer = getattr(self.model, "rollout_buffer", None)
        if buffer is None or hasattr(buffer, "hidden_states_pi"):
            raise TypeError(
                f"SkipAbsentAgents serves on-policy algorithms without memory, such as PPO, not "
                f"{type(self.model).__name__}. Filter that one's steps by info['acted']."
            )
        self._buffer = buffer
        self._rng = np.random.default_rng(self.model.seed)

    def _on_rollout_start(self) -> None:
        self._acted: list[list[bool]] = []

    def _on_step(self) -> bool:
        self._acted.append([info.get("acted", True) for info in self.locals["infos"]])
        return True

    def _on_rollout_end(self) -> None:
        acted = np.array(self._acted)
        absent, real = np.nonzero(~acted), np.argwhere(acted)
        drawn = tuple(self._rng.choice(real, len(absent[0])).T)
        for name in _SAMPLE_FIELDS:
            if (columns := getattr(self._buffer, name, None)) is not None:
                put(columns, absent, take(columns, drawn))
