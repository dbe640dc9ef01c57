"""A run's greedy policy as one ONNX file, and the text that says how to feed it."""

import contextlib
import io
import logging
import os
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import wrappers
from torch import Tensor, nn

from vecenv._core import names
from vecenv._core.imports import require
from vecenv._core.literals import texts_of
from vecenv._core.masks import MASK
from vecenv._core.names import is_standard_atari
from vecenv.train._networks.agent import Agent, nested
from vecenv.train._play import load_envs, named_network
from vecenv.train._runs.folder import RunFolder
from vecenv.train._runs.run import Run
from vecenv.train._setup.blueprint import MASK_SOURCES, Blueprint
from vecenv.train._setup.envs import doom_layout
from vecenv.train._setup.spaces import leaves_of, name_of_leaf, space_from_json
from vecenv.train._setup.wrappers import OBSERVATION, STANDARD_ATARI, Statistics

_OPSET = 18
"""The oldest that the exporter writes without converting."""
_BATCH = "batch"
_TRACED_ROWS = 3
"""Torch takes a size of 1 for a constant."""
_GYMNASIUM_EPSILON = 1e-8
_KEEPING_OBSERVATIONS = (
    wrappers.ClipAction,
    wrappers.ClipReward,
    wrappers.NormalizeReward,
    wrappers.RecordEpisodeStatistics,
)


class _Port(NamedTuple):
    """An input or an output of the graph. Its shape is that of one row."""

    name: str
    dtype: str
    shape: list[int]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} [{', '.join(map(str, [_BATCH, *self.shape]))}]"


class _Folded(NamedTuple):
    """A `NormalizeObservation` that the graph stands in for."""

    position: int
    """Among the run's wrappers."""
    holder: str
    """Its name in the statistics."""
    mean: np.ndarray
    deviation: np.ndarray
    dtype: str | None
    """Of the observations that it takes, if the env could be asked."""


class _GreedyPolicy(nn.Module):
    """Takes and returns flat tensors, in the order of the ports."""

    def __init__(self, agent: Agent, folded: _Folded | None) -> None:
        super().__init__()
        self.agent, self._folds = agent, folded is not None
        if folded:
            self.mean = nn.Parameter(torch.tensor(folded.mean, dtype=torch.float64))
            self.deviation = nn.Parameter(torch.tensor(folded.deviation, dtype=torch.float64))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        blueprint, distribution = self.agent.blueprint, self.agent.distribution
        paths = [leaf.path for leaf in blueprint.inputs]
        observations = nested(paths, inputs[: len(paths)])
        if self._folds:
            observations = ((observations.double() - self.mean) / self.deviation).float()
        if blueprint.moves_masks:
            observations = {OBSERVATION: observations, MASK: inputs[len(paths)]}
        outputs, _, state, _ = self.agent(observations, inputs[-1] if self.agent.gru else None)
        actions = distribution.leaves(distribution.sample(outputs, greedy=True))
        return actions if state is None else [*actions, state]


def export_policy(
    folder: str | os.PathLike[str],
    out: Path,
    weights: str,
    network: str | None = None,
    name: str | None = None,
) -> str:
    """Write `out`, and return how to use it. The file holds that text too, as its doc string."""
    for package in ("onnx", "onnxscript"):
        require(package, "onnx")
    if out.suffix.lower() != ".onnx":  # Which also keeps the run's own files safe.
        raise ValueError(f"--out must end in .onnx, as in policy.onnx, but it is {out}.")
    run = Run.open(folder)
    agent, statistics = _agent(run, weights, network, name), run.weights(weights).statistics
    _refuse_text(agent.blueprint)
    # Each of several tasks has statistics of its own.
    folded = _foldable(run, statistics) if len(run.request.tasks) == 1 else None
    inputs, outputs = _input_ports(agent, folded), _output_ports(agent)
    lines = [
        *(f"  input   {port}" for port in inputs),
        *(f"  output  {port}" for port in outputs),
        *_notes_on_ports(agent),
        *_notes_on_the_env(run, folded),
        *_notes_on_statistics(run, f"{weights}.pt", statistics, folded),
    ]
    usage = "\n".join(lines)
    try:
        with _quietly():
            data = _serialised(_GreedyPolicy(agent, folded).eval(), inputs, outputs, usage)
    except Exception as error:
        raise _untraceable(network or run.request.network, error) from error
    _write(out, data)
    return usage


