"""Refusing a user's network whose output depends on something outside its `state_dict`.

Only the `state_dict` is saved and sent to the workers. So the test is whether a network that is
built anew, and given the `state_dict`, computes the same. A cache or a log passes it.
"""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vecenv.torch import to_torch
from vecenv.train._attributes import fingerprints_of_attributes, loose_attributes
from vecenv.train._machine import kept_generators, seed_generators
from vecenv.train._network import Network, OwnNetwork
from vecenv.train._spaces import probe_batch
from vecenv.train._team import Team

_PROBE_ROWS = 13


class NetworkCheck:
    """Verifies a team's networks at once, and again whenever it is asked to."""

    def __init__(self, team: Team, factory: Network | None, device: str) -> None:
        own = [each for each in team.module.modules() if isinstance(each, OwnNetwork)]
        self._comparisons = [_Comparison(each, factory, device) for each in own if factory]
        self.verify()

    def verify(self) -> None:
        for comparison in self._comparisons:
            comparison.verify()


class _Comparison:
    def __init__(self, network: OwnNetwork, factory: Network, device: str) -> None:
        self._network, self._device = network, device
        with kept_generators():
            seed_generators(0)  # Not the run's seed, as `load_policy` builds it without that.
            self._rebuilt = _copy_of(OwnNetwork(factory, network.space, network.inputs))
        self._as_built = fingerprints_of_attributes(self._rebuilt.module)

    def verify(self) -> None:
        module = self._network.module
        if others := [name for name, x in module.state_dict().items() if not isinstance(x, Tensor)]:
            raise TypeError(
                f"The network's state_dict holds {', '.join(others)}, and a run saves only "
                "tensors. Keep it in a tensor, with register_buffer."
            )
        attributes = fingerprints_of_attributes(module).items()
        changed = [name for name, value in attributes if value != self._as_built.get(name)]
        if changed and not self._computes_the_same():
            raise ValueError(
                f"The network keeps {', '.join(changed)} outside its state_dict, so a saved "
                "network and the workers' copies would compute something else. Keep such a value "
                "in a tensor with register_buffer, and layers in an nn.ModuleList. Draw from "
                "torch's global generator."
            )

    def _computes_the_same(self) -> bool:
        """On copies, since a call may change a network."""
        batch = probe_batch(self._network.space, _PROBE_ROWS)
        ours, rebuilt = (_copy_of(each).to(self._device) for each in (self._network, self._rebuilt))
        rebuilt.load_state_dict(ours.state_dict())
        features = [self._features(each, batch) for each in (ours, rebuilt)]
        return torch.allclose(features[0], features[1], equal_nan=True)

    def _features(self, network: OwnNetwork, batch: Any) -> Tensor:
        """As it plays, and as it learns."""
        with kept_generators(), torch.no_grad():
            seed_generators(0)
            batches = [to_torch(copy.deepcopy(batch), self._device) for _ in range(2)]
            return torch.cat([network.eval()(batches[0]), network.train()(batches[1])]).cpu()


class _CopyingActivations(TorchFunctionMode):
    """`deepcopy` refuses a tensor that is part of a graph, such as a network's last output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _copy_of(network: OwnNetwork) -> OwnNetwork:
    """It shares the attributes that cannot be copied, such as an open log."""
    shared: dict[int, Any] = {}
    with _CopyingActivations():
        with contextlib.suppress(TypeError, RuntimeError):
            return copy.deepcopy(network)
        for value in loose_attributes(network.module).values():
            try:
                copy.deepcopy(value)
            except (TypeError, RuntimeError):
                shared[id(value)] = value
        return copy.deepcopy(network, shared)
