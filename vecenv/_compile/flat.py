"""A policy as the exporter wants it: a module from tensors to tensors, which draws nothing."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vecenv._compile.runtime import Noise, leaves_in
from vecenv._core.trees import as_array, map_leaves
from vecenv._rollouts.policy import has_memory, initial_state_of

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


# Torch's random functions, made to work on noise that is handed in.
#
# ONNX Runtime's own generators cannot be seeded between calls, so rollouts would not repeat.

_UNIFORM, _NORMAL, _EXPONENTIAL = "random", "standard_normal", "standard_exponential"
_MOST_CHOICES = 1 << 16
"""Among more, the 24 bits of the noise would favour some."""


def _as_it_is(noise: Tensor, *_: Any, **__: Any) -> Tensor:
    return noise


def _fill(tensor: Tensor, values: Tensor) -> Tensor:
    return tensor.zero_().add_(values)  # The exporter lacks `copy_`.


def _multinomial(
    noise: Tensor, input: Tensor, num_samples: int, replacement: bool = False
) -> Tensor:
    """The choice whose exponential clock rings first."""
    if num_samples != 1:
        raise ValueError("it draws several samples from one multinomial")
    return (input / noise).argmax(-1, keepdim=True)


def _randint(noise: Tensor, *bounds_and_size: Any, size: Any = None, **_: Any) -> Tensor:
    low, high = (0, *bounds_and_size[: -1 if size is None else None])[-2:]
    if isinstance(high - low, int) and high - low > _MOST_CHOICES:
        raise ValueError(f"it calls randint with more than {_MOST_CHOICES:,} choices")
    return (noise * (high - low)).long().clamp(max=high - low - 1) + low


RANDOM_FUNCTIONS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "rand": (_UNIFORM, _as_it_is),
    "rand_like": (_UNIFORM, _as_it_is),
    "randint": (_UNIFORM, _randint),
    "bernoulli": (_UNIFORM, lambda noise, input: noise < input),
    "uniform_": (_UNIFORM, lambda noise, x, low=0, to=1: _fill(x, low + (to - low) * noise)),
    "randn": (_NORMAL, _as_it_is),
    "randn_like": (_NORMAL, _as_it_is),
    "normal": (_NORMAL, lambda noise, mean, std=1, size=None: mean + std * noise),
    "normal_": (_NORMAL, lambda noise, x, mean=0, std=1: _fill(x, mean + std * noise)),
    "exponential_": (_EXPONENTIAL, lambda noise, x, lambd=1: _fill(x, noise / lambd)),
    "multinomial": (_EXPONENTIAL, _multinomial),
}
_CHECKS: dict[str, Callable[[Tensor], Tensor]] = {
    "multinomial": lambda chances: chances.sqrt().sum(-1).log().sum(),
    "bernoulli": lambda chances: (chances * (1 - chances)).sqrt().sum(),
}
"""Each is finite just if torch would take the probabilities. A graph itself cannot raise."""


class Draw(NamedTuple):
    """One call of a random function."""

    noise: Noise
    shape: list[int]
    dtype: torch.dtype


class NoteDraws(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.draws: list[Draw] = []
        self._rows = rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if way := RANDOM_FUNCTIONS.get(func.__name__):
            if (kwargs or {}).get("generator") is not None:
                raise ValueError(f"its call of {func.__name__} has a generator of its own")
            if result.dtype in (torch.float16, torch.bfloat16):  # Rounding would give `rand` a 1.
                raise ValueError(f"its call of {func.__name__} draws in half precision")
            like = _first(args, kwargs) if way[1] is _multinomial else result
            if not like.ndim or len(like) % self._rows:
                raise ValueError(f"its call of {func.__name__} does not draw for each row")
            noise = Noise(way[0], like.numel() // self._rows)
            self.draws.append(Draw(noise, [-1, *like.shape[1:]], result.dtype))
        return result


class GiveDraws(TorchFunctionMode):
    def __init__(self, draws: list[Draw], noises: Iterable[Tensor]) -> None:
        super().__init__()
        self._coming = zip(draws, noises, strict=True)
        self.checks: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (way := RANDOM_FUNCTIONS.get(func.__name__)):
            return func(*args, **kwargs or {})
        if not (given := next(self._coming, None)):
            raise ValueError("it draws more often in some calls than in others")
        draw, noise = given
        if check := _CHECKS.get(func.__name__):
            self.checks.append(check(_first(args, kwargs)))
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "generator"}
        return way[1](noise.reshape(draw.shape), *args, **kwargs).to(draw.dtype)


def _first(args: Any, kwargs: Any) -> Tensor:
    return args[0] if args else kwargs["input"]
