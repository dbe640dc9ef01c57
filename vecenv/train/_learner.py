"""One update of PPO or A2C: advantages, minibatches and gradient steps."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecenv.sampling import Rollout
from vecenv.torch import TorchPolicy, to_torch
from vecenv.train._agent import Agent
from vecenv.train._encoders import Normalizer
from vecenv.train._loss import Loss, Samples, loss_of
from vecenv.train._optimizer import Optimizer
from vecenv.train._settings import TrainSettings

_LARGEST_SCALED_REWARD = 10


class Learner:
    def __init__(self, agent: Agent, settings: TrainSettings) -> None:
        self.agent, self._settings = agent, settings
        parameters = [each for each in agent.parameters() if each.requires_grad]
        matrices = agent.hidden_matrices() if settings.optimizer == "muon" else []
        self._optimizer = Optimizer(parameters, matrices)
        self._return_statistics = Normalizer(())
        self._running_returns = torch.zeros(settings.num_envs * max(len(agent.blueprint.agents), 1))

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self._optimizer.state_dict(),
            "return_statistics": self._return_statistics.state_dict(),
            "running_returns": self._running_returns,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self.adopt_return_statistics(state)
        self._running_returns = state["running_returns"]

    def adopt_return_statistics(self, state: dict[str, Any]) -> None:
        """The critic's values are in their units."""
        self._return_statistics.load_state_dict(state["return_statistics"])

    def update(self, rollout: Rollout, steps_done: int) -> dict[str, float]:
        """Learn from a rollout, which older weights may have played. Return the mean figures."""
        settings, values, valid = self._settings, rollout.extras["values"], rollout.valid
        if not valid.any():  # These agents were absent, or are still waiting for an outcome.
            return {}
        remaining = 1 - steps_done / settings.steps
        settings = replace(settings, learning_rate=settings.learning_rate * remaining)
        if settings.anneal_entropy:
            settings = replace(settings, entropy_weight=settings.entropy_weight * remaining)
        advantages = self.advantages(rollout)
        targets = (advantages + values).astype(np.float32)
        if settings.algo == "ppo":
            advantages = (advantages - advantages[valid].mean()) / (advantages[valid].std() + 1e-8)
        if settings.normalize_observations:
            seen = rollout if valid.all() else next(rollout.minibatches(rng=0))
            self.agent.update_statistics(to_torch(seen.observations, settings.device))

        rng = np.random.default_rng([settings.seed, steps_done])
        arrays = {"advantages": advantages.astype(np.float32), "targets": targets}
        self.agent.train()
        batches = self._batches(rollout, rng, arrays)
        losses = torch.stack([self._descend(batch, settings) for batch in batches])
        self.agent.eval()
        if not losses[:, 0].isfinite().all():
            raise RuntimeError(
                f"The loss became NaN or infinite after {steps_done:,} steps. Check that the env's "
                "observations and rewards are finite, or lower the setting learning_rate."
            )
        figures = dict(zip(Loss._fields[1:], losses[:, 1:].mean(0).tolist(), strict=True))
        targets, values = targets[valid], values[valid]
        explained = 1 - np.var(targets - values) / spread if (spread := targets.var()) else math.nan
        figures["explained_variance"] = float(explained)
        return figures | {"learning_rate": settings.learning_rate}

    def advantages(self, rollout: Rollout) -> np.ndarray:
        settings = self._settings
        return replace(rollout, rewards=self.scaled_rewards(rollout)).advantages(
            rollout.extras["values"],
            TorchPolicy(self.agent.value, settings.device),
            settings.gamma,
            settings.gae_lambda,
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
        self._return_statistics.update(torch.from_numpy(returns[rollout.valid]))
        scaled = rewards * float(self._return_statistics.factor)
        return scaled.clip(-_LARGEST_SCALED_REWARD, _LARGEST_SCALED_REWARD)

    def _batches(self, rollout: Rollout, rng: Any, arrays: dict[str, np.ndarray]) -> Iterator[Any]:
        settings = self._settings
        epochs, size = (settings.epochs, settings.minibatch_size)
        length = min(settings.sequence_length, len(rollout))
        is_one_step = settings.algo == "a2c"
        for _ in range(1 if is_one_step else epochs):
            if settings.recurrent:
                chunks = None if is_one_step else -(-size // length)
                yield from rollout.sequences(length, chunks, rng, **arrays)
            else:
                yield from rollout.minibatches(None if is_one_step else size, rng, **arrays)

    def samples(self, batch: Any) -> Samples:
        settings, agent = self._settings, self.agent
        observations, old = to_torch((batch.observations, batch.extras), settings.device)
        if settings.recurrent:
            state, starts, valid = to_torch(
                (batch.state, batch.episode_starts, batch.valid), settings.device
            )
            estimates = agent(observations, state, starts)
            outputs, values = estimates.outputs[valid.ravel()], estimates.values[valid.ravel()]
            old = {name: column[valid] for name, column in old.items()}
        else:
            outputs, values, _ = agent(observations)
        log_probs, entropy = agent.distribution.likelihood(outputs, old["draws"])
        return Samples(
            log_probs, entropy, values, old["log_probs"], old["advantages"], old["targets"]
        )

    def _descend(self, batch: Any, settings: TrainSettings) -> Tensor:
        loss = loss_of(self.samples(batch), settings)
        self._optimizer.descend(loss.total, settings.learning_rate, settings.max_grad_norm)
        with torch.no_grad():
            return torch.stack(loss)
