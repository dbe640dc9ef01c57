"""One update of PPO or A2C: advantages, minibatches and gradient steps."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vecenv.sampling import Rollout
from vecenv.torch import TorchPolicy, to_torch
from vecenv.train._learning.extensions import Extensions
from vecenv.train._learning.optimizer import Optimizer, descend
from vecenv.train._networks.agent import Agent
from vecenv.train._networks.encoders import Normalizer
from vecenv.train._setup.request import task_of_each_env
from vecenv.train._setup.settings import TrainSettings

# The loss of PPO (Schulman et al., 2017, equations 7 and 9) and of A2C.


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


# The update.

_LARGEST_SCALED_REWARD = 10
_OWN_FIGURES = (*Loss._fields, "explained_variance", "learning_rate", "steps_per_second")


class _GradientStep(NamedTuple):
    loss: Tensor
    """The fields of a `Loss`."""
    extension_losses: dict[tuple[str, str], Tensor]
    gradient_norm: Tensor


class Learner:
    """Each task has its own scale of rewards and of advantages, so that none drowns the others."""

    def __init__(
        self,
        agent: Agent,
        settings: TrainSettings,
        extensions: Extensions | None = None,
        num_tasks: int = 1,
    ) -> None:
        self.agent, self._settings = agent, settings
        self.extensions = extensions or Extensions()
        matrices = agent.hidden_matrices() if settings.optimizer == "muon" else []
        trained = [_trained(each) for each in self.extensions.having("losses").values()]
        self._optimizers = [
            Optimizer(_trained(agent), matrices),
            *map(Optimizer, filter(None, trained)),
        ]
        agents = max(len(agent.blueprint.agents), 1)
        self._task_of_column = task_of_each_env(settings.num_envs, num_tasks).repeat(agents)
        self._return_statistics = [Normalizer(()) for _ in range(num_tasks)]
        self._running_returns = torch.zeros(settings.num_envs * agents)

    def state_dict(self) -> dict[str, Any]:
        optimizer, *of_extensions = (each.state_dict() for each in self._optimizers)
        statistics, *of_other_tasks = (each.state_dict() for each in self._return_statistics)
        return {
            "optimizer": optimizer,
            "return_statistics": statistics,
            "other_return_statistics": of_other_tasks,
            "running_returns": self._running_returns,
            "extensions": self.extensions.state_dict(),
            "extension_optimizers": of_extensions,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.extensions.load_state_dict(state.get("extensions", []))
        saved = [state["optimizer"], *state.get("extension_optimizers", ())]
        for optimizer, own in zip(self._optimizers, saved, strict=True):
            optimizer.load_state_dict(own)
        self.adopt_return_statistics(state, {n: n for n in range(len(self._return_statistics))})
        self._running_returns = state["running_returns"]

    def adopt_return_statistics(self, state: dict[str, Any], tasks: dict[int, int]) -> None:
        """The critic's values are in their units. `tasks` maps our numbers to those in `state`."""
        saved = [state["return_statistics"], *state.get("other_return_statistics", ())]
        for ours, theirs in tasks.items():
            self._return_statistics[ours].load_state_dict(saved[theirs])

    def update(self, rollout: Rollout, steps_done: int) -> dict[str, float]:
        """Learn from a rollout, which older weights may have played. Return the mean figures."""
        settings, values, valid = self._settings, rollout.extras["values"], rollout.valid
        if not valid.any():  # These agents were absent, or are still waiting for an outcome.
            return {}
        remaining = 1 - steps_done / settings.steps
        settings = replace(settings, learning_rate=settings.learning_rate * remaining)
        if settings.anneal_entropy:
            settings = replace(settings, entropy_weight=settings.entropy_weight * remaining)
        rollout = self.extensions.with_game_variables(rollout)
        rewards, added_rewards = self.extensions.rewards(rollout)
        advantages = self.advantages(replace(rollout, rewards=rewards))
        targets = (advantages + values).astype(np.float32)
        if settings.algo == "ppo":
            for _, own in self._transitions_by_task(valid):
                advantages[own] = (advantages[own] - advantages[own].mean()) / (
                    advantages[own].std() + 1e-8
                )
        if settings.normalize_observations:
            seen = rollout if valid.all() else next(rollout.minibatches(rng=0))
            self.agent.update_statistics(to_torch(seen.observations, settings.device))

        rng = np.random.default_rng([settings.seed, steps_done])
        arrays = {"advantages": advantages.astype(np.float32), "targets": targets}
        rollout = replace(rollout, extras=rollout.extras | arrays)
        self.agent.train()
        steps = [self._descend(batch, settings) for batch in self._batches(rollout, rng)]
        self.agent.eval()
        self._check_finite(steps, steps_done)
        means = torch.stack([step.loss for step in steps])[:, 1:].mean(0).tolist()
        figures = dict(zip(Loss._fields[1:], means, strict=True))
        targets, values = targets[valid], values[valid]
        explained = 1 - np.var(targets - values) / spread if (spread := targets.var()) else math.nan
        figures |= {"explained_variance": float(explained), "learning_rate": settings.learning_rate}
        return figures | added_rewards | _mean_extension_losses(steps)

    def advantages(self, rollout: Rollout) -> np.ndarray:
        settings = self._settings
        return rollout.advantages(
            rollout.extras["values"],
            TorchPolicy(self.agent.value, settings.device),
            settings.gamma,
            settings.gae_lambda,
            rewards=self.scaled_rewards(rollout),
        )

    def scaled_rewards(self, rollout: Rollout) -> np.ndarray:
        """Divided by the spread of discounted returns, so that the settings suit many envs."""
        if rollout.rewards.ndim > 2:
            raise TypeError("The env's rewards are vectors. Sum them with a wrapper.")
        rewards = rollout.rewards.clip(-1, 1) if self._settings.clip_rewards else rollout.rewards
        if not self._settings.normalize_returns:
            return rewards
        goes_on = ~(rollout.terminated | rollout.truncated)
        returns, running = np.empty(rewards.shape, np.float32), self._running_returns.numpy()
        for t, row in enumerate(rewards):
            returns[t] = self._settings.gamma * running + row
            running = np.where(rollout.valid[t], returns[t] * goes_on[t], running)
        self._running_returns = torch.from_numpy(running)
        for task, own in self._transitions_by_task(rollout.valid):
            self._return_statistics[task].update(torch.from_numpy(returns[own]))
        factors = np.array([float(each.factor) for each in self._return_statistics])
        scaled = rewards * factors[self._task_of_column]
        return scaled.clip(-_LARGEST_SCALED_REWARD, _LARGEST_SCALED_REWARD)

    def _transitions_by_task(self, valid: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        for task in range(len(self._return_statistics)):
            if (own := valid & (self._task_of_column == task)).any():
                yield task, own

    def _batches(self, rollout: Rollout, rng: np.random.Generator) -> Iterator[Any]:
        settings = self._settings
        epochs, size = (settings.epochs, settings.minibatch_size)
        length = min(settings.sequence_length, len(rollout))
        is_one_step = settings.algo == "a2c"
        for _ in range(1 if is_one_step else epochs):
            if settings.recurrent:
                yield from rollout.sequences(
                    length, None if is_one_step else -(-size // length), rng
                )
            else:
                yield from rollout.minibatches(None if is_one_step else size, rng)

    def samples(self, batch: Any) -> tuple[Samples, Tensor]:
        """What the loss needs, and the actor's features. Both have a row for each transition."""
        settings, agent = self._settings, self.agent
        observations, old = to_torch((batch.observations, batch.extras), settings.device)
        if settings.recurrent:
            state, starts, valid = to_torch(
                (batch.state, batch.episode_starts, batch.valid), settings.device
            )
            outputs, values, _, features = agent(observations, state, starts)
            outputs, values, features = (x[valid.ravel()] for x in (outputs, values, features))
            old = {name: column[valid] for name, column in old.items()}
        else:
            outputs, values, _, features = agent(observations)
        likelihood = agent.distribution.likelihood(outputs, old["draws"])
        samples = Samples(*likelihood, values, old["log_probs"], old["advantages"], old["targets"])
        return samples, features

    def _descend(self, batch: Any, settings: TrainSettings) -> _GradientStep:
        samples, features = self.samples(batch)
        loss, further = loss_of(samples, settings), {}
        if self.extensions.having("losses"):
            rows = batch.as_minibatch() if settings.recurrent else batch
            further = self.extensions.losses(rows, features)
        total = sum(further.values(), loss.total)
        norm = descend(total, self._optimizers, settings.learning_rate, settings.max_grad_norm)
        with torch.no_grad():
            return _GradientStep(
                torch.stack(loss), {k: x.detach() for k, x in further.items()}, norm
            )

    def _check_finite(self, steps: list[_GradientStep], steps_done: int) -> None:
        """One bad step spoils all later ones, so the first shows the cause."""
        values = [[s.loss[0], s.gradient_norm, *s.extension_losses.values()] for s in steps]
        if torch.stack([value for own in values for value in own]).isfinite().all():
            return
        step = next(
            s for s, own in zip(steps, values, strict=True) if not all(map(math.isfinite, own))
        )
        when = f"NaN or infinite after {steps_done:,} steps"
        if step.extension_losses and step.loss[0].isfinite():
            for (name, key), loss in step.extension_losses.items():
                if not loss.isfinite():
                    raise RuntimeError(
                        f"The loss {key!r} of the extension {name} became {when}. Look for a "
                        "division by zero, the logarithm of zero or the mean of no rows."
                    )
            names = " or ".join(self.extensions.having("losses"))
            raise RuntimeError(
                f"The gradient became {when}, while all losses were finite. In the losses of the "
                f"extension {names}, look for the root of zero, or a NaN that torch.where hides."
            )
        raise RuntimeError(
            f"The loss became {when}. Check that the env's observations and rewards are finite, "
            "or lower the setting learning_rate."
        )


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [each for each in module.parameters() if each.requires_grad]


def _mean_extension_losses(steps: list[_GradientStep]) -> dict[str, float]:
    """A name that is taken gets its extension's before it."""
    losses = defaultdict(list)
    for step in steps:
        for names, loss in step.extension_losses.items():
            losses[names].append(loss)
    uses = Counter([*_OWN_FIGURES, *(key for _, key in losses)])
    return {
        key if uses[key] == 1 else f"{name}_{key}": float(torch.stack(values).mean())
        for (name, key), values in losses.items()
    }