def _refuse_text(blueprint: Blueprint) -> None:
    for leaf in blueprint.inputs:
        if leaf.kind == "text":
            raise ValueError(
                f"{name_of_leaf('observation', leaf.path)} is text, which is read in Python and "
                "cannot be part of an ONNX graph. Train with a wrapper that drops it or turns it "
                "into numbers, or play this run with vecenv.train.load_policy."
            )


def _agent(run: Run, weights: str, network: str | None, name: str | None) -> Agent:
    if network:
        return run.agent(weights, names.resolve_network(network), name)
    if run.request.network.startswith("<"):
        raise ValueError(
            f"The run in {run.folder} has the network {run.request.network}, which has no "
            "importable name. Put it in a module, and name it with --network module:Class."
        )
    return run.agent(weights, named_network(run), name)


def _foldable(run: Run, statistics: Statistics) -> _Folded | None:
    """The statistics of a `NormalizeObservation` that can be folded into the graph.

    It must be the last wrapper to change observations. As the run stores it by name, it has the
    default epsilon.
    """
    changing = [
        (position, wrapper)
        for position, wrapper in enumerate(map(names.find_imported, run.request.wrappers))
        if wrapper not in _KEEPING_OBSERVATIONS
    ]
    holders = [name for name in _holders(statistics) if _layer(name) == "NormalizeObservation"]
    if not (holders and changing and changing[-1][1] is wrappers.NormalizeObservation):
        return None
    holder = max(holders, key=len)  # Each further one of a class has one more prime in its name.
    deviation = np.sqrt(statistics[f"{holder}.var"] + _GYMNASIUM_EPSILON)
    position, mean = changing[-1][0], statistics[f"{holder}.mean"]
    return _Folded(position, holder, mean, deviation, _dtype_beneath(run, position))


def _dtype_beneath(run: Run, position: int) -> str | None:
    """The run stores only the space above its wrappers, so an env is made. It takes no step."""
    inner = run.request.wrappers[:position]
    try:
        with _quietly(), load_envs(run.folder.path, wrappers=inner, num_workers=0) as envs:
            space = envs.single_observation_space
    except Exception:  # The env has no importable name, or is not installed here.
        return None
    return str((space[OBSERVATION] if run.blueprint.moves_masks else space).dtype)


def _holders(statistics: Statistics) -> list[str]:
    return [
        name.removesuffix(".mean")
        for name in statistics
        if name.endswith(".mean") and "/" not in name
    ]


def _layer(holder: str) -> str:
    return holder.partition(".")[0].rstrip("'")


def _input_ports(agent: Agent, folded: _Folded | None) -> list[_Port]:
    blueprint = agent.blueprint
    if folded and folded.dtype:
        dtypes = [folded.dtype]
    elif blueprint.observation_space:
        space = space_from_json(blueprint.observation_space)
        dtypes = [str(leaf.space.dtype) for leaf in leaves_of(space)]
    else:
        dtypes = ["int64" if leaf.kind == "categories" else "float32" for leaf in blueprint.inputs]
    ports = [
        _Port(name_of_leaf("observation", leaf.path), dtype, leaf.shape)
        for leaf, dtype in zip(blueprint.inputs, dtypes, strict=True)
    ]
    if blueprint.moves_masks:
        ports.append(_Port(MASK, "bool", [blueprint.choices]))
    return ports + _state_ports(agent, "state")


def _output_ports(agent: Agent) -> list[_Port]:
    outputs = agent.blueprint.outputs
    actions = [_Port(name_of_leaf("action", o.path), o.dtype, o.shape) for o in outputs]
    return actions + _state_ports(agent, "next_state")


def _state_ports(agent: Agent, name: str) -> list[_Port]:
    return [_Port(name, "float32", [agent.gru.hidden_size])] if agent.gru else []


def _notes_on_ports(agent: Agent) -> Iterator[str]:
    masks = agent.blueprint.masks
    if agent.blueprint.moves_masks:
        yield f"{MASK} comes {MASK_SOURCES[masks]}, in one flat row that is true for legal choices."
    elif masks:
        yield f"The policy obeys observation.{MASK}."
    if agent.gru:
        yield "state is zeros at the start of an episode, and then the last step's next_state."


