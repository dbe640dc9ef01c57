import errno
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import nn

from tests.matrix import sampled
from vecenv._core.masks import MASK
from vecenv.torch import compile_policy
from vecenv.train import load_envs, load_policy
from vecenv.train._networks.agent import Agent
from vecenv.train._runs.folder import RunFolder
from vecenv.train._runs.run import Run, Weights
from vecenv.train._setup.blueprint import Blueprint
from vecenv.train._setup.request import RunRequest, Task, name_of
from vecenv.train._setup.settings import TrainSettings
from vecenv.train._setup.spaces import inputs_of, outputs_of, space_to_json
from vecenv.train._setup.wrappers import OBSERVATION

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

FORMAT_1 = Path(__file__).with_name("cartpole-format-1")
BATCH_SIZES = (1, 2, 33)
VECTOR, CHOICE = spaces.Box(-3, 3, (4,)), spaces.Discrete(5)
NORMALIZE = "gymnasium.wrappers:NormalizeObservation"


class Own(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.table = nn.Embedding(space["room"].n, 4)
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())

    def forward(self, observations):
        return self.layers(observations["place"] + self.table(observations["room"]))


class Branching(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, rows):
        return rows if rows.sum() > 0 else -rows


class Counting(Branching):
    def forward(self, rows):
        return rows.reshape(len(rows), -1)


def write_run(
    path, observed=VECTOR, actions=CHOICE, *, masks="", network=None, wrappers=(), statistics=(),
    **settings,
):  # fmt: skip
    """Its weights and statistics are far from a new agent's, and differ between its two files."""
    inputs, outputs = inputs_of(observed, {}), outputs_of(actions)
    blueprint = Blueprint(inputs, outputs, masks, space_to_json(observed))
    request = RunRequest([Task.parse("CartPole-v1")], wrappers=[*wrappers])
    if network:
        request = replace(request, network=name_of(network))
    settings = TrainSettings(hidden_size=16, channels=4, **settings)
    run = Run(RunFolder(path), request, settings, blueprint)
    path.mkdir()
    run.write()
    torch.manual_seed(0)
    agent = Agent(blueprint, run.settings, network)
    for name, tensor in agent.state_dict().items():
        if name.endswith("mean"):
            tensor.uniform_(0, 0.5)
        elif name.endswith("factor"):
            tensor.uniform_(0.2, 0.5) if tensor.ndim else tensor.fill_(2)
        elif name.endswith("bias"):
            tensor.normal_(0, 0.05)
    for file in ("best.pt", "latest.pt"):
        agent.actor[-1].weight.data.normal_(0, 0.5)
        run.folder.save(file, Weights(agent.state_dict(), dict(statistics)).joined())
    return path


def moments(holder, mean, variance):
    values = {"mean": mean, "var": variance, "count": 100}
    return {f"{holder}.{name}": np.array(value, float) for name, value in values.items()}


def sample(space, rows):
    batched = batch_space(space, rows)
    batched.seed(rows)
    return batched.sample()


