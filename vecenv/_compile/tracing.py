"""Tracing a torch policy to a graph, and making sure that the graph does what the policy does.

A trace records one call. Whatever else the policy might do is lost in silence, so everything
that hints at more is a `ValueError` here.
"""

import contextlib
import io
import itertools
import pickle
import random
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from vecenv._compile.draws import GiveDraws, NoteDraws
from vecenv._compile.runtime import CompiledPolicy, Graph, leaves_in
from vecenv._data.pickling import dumps_for_cpu
from vecenv._data.trees import as_array, map_leaves
from vecenv._rollouts.protocols import has_memory, initial_state_of

_OPSET = 17
_TRACED_ROWS, _CHECKED_ROWS = 5, (1, 2, 13)
_TOLERANCE = 1e-3
_OWNER = "owner."
_PASSING_ON = ("warnings.py", "draws.py", "overrides.py", "_tensor.py")


class _FlatPolicy(nn.Module):
    """Takes the leaves of the arguments and then the noise, and returns the result's leaves."""

    def __init__(self, policy: Any, observations: Any) -> None:
        super().__init__()
        self.owner = getattr(policy, "__self__", policy)
        if not isinstance(self.owner, nn.Module):
            raise ValueError("it is neither a torch module nor a method of one")
        if has_memory(policy) or hasattr(self.owner, "set_weights"):
            raise ValueError("it has an act or a set_weights of its own")
        self._call = policy.__call__
        self._observations = map_leaves(np.asarray, observations)
        if any(leaf.dtype.kind not in "biuf" for leaf in leaves_in(self._observations)):
            raise ValueError("its observations are not all numbers")
        self.initial_state = initial_state_of(policy)
        self.dtypes = map_leaves(lambda leaf: leaf.dtype, self._arguments(1))
        with NoteDraws(_TRACED_ROWS) as noted:
            result = policy(*map_leaves(torch.from_numpy, self._arguments(_TRACED_ROWS)))
        if not all(isinstance(leaf, Tensor) for leaf in leaves_in(result)):
            raise ValueError("it returns more than tensors")
        self.draws, self.result = noted.draws, _nested_as(result, itertools.count())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        rest = iter(inputs)
        arguments = _nested_as(self.dtypes, rest)
        with GiveDraws(self.draws, rest):
            return tuple(leaves_in(self._call(*arguments)))

    def inputs(self, rows: int, rng: np.random.Generator) -> list[np.ndarray]:
        observations, *state = self._arguments(rows)
        leaves = leaves_in(observations) + [_shaken(leaf, rng) for leaf in leaves_in((*state,))]
        return leaves + [draw.noise.draw(rows, rng) for draw in self.draws]

    def first_state(self, rows: int) -> Any:
        return self.initial_state and map_leaves(_copied, self.initial_state(rows))

    def _arguments(self, rows: int) -> tuple[Any, ...]:
        observations = map_leaves(lambda x: x[np.arange(rows) % len(x)], self._observations)
        return (observations, self.first_state(rows)) if self.initial_state else (observations,)


def compiled(policy: Any, observations: Any) -> CompiledPolicy:
    rng = np.random.default_rng(0)
    with torch.no_grad(), _generators_restored():
        flat = _FlatPolicy(pickle.loads(dumps_for_cpu(policy)), observations)
        weights = {name: _copied(each) for name, each in flat.owner.state_dict().items()}
        _check_is_pure(flat, flat.inputs(_TRACED_ROWS, rng))
        graph = _traced(flat, flat.inputs(_TRACED_ROWS, rng))
        result = CompiledPolicy(graph, weights, flat.first_state(1))
        _check_agreement(flat, CompiledPolicy(graph, weights, None), rng)
    return result


def _check_is_pure(flat: _FlatPolicy, inputs: list[np.ndarray]) -> None:
    def generators() -> bytes:
        torchs = torch.get_rng_state().numpy()
        return pickle.dumps((torchs, np.random.get_state(), random.getstate()))

    before = generators(), dumps_for_cpu(flat.owner)
    flat(*map(torch.tensor, inputs))
    if generators() != before[0]:
        raise ValueError("it draws in Python, in NumPy or in a layer such as dropout")
    if dumps_for_cpu(flat.owner) != before[1]:
        raise ValueError("a call changes the module, as batch statistics or a counter would")


