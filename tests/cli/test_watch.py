import sys

import pytest

from tests.media.support import (
    counter_plays,
    environment,
    levels,
    press_q,
    read_video,
    running_on,
    x_server,
)
from tests.support import run_python
from vecenv._cli import main

pytestmark = pytest.mark.usefixtures("preloaded_workers")

FACTORIES = """
import gymnasium
from tests.media.support import Counter
gymnasium.register("Mine-v0", Counter)
instance = Counter()
def make():
    return Counter()
def blind():
    return Counter(render_mode=None)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_envs.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path


@pytest.mark.parametrize("env", ["my_envs:make", "my_envs:Mine-v0"])
def test_records_an_env_from_the_working_directory(folder, env):
    # With -P, as in the installed script, Python does not search the working directory.
    command = f"-P -m vecenv watch {env} --num-envs 1 --seconds 0.1 --out clip.mp4"
    result = run_python(*command.split(), env=environment())
    assert result.stdout == "Wrote 4 frames to clip.mp4\n", result.stderr
    assert levels(folder / "clip.mp4") == [0, 20, 40, 60]


@pytest.mark.parametrize(("env", "package"), [("doom/basic", "vizdoom"), ("ALE/Pong-v5", "ale_py")])
def test_records_real_games(folder, env, package):
    pytest.importorskip(package)
    command = f"-m vecenv watch {env} --num-envs 1 --frame-skip 5 --seconds 1 --out clip.webm"
    result = run_python(*command.split(), env=environment())
    assert result.returncode == 0, result.stderr
    video = read_video(folder / "clip.webm")
    assert len(video.frames) == video.fps
    assert video.frames.std() > 10


def test_shows_the_grid_in_a_window_until_q():
    command = "-m vecenv watch tests.media.support:Counter --speedup 0.2"
    with x_server() as server, running_on(server, *command.split()) as child:
        assert counter_plays(server)
        press_q(server)
        assert child.wait(10) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent:make", "no module absent"),
        ("my_envs:absent", "neither defines 'absent'"),
        ("my_envs:instance", "function or class"),
        ("my_envs.py:make", "such as my_envs"),
        (":make", "ENV is a Gymnasium id"),
        ("my_envs:blind --num-envs 1", "render_mode='rgb_array'"),
        ("CartPol-v1 --num-envs 1", "CartPole"),
        ("doom/basik --num-envs 1", "basic"),
        ("CartPole-v1 --out clip.avi", ".mp4"),
        ("CartPole-v1 --seconds 0", "--seconds must be"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(folder, capsys, arguments, message):
    assert main(["watch", *arguments.split()]) == 1
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error


def test_traceback_on_request(folder):
    with pytest.raises(ModuleNotFoundError):
        main(["--traceback", "watch", "absent:make"])
