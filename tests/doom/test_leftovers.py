import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import vizdoom

import vecenv
from tests.doom.support import SCENARIOS, engines, write_config
from tests.support import ROOT, alive, eventually

SCRIPT = """
import vecenv
envs = vecenv.make({env!r}, 1, num_workers={workers})
envs.reset(seed=0)
print("ready", flush=True)
if input() == "raise":
    raise RuntimeError
"""


def shared_files(arguments):
    instance = arguments[arguments.index("+viz_instance_id") + 1]
    return [Path(f"/dev/shm/ViZDoom{kind}{instance}") for kind in ("SM", "MQCtr", "MQDoom")]


@pytest.mark.parametrize(
    ("env", "workers", "ending"),
    [
        *[("doom/basic", 1, how) for how in ("end", "raise", "SIGTERM", "SIGKILL", "start-up")],
        *[("doom/basic", 0, how) for how in ("SIGKILL", "start-up")],
        ("VizdoomBasic-v1", 1, "SIGKILL"),
    ],
)
def test_nothing_outlives_a_script_that_never_closes(tmp_path, env, workers, ending):
    temporary = tmp_path / "temporary files"
    temporary.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT.format(env=env, workers=workers)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(temporary), "PYTHONPATH": str(ROOT)},
        text=True,
    ) as owner:
        if ending == "start-up":
            assert eventually(lambda: engines(owner.pid), 30)
        else:
            assert owner.stdout.readline() == "ready\n"
        family = psutil.Process(owner.pid).children(recursive=True)
        files = shared_files(engines(owner.pid)[0].cmdline())
        if ending in ("end", "raise"):
            owner.communicate(ending)
        else:
            owner.send_signal(signal.SIGTERM if ending == "SIGTERM" else signal.SIGKILL)

    def left():
        processes = [process for process in family if alive(process.pid)]
        return [*processes, *filter(Path.exists, files), *temporary.iterdir()]

    assert eventually(lambda: not left()), left()
    assert os.listdir() == [temporary.name]


def test_an_engine_that_fails_to_start_leaves_nothing(tmp_path):
    noting = tmp_path / "engine"
    noting.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/arguments\nexec {vizdoom.exe_path} "$@"')
    noting.chmod(0o700)
    settings = f"vizdoom_path = engine\ndoom_scenario_path = {SCENARIOS}/cig.wad"
    with pytest.raises(ValueError, match="If it is a deathmatch map, pass bots=n"):
        vecenv.make(write_config(tmp_path / "my.cfg", settings), 1)
    assert not any(map(Path.exists, shared_files((tmp_path / "arguments").read_text().split())))


def test_eight_games_start_at_once_from_a_read_only_folder(tmp_path, monkeypatch):
    folder = tmp_path / "mes scénarios"
    write_config(folder / "niveau été.cfg", "doom_scenario_path = carte été.wad")
    (folder / "basic.wad").rename(folder / "carte été.wad")
    here = tmp_path / "empty"
    here.mkdir(mode=0o555)
    monkeypatch.chdir(here)
    # Permissions do not bind root, but any write would change a folder's time.
    times = [path.stat().st_mtime_ns for path in (here, folder)]
    with vecenv.make("../mes scénarios/niveau été.cfg", 8, num_workers=8) as envs:
        envs.reset(seed=0)
        assert envs.step([0] * 8)[1].tolist() == [-1] * 8
        files = [file for engine in engines() for file in shared_files(engine.cmdline())]
        assert len(files) == 24 and not any(map(Path.exists, files))
    assert [path.stat().st_mtime_ns for path in (here, folder)] == times
