"""Tracing a torch policy to a graph, and making sure that the graph does what the policy does.

A trace records one call. Whatever else the policy might do is lost in silence, so everything
that hints at more is a `ValueError` here.
"""

import contextlib
import io
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vecenv._compile.flat import TRACED_ROWS, FlatPolicy, copied
from vecenv._compile.operators import WatchOperators
from vecenv._compile.purity import check_is_pure, generators_restored
from vecenv._compile.runtime import CompiledPolicy, Graph, leaves_in
from vecenv._core.pickling import dumps_for_cpu

_OPSET = 17
_OWNER = "owner."


def compiled(policy: Any, observations: Any) -> CompiledPolicy:
    rng = np.random.default_rng(0)
    with torch.no_grad(), generators_restored():
        torch.default_generator.manual_seed(0)  # The verdict must not depend on the caller's draws.
        flat = FlatPolicy(pickle.loads(dumps_for_cpu(policy)), observations)
        weights = {name: copied(each) for name, each in flat.owner.state_dict().items()}
        inputs = flat.inputs(TRACED_ROWS, rng)
        check_is_pure(lambda: flat.play(inputs), flat.owner)
        flat.play(inputs, watch := WatchOperators(tracing=False))
        watch.raise_fault()
        graph = _traced(flat, inputs)
        result = CompiledPolicy(graph, weights, flat.first_state(1))
        check_agreement(flat, CompiledPolicy(graph, weights, None), rng)
    return result


