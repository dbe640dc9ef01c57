"""Stopping and resuming, and the folder as a stored format."""

import errno
import fcntl
import json
import os
import shlex
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vecenv
from tests.matrix import cases
from tests.media.support import environment
from tests.support import run_python
from vecenv.sampling import WorkerSampler, evaluate
from vecenv.train import load_policy
from vecenv.train._runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("torch_workers")

TRAIN = (
    "train CartPole-v1 --wrapper tests.train.envs:Sabotage --steps 2048 "
    "--set num_envs=4 workers=1 epochs=1 score_episodes=2 video_seconds=0"
)
BRIEF = "--steps 128 --set num_envs=2 workers=1 sampling=central score_episodes=1 video_seconds=0"
KEPT = Path(__file__).with_name("cartpole-format-1")


def assert_same_weights(ours, theirs):
    for name in ("latest.pt", "best.pt"):
        expected = torch.load(Path(theirs, name))
        torch.testing.assert_close(torch.load(Path(ours, name)), expected, rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@cases("name,more", [("SIGINT", "--recurrent")], [("SIGTERM", "sampling=central")])
def test_a_stopped_run_ends_with_the_weights_of_an_unbroken_one(command, name, more):
    command(f"{TRAIN} {more} --out unbroken")
    Path("signal").write_text(f"{name} trainer")
    assert "Saved at step 1," in command(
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
    train = f"{TRAIN} sampling=central --wrapper tests.train.envs:unrepeatable --out run"
    Path("signal").write_text("SIGTERM trainer")
    warning = command(train, status=143).partition("If this run is stopped")[2]
    assert "the checkpoint would not load" in warning
    assert "envs begin new episodes" in command(train)


def test_more_steps_go_on_even_if_the_replay_raises_and_nothing_else_changes_a_finished_run(
    command,
):
    train = f"train CartPole-v1 --out run {BRIEF}"
    command(train)
    with mock.patch.object(vecenv.VecEnv, "load_state", side_effect=LookupError("not this time")):
        printed = command(f"{train} --steps 256")
    assert "Resuming at step 128" in printed and "The cause: not this time" in printed
    rates = EventAccumulator("run/tensorboard").Reload().Scalars("train/learning_rate")
    assert [event.value for event in rates] == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])

    assert "steps is 256 there and 128 here" in command(train, status=1)
    Path("run/resume.pt").unlink()
    before = contents("run")
    assert "--init run" in command(f"{train} --steps 256", status=1)
    assert contents("run") == before


def test_without_restarts_no_action_is_played_twice(command, monkeypatch):
    def without_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", without_locks)
    train = f"train CartPole-v1 --wrapper tests.train.envs:Diary --out run {BRIEF} max_restarts=0"
    for steps in (128, 256):
        monkeypatch.setattr("vecenv.train._training._result", lambda *_: (0, mock.Mock(tasks={})))
        printed = command(f"{train} --steps {steps}")
        assert Path("diary").stat().st_size == steps
    assert "no action is played twice" in printed


def test_a_stalled_env_is_named_and_cannot_hold_off_sigterm(command, monkeypatch, caplog):
    monkeypatch.setattr("vecenv._engine.transport.worker_process._STALL_SECONDS", 0.3)
    monkeypatch.setattr("vecenv.train._runs.signals._SECONDS_TO_SAVE", 0.2)
    monkeypatch.setattr("vecenv.train._setup.envs._SECONDS_TO_CLOSE", 0.2)
    train = f"train CartPole-v1 --wrapper tests.train.envs:Stalls --out run {BRIEF}"
    assert "Stopped without a new save" in command(train, status=143)
    assert "Env 0 (in the process" in caplog.text and "worker_timeout" in caplog.text
    assert "overran worker_timeout=0.3 s" in command(
        f"{train} worker_timeout=0.3 max_restarts=0 --out timed", status=1
    )


def test_a_full_disk_names_the_file_and_keeps_the_last_save(command):
    train = f"train CartPole-v1 --out run {BRIEF}"
    command(train)
    weights = Path("run/latest.pt").read_bytes()
    Path("run/.resume.pt.draft").symlink_to("/dev/full")
    message = command(f"{train} --steps 256", status=1)
    assert "Cannot write run/resume.pt: No space left" in message
    assert Path("run/latest.pt").read_bytes() == weights
    assert "Resuming at step 128" in command(f"{train} --steps 256")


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
    with RunFolder("run").claimed():
        assert "Another vecenv train is running" in command(f"{TRAIN} --out run", status=1)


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


def test_format_2_still_plays_and_resumes(command):
    shutil.copytree(KEPT.with_name("doors-format-2"), "run")
    assert json.loads(command("eval run --json --greedy --episodes 4"))["mean_return"] > 8
    request = json.loads(Path("run/run.json").read_text())["request"]
    settings = " ".join(f"{name}={value}" for name, value in request["overrides"].items())
    printed = command(f"train tests.train.envs:Doors --out run --set {settings} steps=3200")
    assert "Resuming at step" in printed and "new episodes" not in printed


def zero_some_bytes(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 3 + 256] = bytes(256)
    path.write_bytes(data)


def replacing(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("trap was sprung",)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("latest.pt", lambda path: torch.save(Trap(), path), "holds more than tensors"),
        ("latest.pt", lambda path: path.write_bytes(path.read_bytes()[:99]), "is damaged"),
        ("latest.pt", lambda path: torch.save({"other": torch.ones(1)}, path), "another network"),
        ("latest.pt", zero_some_bytes, "latest.pt is damaged"),
        ("latest.pt", Path.unlink, "not saved yet"),
        ("run.json", Path.unlink, "has no run.json"),
        ("run.json", lambda path: path.write_text("[]"), "is damaged"),
        ("run.json", replacing('"version": 1', '"version": 4'), "Upgrade vecenv"),
        (
            "run.json",
            replacing('"gamma": 0.99', '"gamma": 9'),
            "gamma must be a number from 0 to 1",
        ),
        ("run.json", replacing('"clip"', '"clipp"'), "'clip' is missing"),
        ("run.json", replacing('"vector"', '"table"'), "run.json is damaged"),
    ],
)
def test_a_damaged_run_is_named_and_runs_no_code(command, name, damage, message):
    shutil.copytree(KEPT, "run")
    damage(Path("run", name))
    assert message in command("eval run", status=1)
    assert os.listdir() == ["run"]
