"""The race against env-vizdoom-turbo, with a stand-in for that package."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from benchmarks.section import Options
from benchmarks.sections import doom
from benchmarks.turbo import turbo
from tests.support import ROOT, run_python

STAND_IN = """
import os, tempfile
import gymnasium, numpy as np

__version__ = "9.9"

def scenario_buttons(config):
    return ("LEFT", "RIGHT")

class EnvViZDoomTurboVecEnv:
    _games, _native_stepper = (), None

    def __init__(self, config, num_envs, **keywords):
        os.write(1, b"An engine's banner\\n")
        os.mkdir("_vizdoom")
        tempfile.mkdtemp()
        self.num_envs = num_envs
        self.action_space = gymnasium.spaces.MultiDiscrete([4] * num_envs)
        self.ended = np.zeros(num_envs, bool)

    def reset(self, seed=None, options=None):
        if options:
            assert (options["reset_mask"] == self.ended).all()
        self.ended = np.zeros(self.num_envs, bool)

    def step(self, actions):
        assert not self.ended.any()
        self.ended = actions < 2
        return None, None, actions == 0, actions == 1, {}

    def close(self):
        pass
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    """An interpreter with our packages and the stand-in, started from an empty folder."""
    home, work = tmp_path / "venv", tmp_path / "work"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "env_vizdoom_turbo.py").write_text(STAND_IN)
    work.mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("TMPDIR", str(work))
    return str(home / "bin/python")


@pytest.mark.parametrize(
    ("path", "message"),
    [(sys.executable, "cannot import env-vizdoom-turbo"), ("no/python", "cannot run")],
    ids=["without the package", "missing"],
)
def test_an_unusable_interpreter_is_refused_before_measuring(path, message, tmp_path):
    out = tmp_path / "results.json"
    process = run_python("-m", "benchmarks", "doom", "--turbo-python", path, "-o", out, cwd=ROOT)
    assert process.returncode == 2
    assert message in process.stderr
    assert not out.exists()


def test_the_peer_is_raced_reported_and_leaves_nothing(python, monkeypatch):
    monkeypatch.setattr(doom, "_GAMES", 1)
    monkeypatch.setattr(doom, "_OURS", {"vecenv": {}})
    children = set(psutil.Process().children())
    rows = doom.jobs(None)[0](Options(1, (), (), python))
    assert set(psutil.Process().children()) <= children
    assert not list(Path.cwd().iterdir())
    (row,) = rows.values()
    rates = row["steps_per_second"]
    ours = ["vecenv", "vecenv, on its engine"]
    assert row["ratios"] == {name: rates[name] / rates["env-vizdoom-turbo"] for name in ours}
    assert "frames were the same" in doom.report(rows)
    assert "multiple of env-vizdoom-turbo 9.9" in doom.report(rows)
    assert "not measured" not in doom.report(rows)
    assert "not measured" in doom.report({"alone": {"steps_per_second": {"vecenv": 1}}})


def test_a_peer_off_its_native_path_is_not_raced(python, capfd):
    workload = {"config": "basic", "resolution": "320x240", "num_envs": 1}
    with pytest.raises(RuntimeError, match="exit code 1"), turbo(python, workload):
        pass
    assert "not using its native path" in capfd.readouterr().err
