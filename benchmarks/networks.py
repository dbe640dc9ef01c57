"""A CNN of the size that learns Doom `basic` on a CPU."""

import torch
from gymnasium.spaces import Box
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

FEATURES = 64


def small_cnn() -> nn.Module:
    """From a batch of (1, 84, 84) screens to `FEATURES` numbers each."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 8, stride=4),
        nn.ReLU(),
        nn.Conv2d(8, 16, 4, stride=4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 5 * 5, FEATURES),
        nn.ReLU(),
    )


class SmallPolicy(nn.Sequential):
    def __init__(self, choices: int) -> None:
        super().__init__(small_cnn(), nn.Linear(FEATURES, choices), nn.Softmax(1))

    def forward(self, screens: torch.Tensor) -> torch.Tensor:
        return super().forward(screens / 255).multinomial(1)[:, 0]


class SmallCnnExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space: Box) -> None:
        super().__init__(observation_space, FEATURES)
        self.layers = small_cnn()

    def forward(self, screens: torch.Tensor) -> torch.Tensor:
        return self.layers(screens)
