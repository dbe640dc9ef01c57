import gc
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
from unittest import mock

import psutil
import pytest

from tests.support import ROOT, alive, eventually
from vecenv._base import processes
from vecenv._engine.transport.subprocess.launch import Launcher

# These start first, so that no process is still in a long file when the others have finished.
LONGEST_FILES = [
    "test_docs.py",
    "cluster/test_ray_vec_env.py",
    "engine/test_any_env.py",
    "cluster/test_ray_sampler.py",
    "engine/test_failures.py",
    "doom/test_vector.py",
    "test_examples.py",
    "engine/test_checkpoints.py",
    "engine/test_drop_in.py",
    "train/test_runs.py",
    "test_chaos.py",
    "engine/test_copies.py",
    "doom/test_env.py",
    "sampling/test_worker_sampler.py",
]

PRELOADED = [
    "hypothesis",
    "psutil",
    "pytest",
    "threadpoolctl",
    "vecenv._engine.transport.subprocess.launch",
    "vecenv.doom",
    "vecenv.sampling",
]


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and so would every script that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.option.loadscopereorder = False  # xdist would start the files with the most tests.
    # Idle threads of OpenBLAS spin for 0.1 s after each fork, and those of OpenMP between calls.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_modifyitems(items):
    places = {ROOT / "tests" / name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_collection_finish():
    """Otherwise each full garbage collection walks all of torch and Ray."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def fork_server():
    multiprocessing.set_forkserver_preload(PRELOADED)
    # The server ignores our `sys.path`, and might preload another checkout.
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
        multiprocessing.forkserver.ensure_running()


@pytest.fixture
def preloaded_workers(request, fork_server, monkeypatch):
    """Workers come from a fork server, which saves their imports. Factories are still pickled.

    A test of how a worker starts or ends, or of what it imports or prints, needs the default
    interpreters, and keeps them with the mark `fresh_workers`.
    """
    if request.node.get_closest_marker("fresh_workers"):
        return
    start = Launcher.__init__
    monkeypatch.setattr(
        Launcher, "__init__", lambda self, context: start(self, context or "forkserver")
    )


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


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    """Forked workers overlook what pytest and earlier tests hold, which would cost them copies."""
    descriptors, shared = processes.own_descriptors, processes.Mappings.shared
    held = {(fd, file.st_ino) for fd, file in descriptors().items() if fd > 2}
    mapped = set(processes.own_mappings().listing.splitlines())

    def new_descriptors():
        return {fd: file for fd, file in descriptors().items() if (fd, file.st_ino) not in held}

    def newly_shared(mappings):
        lines = [line for line in mappings.listing.splitlines() if line not in mapped]
        return shared(processes.Mappings(b"\n".join(lines)))

    monkeypatch.setattr(processes, "own_descriptors", new_descriptors)
    monkeypatch.setattr(processes.Mappings, "shared", newly_shared)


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