def _traced(flat: FlatPolicy, inputs: list[np.ndarray]) -> Graph:
    names = [f"input {number}" for number in range(len(inputs))]
    flat.mode = watch = WatchOperators(tracing=True)
    with _quietly():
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
    watch.raise_fault()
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
    checks = len(model.graph.output) - len(leaves_in(flat.result))
    return Graph(data, used_inputs, used_weights, noises, flat.dtypes, flat.result, checks)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """When the exporter fails, its C++ prints the whole graph, past `sys.stdout`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        nowhere = stack.enter_context(open(os.devnull, "wb"))
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):  # A daemon may have closed it.
                stack.callback(os.close, kept := os.dup(descriptor))
                stack.callback(os.dup2, kept, descriptor)
                os.dup2(nowhere.fileno(), descriptor)
        yield


# Comparing a compiled policy with its module, far from the call that was traced.

_CHECKED_ROWS = (1, 2, 13)
_FAR_ROWS, _FAR_ROWS_OF_IMAGES, _LEAST_IMAGE_SIZE = 13, 2, 1000
_FAR: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "observations of either sign": lambda normal: 3 * normal,
    "large observations": lambda normal: 1e4 * normal,
    "positive observations": lambda normal: 100 * abs(normal),
    "negative observations": lambda normal: -10 * abs(normal),
    "whole numbers": lambda normal: (1.5 * normal).round(),
    "zeros": np.zeros_like,
}
_TOLERANCE = 1e-3
_JITTER, _JITTERED_CALLS, _JITTER_MARGIN = 2.0**-22, 12, 4


def check_agreement(flat: FlatPolicy, policy: CompiledPolicy, rng: np.random.Generator) -> None:
    """It changes the weights of both: first a little, and then altogether."""
    first_state = leaves_in(flat.first_state(1))
    for weight in flat.owner.state_dict().values():
        weight.copy_(torch.from_numpy(_shaken(copied(weight), rng)))
    policy.set_weights(flat.owner.state_dict())
    for rows in _CHECKED_ROWS:
        pairs = zip(first_state, leaves_in(flat.first_state(rows)), strict=True)
        if not all(np.all(row == state) for row, state in pairs):
            raise ValueError("its initial_state is learned or drawn")
        inputs = flat.inputs(rows, rng, lambda leaf: _shaken(leaf, rng))
        _compare(flat, policy, inputs, flat.play(inputs), rng, "observations like the example")
    for kind in _FAR:
        _compare_far(flat, policy, rng, kind, kind)
    for parameter in flat.owner.parameters():
        if parameter.is_floating_point():  # A matrix keeps its scale, or deep networks overflow.
            scale = float(parameter.square().mean().sqrt()) if parameter.ndim > 1 else 0
            parameter.normal_(0, scale or 1)
    policy.set_weights(flat.owner.state_dict())
    for kind in ("observations of either sign", "whole numbers"):
        _compare_far(flat, policy, rng, kind, "other weights")


def _compare_far(
    flat: FlatPolicy, policy: CompiledPolicy, rng: np.random.Generator, kind: str, words: str
) -> None:
    def far(leaf: np.ndarray) -> np.ndarray:
        if leaf.dtype.kind not in dtype_kinds:
            return leaf
        values = _FAR[kind](rng.standard_normal(leaf.shape))
        if leaf.dtype.kind == "b":
            return np.asarray(values > 0)
        limits: Any = (np.finfo if leaf.dtype.kind == "f" else np.iinfo)(leaf.dtype)
        return values.clip(float(limits.min), float(limits.max)).astype(leaf.dtype)

    rows = _FAR_ROWS if flat.row_size < _LEAST_IMAGE_SIZE else _FAR_ROWS_OF_IMAGES
    for dtype_kinds in ("biuf", "f"):  # noqa: B007  # Integers may be indices, with few legal values.
        inputs = flat.inputs(rows, rng, far)
        try:
            expected = flat.play(inputs)
        except Exception:  # The module itself refuses these, so there is nothing to agree with.
            continue
        return _compare(flat, policy, inputs, expected, rng, words)


def _compare(
    flat: FlatPolicy,
    policy: CompiledPolicy,
    inputs: list[np.ndarray],
    expected: list[np.ndarray],
    rng: np.random.Generator,
    words: str,
) -> None:
    results = leaves_in(policy.run(inputs))
    slack = [np.zeros(each.shape) for each in expected]
    for _ in range(_JITTERED_CALLS):
        if all(map(_is_close, results, expected, slack)):
            return
        # A tie or a cancellation magnifies rounding. The module shows by how much.
        with contextlib.suppress(Exception):
            jittered = flat.play(inputs, _Jitter(rng))
            slack = [*map(np.maximum, slack, map(_distance, jittered, expected))]
    raise ValueError(f"its trace gives other results than it does itself, with {words}")


def _is_close(ours: np.ndarray, theirs: np.ndarray, slack: np.ndarray) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if theirs.dtype.kind != "f":
        return bool(np.all((ours == theirs) | (slack > 0)))
    scale = np.nan_to_num(abs(theirs), posinf=0).clip(1)
    return bool(np.all(_distance(ours, theirs) <= _TOLERANCE * scale + _JITTER_MARGIN * slack))


def _distance(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        distance = np.nan_to_num(abs(ours.astype(float) - theirs), nan=np.inf, posinf=np.inf)
    return np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, distance)


class _Jitter(TorchFunctionMode):
    """Changes the last digits of each operator's arguments, as other rounding would."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self._rng = rng

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made: dict[int, Tensor] = {}

        def jittered(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                return value
            factors = self._rng.uniform(1 - _JITTER, 1 + _JITTER, value.shape)
            # `x == x` must stay true, as that is how distributions look for NaN.
            return made.setdefault(id(value), value * torch.as_tensor(factors, dtype=value.dtype))

        def memory(values: Any) -> set[int]:
            values = values if isinstance(values, tuple | list) else [values]
            return {x.untyped_storage().data_ptr() for x in values if isinstance(x, Tensor)}

        result = func(*args, **kwargs or {})
        if memory(result) <= memory(args):  # A view, or a change in place, must stay one.
            return result
        return func(*map(jittered, args), **kwargs or {})


def _shaken(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Changed a little, and away from zero, so that a variance stays positive."""
    if values.dtype.kind != "f":
        return values
    change = 0.01 * rng.random(values.shape, np.float32)
    return np.asarray(values * (1 + 10 * change) + np.copysign(change, values), values.dtype)
