import shutil
import sys

import gymnasium
import pytest

from tests.media.support import Counter, environment
from tests.support import ROOT, run_python
from vecenv._cli import main

pytestmark = pytest.mark.usefixtures("preloaded_workers")


class TextOnly(Counter):
    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012


class Blank(Counter):
    def render(self):
        return None


class Unwritten(Counter):
    render = gymnasium.Env.render


def takes_no_mode():
    return Counter(render_mode=None)


def rejects_the_mode(render_mode=None):
    if render_mode:
        raise ValueError("No pictures here.")
    return takes_no_mode()


def registered_as_text(**options):
    return gymnasium.make(gymnasium.envs.registration.EnvSpec("Text-v0", TextOnly), **options)


def without_pygame(env):
    sys.modules["pygame"] = None
    return env


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("takes_no_mode", "its render_mode is None. Let its class or factory take render_mode="),
        ("rejects_the_mode", "raised ValueError: No pictures here. Let its class"),
        ("registered_as_text", "its render modes are ['ansi']. Let its class"),
        ("Blank", "render() returned None. Let render() return an RGB array"),
        ("Unwritten", "render() raised NotImplementedError. Let render() return"),
    ],
)
def test_watch_says_the_cure_in_one_line(tmp_path, capfd, factory, message):
    assert main(["watch", f"{__name__}:{factory}", "--out", str(tmp_path / "a.mp4")]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert f"{factory} cannot be rendered: " in line and message in line
    assert not (tmp_path / "a.mp4").exists()


@pytest.mark.parametrize("command", ["watch {run} --out", "eval {run} --episodes 1 --video"])
def test_a_run_without_pygame(tmp_path, capfd, command):
    pytest.importorskip("torch")
    run = shutil.copytree(ROOT / "tests/train/cartpole-format-1", tmp_path / "run")
    arguments = [*command.format(run=run).split(), str(tmp_path / "a.mp4")]
    assert main([*arguments, "--wrapper", f"{__name__}:without_pygame"]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.endswith("be rendered: it needs pygame. Install it with: pip install pygame-ce")


@pytest.mark.parametrize("chosen", [{}, {"MUJOCO_GL": "disable"}])
def test_mujoco_without_a_display(tmp_path, chosen):
    pytest.importorskip("mujoco")
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")
    headless = {name: value for name, value in environment().items() if name not in hidden}
    command = f"-m vecenv watch Hopper-v5 --out {tmp_path}/a.mp4"
    result = run_python(*command.split(), env=headless | chosen)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "set MUJOCO_GL=egl" in line
