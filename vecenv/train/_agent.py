"""The actor and the critic, and the policies that the samplers call."""

import contextlib
import functools
import logging
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vecenv._base.masks import MASK, binary_choices
from vecenv.sampling import PolicyOutput
from vecenv.torch import TorchPolicy, to_torch
from vecenv.train._actions import ActionDistribution
from vecenv.train._blueprint import Blueprint, MaskLeaf
from vecenv.train._encoders import Encoder
from vecenv.train._network import Network, OwnNetwork
from vecenv.train._settings import TrainSettings
from vecenv.train._spaces import space_from_json
from vecenv.train._wrappers import BESIDE_VARIABLES, OBSERVATION, own_part

logger = logging.getLogger("vecenv")
_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class Estimates(NamedTuple):
    outputs: Tensor
    """For the distribution, with the mask applied."""
    values: Tensor
    state: Tensor | None
    features: Tensor
    """What the actor's last layer has taken."""


class Seen(NamedTuple):
    observations: Any
    mask: Tensor | None


class _AgentPolicy(TorchPolicy):
    def set_weights(self, weights: Any) -> None:
        """In tensors or arrays, as a compiled policy takes them."""
        self.policy.__self__.load_state_dict(to_torch(weights))


class Agent(nn.Module):
    """Actor and critic share a CNN, a GRU or the user's network. Otherwise each has its own MLP."""

    def __init__(
        self, blueprint: Blueprint, settings: TrainSettings, network: Network | None = None
    ) -> None:
        super().__init__()
        self.blueprint, self.greedy, hidden = blueprint, False, settings.hidden_size
        inputs = blueprint.inputs
        encoders: list[Any] = [Encoder(leaf, settings.channels) for leaf in inputs if not network]
        if network:
            encoders = [OwnNetwork(network, space_from_json(blueprint.observation_space), inputs)]
        self.encoders = nn.ModuleList(encoders)
        self.distribution = ActionDistribution(blueprint.outputs, settings.initial_std)
        width = sum(encoder.width for encoder in encoders)
        shared = network or settings.recurrent or any(leaf.kind == "image" for leaf in inputs)
        self.body = nn.Sequential(*([nn.Linear(width, hidden), nn.ReLU()] if shared else []))
        self.gru = nn.GRUCell(hidden, hidden) if settings.recurrent else None

        def head(size: int) -> nn.Sequential:
            own: list[nn.Module] = []
            for columns in () if shared else (width, hidden):
                own += nn.Linear(columns, hidden), _ACTIVATIONS[settings.activation]()
            return nn.Sequential(*own, nn.Linear(hidden, size))

        self.actor, self.critic = head(self.distribution.width), head(1)
        self._initialise(but=set(self.encoders.modules() if network else ()))
        self._mask_leaves = blueprint.mask_leaves()
        self._misses_masks, self._learns_in_bfloat16 = False, settings.precision == "bfloat16"
        self.eval()  # Only the learner turns dropout and batch statistics on.

    def forward(
        self, observations: Any, state: Tensor | None = None, starts: Tensor | None = None
    ) -> Estimates:
        """With `starts`, the observations are time-major chunks. The estimates are always rows."""
        observations, mask = self.see(observations)
        with self._precision():
            parts = [encoder(observations) for encoder in self.encoders]
            features = self.body(parts[0] if len(parts) == 1 else torch.cat(parts, 1))
        features = features.float()
        if self.gru is not None and state is not None:
            states = []
            steps = [features] if starts is None else features.view(-1, *state.shape)
            for t, step in enumerate(steps):
                state = self.gru(step, state if starts is None else state * ~starts[t, :, None])
                states.append(state)
            features = features + torch.cat(states)  # What is in sight need not pass the gates.
        *hidden_layers, last_layer = self.actor
        actors_features = features
        for layer in hidden_layers:
            actors_features = layer(actors_features)
        outputs = last_layer(actors_features)
        if mask is not None:
            outputs = self.distribution.masked(outputs, mask)
        return Estimates(outputs, self.critic(features)[:, 0], state, actors_features)

    def see(self, observations: Any) -> Seen:
        """The policy's part of the env's own observations, and a row of legal choices for each."""
        blueprint, observations = self.blueprint, own_part(observations, (BESIDE_VARIABLES,))
        if blueprint.masks == "observation":
            parts = [_legal_choices(observations, leaf) for leaf in self._mask_leaves]
            return Seen(
                blueprint.seen(observations), parts[0] if len(parts) == 1 else torch.cat(parts, 1)
            )
        if isinstance(observations, dict) and OBSERVATION in observations:
            mask = observations[MASK]
            return Seen(
                blueprint.seen(observations[OBSERVATION]), mask.reshape(-1, mask.shape[-1]) != 0
            )
        if blueprint.masks and not self._misses_masks:
            self._misses_masks = True
            logger.warning(
                "This agent was trained with masks, and gets none from these envs, so it may "
                "choose illegal actions. Make them with vecenv.train.load_envs."
            )
        return Seen(blueprint.seen(observations), None)

    def update_statistics(self, observations: Any) -> None:
        for encoder in self.encoders:
            if isinstance(encoder, Encoder):
                encoder.update_statistics(self.see(observations).observations)

    def hidden_matrices(self) -> list[Tensor]:
        """The weights of all linear, convolutional and recurrent layers but the two last."""
        kinds, heads = nn.Linear | nn.Conv2d | nn.GRUCell, (self.actor[-1], self.critic[-1])
        layers = [each for each in self.modules() if isinstance(each, kinds) and each not in heads]
        return [each for layer in layers for each in layer.parameters() if each.ndim > 1]

    def policy(self, device: str = "cpu") -> TorchPolicy:
        return _AgentPolicy(self.play if self.gru is None else self.play_with_state, device)

    def initial_state(self, rows: int) -> Tensor:
        assert self.gru is not None
        return torch.zeros(rows, self.gru.hidden_size, dtype=torch.float32)

    def play(self, observations: Any) -> PolicyOutput:
        return self.play_with_state(observations, None)[0]

    def play_with_state(self, observations: Any, state: Any) -> tuple[PolicyOutput, Any]:
        outputs, values, state, _ = self(observations, state)
        draws = self.distribution.draw(outputs, self.greedy)
        log_probs = self.distribution.likelihood(outputs, draws).log_probs
        extras = {"draws": draws, "log_probs": log_probs, "values": values}
        return PolicyOutput(self.distribution.actions(draws), extras), state

    def play_at_random(self, observations: Any) -> Any:
        seen = self.see(observations)
        rows = len(_pick(seen.observations, self.blueprint.inputs[0].path))
        return self.distribution.actions(self.distribution.draw_at_random(rows, seen.mask))

    def value(self, observations: Any, state: Tensor | None = None) -> Tensor:
        return self(observations, state).values

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.training and self._learns_in_bfloat16:
            return torch.autocast(next(self.actor.parameters()).device.type, torch.bfloat16)
        return contextlib.nullcontext()

    def _initialise(self, but: set[nn.Module]) -> None:
        gains = {self.actor[-1]: 0.01, self.critic[-1]: 1.0}
        for layer in (layer for layer in self.modules() if layer not in but):
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, gains.get(layer, 2**0.5))
                nn.init.zeros_(layer.bias)
            if isinstance(layer, nn.GRUCell):  # Torch's own start forgets too soon.
                for weight in (*layer.weight_ih.chunk(3), *layer.weight_hh.chunk(3)):
                    nn.init.orthogonal_(weight)
            if isinstance(layer, nn.Conv2d):  # A CPU's convolutions are faster that way.
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)


def _legal_choices(observations: Any, leaf: MaskLeaf) -> Tensor:
    entries = _pick(observations, leaf.path).reshape(-1, leaf.size)
    if not entries.is_floating_point():
        entries = entries.long()  # Older versions of ONNX Runtime cannot compare int8.
    if leaf.is_binary:
        return torch.stack(binary_choices(entries), 2).reshape(-1, 2 * leaf.size)
    return entries != 0


def _pick(observations: Any, path: list[Any]) -> Any:
    return functools.reduce(operator.getitem, path, observations)
