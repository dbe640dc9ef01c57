"""A user's own network, in the place of the trainer's encoders."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from vecenv.torch import to_torch
from vecenv.train._inputs import Input
from vecenv.train._spaces import probe_batch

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
