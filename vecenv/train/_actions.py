"""Distributions over actions, written out because torch.distributions is slow on a few rows."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vecenv.train._spaces import Output

_IMPOSSIBLE = -1e9


class Likelihood(NamedTuple):
    log_probs: Tensor
    entropy: Tensor


class Categories(nn.Module):
    """One choice from each of several groups. A draw is each group's index."""

    padding: Tensor
    first: Tensor

    def __init__(self, output: Output) -> None:
        super().__init__()
        sizes = torch.tensor(output.high) - torch.tensor(output.low) + 1
        beyond = torch.arange(int(sizes.max())) >= sizes[:, None]
        self.register_buffer("padding", beyond * _IMPOSSIBLE, persistent=False)
        self.register_buffer("first", torch.tensor(output.low), persistent=False)
        self.width = beyond.numel()

    def draw(self, outputs: Tensor, greedy: bool) -> Tensor:
        logits = outputs.view(-1, *self.padding.shape) + self.padding
        return (
            logits if greedy else logits - torch.empty_like(logits).exponential_().log_()
        ).argmax(2)

    def likelihood(self, outputs: Tensor, draws: Tensor) -> Likelihood:
        log_probs = (outputs.view(-1, *self.padding.shape) + self.padding).log_softmax(2)
        chosen = log_probs.gather(2, draws[..., None]).sum((1, 2))
        return Likelihood(chosen, -(log_probs.exp() * log_probs).sum((1, 2)))

    def actions(self, draws: Tensor) -> Tensor:
        return draws + self.first


class Gaussian(nn.Module):
    """A draw is in units in which the bounds are -1 and 1. The env gets it clipped to them."""

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, output: Output) -> None:
        super().__init__()
        low, high = np.array(output.low, float), np.array(output.high, float)
        for name, values in {
            "low": np.nan_to_num(low, nan=-np.inf),
            "high": np.nan_to_num(high, nan=np.inf),
            "centre": np.nan_to_num((low + high) / 2, nan=0),
            "radius": np.nan_to_num((high - low) / 2, nan=1),
        }.items():
            exact = torch.from_numpy(values.astype(output.dtype))
            self.register_buffer(name, exact, persistent=False)
        self.width = len(low)
        self.log_std = nn.Parameter(torch.full((self.width,), -0.5))

    def draw(self, outputs: Tensor, greedy: bool) -> Tensor:
        return outputs if greedy else outputs + torch.randn_like(outputs) * self.log_std.exp()

    def likelihood(self, outputs: Tensor, draws: Tensor) -> Likelihood:
        log_peak = -(self.log_std + math.log(2 * math.pi) / 2).sum()
        distance = ((draws - outputs) / self.log_std.exp()).square().sum(1)
        return Likelihood(log_peak - distance / 2, (self.width / 2 - log_peak).expand(len(draws)))

    def actions(self, draws: Tensor) -> Tensor:
        return (self.centre + self.radius * draws.to(self.radius.dtype)).clamp(self.low, self.high)
