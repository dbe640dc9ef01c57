"""Helpers that tests of every part share."""

import contextlib
import importlib.util
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import psutil

ROOT = Path(__file__).parent.parent


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@contextlib.contextmanager
def signalled(handler, after=0.05):
    """pytest-timeout owns SIGALRM."""
    earlier = signal.signal(signal.SIGUSR1, handler)
    timer = threading.Timer(after, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, earlier)


def alarm(number, frame):
    raise TimeoutError("alarm")


def run_python(*arguments, timeout=140, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def run_script(source, **options):
    """Run `source` in a new interpreter, and return what it printed."""
    result = run_python("-c", textwrap.dedent(source), **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_not_loaded(loaded, *modules):
    """A module that has been renamed fails this too, or it would pass for ever."""
    for module in modules:
        assert importlib.util.find_spec(module), f"There is no module {module}."
        assert module not in loaded


def assert_same(actual, expected, where="result"):
    """Equal in structure, type, dtype and every value."""
    assert type(actual) is type(expected), f"{where}: {actual!r} != {expected!r}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert_same(ours, theirs, f"{where}[{i}]")
    elif isinstance(expected, np.ndarray) and expected.dtype == object:
        assert actual.dtype == object, where
        assert_same(actual.tolist(), expected.tolist(), where)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, err_msg=where, strict=True)
    else:
        assert actual == expected, where
