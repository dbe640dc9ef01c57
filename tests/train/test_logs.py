"""After any resume, each episode is in a run's logs once."""

import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.matrix import cases
from vecenv.train import train
from vecenv.train._learning import loop
from vecenv.train._runs.resume import log_ends, rewind_logs

pytestmark = pytest.mark.usefixtures("torch_workers")
QUICK = {"steps": 768, "num_envs": 4, "workers": 1, "epochs": 1, "compile": False}
QUICK |= {"score_episodes": 1, "video_seconds": 0}


class Crash(Exception):
    """It leaves the folder as a kill does, with no further save."""


def crash_at(steps):
    def on_update(figures):
        if figures["steps"] == steps:
            raise Crash

    return on_update


def episodes_in(run):
    """Each one's env, return and length."""
    return sorted(
        (path.name.partition(".")[0], *row.split(",")[:2])
        for path in Path(run, "logs").iterdir()
        for row in path.read_text().splitlines()[2:]
    )


def assert_logged_once(run):
    events = EventAccumulator(f"{run}/tensorboard", purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("train/kl")] == [*range(128, 769, 128)]
    assert len(episodes_in(run)) == json.loads(Path(run, "curve.json").read_text())[-1]["episodes"]


@cases(
    "sampling,max_restarts",
    [("workers", 100)],
    [("workers", 0), ("central", 100), ("central", 0)],
)
def test_crashes_and_a_stop_leave_each_episode_logged_once(sampling, max_restarts):
    options = QUICK | {"sampling": sampling, "max_restarts": max_restarts}
    with pytest.raises(Crash):
        train("CartPole-v1", "run", on_update=crash_at(512), **options)
    train("CartPole-v1", "run", on_update=lambda figures: figures["steps"] == 384, **options)
    with pytest.raises(Crash):
        train("CartPole-v1", "run", on_update=crash_at(640), **options)
    train("CartPole-v1", "run", **options)
    assert_logged_once("run")
    if max_restarts:
        train("CartPole-v1", "whole", **options)
        assert episodes_in("run") == episodes_in("whole")


@pytest.mark.matrix
def test_a_crash_right_after_a_save_loses_no_event(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(loop, "publish", lambda run, state: crash_at(128)(state))
        train("CartPole-v1", "run", **QUICK)
    train("CartPole-v1", "run", **QUICK)
    assert_logged_once("run")


def test_a_rewind_spares_what_the_user_has_written(tmp_path):
    def write(texts):
        for name, text in texts.items():
            (tmp_path / "logs" / f"{name}.monitor.csv").write_text(text)

    def read():
        return {p.name.removesuffix(".monitor.csv"): p.read_text() for p in tmp_path.glob("logs/*")}

    (tmp_path / "logs").mkdir()
    write({"0": "1,1\n", "1": "1,1\n", "2": "1,1\n"})
    ends = log_ends(tmp_path)
    later = {"0": "1,1\n2,2\n", "1": "1.00;1.00\n", "2": "", "0.1": "3,3\n", "copy": "4,4\n"}
    write(later)
    rewind_logs(tmp_path, None)
    assert read() == later
    rewind_logs(tmp_path, ends)
    assert read() == {"0": "1,1\n", "1": "1.00;1.00\n", "2": "", "copy": "4,4\n"}
