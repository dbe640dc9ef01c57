"""What a torch module keeps outside its `state_dict`: saving it, or refusing the network."""

import collections
import contextlib
import copy
import io
import pickle
import random
import sys
from collections.abc import Iterable, Mapping
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vecenv.torch import to_torch
from vecenv.train._networks.encoders import Network, OwnNetwork
from vecenv.train._networks.team import Team
from vecenv.train._setup.fingerprint import fingerprint
from vecenv.train._setup.machine import kept_generators, seed_generators
from vecenv.train._setup.spaces import probe_batch

# A torch module's attributes outside its `state_dict`: finding, saving and restoring them.

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
Packed = tuple[Tensor, list[Tensor]]
"""A pickle's bytes, and the tensors that it refers to. A run's files can hold both."""


def loose_attributes(module: nn.Module) -> dict[str, Any]:
    """The attributes that the `state_dict` leaves out, by their paths."""
    saved, found = module.state_dict(), {}
    for path, part in module.named_modules():
        plain = {name: x for name, x in vars(part).items() if name not in _OF_EVERY_MODULE}
        for name, value in (plain | dict(part.named_buffers(recurse=False))).items():
            if (key := f"{path}.{name}".lstrip(".")) not in saved:
                found[key] = value
    return found


def fingerprints_of_attributes(module: nn.Module) -> dict[str, str]:
    attributes = loose_attributes(module).items()
    return {name: fingerprint(value, generators=True) for name, value in attributes}


class Packer:
    """Pickles values so that loading them imports nothing, and so runs no code from a file.

    They may use Python's containers, NumPy's arrays and generators, tensors, and the classes and
    functions in `examples`. Each of `parts` is stored by its name, and comes back as itself.
    """

    def __init__(
        self, examples: Iterable[Any] = (), parts: Mapping[str, Any] = {}, device: str = "cpu"
    ) -> None:
        self._known, self._device = dict(parts), device
        self._names = {id(part): name for name, part in parts.items()}
        for example in (*_plain_examples(), *examples):
            with contextlib.suppress(Exception):  # An object's own `__reduce__` may raise anything.
                self._pack(example, is_example=True)

    def can_pack(self, value: Any) -> bool:
        try:
            self.unpack(self.pack(value))
        except Exception:
            return False
        return True

    def pack(self, value: Any) -> Packed:
        return self._pack(value, is_example=False)

    def unpack(self, packed: Packed) -> Any:
        data, tensors = packed
        known, device = self._known, self._device

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: Any) -> Any:
                if not isinstance(name, str):
                    number, was_on_device = name
                    return tensors[number].to(device if was_on_device else "cpu")
                return known[name] if name in known else self.find_class("", name)

            def find_class(self, module: str, name: str) -> Any:
                raise ValueError(
                    f"resume.pt holds a {name}, which this run's extensions no longer have. Put "
                    "their code back as it was, or start a new run with --init."
                )

        return Unpickler(io.BytesIO(data.numpy().tobytes())).load()

    def _pack(self, value: Any, is_example: bool) -> Packed:
        tensors: list[Tensor] = []

        def reference(part: Any) -> Any:
            if is_example and _is_code(part) and id(part) not in self._names:
                self._learn(part)
            if id(part) in self._names:
                return self._names[id(part)]
            if isinstance(part, Tensor):
                tensors.append(part.detach().to("cpu", copy=True))
                return len(tensors) - 1, part.device.type != "cpu"
            return None

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> Any:
                # A method is pickled as a call of `getattr`, through which any code is in reach.
                if isinstance(part, MethodType) or part is getattr:
                    raise pickle.PicklingError(part)
                if (name := reference(part)) is None and _is_code(part):
                    raise pickle.PicklingError(part)
                return name

        Pickler(file := io.BytesIO(), protocol=4).dump(value)
        return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8), tensors

    def _learn(self, code: Any) -> None:
        """Allow a class or function in the pickles.

        It is known without its module, which differs between versions of NumPy.
        """
        name = code.__qualname__
        while name in self._known:
            name += "'"
        self._known[name], self._names[id(code)] = code, name


def _is_code(value: Any) -> bool:
    """A class, or a function of Python, C or Cython."""
    return callable(value) and hasattr(value, "__qualname__")


def _plain_examples() -> list[Any]:
    return [
        *(int, float, bool, str, list, dict, set, 1j, range(1), random.Random(0)),
        *(collections.deque(), collections.Counter(), collections.defaultdict()),
        *(collections.OrderedDict(), np.zeros(1), np.float32(0), np.random.default_rng(0)),
        *(np.random.RandomState(0), torch.Generator()),
    ]


class ChangedAttributes:
    """Saves those of a module's loose attributes that are no longer as they were built."""

    def __init__(self, module: nn.Module, device: str) -> None:
        self._module, self._as_built = module, fingerprints_of_attributes(module)
        parts = dict(module.named_modules()) | module.state_dict(keep_vars=True)
        home = vars(sys.modules.get(type(module).__module__, object))
        own_classes = [
            each
            for each in home.values()
            if isinstance(each, type) and each.__module__ == type(module).__module__
        ]
        named_parts = {f"self.{path}": part for path, part in parts.items()}
        self._packer = Packer(
            [*loose_attributes(module).values(), *own_classes], named_parts, device
        )

    def save(self) -> tuple[Packed, list[str]]:
        """Pack the changed attributes that can be stored, and name those that cannot."""
        attributes, now = loose_attributes(self._module), fingerprints_of_attributes(self._module)
        changed = {
            name: x for name, x in attributes.items() if now[name] != self._as_built.get(name)
        }
        storable = {name: value for name, value in changed.items() if self._packer.can_pack(value)}
        return self._packer.pack(storable), [name for name in changed if name not in storable]

    def restore(self, packed: Packed) -> None:
        for path, value in self._packer.unpack(packed).items():
            owner, _, name = path.rpartition(".")
            setattr(self._module.get_submodule(owner), name, value)


# Refusing a user's network whose output depends on something outside its `state_dict`.
#
# Only the `state_dict` is saved and sent to the workers. So the test is whether a network that is
# built anew, and given the `state_dict`, computes the same. A cache or a log passes it.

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
        """Whether the network and a rebuilt one give the same features.

        It tries copies, since a call may change a network.
        """
        batch = probe_batch(self._network.space, _PROBE_ROWS)
        ours, rebuilt = (_copy_of(each).to(self._device) for each in (self._network, self._rebuilt))
        rebuilt.load_state_dict(ours.state_dict())
        features = [self._features(each, batch) for each in (ours, rebuilt)]
        return torch.allclose(features[0], features[1], equal_nan=True)

    def _features(self, network: OwnNetwork, batch: Any) -> Tensor:
        """The network's features for the batch, both as it plays and as it learns."""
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
