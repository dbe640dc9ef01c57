import contextlib
import os
import shutil
import signal
from pathlib import Path

import psutil
import vizdoom

from tests.support import alive, eventually

SCENARIOS = Path(vizdoom.scenarios_path)
IDLE, ATTACK, RIGHT, LEFT = 0, 1, 2, 4
# One of each kind: plain, with sound, with text, with deaths, with bots, with deltas, a whole game.
UNLIKE_SCENARIOS = [
    "basic",
    "basic_audio",
    "basic_notifications",
    "deadly_corridor",
    "cig",
    "deathmatch",
    "freedoom2",
]


def write_config(path, extra=""):
    """Copy the scenario `basic`, with `extra` settings that override its own."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(SCENARIOS / "basic.wad", path.parent)
    path.write_text(f"{(SCENARIOS / 'basic.cfg').read_text()}\n{extra}\n", "utf-8")
    return path


def raw_game(scenario="basic", started=False, screen_format="GRAY8"):
    game = vizdoom.DoomGame()
    game.load_config(str(SCENARIOS / f"{scenario}.cfg"))
    game.set_window_visible(False)
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    game.set_screen_format(vizdoom.ScreenFormat.__members__[screen_format])
    if started:
        game.init()
    return game


def episode(env, seed, steps=1000, action=None):
    """The first observation, then each step's result, under one action or seeded random ones."""
    env.action_space.seed(seed)
    results = [env.reset(seed=seed)]
    for _ in range(steps):
        results.append(env.step(env.action_space.sample() if action is None else action))
        if any(results[-1][2:4]):
            break
    return results


def play(envs, steps, seed=None):
    envs.action_space.seed(0)
    first = [] if seed is None else [envs.reset(seed=seed)]
    return first + [envs.step(envs.action_space.sample()) for _ in range(steps)]


def ends(results):
    return sum(int((step[2] | step[3]).sum()) for step in results if len(step) == 5)


def engines(owner_pid=None):
    """By command line, as the script that launches an engine has the same process name."""
    found = []
    for child in psutil.Process(owner_pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # One of the launcher's brief helpers.
            if "".join(child.cmdline()[:1]).endswith("/vizdoom") and alive(child.pid):
                found.append(child)
    return found


def kill_engine(owner_pid=None):
    pid = engines(owner_pid)[0].pid
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not psutil.pid_exists(pid))
