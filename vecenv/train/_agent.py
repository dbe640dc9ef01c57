"""The actor and the critic, and the policies that the samplers call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vecenv.sampling import PolicyOutput
from vecenv.torch import TorchPolicy
from vecenv.train._actions import Categories, Gaussian
from vecenv.train._encoders import Encoder
from vecenv.train._settings import Settings
from vecenv.train._spaces import Input, Output


class Estimates(NamedTuple):
    outputs: Tensor
    values: Tensor
    state: Tensor | None


class Agent(nn.Module):
    """Actor and critic share a CNN or a GRU, which are costly. Otherwise each has its own MLP."""

    def __init__(self, inputs: list[Input], output: Output, settings: Settings) -> None:
        super().__init__()
        self.output, self.greedy, hidden = output, False, settings.hidden_size
        encoders = [Encoder(leaf, settings.channels) for leaf in inputs]
        self.encoders = nn.ModuleList(encoders)
        self.distribution = (Categories if output.kind == "categories" else Gaussian)(output)
        width = sum(encoder.width for encoder in encoders)
        shared = settings.recurrent or any(leaf.kind == "image" for leaf in inputs)
        self.body = nn.Sequential(*([nn.Linear(width, hidden), nn.ReLU()] if shared else []))
        self.gru = nn.GRUCell(hidden, hidden) if settings.recurrent else None

        def head(size: int) -> nn.Sequential:
            own = (
                []
                if shared
                else [nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh()]
            )
            return nn.Sequential(*own, nn.Linear(hidden, size))

        self.actor, self.critic = head(self.distribution.width), head(1)
        gains = {self.actor[-1]: 0.01, self.critic[-1]: 1.0}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, gains.get(layer, 2**0.5))
                nn.init.zeros_(layer.bias)
            if isinstance(layer, nn.GRUCell):  # Torch's own start forgets too soon.
                for weight in (*layer.weight_ih.chunk(3), *layer.weight_hh.chunk(3)):
                    nn.init.orthogonal_(weight)
            if isinstance(layer, nn.Conv2d):  # A CPU's convolutions are faster that way.
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)

    def forward(
        self, observations: Any, state: Tensor | None = None, starts: Tensor | None = None
    ) -> Estimates:
        """With `starts`, the observations are time-major chunks. The estimates are always rows."""
        parts = [encoder(observations) for encoder in self.encoders]
        features = self.body(parts[0] if len(parts) == 1 else torch.cat(parts, 1))
        if self.gru is not None and state is not None:
            states = []
            for t, step in enumerate(features.view(-1, *state.shape)):
                state = self.gru(step, state if starts is None else state * ~starts[t, :, None])
                states.append(state)
            features = features + torch.cat(states)  # What is in sight need not pass the gates.
        return Estimates(self.actor(features), self.critic(features)[:, 0], state)

    def policy(self, device: str = "cpu") -> TorchPolicy:
        return TorchPolicy(self.play if self.gru is None else self.play_with_state, device)

    def initial_state(self, rows: int) -> Tensor:
        assert self.gru is not None
        return torch.zeros(rows, self.gru.hidden_size)

    def play(self, observations: Any) -> PolicyOutput:
        return self.play_with_state(observations, None)[0]

    def play_with_state(self, observations: Any, state: Any) -> tuple[PolicyOutput, Any]:
        with torch.inference_mode():
            outputs, values, state = self(observations, state)
            draws = self.distribution.draw(outputs, self.greedy)
            log_probs = self.distribution.likelihood(outputs, draws).log_probs
            actions = self.distribution.actions(draws).view(-1, *self.output.shape)
        extras = {"draws": draws, "log_probs": log_probs, "values": values}
        return PolicyOutput(actions.to(getattr(torch, self.output.dtype)), extras), state

    def value(self, observations: Any, state: Tensor | None = None) -> Tensor:
        return self(observations, state).values
