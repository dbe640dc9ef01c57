"""`AgentRows`: a Gymnasium vector env with a row for each agent of each env."""

import warnings
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vecenv._core.infos import batch_infos, info_of_row
from vecenv._core.trees import Tree, interleave, map_leaves, to_batch
from vecenv._rollouts.turns import TAKES_TURNS
from vecenv._vector.adapter import EnvWatcher
from vecenv.multiagent._vec_env import MultiAgentVecEnv, agents_of, common_spaces, deal


class RowLayout:
    """Translates between the envs' dicts and rows, for a view that needs the autoreset `mode`."""

    def __init__(self, envs: MultiAgentVecEnv, mode: AutoresetMode, view: str) -> None:
        self.agents = agents_of(envs)
        if envs.autoreset_mode is not mode:
            raise ValueError(
                f"{view} needs {mode.value} autoreset, but the envs use "
                f'{envs.autoreset_mode.value}. Make them with autoreset_mode="{mode.value}".'
            )
        self._takes_turns = TAKES_TURNS in envs.metadata
        if self._takes_turns and envs.call_envs(0, "has_wrapper_attr", "_hides_waiting_agents")[0]:
            raise ValueError(
                f"{view} needs an observation of every agent at every step, and a turn-based env "
                "gives only that of the one to move. Sample envs.joint and use merge_agents, or "
                "wrap each env with pettingzoo.utils.turn_based_aec_to_parallel."
            )
        self.observation_space, self.action_space = common_spaces(envs, self.agents)
        self.observation_tree, self.action_tree = (
            Tree(self.observation_space),
            Tree(self.action_space),
        )
        self.count = envs.num_envs * len(self.agents)
        self.alive = self.present = np.zeros(self.count, bool)
        """The rows that are to act, and with them those that wait for their turn."""
        self._watcher = EnvWatcher(envs.joint)

    def follow(self, infos: dict[Any, Any], ended: np.ndarray | None = None) -> None:
        """Note a step in which these rows have `ended`, or else a reset."""
        self._watcher.mark_seen()
        self.alive = self.rows(infos["alive"])
        if not self._takes_turns:
            self.present = self.alive
            return
        by_env = -1, len(self.agents)
        was_running = self.present.reshape(by_env).any(1) & ~infos["episode_over"]
        begins = self.alive.reshape(by_env).any(1) & (ended is None or ~was_running)
        stays = False if ended is None else self.present & ~ended
        self.present = self.alive | stays | begins.repeat(len(self.agents))

    def catch_up(self) -> None:
        """Follow whatever the user has done to the envs behind the view."""
        if not (moved := self._watcher.moved()):
            return
        assert self._watcher.pool
        position = self._watcher.pool.position()
        alive = position.observations["alive"]
        present = alive.copy()
        if self._takes_turns:
            if not position.episode_starts[moved].all():
                raise RuntimeError(
                    "These envs were stepped or restored behind the view of their agents as rows, "
                    "which cannot tell now who waits for a turn and who has left. Reset the view, "
                    "or step the MultiAgentVecEnv or its `joint`."
                )
            present = self.present.reshape(alive.shape).copy()
            present[moved] = True
        self.alive, self.present = alive.ravel(), present.ravel()
        self._watcher.mark_seen()

    def rows(self, by_agent: dict[Any, Any]) -> np.ndarray:
        return interleave([by_agent[agent] for agent in self.agents])

    def observations(self, by_agent: dict[Any, Any]) -> Any:
        parts = [self.observation_tree.columns(by_agent[agent]) for agent in self.agents]
        return to_batch(interleave(parts))

    def actions(self, batch: Any) -> dict[Any, Any]:
        self.catch_up()
        columns = self.action_tree.columns(batch)
        map_leaves(self._check_rows, columns)
        return {agent: to_batch(own) for agent, own in deal(columns, self.agents).items()}

    def infos(self, infos: dict[Any, Any]) -> dict[int, dict[Any, Any]]:
        """The agent's own info, for each row that has one."""
        found = {}
        for i, agent in enumerate(self.agents):
            present = infos.get(f"_{agent}", np.zeros(0))
            for env_id in np.flatnonzero(present).tolist():
                found[env_id * len(self.agents) + i] = info_of_row(infos[agent], env_id)
        for env_id in np.flatnonzero(infos.get("restarted", False)).tolist():
            for row in range(env_id * len(self.agents), (env_id + 1) * len(self.agents)):
                found.setdefault(row, {})["restarted"] = True
        return found

    def _check_rows(self, actions: np.ndarray) -> None:
        if actions.shape[:1] != (self.count,):
            raise ValueError(
                f"actions must hold {self.count} actions, one for each of {len(self.agents)} "
                f"agents in every env, but has shape {actions.shape}."
            )


