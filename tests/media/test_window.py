import re
import signal
import struct
import sys

import numpy as np
import pytest

from tests.media.support import area_of, environment, running_on, skip_without_windows, x_server
from tests.support import eventually, run_script
from vecenv._core.imports import load_cv2
from vecenv._media import window

ORANGE, BLUE = (250, 120, 10), (10, 60, 240)
PICTURE = np.zeros((8, 8, 3), np.uint8)


def test_window_shows_the_pixels_until_closed():
    script = f"""
        import select, sys, numpy as np
        from vecenv._media.window import Window
        window = Window()
        picture = np.array([[{ORANGE}] * 200 + [{BLUE}] * 100] * 150, np.uint8)
        while not select.select([sys.stdin], [], [], 0.02)[0]:
            window.show(picture)
        assert not window.dismissed
        window.close()
        window.close()
        sys.stdin.read()
    """
    with x_server() as server, running_on(server, "-c", script) as child:
        assert eventually(lambda: (area_of(BLUE, server) or ())[2:] == (150, 100), 20)
        top, left, _, _ = area_of(BLUE, server)
        assert area_of(ORANGE, server) == (top, left - 200, 150, 200)
        child.stdin.write(b"\n")
        child.stdin.flush()
        assert eventually(lambda: area_of(BLUE, server) is None)
        child.stdin.close()
        assert child.wait() == 0


def test_qt_claims_events_through_the_systems_library(tmp_path):
    """The wheel's own copy leaves them to Xlib, which drops some, but only by a race."""
    script = """
        import os, numpy as np
        from vecenv._media.window import Window
        Window().show(np.zeros((8, 8, 3), np.uint8))
        print(os.getpid())
    """
    with x_server() as server:
        tracing = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": str(tmp_path / "linked")}
        pid = int(run_script(script, env=environment(DISPLAY=server.display, **tracing)))
    linked = (tmp_path / f"linked.{pid}").read_text()
    assert re.findall(r"to \S*/(\S+) .*`XSetEventQueueOwner'", linked) == ["libX11-xcb.so.1"]


def test_no_display(monkeypatch):
    skip_without_windows()
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    with pytest.raises(RuntimeError, match=r"no display.*VideoRecorder"):
        window.Window().show(PICTURE)


def test_display_that_refuses_us(tmp_path, monkeypatch):
    fields = [b"", b"", b"MIT-MAGIC-COOKIE-1", bytes(range(16))]
    authority = tmp_path / "authority"
    authority.write_bytes(b"\xff\xff" + b"".join(struct.pack(">H", len(f)) + f for f in fields))
    with x_server("-auth", authority) as server:
        monkeypatch.setenv("DISPLAY", server.display)
        monkeypatch.setenv("XAUTHORITY", str(tmp_path / "none"))
        with pytest.raises(RuntimeError, match=f"Cannot open a window on display {server.display}"):
            window.Window().show(PICTURE)


def test_display_that_does_not_answer(monkeypatch):
    monkeypatch.setattr(window, "_TRIAL_SECONDS", 1)
    with x_server() as server:
        monkeypatch.setenv("DISPLAY", server.display)
        server.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(RuntimeError, match="no answer in 1 s"):
                window.Window().show(PICTURE)
        finally:
            server.send_signal(signal.SIGCONT)


def test_headless_build(monkeypatch):
    monkeypatch.setattr(load_cv2(), "currentUIFramework", lambda: "")
    with pytest.raises(RuntimeError, match=r"headless build.*pip install"):
        window.Window().show(PICTURE)


def test_missing_libgl_names_both_fixes(tmp_path, monkeypatch):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv2", raising=False)
    with pytest.raises(ImportError, match=r"libGL.*install libgl1.*opencv-python-headless"):
        load_cv2()


def test_heavy_packages_wait_for_use():
    script = """
        import sys, vecenv._media.window, vecenv._media.video, vecenv._cli.plot
        print({"cv2", "imageio_ffmpeg", "tqdm", "matplotlib"} & set(sys.modules))
    """
    assert run_script(script, env=environment()) == "set()\n"
