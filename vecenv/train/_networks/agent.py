"""The actor and the critic, and the policies that the samplers call."""

import contextlib
import functools
import logging
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vecenv._core.masks import MASK, binary_choices
from vecenv.sampling import PolicyOutput
from vecenv.torch import TorchPolicy, to_torch
from vecenv.train._networks.encoders import Encoder, Network, OwnNetwork
from vecenv.train._setup.blueprint import Blueprint, MaskLeaf
from vecenv.train._setup.settings import TrainSettings
from vecenv.train._setup.spaces import Output, space_from_json
from vecenv.train._setup.wrappers import BESIDE_VARIABLES, OBSERVATION, own_part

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
        """Load weights that are tensors or arrays, as a compiled policy does."""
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
        """Evaluate a batch.

        With `starts`, the observations are time-major chunks. The estimates are always rows.
        """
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
        draws = self.distribution.sample(outputs, self.greedy)
        log_probs = self.distribution.likelihood(outputs, draws).log_probs
        extras = {"draws": draws, "log_probs": log_probs, "values": values}
        return PolicyOutput(self.distribution.actions(draws), extras), state

    def play_at_random(self, observations: Any) -> Any:
        seen = self.see(observations)
        rows = len(_pick(seen.observations, self.blueprint.inputs[0].path))
        return self.distribution.actions(self.distribution.sample_at_random(rows, seen.mask))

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


# The distribution over actions, written out because torch.distributions is slow on a few rows.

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

    def sample(self, outputs: Tensor, greedy: bool = False) -> Tensor:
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

    def sample_at_random(self, rows: int, mask: Tensor | None) -> Tensor:
        """Every legal choice is as likely, and so is every number within its radius."""
        outputs = torch.zeros(rows, self.width)
        draws = self.sample(outputs if mask is None else self.masked(outputs, mask))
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
