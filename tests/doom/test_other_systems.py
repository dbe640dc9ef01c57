"""Without what only Linux has, and with process ids that have passed to others."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import psutil
import pytest
import vizdoom

import vecenv
from tests.doom.match_support import needs_namespaces
from tests.doom.support import kill_engine, write_config
from tests.support import ROOT, eventually
from vecenv._core import processes
from vecenv.doom import DoomMatch

WITHOUT_PROC = """
import glob, os, signal, vecenv
from vecenv.doom import DoomEnv
assert not os.listdir("/proc")
del os.waitid, os.pidfd_open

folders = glob.glob("/tmp/vecenv-doom-*/link")
with DoomEnv("my maps/my.cfg", variables=["POSITION_X"], demo_dir="my demos") as env:
    env.reset(seed=0)
    assert env.get_game_variables()["POSITION_X"] == -384
    env.step(0)
assert len(glob.glob("my demos/*.lmp")) == 1
with DoomEnv("multi_duel", bots=1) as env:
    env.reset(seed=0)
with vecenv.make("CartPole-v1", 1, max_restarts=1, context="fork") as envs:
    envs.reset(seed=0)
    envs.step([0])
    os.kill(envs.worker_pids[0], signal.SIGKILL)
    assert not envs.step([0])[3] and envs.restart_count == 1
print(*set(glob.glob("/tmp/vecenv-doom-*/link")) - set(folders))
"""


@pytest.fixture
def bystander():
    """A child in our own group, which any signal of vecenv's would end."""
    with subprocess.Popen(["sleep", "100"]) as process:
        yield process
        process.kill()


def was_signalled(process):
    process.terminate()
    return process.wait() != -signal.SIGTERM


@needs_namespaces
def test_doom_and_healing_work_without_proc_and_waitid(tmp_path):
    write_config(tmp_path / "my maps/my.cfg", "doom_scenario_path = empty\ngame_args = -file basic")
    (tmp_path / "my maps/empty.wad").write_bytes(b"PWAD\0\0\0\0\x0c\0\0\0")
    # Without /proc, Linux's loader does not find the libraries that lie beside the engine.
    libraries = Path(vizdoom.install_path).with_name("vizdoom.libs")
    hide_proc = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    result = subprocess.run(
        [*hide_proc, sys.executable, "-c", WITHOUT_PROC],
        env=os.environ | {"LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode == 0, result.stderr
    assert not any(map(os.path.lexists, result.stdout.split()))


def test_a_match_says_that_only_linux_has_namespaces(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(RuntimeError, match=r"only Linux has those.*network='host'"):
        DoomMatch("cig")


def test_a_dead_engines_id_gets_no_signal(doom, bystander):
    env = doom("multi_duel", bots=1)
    process = env._game.launcher._process
    kill_engine()
    process._instance = process.instance()._replace(pid=bystander.pid)
    assert not env._game.is_alive()
    process.send_signal(signal.SIGKILL)
    env.reset(seed=0)
    assert not was_signalled(bystander)


class Stuck(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(100)


def test_a_threads_id_that_is_no_process_id_gets_no_signal(monkeypatch, bystander):
    monkeypatch.setattr(threading, "get_native_id", lambda: bystander.pid)
    keywords = {"num_workers": 1, "threads": 2, "worker_timeout": 0.3, "context": "fork"}
    with vecenv.make("CartPole-v1", 2, wrappers=[Stuck], **keywords) as envs:
        envs.reset(seed=0)
        with pytest.raises(vecenv.WorkerTimeout):
            envs.step([0, 0])
    assert not was_signalled(bystander)


@pytest.mark.parametrize("is_daemon", [False, True])
def test_a_group_whose_leader_has_ended_is_told_from_a_strangers(is_daemon):
    how = {"start_new_session": True} if is_daemon else {"process_group": 0}
    script = "sleep 100 > /dev/null & echo $!"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, **how) as leader:
        member = psutil.Process(int(leader.stdout.read()))
    try:
        assert processes.is_strangers_group(leader.pid, os.getsid(0)) == is_daemon
    finally:
        member.kill()
    assert eventually(lambda: processes.exit_code(member.pid) is not None)
