"""A Stable-Baselines3 VecEnv on vecenv's engine."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._core.imports import require
from vecenv._core.infos import Infos
from vecenv._core.records import Attribute
from vecenv._core.trees import Tree
from vecenv._engine.pool.settings import Settings
from vecenv._engine.pool.step import Results, Rows
from vecenv._engine.worker import calls
from vecenv._recovery.pool import RecoveringPool
from vecenv._vector.adapter import EnvIds, PoolAdapter, Snapshots, options_by_env
from vecenv._vector.factories import adapt

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv
else:
    VecEnv = require("stable_baselines3.common.vec_env", "sb3").VecEnv

__all__ = ["SB3VecEnv"]

_KEYWORDS = {field.name for field in dataclasses.fields(Settings)} - {
    "autoreset_mode",
    "context",
    "copy",
}


class SB3VecEnv(PoolAdapter, VecEnv):
    """A drop-in for Stable-Baselines3's `SubprocVecEnv`, with the results of `DummyVecEnv`.

    It also suits a loop of your own that expects four values from `step`.

    Args:
        env_fns: One function for each env, which builds it.
        start_method: "fork", "spawn" or "forkserver". By default each worker is a new interpreter.
        keywords: Those of `vecenv.VecEnv`, except for `autoreset_mode`, `context` and `copy`.
    """

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **keywords: Any
    ) -> None:
        if unknown := keywords.keys() - _KEYWORDS:
            raise TypeError(f"SB3VecEnv takes {sorted(_KEYWORDS)}, but not {sorted(unknown)}.")
        settings = Settings(
            context=start_method, autoreset_mode=AutoresetMode.SAME_STEP, **keywords
        )
        pool = RecoveringPool(env_fns, settings, adapt)
        self._own(pool)
        self.closed = False
        self._action_tree = Tree(pool.action_space)
        self._base_seed: int | None = None
        super().__init__(pool.num_envs, pool.observation_space, pool.action_space)
        self.metadata = pool.description.metadata

    @property
    def waiting(self) -> bool:
        """Whether a step has been started, and not yet waited for."""
        return self._pool.state.pending() == "step"

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Have the next reset give env i the seed `seed + i`, and return those seeds."""
        seeds = super().seed(seed)
        self._base_seed = seeds[0]
        return seeds

    def reset(self) -> Any:
        """Reset all envs, and return the observations. The infos are left in `reset_infos`."""
        options = {env_id: own or None for env_id, own in enumerate(self._options)}
        return self._reset(None, options, as_task=False)

    def reset_task(self, tasks: Any, *, seed: int | None = None) -> Any:
        """Reset the envs with options that every later reset gets too, autoresets included.

        Args:
            tasks: One dict of options for all envs, or a list with one for each. None clears them.
            seed: Env i gets `seed + i`.

        Returns:
            The observations, as from `reset`.
        """
        options = options_by_env(tasks, self.num_envs)
        return self._reset(seed, options, as_task=True)

    def _reset(self, seed: Any, options: dict[int, Any], as_task: bool) -> Any:
        """Reset the envs. Without a `seed`, they get those that `seed()` has set, if any."""
        self._wrappers.note_callers()
        if seed is None:
            seed, base = self._seeds, self._base_seed
            if base is not None and seed == [base + i for i in self._ids(None)]:
                seed = base  # As one number, `seeding` and `env_index_offset` apply to it.
        observations = self._pool.reset(seed, options, self._reset_result, as_task)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        """Start a step with one of `actions` for each env, and return at once."""
        tree = self._action_tree
        if tree.leaves[0].path:  # SB3 indexes nested actions by env first.
            columns = [[leaf.pick(action, "action") for action in actions] for leaf in tree.leaves]
            actions = tree.join(columns)
        self._pool.step_async(actions)

    def step_wait(self) -> Any:
        """Wait for the step, and return the observations, rewards, dones and a list of infos.

        An env whose episode has ended is reset at once. Its last observation is in its info, under
        "terminal_observation".
        """
        return self._pool.step_wait(self._step_result)

    def load_state(self, path: Any) -> Any:
        """Continue from the checkpoint at `path`, and return its observations, as `reset` does."""
        observations = self._pool.load_state(path, lambda observations, _: observations)
        self._reset_seeds()
        self._reset_options()
        return observations

    def restore(
        self, snapshots: Snapshots, env_ids: EnvIds = None, *, seed: int | None = None
    ) -> Any:
        """Put envs into the state of a snapshot. It takes the same arguments as `VecEnv.restore`.

        Returns:
            The observations. The infos are left in `reset_infos`.
        """
        observations, infos = self._restore(snapshots, env_ids, seed, lambda *batch: batch)
        for env_id, info in infos.items():
            self.reset_infos[env_id] = info
        return observations

    def close(self, timeout: float = 10) -> None:
        """Give the envs `timeout` seconds to close, and then kill the workers."""
        self._release(timeout)
        self.closed = True

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Return each env's RGB picture, or None for each if the envs do not render arrays."""
        if self.render_mode != "rgb_array":
            warnings.warn(
                f'get_images() needs render_mode="rgb_array", not {self.render_mode!r}.',
                stacklevel=2,
            )
            return [None] * self.num_envs
        return self._pool.call(self._ids(None), calls.render)

    def render(self, mode: str | None = None) -> np.ndarray | None:
        """Return one picture of all envs, or show it in a window if `mode` is "human"."""
        if self.render_mode != "rgb_array" or mode not in (None, "rgb_array", "human"):
            return super().render(mode)
        if mode != "human":
            return self.render_tiled()
        self.show()
        return None

    def has_attr(self, attr_name: str) -> bool:
        """Say whether every env has the attribute `attr_name`."""
        return all(self._call(None, calls.has_attribute, attr_name))

    def get_attr(self, attr_name: str, indices: EnvIds = None) -> list[Any]:
        """Read the attribute `attr_name` of the envs `indices`, by default of all."""
        return self._call(indices, calls.get_attribute, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: EnvIds = None) -> None:
        """Set `attr_name` to `value` on the outermost wrapper of the envs `indices`, or of all."""
        env_ids = self._ids(indices)
        self._pool.set_attr(env_ids, [Attribute(attr_name, value, outermost=True)] * len(env_ids))

    def env_method(
        self, method_name: str, *method_args: Any, indices: EnvIds = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of the envs, and return one result for each.

        Args:
            method_name: It is looked up through the env's wrappers.
            *method_args: Passed to the method, as are `method_kwargs`.
            indices: By default, all envs.

        Raises:
            ValueError: The method is `reset`, `step` or `close`.
        """
        if method_name in ("reset", "step", "close"):
            raise ValueError(
                f"env_method would hide {method_name!r} from the engine. "
                f"Use envs.{method_name}() instead."
            )
        caller = functools.partial(calls.call_method, method_name, method_args, method_kwargs)
        return self._pool.call(self._ids(indices), caller, method_name not in calls.ONLY_LOOKING)

    def env_is_wrapped(self, wrapper_class: type, indices: EnvIds = None) -> list[bool]:
        """Say for the envs `indices`, by default all, whether each has a `wrapper_class`."""
        module, name = wrapper_class.__module__, wrapper_class.__name__
        return self._call(indices, calls.is_wrapped, module, name)

    def _call(self, indices: EnvIds, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self._pool.call(self._ids(indices), functools.partial(function, *arguments))

    def _reset_result(self, observations: Any, infos: Infos) -> Any:
        self.reset_infos = [infos.get(env_id, {}) for env_id in range(self.num_envs)]
        return observations

    def _step_result(self, results: Results, _: Rows) -> Any:
        observations, rewards, terminated, _, infos = results.take(None, results.infos.listed())
        dones, ended = results.ended(None)
        if len(ended):
            finals = results.final_infos.listed(ended), results.final_observations(ended)
            for env_id, info, observation in zip(ended.tolist(), *finals, strict=True):
                self.reset_infos[env_id], infos[env_id] = infos[env_id], info
                info["terminal_observation"] = observation
        for info in infos:
            info["TimeLimit.truncated"] = False
        for env_id in ended.tolist():
            infos[env_id]["TimeLimit.truncated"] = not terminated[env_id]
        return observations, rewards.astype(np.float32), dones, infos
