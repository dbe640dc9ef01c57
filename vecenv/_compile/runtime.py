"""Playing a compiled policy. This module imports no torch, so neither do the workers."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from vecenv._core.imports import require
from vecenv._core.trees import as_array, map_leaves

_FATAL_ONLY = 4
"""An error is raised, and need not be printed as well."""
_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


class Noise(NamedTuple):
    """Random numbers that a graph takes as an input."""

    source: str
    """The function of `numpy.random` that draws them."""
    per_row: int

    def draw(self, rows: int, generator: Any = np.random) -> np.ndarray:
        noise = getattr(generator, self.source)((rows, self.per_row)).astype(np.float32)
        return np.minimum(noise, _BELOW_ONE) if self.source == "random" else noise  # It rounds up.


class Graph(NamedTuple):
    model: bytes
    """ONNX, without the weights."""
    used_inputs: dict[str, int]
    """Each one's position among the arguments' leaves, which the noises follow."""
    used_weights: list[str]
    noises: list[Noise]
    arguments: Any
    """Nested as the observations and the state are, with the dtype of each leaf."""
    result: Any
    """Nested as the policy's result is, with the number of each leaf's output."""
    checks: int = 0
    """How many more outputs follow, which are finite unless a draw's probabilities are invalid."""


def leaves_in(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves


def refuse_nan(weights: Mapping[str, Any], names: Iterable[str]) -> None:
    """An argmax of NaN is 0, so such weights would play on as if nothing were wrong."""
    for name in names:
        if name in weights and np.isnan(as_array(weights[name])).any():
            raise ValueError(f"The weight {name!r} holds NaN. The training may have diverged.")


@functools.cache
def onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or it starts a thread that reports home.
    return require("onnxruntime", "compile")


class CompiledPolicy:
    """What `compile_policy` returns. `first_state` is one row of a recurrent policy's state."""

    def __init__(self, graph: Graph, weights: dict[str, np.ndarray], first_state: Any) -> None:
        self._graph, self._weights, self._first_state = graph, weights, first_state

    def __call__(self, observations: Any, *state: Any) -> Any:
        leaves: list[np.ndarray] = []
        map_leaves(
            lambda dtype, leaf: leaves.append(np.asarray(leaf, dtype)),
            self._graph.arguments,
            (observations, *state),
        )
        return self.run(leaves + [noise.draw(len(leaves[0])) for noise in self._graph.noises])

    def run(self, inputs: list[np.ndarray]) -> Any:
        feed = {name: inputs[position] for name, position in self._graph.used_inputs.items()}
        outputs = self._session.run(None, feed)
        if self._graph.checks and not all(map(math.isfinite, outputs[-self._graph.checks :])):
            raise ValueError(
                "The policy draws from probabilities that are NaN, infinite, negative or all zero. "
                "Look for diverged weights or non-finite observations."
            )
        return map_leaves(outputs.__getitem__, self._graph.result)

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Take a copy of the module's `state_dict`, in tensors or arrays."""
        self._check_weights(weights)
        refuse_nan(weights, self._graph.used_weights)
        self._weights = {
            name: np.array(as_array(weights[name]), own.dtype, order="C")
            for name, own in self._weights.items()
        }
        vars(self).pop("_session", None)

    def _check_weights(self, weights: Mapping[str, Any]) -> None:
        if not isinstance(weights, Mapping):
            raise TypeError(f"Pass the module's state_dict(), not a {type(weights).__name__}.")
        for name in {**self._weights, **weights}:
            ours, theirs = (
                tuple(each[name].shape) if name in each else "missing"
                for each in (self._weights, weights)
            )
            if ours != theirs:
                raise ValueError(
                    f"{name!r} is {theirs} in these weights, and {ours} in the compiled policy. "
                    "Pass the state_dict() of the module that was compiled."
                )

    @functools.cached_property
    def _session(self) -> Any:
        """Made anew for new weights: as constants they get a layout that runs twice as fast."""
        runtime, names = onnxruntime(), self._graph.used_weights
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
        values = [runtime.OrtValue.ortvalue_from_numpy(self._weights[name]) for name in names]
        if names:
            options.add_external_initializers(names, values)
        return runtime.InferenceSession(self._graph.model, options, ["CPUExecutionProvider"])

    def _inner_initial_state(self) -> Callable[[int], Any] | None:
        if self._first_state is None:
            return None
        return lambda rows: map_leaves(lambda row: row.repeat(rows, 0), self._first_state)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}
