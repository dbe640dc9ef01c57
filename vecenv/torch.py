"""Tensors in and out of vector envs and policies. On the CPU they share the arrays' memory."""

import copy
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from vecenv._compile.runtime import onnxruntime, refuse_nan
from vecenv._core.imports import require
from vecenv._core.pickling import dumps_for_cpu
from vecenv._core.trees import map_leaves, object_column
from vecenv._rollouts.policy import Policy, has_memory, initial_state_of, weight_setter

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

__all__ = ["TorchPolicy", "TorchVecEnv", "compile_policy", "to_numpy", "to_torch"]

Device = str | torch.device


def to_torch(value: Any, device: Device = "cpu") -> Any:
    """Turn the numeric arrays in `value`, and in its dicts, tuples and lists, into tensors.

    Everything else stays as it is. On the CPU a tensor shares its array's memory, unless the
    array is read-only or runs backwards, which torch cannot express. MPS has no float64, and
    gets float32.

    The tensors are put on `device`.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device)
        if not isinstance(leaf, np.ndarray | np.generic):
            return leaf
        array = np.asarray(leaf)
        if array.dtype.kind not in "biufc":
            return leaf
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy()
        if array.dtype == np.float64 and str(device).startswith("mps"):
            array = array.astype(np.float32)
        return torch.from_numpy(array).to(device)

    return _map(convert, value)


def to_numpy(value: Any) -> Any:
    """Turn the tensors in `value` into arrays. They are detached, and copied only from a device."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            # NumPy has no bfloat16, which autocast hands out.
            return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
        return leaf

    return _map(convert, value)


def _map(convert: Callable[[Any], Any], value: Any) -> Any:
    """`map_leaves`, which here reaches into lists and object arrays too."""

    def inside(leaf: Any) -> Any:
        if isinstance(leaf, list):
            return type(leaf)(_map(convert, item) for item in leaf)
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:
            return object_column(inside([*leaf.flat])).reshape(leaf.shape)
        return convert(leaf)

    return map_leaves(inside, value)


class TorchVecEnv(VectorWrapper):
    """Wraps the vector env `envs`, to take tensors as actions and return tensors on `device`."""

    def __init__(self, envs: VectorEnv, device: Device = "cpu") -> None:
        super().__init__(envs)
        self.device = torch.device(device)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        """Reset the envs with this `seed` and these `options`, and return tensors."""
        return to_torch(self.env.reset(seed=seed, options=to_numpy(options)), self.device)

    def step(self, actions: Any) -> Any:
        """Step the envs with tensors as `actions`, and return the five values as tensors."""
        return to_torch(self.env.step(to_numpy(actions)), self.device)

    def send(self, actions: Any, env_ids: Sequence[int] | torch.Tensor | None = None) -> None:
        """Start a step in the envs `env_ids`, with tensors as `actions`."""
        self._engine().send(to_numpy(actions), to_numpy(env_ids))

    def recv(self, batch_size: int | None = None, timeout: float | None = None) -> Any:
        """Collect finished steps as tensors. It takes the same arguments as `VecEnv.recv`."""
        return to_torch(self._engine().recv(batch_size, timeout), self.device)

    def _engine(self) -> Any:
        if not hasattr(self.env, "recv"):
            raise TypeError(
                f"{type(self.env).__name__} has no send and recv. Put TorchVecEnv directly around "
                "a vecenv.VecEnv, or use step."
            )
        return self.env

    def __del__(self) -> None:
        """Older Gymnasium would close the envs here, while their owner may still use them."""

    def __enter__(self) -> "TorchVecEnv":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class TorchPolicy:
    """Makes a sampling policy of a module or function that works on tensors.

    Args:
        policy: It runs without gradients. Its observations and any recurrent state arrive as
            tensors, and so do all three arguments of an `act` method.
        device: Where those tensors are put. The module is not moved there.
    """

    def __init__(self, policy: Any, device: Device = "cpu") -> None:
        self.policy = policy
        self._has_memory = has_memory(policy)
        self.device = torch.device(device)

    def __call__(self, observations: Any, *state: Any) -> Any:
        with torch.no_grad():
            return to_numpy(self.policy(*to_torch((observations, *state), self.device)))

    def act(self, observations: Any, env_ids: np.ndarray, episode_starts: np.ndarray) -> Any:
        """Call the policy on tensors, and return arrays. Samplers call this.

        `env_ids` and `episode_starts` describe the rows of `observations`, for a policy with its
        own memory.
        """
        if not self._has_memory:
            return self(observations)
        arguments = to_torch((observations, env_ids, episode_starts), self.device)
        with torch.no_grad():
            return to_numpy(self.policy.act(*arguments))

    def _inner_policy(self) -> Any:
        return self.policy

    def _inner_initial_state(self) -> Callable[[int], Any] | None:
        initial_state = initial_state_of(self.policy)
        return initial_state and (lambda rows: to_numpy(initial_state(rows)))


def compile_policy(policy: Any, observations: Any, *, required: bool = False) -> Policy:
    """A faster stand-in for `TorchPolicy(policy)`, which ONNX Runtime plays on one CPU core.

    It has a copy of the weights, and takes a new `state_dict` through `set_weights`. It draws
    from NumPy's global generator.

    Args:
        policy: A torch module, or a method of one.
        observations: A batch to trace and check it on, such as `envs.reset()[0]`.
        required: Raise `ValueError` if it cannot be compiled. Otherwise a warning says why, and
            a `TorchPolicy` of a copy of the module takes its place.
    """
    onnxruntime()
    require("onnx", "compile")
    from vecenv._compile.tracing import compiled

    try:
        return compiled(policy, to_numpy(observations))
    except Exception as error:  # The policy, the exporter and the runtime may raise anything.
        reason = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        message = f"The policy cannot be compiled: {reason}."
        if required:
            raise ValueError(message) from error
    warnings.warn(f"{message} It plays in torch.", stacklevel=2)
    return _UncompiledPolicy(_with_own_weights(policy))


class _UncompiledPolicy(TorchPolicy):
    """Takes weights as a compiled policy does, so that the same program runs with either."""

    def set_weights(self, weights: Any) -> None:
        setter = weight_setter(self.policy)
        module = getattr(setter, "__self__", None)
        if isinstance(module, torch.nn.Module) and isinstance(weights, Mapping):
            refuse_nan(to_numpy(dict(weights)), dict(module.named_parameters()))
        setter(to_torch(weights))


def _with_own_weights(policy: Any) -> Any:
    try:
        weight_setter(policy)
    except TypeError:  # It takes no weights, so a copy could never be brought up to date.
        return policy
    if (pickled := _pickled(policy)) is not None:
        return pickle.loads(pickled)
    # What cannot be copied, such as a lock or an open file, is shared.
    owner = getattr(policy, "__self__", policy)
    parts = owner.modules() if isinstance(owner, torch.nn.Module) else [owner]
    attributes = [
        value for part in parts for name, value in vars(part).items() if name != "_modules"
    ]
    return copy.deepcopy(policy, {id(each): each for each in attributes if _pickled(each) is None})


def _pickled(value: Any) -> bytes | None:
    try:
        return dumps_for_cpu(value)
    except Exception:  # Pickling may raise anything.
        return None
