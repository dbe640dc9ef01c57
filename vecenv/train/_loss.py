"""The loss of PPO (Schulman et al., 2017, equations 7 and 9) and of A2C."""

from typing import NamedTuple

import torch
from torch import Tensor

from vecenv.train._settings import TrainSettings


class Samples(NamedTuple):
    """A row for each transition."""

    log_probs: Tensor
    entropy: Tensor
    values: Tensor
    """These three come from the weights that learn."""
    old_log_probs: Tensor
    """Under the weights that played."""
    advantages: Tensor
    targets: Tensor


class Loss(NamedTuple):
    total: Tensor
    policy_loss: Tensor
    value_loss: Tensor
    entropy: Tensor
    kl: Tensor
    clip_fraction: Tensor


def loss_of(samples: Samples, settings: TrainSettings) -> Loss:
    log_ratio = samples.log_probs - samples.old_log_probs
    ratio = log_ratio.exp()
    if settings.algo == "ppo":
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        objective = torch.min(ratio * samples.advantages, clipped * samples.advantages)
    else:
        # The weight corrects for the workers being one update behind, as in V-trace.
        objective = ratio.detach().clamp(max=1) * samples.log_probs * samples.advantages
    policy_loss = -objective.mean()
    value_loss = (samples.values - samples.targets).square().mean()
    entropy = samples.entropy.mean()
    total = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy

    change = ratio.detach() - 1
    kl = (change - log_ratio.detach()).mean()  # An estimate that is never negative.
    clip_fraction = (change.abs() > settings.clip).float().mean()
    return Loss(total, policy_loss, value_loss, entropy, kl, clip_fraction)