def _traced(flat: _FlatPolicy, inputs: list[np.ndarray]) -> Graph:
    names = [f"input {number}" for number in range(len(inputs))]
    with _no_values_taken():
        torch.onnx.export(
            flat,
            tuple(map(torch.tensor, inputs)),
            file := io.BytesIO(),  # type: ignore[arg-type]
            input_names=names,
            dynamic_axes={name: {0: "rows"} for name in names},
            opset_version=_OPSET,
            dynamo=False,  # The newer exporter takes seconds to start.
            export_params=False,
            do_constant_folding=False,
            training=torch.onnx.TrainingMode.PRESERVE,
        )
    model = onnx.load_from_string(file.getvalue())
    used_inputs, used_weights = {}, []
    for port in [*model.graph.input]:
        if port.name in names:
            used_inputs[port.name] = names.index(port.name)
            continue
        # Under the name that a state_dict gives it, with a value that each session supplies.
        model.graph.input.remove(port)
        used_weights.append(name := port.name.removeprefix(_OWNER))
        kind = port.type.tensor_type
        constant = model.graph.initializer.add(name=name, data_type=kind.elem_type)
        constant.dims.extend(size.dim_value for size in kind.shape.dim)
        constant.data_location = onnx.TensorProto.EXTERNAL
        constant.external_data.add(key="location", value="nowhere")
        model.graph.node.insert(0, onnx.helper.make_node("Identity", [name], [port.name]))
    noises = [draw.noise for draw in flat.draws]
    data = model.SerializeToString()
    return Graph(data, used_inputs, used_weights, noises, flat.dtypes, flat.result)


@contextlib.contextmanager
def _no_values_taken() -> Iterator[None]:
    places: list[traceback.FrameSummary] = []

    def note_place(*_: Any, **__: Any) -> None:
        """The warning's own is where `GiveDraws` passed the call on."""
        frames = reversed(traceback.extract_stack()[:-1])
        places.append(next(f for f in frames if Path(f.filename).name not in _PASSING_ON))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "Convert|Using len|Iterat")
        warnings.showwarning = note_place
        yield
    for place in places:
        # Torch's own layers and distributions only check their arguments in this way.
        if not Path(place.filename).is_relative_to(Path(torch.__file__).parent):
            raise ValueError(
                f"{place.filename}, line {place.lineno}, takes a tensor or its size into Python, "
                "as `if`, len() and item() do"
            )


def _check_agreement(flat: _FlatPolicy, policy: CompiledPolicy, rng: np.random.Generator) -> None:
    """With other weights, other noise and other numbers of rows than were traced."""
    first_state = leaves_in(flat.first_state(1))
    for weight in flat.owner.state_dict().values():
        weight.copy_(torch.from_numpy(_shaken(_copied(weight), rng)))
    policy.set_weights(flat.owner.state_dict())
    for rows in _CHECKED_ROWS:
        if not all(map(_is_repeated, first_state, leaves_in(flat.first_state(rows)))):
            raise ValueError("its initial_state is learned or drawn")
        inputs = flat.inputs(rows, rng)
        pairs = zip(leaves_in(policy.run(inputs)), flat(*map(torch.tensor, inputs)), strict=True)
        if not all(_is_close(ours, theirs.numpy()) for ours, theirs in pairs):
            raise ValueError("its trace gives other results than it does itself")


def _is_repeated(row: Any, rows: Any) -> bool:
    return bool(np.all(row == rows))


def _is_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
    return np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * scale)


def _shaken(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Changed a little, and away from zero, so that a variance stays positive."""
    if values.dtype.kind != "f":
        return values
    change = rng.uniform(0, 0.01, values.shape)
    return np.asarray(values * (1 + 10 * change) + np.copysign(change, values), values.dtype)


def _copied(tensor: Any) -> np.ndarray:
    return np.array(as_array(tensor), order="C")


def _nested_as(tree: Any, leaves: Iterator[Any]) -> Any:
    return map_leaves(lambda _: next(leaves), tree)


@contextlib.contextmanager
def _generators_restored() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
