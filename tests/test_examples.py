"""The examples, run briefly. Most run in this process, since importing torch takes seconds."""

import re
import runpy
import sys

import numpy as np
import pytest

from tests.media.support import read_video
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("torch_workers")

torch = pytest.importorskip("torch")

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def as_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run(monkeypatch, capfd):
    def run(command):
        """The example's variables, and what it printed."""
        name, *arguments = command.split()
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return variables, capfd.readouterr().out

    return run


def number_after(words, text):
    return float(re.findall(rf"{words}(-?[\d.]+)", text)[-1])


def same_weights(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def test_plain_loop_reports_random_play(run):
    _, printed = run("plain_loop.py")
    assert 18 < number_after("mean return ", printed) < 27


def test_cleanrl_style_loop_stores_only_real_transitions(run):
    variables, printed = run("cleanrl_style.py --steps 2000")
    replay = variables["replay"]
    before, after = replay["observations"], replay["next_observations"]
    assert "step 2,000" in printed
    assert replay["terminated"].sum() > 10
    assert (replay["rewards"] == 1).all()
    # CartPole's positions move by their velocities times 0.02 s, which no reset would obey.
    np.testing.assert_allclose(
        after[..., ::2], before[..., ::2] + 0.02 * before[..., 1::2], atol=1e-6
    )


def test_ppo_learns_cartpole(run):
    _, printed = run("ppo.py cartpole --steps 8192 --episodes 8")
    trained, random = (number_after(f"{n}: mean return ", printed) for n in ("Trained", "Random"))
    assert trained > 80 > 2 * random


@pytest.mark.matrix
def test_a2c_learns_cartpole(run):
    _, printed = run("a2c.py cartpole --steps 16384 --episodes 16")
    assert number_after("mean=", printed) > 60


@pytest.mark.matrix
def test_ppo_on_doom_leaves_weights_curve_and_video(run, tmp_path):
    _, printed = run("ppo.py basic --steps 768 --episodes 4 --out train")
    assert "Trained for 768 steps" in printed
    assert re.search(r"Trained: .* over 4 fresh episodes .* kills\nRandom: .* kills", printed)
    assert torch.load("train/weights.pt")["actor.weight"].shape == (3, 128)
    assert (tmp_path / "train/curve.png").read_bytes().startswith(b"\x89PNG")
    assert read_video("train/agent.mp4").frames.shape == (101, 240, 320, 3)


def test_a2c_runs_on_doom(run):
    _, printed = run("a2c.py defend_the_center --steps 128 --episodes 2")
    assert "Trained for 128 steps" in printed
    assert "episodes=2" in printed


def test_sb3_on_doom_saves_a_model_that_loads(run):
    sb3 = pytest.importorskip("stable_baselines3")
    _, printed = run("sb3_doom.py --steps 256 --episodes 2")
    assert "episodes=2" in printed
    assert sb3.PPO.load("out/sb3/model.zip").num_timesteps == 256


def test_the_docs_resume_sb3_to_the_same_weights():
    sb3 = pytest.importorskip("stable_baselines3")
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/examples.md").read_text(), re.S)
    variables = {}
    exec(snippet, variables)
    with variables["SB3VecEnv"](variables["env_fns"]) as envs:
        unbroken = sb3.PPO("MlpPolicy", envs, n_steps=32, seed=0, device="cpu").learn(512)
    assert same_weights(variables["model"].policy.state_dict(), unbroken.policy.state_dict())


@pytest.mark.parametrize(
    "command",
    [
        "ppo.py basic --steps 0",
        "a2c.py basic --episodes 1",
        "ppo.py basic --seed -1",
        "cleanrl_style.py --steps 3",
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(run, command, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        run(command)
    assert not list(tmp_path.iterdir())


def test_planning_from_snapshots_beats_random_play(run):
    _, printed = run("plan.py --steps 15")
    assert number_after("Planning: return ", printed) > number_after("play: return ", printed) + 5
