import dataclasses
import json
import math
import signal

import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results

import vecenv
from tests.envs import Counter, factories, play
from tests.support import ROOT, run_python

pytestmark = pytest.mark.usefixtures("preloaded_workers")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_three_step_episodes_log_three(mode, tmp_path):
    with vecenv.VecEnv([Counter] * 3, autoreset_mode=mode, log_dir=tmp_path) as envs:
        play(envs, 1)
        envs.reset(options={"reset_mask": np.array([False, True, False])})
        ended = 0
        for _ in range(20):
            over = envs.step([0] * 3)[2]
            ended += over.sum()
            if mode == "Disabled" and over.any():
                envs.reset(options={"reset_mask": over})
        stats, empty = envs.log(), envs.log()
    assert (stats.episodes, stats.mean_return, stats.mean_length) == (ended, 3, 3)
    assert stats.returns.tolist() == stats.lengths.tolist() == [3] * ended
    assert set(stats.env_ids) == {0, 1, 2}
    assert empty.episodes == 0 and math.isnan(empty.mean_return) and math.isnan(empty.mean_length)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.episodes = 0
    rows = load_results(str(tmp_path))
    assert rows["r"].tolist() == rows["l"].tolist() == [3] * ended


def test_counts_are_exact_beyond_the_kept_episodes():
    with vecenv.VecEnv(factories(Counter, 100, length=1), autoreset_mode="SameStep") as envs:
        envs.set_attr("pay", 111)
        play(envs, 10)
        envs.set_attr("pay", 1)
        play(envs, 100)
        stats = envs.log()
    assert (stats.episodes, stats.mean_return) == (11_000, 11)
    assert stats.returns.tolist() == [1] * 10_000


def test_a_later_run_gets_its_own_files(tmp_path):
    for _ in range(3):
        with vecenv.make(Counter, 1, log_dir=tmp_path, env_index_offset=4, frame_skip=3) as envs:
            play(envs, 1)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["4.1.monitor.csv", "4.2.monitor.csv", "4.monitor.csv"]
    header, columns, row = (tmp_path / "4.monitor.csv").read_text().splitlines()
    assert json.loads(header[1:])["frame_skip"] == 3
    assert columns == "r,l,t" and row.startswith("3.0,1,")


def test_an_unwritable_log_dir(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Cannot write episode logs in .*file/logs"):
        vecenv.VecEnv([Counter], log_dir=tmp_path / "file" / "logs")


SCRIPT = """
import os, resource, signal, vecenv
from tests.envs import Counter, play
envs = vecenv.VecEnv([Counter], log_dir={folder!r})
{rest}
"""


def test_rows_survive_a_kill(tmp_path):
    rest = "play(envs, 7); os.kill(os.getpid(), 9)"
    result = run_python("-c", SCRIPT.format(folder=str(tmp_path), rest=rest), cwd=ROOT)
    assert result.returncode == -signal.SIGKILL
    assert load_results(str(tmp_path))["r"].tolist() == [3, 3]


def test_a_full_disk_leaves_whole_rows(tmp_path):
    rest = "resource.setrlimit(resource.RLIMIT_FSIZE, (400, 400)); play(envs, 1000)"
    result = run_python("-c", SCRIPT.format(folder=str(tmp_path), rest=rest), cwd=ROOT)
    assert "Cannot write episode logs" in result.stderr
    assert (tmp_path / "0.monitor.csv").read_bytes().endswith(b"\r\n")
    assert set(load_results(str(tmp_path))["l"]) == {3}
