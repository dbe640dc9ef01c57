import gc
import multiprocessing.forkserver
import multiprocessing.resource_tracker

import psutil
import pytest

from tests.support import alive, eventually


def _children():
    # multiprocessing keeps these two helpers for the life of the interpreter.
    helpers = {
        multiprocessing.resource_tracker._resource_tracker._pid,
        multiprocessing.forkserver._forkserver._forkserver_pid,
    }
    children = psutil.Process().children(recursive=True)
    return {child.pid for child in children if alive(child.pid)} - helpers


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path_factory, monkeypatch):
    """Some envs leave files in the working folder, as MuJoCo does its log."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


def _fail_if_any_besides(allowed):
    if _children() - allowed:
        gc.collect()
    if not eventually(lambda: not _children() - allowed):
        left = [psutil.Process(pid) for pid in _children() - allowed]
        names = [process.cmdline() for process in left]
        for process in left:
            process.kill()
        pytest.fail(f"Processes were left behind: {names}")


@pytest.fixture(autouse=True)
def no_process_left():
    before = _children()
    yield
    _fail_if_any_besides(before)


@pytest.fixture(autouse=True, scope="module")
def no_process_outlives_its_file():
    """A shared fixture's processes would slow down, and be counted by, the next file's tests."""
    yield
    _fail_if_any_besides(set())
