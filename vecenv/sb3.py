"""A Stable-Baselines3 VecEnv on vecenv's engine."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._base.extras import require
from vecenv._data.infos import Infos
from vecenv._data.records import Attribute
from vecenv._data.trees import Tree
from vecenv._engine.pool.pool import Pool
from vecenv._engine.pool.results import Results, Rows
from vecenv._engine.pool.settings import Settings
from vecenv._engine.worker import calls
from vecenv._vector.adapter import EnvIds, PoolAdapter, Snapshots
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
    """A drop-in for `SubprocVecEnv`, with `DummyVecEnv`'s results.

    `keywords` are those of `vecenv.VecEnv`, except for `autoreset_mode`, `context` and `copy`.
    """

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **keywords: Any
    ) -> None:
        if unknown := keywords.keys() - _KEYWORDS:
            raise TypeError(f"SB3VecEnv takes {sorted(_KEYWORDS)}, but not {sorted(unknown)}.")
        settings = Settings(
            context=start_method, autoreset_mode=AutoresetMode.SAME_STEP, **keywords
        )
        pool = Pool(env_fns, settings, adapt)
        self._own(pool)
        self.closed = False
        self._action_tree = Tree(pool.action_space)
        self._base_seed: int | None = None
        super().__init__(pool.num_envs, pool.observation_space, pool.action_space)
        self.metadata = pool.description.metadata

    @property
    def waiting(self) -> bool:
        return self._pool.state.pending() == "step"

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        seeds = super().seed(seed)
        self._base_seed = seeds[0]
        return seeds

    def reset(self) -> Any:
        self._wrappers.note_callers()
        seed: Any = self._seeds
        if self._base_seed is not None and seed == [self._base_seed + i for i in self._ids(None)]:
            seed = self._base_seed  # As one number, `seeding` and `env_index_offset` apply to it.
        options = {env_id: own or None for env_id, own in enumerate(self._options)}
        observations = self._pool.reset(seed, options, self._reset_result)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        tree = self._action_tree
        if tree.leaves[0].path:  # SB3 indexes nested actions by env first.
            columns = [[leaf.pick(action, "action") for action in actions] for leaf in tree.leaves]
            actions = tree.join(columns)
        self._pool.step_async(actions)

    def step_wait(self) -> Any:
        return self._pool.step_wait(self._step_result)

    def load_state(self, path: Any) -> Any:
        """Continue from a checkpoint, and return its observations, as `reset` does."""
        observations = self._pool.load_state(path, lambda observations, _: observations)
        self._reset_seeds()
        self._reset_options()
        return observations

    def restore(
        self, snapshots: Snapshots, env_ids: EnvIds = None, *, seed: int | None = None
    ) -> Any:
        """`VecEnv.restore`. It returns the observations, and leaves the infos in `reset_infos`."""
        observations, infos = self._restore(snapshots, env_ids, seed, lambda *batch: batch)
        for env_id, info in infos.items():
            self.reset_infos[env_id] = info
        return observations

    def close(self, timeout: float = 10) -> None:
        self._release(timeout)
        self.closed = True

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f'get_images() needs render_mode="rgb_array", not {self.render_mode!r}.',
                stacklevel=2,
            )
            return [None] * self.num_envs
        return self._pool.call(self._ids(None), calls.render)

    def render(self, mode: str | None = None) -> np.ndarray | None:
        if self.render_mode != "rgb_array" or mode not in (None, "rgb_array", "human"):
            return super().render(mode)
        if mode != "human":
            return self.render_tiled()
        self.show()
        return None

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call(None, calls.has_attribute, attr_name))

    def get_attr(self, attr_name: str, indices: EnvIds = None) -> list[Any]:
        return self._call(indices, calls.get_attribute, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: EnvIds = None) -> None:
        env_ids = self._ids(indices)
        self._pool.set_attr(env_ids, [Attribute(attr_name, value, outermost=True)] * len(env_ids))

    def env_method(
        self, method_name: str, *method_args: Any, indices: EnvIds = None, **method_kwargs: Any
    ) -> list[Any]:
        if method_name in ("reset", "step", "close"):
            raise ValueError(
                f"env_method would hide {method_name!r} from the engine. "
                f"Use envs.{method_name}() instead."
            )
        caller = functools.partial(calls.call_method, method_name, method_args, method_kwargs)
        return self._pool.call(self._ids(indices), caller, method_name not in calls.ONLY_LOOKING)

    def env_is_wrapped(self, wrapper_class: type, indices: EnvIds = None) -> list[bool]:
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