def by_name(name, value):
    if not isinstance(value, dict | tuple):
        return {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {n: leaf for key, part in parts for n, leaf in by_name(f"{name}.{key}", part).items()}


def assert_gives(session, feed, expected, tolerance=1e-4):
    names = [output.name for output in session.get_outputs()]
    results = dict(zip(names, session.run(None, feed), strict=True))
    assert results.keys() == expected.keys()
    for name, result in results.items():
        assert (result.shape, result.dtype) == (expected[name].shape, expected[name].dtype), name
        np.testing.assert_allclose(result, expected[name], 0, tolerance, err_msg=name)
    return results


@pytest.fixture
def out(tmp_path):
    return tmp_path / "exported" / "policy.onnx"


@pytest.fixture
def export(command, out):
    def run(folder, options=""):
        printed = command(f"export {folder} --out {out} {options}")
        assert [*out.parent.iterdir()] == [out]
        threads = onnxruntime.SessionOptions()
        threads.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(out.read_bytes(), threads), printed

    return run


@pytest.fixture
def no_graph(monkeypatch):
    """Tracing takes seconds, and neither the notes nor the writing depend on its result."""
    monkeypatch.setattr("vecenv.train._export._serialised", lambda *_: b"graph")


def test_a_run_of_format_1_plays_as_it_does_in_torch(export, out):
    session, printed = export(FORMAT_1)
    usage = (
        "  input   observation: float32 [batch, 4]\n"
        "  output  action: int64 [batch]\n"
        "It plays CartPole-v1."
    )
    assert printed == f"Wrote {out}\n{usage}\n"
    assert session.get_modelmeta().description == usage
    assert [p.shape for p in session.get_inputs() + session.get_outputs()] == [
        ["batch", 4],
        ["batch"],
    ]
    assert b"_agent.py" not in out.read_bytes()
    policy = load_policy(FORMAT_1, greedy=True)
    for rows in BATCH_SIZES:
        seen = sample(spaces.Box(-0.2, 0.2, (4,)), rows)
        results = assert_gives(session, {"observation": seen}, {"action": policy(seen).actions})
    assert set(results["action"]) == {0, 1}


def test_nested_spaces_with_images_a_mask_and_a_state(export, tmp_path):
    observed = spaces.Dict(
        screen=spaces.Box(0, 255, (21, 26, 3), np.uint8),
        depth=spaces.Box(0, 1, (2, 16, 16)),
        rest=spaces.Tuple(
            [
                spaces.Box(-90, 90, (2, 3), np.float64),
                spaces.Discrete(3, start=-1),
                spaces.MultiDiscrete([2, 3], np.int32),
                spaces.MultiBinary(2),
            ]
        ),
    )
    actions = spaces.Dict(
        move=spaces.Discrete(3, start=1),
        hands=spaces.Tuple([spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(1)]),
        aim=spaces.Box(np.float32([-2, 0]), np.float32([5, np.inf])),
        push=spaces.Box(-0.1, 0.1, (2, 2), np.float64),
    )
    run = write_run(tmp_path / "run", observed, actions, masks="info", recurrent=True)
    session, printed = export(run)
    for line in (
        "input   observation.screen: uint8 [batch, 21, 26, 3]",
        "input   observation.rest.0: float64 [batch, 2, 3]",
        "input   action_mask: bool [batch, 11]",
        "input   state: float32 [batch, 16]",
        "output  action.hands.1: int8 [batch, 1]",
        "output  next_state: float32 [batch, 16]",
        "action_mask comes from info['action_mask']",
        "state is zeros at the start of an episode",
    ):
        assert line in printed
    assert {port.shape[0] for port in session.get_inputs() + session.get_outputs()} == {"batch"}
    policy = load_policy(run, greedy=True)
    for rows in BATCH_SIZES:
        state = np.zeros((rows, 16), np.float32)
        seen, mask = sample(observed, rows), sample(spaces.MultiBinary(11), rows) != 0
        for _ in range(2):
            played, next_state = policy({OBSERVATION: seen, MASK: mask}, state)
            feed = by_name("observation", seen) | {"action_mask": mask, "state": state}
            expected = by_name("action", played.actions) | {"next_state": next_state}
            results = assert_gives(session, feed, expected)
            state = results["next_state"]
    assert set(results["action.move"]) == {1, 2, 3}
    pushes = abs(results["action.push"])
    assert pushes.min() < pushes.max() == 0.1


def test_sound_and_the_best_weights(export, tmp_path):
    sound = spaces.Box(-9, 9, (1260, 2), np.int16)
    run = write_run(tmp_path / "run", sound, spaces.Box(-np.inf, np.inf, (3,)), frame_skip=4)
    assert Run.open(run).blueprint.inputs[0].kind == "audio"
    session, printed = export(run, "--weights best")
    assert "Repeat each action for 4 steps" in printed
    for rows in BATCH_SIZES:
        seen = sample(sound, rows)
        best = load_policy(run, "best", greedy=True)(seen).actions
        assert_gives(session, {"observation": seen}, {"action": best}, 1e-3)
    assert not np.allclose(best, load_policy(run, greedy=True)(seen).actions, atol=0.1)


def test_an_own_network_and_a_mask_in_the_observation(command, export, out, tmp_path):
    observed = spaces.Dict(place=VECTOR, room=CHOICE, action_mask=spaces.MultiBinary(5))
    run = write_run(tmp_path / "run", observed, masks="observation", network=lambda s: Own(s))
    assert "--network module:Class" in command(f"export {run} --out {out}", 1)
    session, printed = export(run, f"--network {name_of(Own)}")
    assert "The policy obeys observation.action_mask." in printed
    policy = load_policy(run, greedy=True, network=Own)
    for rows in BATCH_SIZES:
        seen = sample(observed, rows)
        seen[MASK][:, 0] |= ~seen[MASK].any(1)
        feed = by_name("observation", seen)
        chosen = assert_gives(session, feed, {"action": policy(seen).actions})["action"]
        assert seen[MASK][range(rows), chosen].all()


def test_a_nested_mask_in_the_observation_is_read_in_the_order_of_the_actions(export, tmp_path):
    masks = spaces.Dict(
        [("keys", spaces.Box(0, 2, (2,), np.int8)), ("door", spaces.MultiBinary(5))]
    )
    actions = spaces.Dict([("door", CHOICE), ("keys", spaces.MultiBinary(2))])
    run = write_run(tmp_path / "run", spaces.Dict({MASK: masks}), actions, masks="observation")
    doors, keys = np.eye(5, dtype=np.int8)[:4], np.int8([[0, 0], [0, 1], [1, 0], [1, 1]])
    feed = {f"observation.{MASK}.door": doors, f"observation.{MASK}.keys": keys}
    played = export(run)[0].run(["action.door", "action.keys"], feed)
    assert [each.tolist() for each in played] == [[0, 1, 2, 3], keys.tolist()]


def test_normalize_observation_is_folded_in_if_nothing_changes_observations_after_it(
    export, tmp_path
):
    statistics = moments("NormalizeObservation.obs_rms", [0.02, -0.01, 0, 0.03], [1e-4, 1e-3] * 2)
    statistics |= moments("NormalizeReward.return_rms", 1, 2)
    wrappers = [NORMALIZE, "gymnasium.wrappers:NormalizeReward"]
    run = write_run(
        tmp_path / "run", VECTOR, spaces.Discrete(2), wrappers=wrappers, statistics=statistics
    )
    session, printed = export(run)
    assert f"{NORMALIZE} is in the graph" in printed
    assert "Innermost first: gymnasium.wrappers:NormalizeReward." in printed
    assert "Warning" not in printed
    with load_envs(run, 40, num_workers=0) as envs:
        normalized = envs.reset(seed=list(range(40)))[0]
    env = gymnasium.make("CartPole-v1")
    raw = np.array([env.reset(seed=seed)[0] for seed in range(40)])
    policy = load_policy(run, greedy=True)
    assert_gives(session, {"observation": raw}, {"action": policy(normalized).actions})
    assert (policy(raw).actions != policy(normalized).actions).any()


class Gauge(gymnasium.Env):
    action_space = CHOICE

    def __init__(self, dtype):
        self.observation_space = spaces.Box(0, 100, (4,), dtype)


@sampled("dtype", ["float64", "uint8", "int8", "uint16", "int64"], ["float64"])
def test_a_folded_graph_takes_the_dtype_of_the_env_itself(export, tmp_path, monkeypatch, dtype):
    spec = gymnasium.envs.registration.EnvSpec("Gauge-v0", lambda: Gauge(dtype))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    statistics = moments("NormalizeObservation.obs_rms", [50] * 4, [400] * 4)
    run = Run.open(write_run(tmp_path / "run", statistics=statistics))
    replace(run, request=RunRequest([Task.parse(spec.id)], wrappers=[NORMALIZE])).write()
    session, printed = export(tmp_path / "run")
    assert f"observation: {dtype} [batch, 4]" in printed
    raw = sample(Gauge(dtype).observation_space, 33)
    actions = load_policy(tmp_path / "run", greedy=True)(np.float32((raw - 50.0) / 20)).actions
    assert len(set(assert_gives(session, {"observation": raw}, {"action": actions})["action"])) > 1


def test_an_env_that_cannot_be_made_is_exported_with_a_note(command, out, tmp_path, no_graph):
    statistics = moments("NormalizeObservation.obs_rms", [0] * 4, [1] * 4)
    run = Run.open(write_run(tmp_path / "run", statistics=statistics))
    replace(run, request=RunRequest([Task.parse("<lambda>")], wrappers=[NORMALIZE])).write()
    printed = command(f"export {run.folder} --out {out}")
    assert "observation: float32" in printed and "cast its observations" in printed


@sampled("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "float16", "bool"], ["int8"])
def test_an_int8_mask_and_any_dtype_compile_and_export(export, tmp_path, dtype):
    """PettingZoo's spaces. `make floors` runs this in the oldest ONNX Runtime."""
    board = spaces.Box(0, 1, (3, 3, 2), dtype)
    observed = spaces.Dict(observation=board, action_mask=spaces.Box(0, 1, (5,), np.int8))
    run, seen = write_run(tmp_path / "run", observed, masks="observation"), sample(observed, 33)
    seen[MASK][:, 0] |= ~seen[MASK].any(1)
    agent = Run.open(run).agent("latest", None, None)
    agent.greedy = True
    actions = agent.policy()(seen).actions
    assert len(set(actions)) > 1 and seen[MASK][range(33), actions].all()
    assert_gives(export(run)[0], by_name("observation", seen), {"action": actions})
    if dtype not in ("uint16", "uint32"):  # The exporter for compiled policies lacks those.
        compiled = compile_policy(agent.play, seen, required=True)
        assert compiled(seen).actions.tolist() == actions.tolist()


def test_what_the_graph_lacks_is_said(export, tmp_path):
    statistics = moments("NormalizeObservation.obs_rms", [5] * 4, [9] * 4)
    options = {"masks": "method", "atari_preprocessing": True, "frame_skip": 3}
    wrappers = [NORMALIZE, "<lambda>"]
    run = write_run(tmp_path / "run", wrappers=wrappers, statistics=statistics, **options)
    session, printed = export(run)
    for words in (
        f"Innermost first: {NORMALIZE}, <lambda>.",
        "Warning: the running statistics of NormalizeObservation are not in the graph",
        "AtariPreprocessing(env, frame_skip=3) and then FrameStackObservation(env, 4)",
        "action_mask comes from action_masks()",
    ):
        assert words in printed
    assert "Repeat" not in printed
    assert "wrappers.NormalizeObservation.obs_rms.mean" in torch.load(run / "latest.pt")
    assert '"wrappers.NormalizeObservation.obs_rms.mean" and ".var" from latest.pt' in printed
    seen, mask = sample(VECTOR, 33), np.tile([False, True, True, False, True], (33, 1))
    played = load_policy(run, greedy=True)({OBSERVATION: seen, MASK: mask})
    results = assert_gives(session, {"observation": seen, MASK: mask}, {"action": played.actions})
    assert set(results["action"]) <= {1, 2, 4}


def test_statistics_that_were_never_saved_are_missed(command, out, tmp_path, no_graph):
    run = Run.open(write_run(tmp_path / "run"))
    replace(
        run, request=RunRequest([Task.parse("games:make")], {"level": "2"}, [NORMALIZE])
    ).write()
    printed = command(f"export {run.folder} --out {out}")
    assert "It plays games:make with level=2.\nAny wrappers that it applies itself" in printed
    assert "Warning: latest.pt holds no running statistics of NormalizeObservation" in printed


@pytest.mark.parametrize(
    ("options", "causes"),
    [
        ({"observed": spaces.Dict(mission=spaces.Text(9))}, ["observation.mission is text"]),
        ({"network": Branching}, [":Branching", "data-dependent", "if rows.sum() > 0"]),
        ({"network": Counting}, [":Counting", "Constraints violated (batch)", "not len(x)"]),
    ],
)
def test_a_refusal_names_the_cause_and_keeps_the_earlier_file(command, tmp_path, options, causes):
    run, out = write_run(tmp_path / "run", **options), tmp_path / "policy.onnx"
    out.write_text("earlier")
    printed = command(f"export {run} --out {out}", 1)
    assert printed.startswith("vecenv export: ")
    assert len(printed.splitlines()) <= 5
    assert [cause for cause in causes if cause not in printed] == []
    assert out.read_text() == "earlier"


@pytest.mark.usefixtures("no_graph")
def test_a_full_disk_names_the_file_and_keeps_the_earlier_one(command, tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (out := tmp_path / "policy.onnx").write_text("earlier")
    monkeypatch.setattr(os, "fsync", fsync)
    printed = command(f"export {FORMAT_1} --out {out}", 1)
    assert f"Cannot write {out}: No space left on device." in printed
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {out.name: "earlier"}


def test_the_weights_cannot_be_overwritten(command, tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    assert "--out must end in .onnx" in command(f"export {run} --out {run}/latest.pt", 1)


@pytest.mark.parametrize("package", ["onnx", "onnxscript"])
def test_a_missing_package_gives_the_install_command(command, out, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    printed = command(f"export {FORMAT_1} --out {out}", 1)
    assert f"needs {package}. Install it with: pip install 'vecenv[onnx]'" in printed
