"""Tracing a torch policy to a graph, and making sure that the graph does what the policy does.

A trace records one call. Whatever else the policy might do is lost in silence, so everything
that hints at more is a `ValueError` here.
"""

import contextlib
import io
import os
import pickle
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch

from vecenv._compile.agreement import check_agreement
from vecenv._compile.flat import TRACED_ROWS, FlatPolicy, copied
from vecenv._compile.operators import WatchOperators
from vecenv._compile.purity import check_is_pure, generators_restored
from vecenv._compile.runtime import CompiledPolicy, Graph, leaves_in
from vecenv._data.pickling import dumps_for_cpu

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