def _notes_on_the_env(run: Run, folded: _Folded | None) -> Iterator[str]:
    request, settings = run.request, run.settings
    kwargs = texts_of(settings.env_kwargs) | request.kwargs
    if len(request.tasks) > 1 and request.is_doom:
        kwargs |= texts_of(doom_layout(request, settings, {}))
    options = ", ".join(f"{name}={text}" for name, text in kwargs.items())
    yield f"It plays {' and '.join(map(str, request.tasks))}{f' with {options}' * bool(options)}."
    # A factory's wrappers have no names.
    if any(":" in task.env or task.env.startswith("<") for task in request.tasks):
        yield "Any wrappers that it applies itself are not in the graph, and are still needed."
    has_own_options = settings.atari_preprocessing and kwargs.keys() - STANDARD_ATARI.keys()
    if is_standard_atari(request.tasks[0].env) or has_own_options:
        skip = f" and frame_skip={settings.frame_skip}" * ("frame_skip" not in kwargs)
        yield (
            "Atari preprocessing is not in the graph. Make the game as a vecenv.atari.AtariEnv, "
            f"with the same options{skip}."
        )
    elif settings.atari_preprocessing:
        yield (
            "Atari preprocessing is not in the graph. Make the game with frameskip=1 and "
            "obs_type='grayscale', and wrap it in Gymnasium's "
            f"AtariPreprocessing(env, frame_skip={settings.frame_skip}) and then "
            "FrameStackObservation(env, 4)."
        )
    elif settings.frame_skip > 1:
        yield f"Repeat each action for {settings.frame_skip} steps, as in training."
    outside = [*request.wrappers]
    if folded:
        yield (
            f"{outside.pop(folded.position)} is in the graph with its saved statistics, so do not "
            "apply it again."
        )
        if not folded.dtype:
            yield "The env cannot be made here, so cast its observations to the dtype above."
    if outside:
        yield (
            "These wrappers are not in the graph. Observations must have passed them, and actions "
            f"go back through them. Innermost first: {', '.join(outside)}."
        )


def _notes_on_statistics(
    run: Run, file: str, statistics: Statistics, folded: _Folded | None
) -> Iterator[str]:
    for holder in _holders(statistics):
        if _layer(holder) != "NormalizeReward" and not (folded and holder == folded.holder):
            yield (
                f"Warning: the running statistics of {_layer(holder)} are not in the graph, and "
                "the policy plays wrongly if that wrapper starts afresh. Give it "
                f'"wrappers.{holder}.mean" and ".var" from {file}, and freeze them. '
                "vecenv.train.load_envs makes such envs."
            )
    if not statistics and any("NormalizeObservation" in name for name in run.request.wrappers):
        yield (
            f"Warning: {file} holds no running statistics of NormalizeObservation, so the policy "
            "plays wrongly until that wrapper has learned them again."
        )


def _serialised(policy: nn.Module, inputs: list[_Port], outputs: list[_Port], usage: str) -> bytes:
    examples = [
        torch.zeros(_TRACED_ROWS, *port.shape, dtype=getattr(torch, port.dtype)) for port in inputs
    ]
    shapes = ([{0: torch.export.Dim(_BATCH)}] * len(inputs),)
    # Left to trace by itself, the ONNX exporter settles for a fixed batch size in silence.
    traced = torch.export.export(policy, (examples,), dynamic_shapes=shapes, strict=False)
    program = torch.onnx.export(
        traced,
        input_names=[port.name for port in inputs],
        output_names=[port.name for port in outputs],
        dynamic_shapes=shapes,
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.doc_string = usage
    return program.model_proto.SerializeToString()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)


def _untraceable(network: str, error: BaseException) -> RuntimeError:
    while error.__cause__:
        error = error.__cause__
    culprit = f"the network {network}" if network else "this agent"
    reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
    failure = RuntimeError(f"Torch's ONNX exporter cannot trace {culprit}. {reason}")
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == network.partition(":")[0]
    ]
    if frames:
        failure.add_note(traceback.StackSummary.extract(frames[-1:]).format()[0].rstrip())
    if network:
        failure.add_note(
            "Its forward must use only torch's operations, must not branch on a tensor's values, "
            "and must leave the batch size open: write x.shape[0], not len(x)."
        )
    failure.add_note("For the exporter's whole report, run vecenv --traceback export.")
    return failure


def _write(out: Path, data: bytes) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        RunFolder(out.parent).replace(out.name, data)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise OSError(f"Cannot write {out}: {reason}. Any earlier file there is whole.") from error
