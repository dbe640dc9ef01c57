"""The table of `vecenv eval` over many runs, and the panels of `vecenv plot`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.train.test_tasks import BRIEF, pays
from vecenv._cli import main
from vecenv._cli._curves import load_curves
from vecenv.train import train

pytestmark = pytest.mark.usefixtures("torch_workers")
TASKS = {"=small": pays("room=0"), "large": pays("room=1,pay=100")}


def test_runs_are_grouped_by_all_but_their_seed(capfd, monkeypatch):
    def printed(*words):
        assert main([*words]) == 0
        return capfd.readouterr().out

    monkeypatch.setattr("vecenv.train._training._result", lambda *_: (0, None))
    brief = BRIEF | {"sampling": "central", "max_restarts": 0}
    for seed in (2, 1):
        train(TASKS, f"runs/ppo{seed}", seed=seed, **brief)
    train(TASKS, "runs/a2c", algo="a2c", test={"new": pays("room=2")}, eval_steps=64, **brief)
    train(TASKS, "runs/stopped", seed=3, on_update=lambda _: True, **brief)
    Path("runs/notes.txt").touch()
    runs = [*map(str, sorted(Path("runs").iterdir()))]

    a2c, ppo, stopped = json.loads(printed("eval", *runs, "runs/a2c", "--episodes", "9", "--json"))
    assert a2c["settings"] == {"algo": "a2c", "stopped_at": None}
    assert (ppo["seeds"], ppo["runs"]) == ([1, 2], ["runs/ppo1", "runs/ppo2"])
    assert stopped["settings"] == {"algo": "ppo", "stopped_at": 32}
    assert a2c["tasks"]["new"]["held_out"] and "new" not in ppo["tasks"]
    assert a2c["tasks"]["large"]["confidence_interval"] == [None, None]
    alone = json.loads(printed("eval", "runs/ppo2", "--episodes", "9", "--json"))["tasks"]
    large = ppo["tasks"]["large"]
    assert large["returns"][1] == alone["large"]["mean_return"]
    margin = 12.7062 * np.ptp(large["returns"]) / 2
    assert large["confidence_interval"] == pytest.approx(
        np.mean(large["returns"]) + np.array([-margin, margin])
    )

    shutil.rmtree("runs/stopped")
    header, _, row = csv.reader(printed("eval", "runs", "--episodes", "9", "--csv").splitlines())
    assert header[:3] == ["algo", "seeds", "'=small mean"] and header[5] == "large mean"
    assert (row[:2], float(row[5]), row[8:]) == (["ppo", "1 2"], large["mean_return"], [""] * 3)
    header, first, *_ = printed("eval", "runs/a2c", "runs/ppo1", "--episodes", "1").splitlines()
    assert header.split() == ["Settings", "Seeds", "=small", "large", "new", "(held", "out)"]
    assert first.startswith("algo=a2c  0")

    printed("plot", "runs", "--out", "curves.svg")
    drawn = Path("curves.svg").read_text()
    assert all(text in drawn for text in ("algo=a2c", "algo=ppo (2 seeds)", "new (held out)"))
    for window in (None, 10):
        small, large = load_curves([Path("runs/ppo1")], "return", window)
        assert (small.task, large.task) == (*TASKS,) and large.means.steps[-1] == 96
        assert small.means.values.max() <= 1 < large.means.values.max()
