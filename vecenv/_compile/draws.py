"""Torch's random functions, made to work on noise that is handed in.

ONNX Runtime's own generators cannot be seeded between calls, so rollouts would not repeat.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vecenv._compile.runtime import Noise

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
