"""The trainer's own Adam against torch's, and Muon against a singular value decomposition."""

import copy

import pytest
import torch
from torch import nn

from vecenv.train._learning.optimizer import Optimizer, descend


@pytest.fixture
def network():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(8, 12), nn.Linear(12, 1))
    return layers.to(memory_format=torch.channels_last)


def loss_of(network, step):
    images = torch.randn(32, 2, 3, 4, generator=torch.Generator().manual_seed(step))
    return (network(images)[:, 0] - images.sum((1, 2, 3))).square().mean()


def descend_with_torch(adam, network, step, max_grad_norm):
    adam.zero_grad()
    loss_of(network, step).backward()
    nn.utils.clip_grad_norm_(network.parameters(), max_grad_norm)
    adam.step()


@pytest.mark.parametrize("max_grad_norm", [0.5, 1000])
@pytest.mark.parametrize("earlier_steps", [0, 3])
def test_adam_goes_on_as_torchs_would(network, earlier_steps, max_grad_norm):
    adam = torch.optim.Adam(network.parameters(), 0.01, eps=1e-5)
    for step in range(earlier_steps):
        descend_with_torch(adam, network, step, max_grad_norm)
    ours = copy.deepcopy(network)
    optimizer = Optimizer([*ours.parameters()])
    optimizer.load_state_dict(adam.state_dict())
    for step in range(earlier_steps, 8):
        descend_with_torch(adam, network, step, max_grad_norm)
        descend(loss_of(ours, step), [optimizer], 0.01, max_grad_norm)
    torch.testing.assert_close(ours.state_dict(), network.state_dict())


@pytest.mark.parametrize("shape", [(4, 2, 3, 3), (12, 5), (5, 12)])
def test_muon_keeps_the_gradients_directions_and_evens_out_their_sizes(shape):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(shape))
    left, _, right = torch.linalg.svd(torch.randn(shape).flatten(1), full_matrices=False)
    gradient = left * torch.logspace(0, -1.5, len(right)) @ right
    descend((weight.flatten(1) * gradient).sum(), [Optimizer([weight], [weight])], 1, 1000)
    along = left.T @ -weight.detach().flatten(1) @ right.T / (0.3 * max(gradient.shape) ** 0.5)
    torch.testing.assert_close(along, along.diag().diag(), atol=0.01, rtol=0)
    assert along.diag().min() > 0.65 and along.diag().max() < 1.25


def test_muon_resumes_exactly(network):
    def optimizer_of(module):
        return Optimizer([*module.parameters()], [module[0].weight, module[2].weight])

    descend(loss_of(network, 0), [first := optimizer_of(network)], 0.01, 0.5)
    (second := optimizer_of(resumed := copy.deepcopy(network))).load_state_dict(first.state_dict())
    descend(loss_of(network, 1), [first], 0.01, 0.5)
    descend(loss_of(resumed, 1), [second], 0.01, 0.5)
    torch.testing.assert_close(resumed.state_dict(), network.state_dict(), atol=0, rtol=0)