class AgentRows(VectorEnv[Any, Any, np.ndarray]):
    """`envs` for a single-agent learner: with k agents, row `env * k + i` is agent i of that env.

    The envs must use next-step autoreset, the default. A row reports the end of its episode on
    the agent's last step and for as long as it is absent. So Gymnasium's rule, that the step after
    an end is no transition, covers absent agents too. `infos["alive"]` says the same.
    """

    def __init__(self, envs: MultiAgentVecEnv) -> None:
        self._layout = layout = RowLayout(envs, AutoresetMode.NEXT_STEP, "AgentRows")
        self.envs, self._viewed_envs = envs, envs.joint
        self.num_envs = layout.count
        self.metadata, self.render_mode = envs.metadata, envs.render_mode
        self.single_observation_space = layout.observation_space
        self.single_action_space = layout.action_space
        self.observation_space = batch_space(layout.observation_space, layout.count)
        self.action_space = batch_space(layout.action_space, layout.count)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset all envs. `seed` is one number, and `options` one dict."""
        if np.ndim(seed) or not isinstance(options, dict | None) or "reset_mask" in (options or {}):
            raise ValueError(
                "The agents of an env begin together, so rows cannot be seeded or reset one by "
                "one. Do that to whole envs, through the MultiAgentVecEnv or its `joint`."
            )
        observations, infos = self.envs.reset(seed=seed, options=options)
        self._layout.follow(infos)
        infos = self._infos(infos)
        if not self._layout.present.all():
            warnings.warn(
                "Some agents are absent at reset, which cannot flag an end, so their first step "
                "looks like a transition. Sampler.steps leaves it out. Elsewhere, mask it with "
                'infos["alive"], or sample envs.joint and use merge_agents or by_agent.',
                stacklevel=2,
            )
        return self._layout.observations(observations), infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Step with one row of `actions` for each agent of each env. It returns five batches."""
        layout = self._layout
        observations, *by_agent, infos = self.envs.step(layout.actions(actions))
        was_present = layout.present
        rewards, terminated, truncated = map(layout.rows, by_agent)
        layout.follow(infos, terminated | truncated)
        return (
            layout.observations(observations),
            np.where(was_present, rewards, 0.0),
            np.where(was_present, terminated, ~layout.present),
            was_present & truncated,
            self._infos(infos),
        )

    def action_masks(self) -> np.ndarray:
        """Each row's allowed actions."""
        return self._layout.rows(self.envs.action_masks())

    def render(self) -> tuple[Any, ...]:
        """One frame for each env, not for each row."""
        return self.envs.render()

    def __del__(self) -> None:
        """Older Gymnasium would close the envs here, while their owner may still use them."""

    def close_extras(self, **keywords: Any) -> None:
        """Close the envs, with these `keywords`."""
        self.envs.close(**keywords)

    def _absent_rows(self) -> np.ndarray:
        """The rows whose next step is no transition.

        A sampler asks, since `reset` cannot flag them.
        """
        self._layout.catch_up()
        return ~self._layout.present

    def _infos(self, infos: dict[Any, Any]) -> dict[str, Any]:
        batched = batch_infos([*self._layout.infos(infos).items()], self.num_envs)
        alive = self._layout.alive.copy()
        return batched | {"alive": alive, "_alive": np.ones(self.num_envs, bool)}
