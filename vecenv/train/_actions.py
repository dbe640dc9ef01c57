"""The distribution over actions, written out because torch.distributions is slow on a few rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vecenv.train._outputs import Output

_ILLEGAL = -1e9
_NO_SUCH_CHOICE = 2 * _ILLEGAL


class Likelihood(NamedTuple):
    log_probs: Tensor
    entropy: Tensor


class ActionDistribution(nn.Module):
    """Independent categories and Gaussians, for all leaves of an action.

    The actor's outputs are the categories' logits, each padded to the widest, and then the means.
    A *draw* has an index for each category, and then the Gaussians' values in units of their
    radius. The env gets those clipped to its bounds.
    """

    padding: Tensor
    choice_at: Tensor
    first: Tensor
    generator: torch.Generator | None = None
    """One on the CPU to draw from, in place of torch's global one."""

    def __init__(self, outputs: list[Output], initial_std: float) -> None:
        super().__init__()
        self._outputs = outputs
        sizes = np.array([size for output in outputs for size in output.sizes], int)
        exists = np.arange(sizes.max(initial=0)) < sizes[:, None]
        numbers = [output for output in outputs if not output.sizes]
        self._groups, self._logits = len(sizes), exists.size
        self._means = sum(len(output.low) for output in numbers)
        self.width = self._logits + self._means
        dtype = np.result_type(np.float32, *[output.dtype for output in numbers])

        def joined(name: str, if_open: float = 0) -> Tensor:
            values = [value for output in numbers for value in getattr(output, name)]
            return torch.from_numpy(np.array([if_open if x is None else x for x in values], dtype))

        # No buffers, so that they stay on the CPU: they may be float64, which MPS lacks.
        self.low, self.high = joined("low", -math.inf), joined("high", math.inf)
        self.centre, self.radius = joined("centre"), joined("radius")
        buffers = {
            "padding": np.where(exists, 0, _NO_SUCH_CHOICE).astype(np.float32),
            "choice_at": (exists.cumsum() - 1).astype(np.int64),
            "first": np.array([low for o in outputs if o.sizes for low in o.low], np.int64),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)
        if self._means:
            self.log_std = nn.Parameter(torch.full((self._means,), math.log(initial_std)))

    def masked(self, outputs: Tensor, mask: Tensor) -> Tensor:
        """`mask` has a column for each choice, and is true for the legal ones."""
        logits = torch.where(mask[:, self.choice_at], outputs[:, : self._logits], _ILLEGAL)
        return torch.cat([logits, outputs[:, self._logits :]], 1) if self._means else logits

    def draw(self, outputs: Tensor, greedy: bool = False) -> Tensor:
        parts = []
        if self._groups:
            logits = self._padded_logits(outputs)
            if not greedy:  # The Gumbel-max trick.
                logits = logits - self._noise(logits, Tensor.exponential_).log_()
            parts.append(logits.argmax(2).float())
        if self._means:
            means = outputs[:, self._logits :]
            if not greedy:
                means = means + self._noise(means, Tensor.normal_) * self.log_std.exp()
            parts.append(means)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def draw_at_random(self, rows: int, mask: Tensor | None) -> Tensor:
        """Every legal choice is as likely, and so is every number within its radius."""
        outputs = torch.zeros(rows, self.width)
        draws = self.draw(outputs if mask is None else self.masked(outputs, mask))
        draws[:, self._groups :].uniform_(-1, 1)
        return draws

    def likelihood(self, outputs: Tensor, draws: Tensor) -> Likelihood:
        parts = []
        if self._groups:
            log_probs = self._padded_logits(outputs).log_softmax(2)
            chosen = log_probs.gather(2, draws[:, : self._groups, None].long()).sum((1, 2))
            parts.append(Likelihood(chosen, -(log_probs.exp() * log_probs).sum((1, 2))))
        if self._means:
            log_peak = -(self.log_std + math.log(2 * math.pi) / 2).sum()
            offsets = draws[:, self._groups :] - outputs[:, self._logits :]
            distance = (offsets / self.log_std.exp()).square().sum(1)
            entropy = (self._means / 2 - log_peak).expand_as(distance)
            parts.append(Likelihood(log_peak - distance / 2, entropy))
        return parts[0] if len(parts) == 1 else Likelihood(*map(torch.add, *parts))

    def leaves(self, draws: Tensor) -> list[Tensor]:
        """What the env takes, with a batch for each output."""
        columns = {}
        if self._groups:
            columns["categories"] = draws[:, : self._groups].long() + self.first
        if self._means:
            units = draws[:, self._groups :].cpu().to(self.radius.dtype)
            columns["continuous"] = (self.centre + self.radius * units).clamp(self.low, self.high)
        batches = []
        for output in self._outputs:
            own = columns[output.kind]
            if len(self._outputs) > 1:
                own, columns[output.kind] = own[:, : len(output.low)], own[:, len(output.low) :]
            batches.append(own.reshape(-1, *output.shape).to(getattr(torch, output.dtype)))
        return batches

    def actions(self, draws: Tensor) -> Any:
        """The `leaves`, nested as the action space is."""
        return nested([output.path for output in self._outputs], self.leaves(draws))

    def _noise(self, like: Tensor, fill: Callable[..., Tensor]) -> Tensor:
        if self.generator is None:
            return fill(torch.empty_like(like))
        return fill(torch.empty(like.shape), generator=self.generator).to(like.device)

    def _padded_logits(self, outputs: Tensor) -> Tensor:
        logits = outputs[:, : self._logits] if self._means else outputs
        return logits.reshape(-1, *self.padding.shape) + self.padding


def nested(paths: list[list[Any]], leaves: list[Tensor]) -> Any:
    if not paths[0]:
        return leaves[0]
    parts = {}
    for key in dict.fromkeys(path[0] for path in paths):
        own = [number for number, path in enumerate(paths) if path[0] == key]
        parts[key] = nested([paths[n][1:] for n in own], [leaves[n] for n in own])
    return tuple(parts.values()) if [*parts] == [*range(len(parts))] else parts
