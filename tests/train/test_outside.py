"""Envs that act on the world, such as a robot, must see no action twice."""

import collections
import ctypes
import os
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.interruptions import kill
from tests.matrix import cases
from tests.train.envs import Robot
from vecenv.train import train

pytestmark = pytest.mark.usefixtures("torch_workers")

BRIEF = {"num_envs": 2, "workers": 1, "rollout_steps": 16, "epochs": 1, "max_episode_steps": 500}
BRIEF |= {"score_episodes": 1, "video_seconds": 0}


@pytest.fixture
def service():
    """A server on the loopback. Its `moves` count how often each line has come."""

    class Listener(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                server.moves[line] += 1
                self.wfile.write(b"!")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Listener) as server:
        server.moves, server.daemon_threads = collections.Counter(), True
        server.port = server.server_address[1]
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def train_through_a_crash_and_a_resume(service, line, **settings):
    kwargs = {"port": service.port, "line": line, "dies_at": 41}
    in_training = collections.Counter()

    def note_moves(_):
        in_training.update(service.moves)
        service.moves.clear()

    settings |= BRIEF | {"env_kwargs": kwargs, "on_update": note_moves}
    for steps in (128, 256):
        train(Robot, "run", steps=steps, **settings)
        service.moves.clear()  # The episodes of a score are new ones, but share their seeds.
    assert len(in_training) > 5
    assert Path("died").exists()
    return {move: count for move, count in in_training.items() if count > 1}


@pytest.mark.parametrize("line", ["kept", "each step", "late"])
def test_a_default_run_plays_no_action_twice(service, line, capfd):
    assert train_through_a_crash_and_a_resume(service, line) == {}
    printed = "".join(capfd.readouterr())
    assert "No action is played twice" in printed and "replay=true" in printed
    if line != "late":
        assert printed.index("No action is played twice") < printed.index("steps/s")


def test_the_setting_allows_replays(service, capfd):
    assert train_through_a_crash_and_a_resume(service, "kept", replay=True)
    assert "played twice" not in "".join(capfd.readouterr())


class Reaches(gymnasium.Wrapper):
    def __init__(self, env, way):
        super().__init__(env)
        self.way = way
        self.held = {
            "pipe": os.pipe,
            "terminal": os.openpty,
            "socket": socket.socket,
            "child": lambda: subprocess.Popen(["sleep", "60"]),
            "a thread's child": self.start_child_from_thread,
        }.get(way, list)()

    def start_child_from_thread(self):
        self.thread = ThreadPoolExecutor(1)
        return self.thread.submit(subprocess.Popen, ["sleep", "60"]).result()

    def step(self, action):
        if self.way == "command":
            subprocess.run(["true"], check=True)
        elif self.way == "socket in C":
            os.close(ctypes.CDLL(None).socket(socket.AF_INET, socket.SOCK_STREAM, 0))
        elif self.way == "device":
            Path("/dev/full").open("rb").close()
        elif self.way == "file":
            Path("log").write_text("step")
        return self.env.step(action)


@pytest.mark.parametrize(
    ("way", "why"),
    [
        ("pipe", "holds a pipe"),
        ("terminal", "holds the device /dev/pt"),
        ("socket", "holds a socket"),
        ("child", "child process"),
        ("a thread's child", "child process"),
        ("command", "starts a process"),
        ("socket in C", "uses a socket"),
        ("device", "opens /dev/full"),
    ],
)
def test_each_way_out_is_known_before_the_first_step(way, why):
    wrappers = [lambda env: Reaches(env, way)]
    with vecenv.make("CartPole-v1", 1, wrappers=wrappers, max_restarts=1, replay="auto") as envs:
        assert why in envs.why_no_replay()
        envs.reset(seed=0)
        with pytest.raises(vecenv.VecEnvError, match=f"{why}.*replay=True"):
            envs.save_state("checkpoint")


@cases("env", ["CartPole-v1", "doom/basic"], ["HalfCheetah-v5", "ALE/Pong-v5", "VizdoomBasic-v1"])
def test_envs_that_stay_inside_are_replayed(env):
    wrappers = [lambda env: Reaches(env, "file")]
    with vecenv.make(env, 1, wrappers=wrappers, max_restarts=1, replay="auto") as envs:
        envs.reset(seed=0)
        for _ in range(5):
            envs.step(envs.action_space.sample())
        kill(envs, 0)
        assert not np.any(envs.step(envs.action_space.sample())[3])
        assert envs.restart_count == 1 and envs.why_no_replay() == ""
