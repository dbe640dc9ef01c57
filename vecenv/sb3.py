"""A Stable-Baselines3 VecEnv on vecenv's engine."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._base.extras import require
from vecenv._engine.pool.pool import Pool
from vecenv._engine.pool.settings import Settings
from vecenv._engine.protocol.infos import InfoPack, info_rows
from vecenv._engine.protocol.leaves import Tree
from vecenv._engine.worker import calls
from vecenv._vector.face import EnvIds, Face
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


class SB3VecEnv(Face, VecEnv):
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
        self._hold(pool)
        self.closed = False
        self._action_tree = Tree(pool.action_space)
        self._base_seed: int | None = None
        super().__init__(pool.num_envs, pool.observation_space, pool.action_space)
        self.metadata = pool.description.metadata

    @property
    def waiting(self) -> bool:
        return self._pool.pending == "step"

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        seeds = super().seed(seed)
        self._base_seed = seeds[0]
        return seeds

    def reset(self) -> Any:
        seed: Any = self._seeds
        if self._base_seed is not None and seed == [self._base_seed + i for i in self._ids(None)]:
            seed = self._base_seed  # As one number, `seeding` and `env_index_offset` apply to it.
        options = {env_id: own or None for env_id, own in enumerate(self._options)}
        self._pool.reset_async(seed, options, drain=True)
        observations, infos = self._pool.reset_wait()
        self.reset_infos = self._listed(infos)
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
        return self._pool.finish(self._step_result)

    def load_state(self, path: Any) -> Any:
        """Continue from a checkpoint, and return its observations, as `reset` does."""
        observations, _ = self._pool.load_state(path)
        self._reset_seeds()
        self._reset_options()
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
        return self._pool.call(self._ids(None), None)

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
        self._pool.set_attr(env_ids, attr_name, [value] * len(env_ids), outermost=True)

    def env_method(
        self, method_name: str, *method_args: Any, indices: EnvIds = None, **method_kwargs: Any
    ) -> list[Any]:
        if method_name in ("reset", "step", "close"):
            raise ValueError(
                f"env_method would hide {method_name!r} from the engine. "
                f"Use envs.{method_name}() instead."
            )
        return self._call(indices, calls.call_method, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: EnvIds = None) -> list[bool]:
        module, name = wrapper_class.__module__, wrapper_class.__name__
        return self._call(indices, calls.is_wrapped, module, name)

    def _call(self, indices: EnvIds, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self._pool.call(self._ids(indices), functools.partial(function, *arguments))

    def _step_result(
        self, observations: Any, rewards: np.ndarray, ends: list[Any], packs: list[InfoPack]
    ) -> Any:
        infos = self._listed(packs)
        dones = np.zeros(self.num_envs, bool)
        timeouts = []
        for env_id, terminated, truncated, _, _, _, (last_observation, last_info) in ends:
            dones[env_id] = True
            self.reset_infos[env_id], infos[env_id] = infos[env_id], last_info or {}
            infos[env_id]["terminal_observation"] = last_observation
            if truncated and not terminated:
                timeouts.append(infos[env_id])
        for info in infos:
            info["TimeLimit.truncated"] = False
        for info in timeouts:
            info["TimeLimit.truncated"] = True
        return observations, rewards.astype(np.float32), dones, infos

    def _listed(self, packs: list[InfoPack]) -> list[dict[str, Any]]:
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for env_id, info in info_rows(packs):
            infos[env_id] = info
        return infos
