"""One update of PPO or A2C."""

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
from vecenv.train._settings import Settings


class Learner:
    def __init__(self, agent: Agent, settings: Settings) -> None:
        self.agent, self._settings = agent, settings
        self._parameters = list(agent.parameters())
        self._optimizer = torch.optim.Adam(self._parameters, eps=1e-5, fused=True)
        self._return_statistics = Normalizer(())
        self._running_returns = torch.zeros(settings.num_envs)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self._optimizer.state_dict(),
            "return_statistics": self._return_statistics.state_dict(),
            "running_returns": self._running_returns,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._return_statistics.load_state_dict(state["return_statistics"])
        self._running_returns = state["running_returns"]

    def update(self, rollout: Rollout, steps_done: int) -> dict[str, float]:
        """Learn from a rollout, which older weights may have played. Return the mean losses."""
        settings = self._settings
        self._optimizer.param_groups[0]["lr"] = settings.learning_rate * (
            1 - steps_done / settings.steps
        )
        values = rollout.extras["values"]
        advantages = replace(rollout, rewards=self._scaled_rewards(rollout)).advantages(
            values,
            TorchPolicy(self.agent.value, settings.device),
            settings.gamma,
            settings.gae_lambda,
        )
        targets = (advantages + values).astype(np.float32)
        if settings.algo == "ppo":
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        if settings.normalize_observations:
            observations = to_torch(rollout.observations, settings.device)
            for encoder in self.agent.encoders:
                encoder.update_statistics(observations)  # type: ignore[operator]

        rng = np.random.default_rng([settings.seed, steps_done])
        arrays = {"advantages": advantages.astype(np.float32), "targets": targets}
        losses = torch.stack(
            [self._descend(batch) for batch in self._batches(rollout, rng, arrays)]
        )
        if not losses.isfinite().all():
            raise RuntimeError(
                f"The loss became NaN or infinite after {steps_done:,} steps. Check that the env's "
                "observations and rewards are finite, or lower it with --set learning_rate=..."
            )
        return dict(
            zip(("policy_loss", "value_loss", "entropy"), losses.mean(0).tolist(), strict=True)
        )

    def _scaled_rewards(self, rollout: Rollout) -> np.ndarray:
        """Divided by the spread of discounted returns, so that the settings suit many envs."""
        if rollout.rewards.ndim > 2:
            raise TypeError("The env's rewards are vectors. Sum them with a --wrapper.")
        if not self._settings.normalize_returns:
            return rollout.rewards
        goes_on = ~(rollout.terminated | rollout.truncated)
        returns, running = (
            np.empty(rollout.rewards.shape, np.float32),
            self._running_returns.numpy(),
        )
        for t, rewards in enumerate(rollout.rewards):
            returns[t] = self._settings.gamma * running + rewards
            running = returns[t] * goes_on[t]
        self._running_returns = torch.from_numpy(running)
        self._return_statistics.update(torch.from_numpy(returns.ravel()))
        return (rollout.rewards * float(self._return_statistics.factor)).clip(-10, 10)

    def _batches(self, rollout: Rollout, rng: Any, arrays: dict[str, np.ndarray]) -> Iterator[Any]:
        settings = self._settings
        is_ppo = settings.algo == "ppo"
        size = settings.minibatch_size if is_ppo else rollout.valid.size
        length = min(settings.sequence_length, len(rollout))
        for _ in range(settings.epochs if is_ppo else 1):
            if settings.recurrent:
                yield from rollout.sequences(length, -(-size // length), rng, **arrays)
            else:
                yield from rollout.minibatches(size, rng, **arrays)

    def _descend(self, batch: Any) -> Tensor:
        settings, agent = self._settings, self.agent
        observations, old = to_torch((batch.observations, batch.extras), settings.device)
        if settings.recurrent:
            state, starts, valid = to_torch(
                (batch.state, batch.episode_starts, batch.valid), settings.device
            )
            outputs, values = (
                rows[valid.ravel()] for rows in agent(observations, state, starts)[:2]
            )
            old = {name: column[valid] for name, column in old.items()}
        else:
            outputs, values, _ = agent(observations)
        log_probs, entropy = agent.distribution.likelihood(outputs, old["draws"])
        ratio = (log_probs - old["log_probs"]).exp()
        if settings.algo == "ppo":
            clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
            gain = torch.min(ratio * old["advantages"], clipped * old["advantages"])
        else:  # The weight corrects for the workers being one update behind, as in V-trace.
            gain = ratio.detach().clamp(max=1) * log_probs * old["advantages"]
        losses = torch.stack([-gain, (values - old["targets"]).square(), entropy]).mean(1)
        self._optimizer.zero_grad()
        (
            losses[0] + settings.value_weight * losses[1] - settings.entropy_weight * losses[2]
        ).backward()
        torch.nn.utils.clip_grad_norm_(self._parameters, settings.max_grad_norm, foreach=True)
        self._optimizer.step()
        return losses.detach()
