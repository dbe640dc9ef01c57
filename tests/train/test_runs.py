"""Stopping and resuming, and the folder as a stored format."""

import json
import os
import shlex
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vecenv
from tests.media.support import environment
from tests.support import run_python
from vecenv.sampling import WorkerSampler, evaluate
from vecenv.train import load_policy

pytestmark = pytest.mark.usefixtures("preloaded_workers")

TRAIN = (
    "train CartPole-v1 --wrapper tests.train.envs:Sabotage --steps 2048 "
    "--set num_envs=4 workers=2 epochs=1 score_episodes=2 video_seconds=0"
)
KEPT = Path(__file__).with_name("cartpole-format-1")


def assert_same_weights(ours, theirs):
    for name in ("latest.pt", "best.pt"):
        expected = torch.load(Path(theirs, name))
        torch.testing.assert_close(torch.load(Path(ours, name)), expected, rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "more"), [("SIGINT", "--recurrent"), ("SIGTERM", "sampling=central")]
)
def test_a_stopped_run_ends_with_the_weights_of_an_unbroken_one(command, name, more):
    command(f"{TRAIN} {more} --out unbroken")
    Path("signal").write_text(f"{name} trainer")
    assert "The same command resumes" in command(
        f"{TRAIN} {more} --out run", status=128 + signal.Signals[name]
    )
    assert "Resuming at step 1," in command(f"{TRAIN} {more} --out run")
    assert_same_weights("run", "unbroken")


def test_kills_of_the_trainer_or_a_worker_change_nothing(command):
    train = f"{TRAIN} save_seconds=0"
    assert "If this run is stopped" not in command(f"{train} --out unbroken")
    Path("signal").write_text("SIGKILL trainer")
    killed = run_python("-m", "vecenv", *shlex.split(train), "--out", "run", env=environment())
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    time.sleep(1)  # TensorBoard orders its files by the second in which they were made.
    assert "Resuming at step 1," in command(f"{train} --out run")
    assert_same_weights("run", "unbroken")
    events = EventAccumulator("run/tensorboard").Reload().Scalars("train/value_loss")
    steps = [event.step for event in events]
    assert steps == sorted(set(steps)) and steps[-1] == 2048

    Path("obeyed").unlink()
    Path("signal").write_text("SIGKILL worker")
    command(f"{train} --out healed")
    assert Path("obeyed").exists()
    assert_same_weights("healed", "unbroken")

    before = contents("healed")
    assert "steps/s" not in command(f"{train} --out healed")
    assert contents("healed") == before


def test_envs_that_cannot_resume_say_so(command):
    train = f"{TRAIN} --wrapper tests.train.envs:unrepeatable --out run"
    Path("signal").write_text("SIGTERM trainer")
    warning = command(train, status=143).partition("If this run is stopped")[2]
    assert "the checkpoint would not load" in warning
    assert "envs begin new episodes" in command(train)


def test_a_folder_that_holds_something_else_is_left_alone(command):
    shutil.copytree(KEPT, "run")
    Path("mine").mkdir()
    Path("mine/best.pt").write_text("precious")
    before = contents(".")
    message = command("train CartPole-v1 --out run --seed 3 --kwarg a=1", status=1)
    assert "holds another run" in message and "seed is not given there and 3 here" in message
    assert "holds best.pt" in command("train CartPole-v1 --out mine", status=1)
    assert contents(".") == before


def test_two_trainers_do_not_share_a_folder(command):
    from vecenv.train._run import claimed

    ready, held = os.pipe()
    if not (pid := os.fork()):
        try:
            with claimed(Path("run")):
                os.write(held, b".")
                signal.pause()
        finally:
            os._exit(0)
    try:
        os.read(ready, 1)
        assert "Another vecenv train is running" in command(f"{TRAIN} --out run", status=1)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def test_format_1_still_plays_and_resumes(command):
    before = torch.get_rng_state()
    policy = load_policy(KEPT, "best", greedy=True)
    assert torch.equal(torch.get_rng_state(), before)
    with vecenv.make("CartPole-v1", 4) as envs:
        assert evaluate(envs, policy, 4).mean > 100
        assert WorkerSampler(envs, policy, seed=0).steps(8).actions.dtype == np.int64
    shutil.copytree(KEPT, "run")
    request = json.loads(Path("run/run.json").read_text())["request"]
    settings = " ".join(f"{name}={value}" for name, value in request["overrides"].items())
    printed = command(f"train CartPole-v1 --out run --set {settings}")
    assert "Resuming at step" in printed and "new episodes" not in printed


class Trap:
    def __reduce__(self):
        return os.mkdir, ("trap was sprung",)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("latest.pt", lambda path: torch.save(Trap(), path), "holds more than tensors"),
        ("latest.pt", lambda path: path.write_bytes(path.read_bytes()[:99]), "is damaged"),
        ("latest.pt", lambda path: torch.save({"other": torch.ones(1)}, path), "another network"),
        ("latest.pt", Path.unlink, "not saved yet"),
        ("run.json", Path.unlink, "has no run.json"),
        ("run.json", lambda path: path.write_text("[]"), "is damaged"),
        (
            "run.json",
            lambda path: path.write_text(path.read_text().replace('"version": 1', '"version": 2')),
            "Upgrade vecenv",
        ),
    ],
)
def test_a_damaged_run_is_named_and_runs_no_code(command, name, damage, message):
    shutil.copytree(KEPT, "run")
    damage(Path("run", name))
    assert message in command("eval run", status=1)
    assert os.listdir() == ["run"]
