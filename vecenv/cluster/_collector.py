"""The actor behind RaySampler: a VecEnv, a Sampler and the policy, on one node."""

import pickle
import random
import sys
from typing import Any

import numpy as np

from vecenv._data.failures import pack_error
from vecenv._vector.vec_env import VecEnv
from vecenv.cluster._nodes import NodeActor
from vecenv.sampling import Sampler


class Collector(NodeActor):
    _envs: VecEnv | None = None

    def attempt(self, name: str, *arguments: Any) -> tuple[bool, Any]:
        """Whether a method worked, and its result or packed error. Ray would change its type."""
        try:
            return True, getattr(self, name)(*arguments)
        except Exception as error:
            return False, pack_error(error)

    def build(
        self, factories: bytes, policy: bytes, seed: Any, overlap: bool, keywords: dict[str, Any]
    ) -> tuple[Any, Any]:
        self._policy = pickle.loads(policy)  # While Ray's thread count holds, for torch's sake.
        self._version = 0
        self.forget_thread_count()
        self._envs = VecEnv(pickle.loads(factories), **keywords)
        self._sampler = Sampler(self._envs, self._policy, seed=seed, overlap=overlap)
        if seed is not None:
            _seed_policy([seed, keywords["env_index_offset"]])
        return self._envs.single_observation_space, self._envs.single_action_space

    def steps(self, steps: int, version: int, weights: Any) -> Any:
        if version != self._version:
            weight_setter(self._policy)(pickle.loads(weights))
            self._version = version
        return self._sampler.steps(steps)

    def log(self) -> Any:
        assert self._envs is not None
        return self._envs.log()

    def close(self, timeout: float) -> None:
        if self._envs:
            self._envs.close(timeout=timeout)


def weight_setter(policy: Any) -> Any:
    for name in ("set_weights", "load_state_dict"):
        if hasattr(policy, name):
            return getattr(policy, name)
    raise TypeError(
        f"The policy, a {type(policy).__name__}, cannot take weights. Give it a "
        "set_weights(weights) method, or use a torch module."
    )


def _seed_policy(entropy: list[int]) -> None:
    """Give each node's policy its own repeatable draws."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
