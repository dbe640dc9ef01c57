"""From observations to a row of features, by the built-in encoders or by the user's own network."""

import copy
import functools
import math
import operator
import re
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from vecenv.torch import to_torch
from vecenv.train._setup.spaces import Input, probe_batch

# From each kind of observation to a row of features.

_MOST_CELLS = 100
_WORD_BUCKETS, _WEIGHT_OF_A_WORD = 64, 8
_AUDIO_BANDS = 8
_MOST_DEVIATIONS = 10
_FRAMES_FOR_STATISTICS = 64


class Normalizer(nn.Module):
    """Standardises by all that it has been shown. Pixels share one variance, as many never vary."""

    mean: Tensor
    variance: Tensor
    count: Tensor
    factor: Tensor

    def __init__(self, shape: tuple[int, ...], shared_variance: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        if len(shape) == 3:  # As the images lie in memory.
            self.mean = torch.zeros(*shape[1:], shape[0]).permute(2, 0, 1)
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("factor", torch.ones(() if shared_variance else shape))

    def forward(self, rows: Tensor) -> Tensor:
        """Normalise in place, since fresh memory for a batch of images costs more than the
        arithmetic.
        """
        return rows.sub_(self.mean).mul_(self.factor).clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def update(self, rows: Tensor) -> None:
        self.count += len(rows)
        share, mean = len(rows) / int(self.count), rows.mean(0)
        shift, variance = mean - self.mean, (rows - mean).square().mean(0)
        self.mean += share * shift
        self.variance.lerp_(variance + (1 - share) * shift.square(), share)
        variance = self.variance if self.factor.ndim else self.variance.mean()
        self.factor.copy_((variance + 1e-8).rsqrt())


class Encoder(nn.Module):
    """Reads one leaf, whatever its leading axes. An image then passes a CNN."""

    def __init__(self, leaf: Input, channels: int) -> None:
        super().__init__()
        self.leaf = leaf
        example = ("",) if leaf.kind == "text" else torch.zeros(1, *leaf.shape)
        shape = tuple(self._numbers(example).shape[1:])
        self.normalizer = Normalizer(shape, shared_variance=leaf.kind == "image")
        if leaf.kind == "text":  # Or one word would be lost among the features of a picture.
            self.normalizer.factor.fill_(_WEIGHT_OF_A_WORD)
        self.cnn = _cnn(channels, leaf.padded, *shape) if leaf.kind == "image" else nn.Identity()
        self.width = self.cnn(torch.zeros(1, *shape)).shape[1]

    def forward(self, observations: Any) -> Tensor:
        numbers = self._numbers(self._pick(observations)).to(self.normalizer.mean.device)
        return self.cnn(self.normalizer(numbers))

    def update_statistics(self, observations: Any) -> None:
        if self.leaf.kind not in ("categories", "text"):  # A rare 1 would become a large number.
            rows = self._pick(observations).reshape(-1, *self.leaf.shape)
            if self.leaf.kind == "image":  # Frames in a row tell little more than one of them.
                rows = rows[:: -(-len(rows) // _FRAMES_FOR_STATISTICS) | 1]
            self.normalizer.update(self._numbers(rows))

    def _pick(self, observations: Any) -> Any:
        return functools.reduce(operator.getitem, self.leaf.path, observations)

    def _numbers(self, values: Any) -> Tensor:
        """A tensor of its own."""
        leaf = self.leaf
        if leaf.kind == "text":
            return torch.from_numpy(_bags_of_words(np.ravel(np.asarray(values, object))))
        rows = values.reshape(-1, *leaf.shape)
        if leaf.kind == "image":
            rows = rows.movedim(-1, -3) if leaf.channels_last else rows
            rows = rows.reshape(-1, math.prod(rows.shape[1:-2]), *rows.shape[-2:])
            if not torch.jit.is_tracing():  # Convolutions want channels last, and bytes move fast.
                rows = torch.stack(rows.unbind(1), 3).permute(0, 3, 1, 2)
            return rows.to(torch.float32, copy=True).mul_(1 / leaf.brightest)
        if leaf.kind == "audio":
            return _loudness(rows.float())
        rows = rows.reshape(-1, math.prod(leaf.shape))
        if leaf.kind == "vector":
            return rows.to(torch.float32, copy=True)
        columns = zip(rows.long().unbind(1), leaf.low, leaf.high, strict=True)
        ones = [c[:, None] == torch.arange(a, b + 1, device=c.device) for c, a, b in columns]
        return torch.cat(ones, 1).float()


def _cnn(channels: int, padded: bool, depth: int, height: int, width: int) -> nn.Module:
    """A first layer whose stride suits the size, and then halvings until few cells are left."""
    stride = max(min(round(math.sqrt(height * width) / 12), 4, min(height, width) // 4), 1)
    kernel, filters = max(2 * stride, 3), channels
    layers: list[nn.Module] = []
    while len(layers) < 4 or (height * width > _MOST_CELLS and min(height, width) >= kernel):
        rows, columns = (_padding(side, kernel, stride) * padded for side in (height, width))
        layers += [
            nn.Conv2d(depth, filters, kernel, stride, (rows, columns)),
            nn.ReLU(inplace=True),
        ]
        height = (height + 2 * rows - kernel) // stride + 1
        width = (width + 2 * columns - kernel) // stride + 1
        depth, filters, kernel, stride = filters, 2 * channels, 3, 2
    return nn.Sequential(*layers, nn.Flatten())


def _padding(side: int, kernel: int, stride: int) -> int:
    """The least with which the last window reaches the last pixel."""
    return math.ceil(max(kernel - side, (kernel - side) % stride) / 2)


def _loudness(sound: Tensor) -> Tensor:
    """Each ear's loudness in bands of pitch, and the difference between the ears, which tells
    direction.
    """
    power = torch.fft.rfft(sound, dim=1).abs().square()
    edges = np.geomspace(2, power.shape[1], _AUDIO_BANDS + 1).astype(int)[1:-1]
    bands = torch.stack([band.sum(1) for band in power.tensor_split(edges.tolist(), 1)], 1).log1p()
    return torch.cat([bands.flatten(1), bands[..., 0] - bands[..., -1]], 1)


def _bags_of_words(texts: np.ndarray) -> np.ndarray:
    bags = np.zeros((len(texts), _WORD_BUCKETS), np.float32)
    for bag, text in zip(bags, texts, strict=True):
        bag[[zlib.crc32(word.encode()) % _WORD_BUCKETS for word in re.findall(r"\w+", text)]] = 1
    return bags


# A user's own network, in the place of the trainer's encoders.

Network = Callable[[Space[Any]], nn.Module]
_PROBE_ROWS = 3


class OwnNetwork(nn.Module):
    """It gets the observations as the env gave them, in rows, and with floats in float32."""

    def __init__(self, network: Network, space: Space[Any], inputs: list[Input]) -> None:
        super().__init__()
        self.space, self.inputs = space, inputs
        self._shapes = {tuple(leaf.path): leaf.shape for leaf in inputs}
        if isinstance(network, nn.Module):
            raise TypeError(
                f"network is a built {type(network).__name__}. Pass its class, or a function from "
                "the observation space to a module."
            )
        self.module = network(copy.deepcopy(space))
        if not isinstance(self.module, nn.Module):
            raise TypeError(f"network must give a torch module, not {type(self.module).__name__}.")
        self.width = self._probe(space)

    def forward(self, observations: Any) -> Tensor:
        return self.module(self._in_rows(observations, ()))

    def _in_rows(self, part: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(part, Tensor):
            rows = part.reshape(-1, *self._shapes[path])
            return rows.float() if rows.is_floating_point() else rows
        if path in self._shapes:  # Text.
            return tuple(getattr(part, "flat", part))
        if isinstance(part, dict):
            return {key: self._in_rows(each, (*path, key)) for key, each in part.items()}
        return tuple(self._in_rows(each, (*path, key)) for key, each in enumerate(part))

    def _probe(self, space: Space[Any]) -> int:
        try:
            with torch.no_grad():
                features = self.eval()(to_torch(probe_batch(space, _PROBE_ROWS)))
        except Exception as error:
            error.add_note(
                "Raised by the network, on a batch from the observation space. Floats come as "
                "float32. Integers and pixels keep their dtype, so call .float() on those."
            )
            raise
        shape = tuple(features.shape) if isinstance(features, Tensor) else None
        if not shape or len(shape) != 2 or shape[0] != _PROBE_ROWS:
            raise ValueError(
                f"The network must return a tensor of (rows, features). For {_PROBE_ROWS} "
                f"observations it returned {shape or type(features).__name__}."
            )
        return shape[1]
