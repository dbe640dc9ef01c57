"""A policy as the exporter wants it: a module from tensors to tensors, which draws nothing."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vecenv._compile.draws import GiveDraws, NoteDraws
from vecenv._compile.runtime import leaves_in
from vecenv._data.trees import as_array, map_leaves
from vecenv._rollouts.protocols import has_memory, initial_state_of

TRACED_ROWS = 5


class FlatPolicy(nn.Module):
    """Takes the leaves of the arguments, and then the noise.

    It returns the leaves of the result, and then the checks of `GiveDraws`.
    """

    def __init__(self, policy: Any, observations: Any) -> None:
        super().__init__()
        self.owner = getattr(policy, "__self__", policy)
        if not isinstance(self.owner, nn.Module):
            raise ValueError("it is neither a torch module nor a method of one")
        if has_memory(policy) or hasattr(self.owner, "set_weights"):
            raise ValueError("it has an act or a set_weights of its own")
        self._call = policy.__call__
        self._observations = map_leaves(np.asarray, observations)
        if any(leaf.dtype.kind not in "biuf" for leaf in leaves_in(self._observations)):
            raise ValueError("its observations are not all numbers")
        self.row_size = sum(leaf[0].size for leaf in leaves_in(self._observations))
        self.initial_state = initial_state_of(policy)
        self.dtypes = map_leaves(lambda leaf: leaf.dtype, self._arguments(1))
        with NoteDraws(TRACED_ROWS) as noted:
            result = policy(*map_leaves(torch.from_numpy, self._arguments(TRACED_ROWS)))
        if not all(isinstance(leaf, Tensor) for leaf in leaves_in(result)):
            raise ValueError("it returns more than tensors")
        self.draws, self.result = noted.draws, _nested_as(result, itertools.count())
        self.mode: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        """What sees the policy's own calls of torch."""

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        rest = iter(inputs)
        arguments = _nested_as(self.dtypes, rest)
        with GiveDraws(self.draws, rest) as given, self.mode:
            result = self._call(*arguments)
        return (*leaves_in(result), *given.checks)

    def play(self, inputs: list[np.ndarray], mode: Any = None) -> list[np.ndarray]:
        """The leaves of the result. It raises where the policy's own draws would."""
        self.mode, count = mode or contextlib.nullcontext(), len(leaves_in(self.result))
        outputs = self(*map(torch.tensor, inputs))
        if not all(check.isfinite() for check in outputs[count:]):
            raise ValueError("it draws from probabilities that are NaN or out of range")
        return [copied(leaf) for leaf in outputs[:count]]

    def inputs(
        self, rows: int, rng: np.random.Generator, change: Callable[[Any], Any] = np.asarray
    ) -> list[np.ndarray]:
        """The example, with `change` applied to each leaf of the observations and the state."""
        leaves = [*map(change, leaves_in(self._arguments(rows)))]
        return leaves + [draw.noise.draw(rows, rng) for draw in self.draws]

    def first_state(self, rows: int) -> Any:
        return self.initial_state and map_leaves(copied, self.initial_state(rows))

    def _arguments(self, rows: int) -> tuple[Any, ...]:
        observations = map_leaves(lambda x: x[np.arange(rows) % len(x)], self._observations)
        return (observations, self.first_state(rows)) if self.initial_state else (observations,)


def copied(tensor: Any) -> np.ndarray:
    return np.array(as_array(tensor), order="C")


def _nested_as(tree: Any, leaves: Iterator[Any]) -> Any:
    return map_leaves(lambda _: next(leaves), tree)
