"""The examples, run briefly. Most run in this process, since importing torch takes seconds."""

import os
import re
import runpy
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.media.support import read_video
from tests.support import ROOT

torch = pytest.importorskip("torch")

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def as_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    threads, on_ctrl_c = torch.get_num_threads(), signal.getsignal(signal.SIGINT)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, on_ctrl_c)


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


def test_a2c_learns_cartpole(run):
    _, printed = run("a2c.py cartpole --steps 16384 --episodes 16")
    assert number_after("mean=", printed) > 60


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


def test_gif_shows_both_games_in_under_a_megabyte(run, tmp_path):
    from PIL import Image
    from ppo import Agent

    torch.save(Agent((1, 42, 56), 3).state_dict(), "weights.pt")
    run("record_gif.py weights.pt weights.pt")
    assert (tmp_path / "out/agents.gif").stat().st_size < 1_000_000
    with Image.open("out/agents.gif") as gif:
        assert gif.size == (320, 120)
        assert gif.n_frames > 60


def test_a_run_stopped_with_ctrl_c_ends_with_the_same_weights(run, tmp_path):
    command = "resume.py basic --steps 1280"
    name, *arguments = command.split()
    with subprocess.Popen(
        [sys.executable, EXAMPLES / name, *arguments],
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            assert process.stdout.readline().startswith("step")
            os.killpg(process.pid, signal.SIGINT)  # A terminal signals the whole group.
            assert "Stopped at step" in process.communicate(timeout=90)[0]
        finally:
            process.kill()
    assert process.returncode == 130
    assert not (tmp_path / "out/resume/weights.pt").exists()

    with pytest.raises(SystemExit, match="is from `basic --steps 1280 --seed 0`"):
        run("resume.py cartpole")
    _, printed = run(command)
    assert re.match("Resuming at step (256|512|768|1,024)\n", printed)
    run(f"{command} --out unbroken")
    assert same_weights(torch.load("out/resume/weights.pt"), torch.load("unbroken/weights.pt"))


def test_the_docs_resume_sb3_to_the_same_weights():
    sb3 = pytest.importorskip("stable_baselines3")
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)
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
        "resume.py basic --seed -1",
        "cleanrl_style.py --steps 3",
        "record_gif.py missing.pt missing.pt",
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(run, command, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        run(command)
    assert not list(tmp_path.iterdir())
