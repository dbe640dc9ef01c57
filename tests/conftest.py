import contextlib
import gc
import inspect
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import multiprocessing.spawn
import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest

from tests.support import ROOT, alive, eventually
from vecenv._core import processes
from vecenv._engine.transport.launch import Launcher
from vecenv._engine.worker.module_sources import Program

# These start first, so that no process is still in a long file when the others have finished.
LONGEST_FILES = [
    "test_docs.py",
    "cluster/test_ray_vec_env.py",
    "cluster/test_ray_sampler.py",
    "train/test_export.py",
    "test_examples.py",
    "engine/test_drop_in.py",
    "train/test_commands.py",
    "engine/test_copies.py",
    "train/test_runs.py",
    "train/test_learning.py",
    "engine/test_state.py",
    "engine/test_any_env.py",
    "doom/test_vector.py",
    "train/test_several_agents.py",
    "engine/test_snapshots.py",
    "engine/test_trial.py",
    "engine/test_simulator_snapshots.py",
    "engine/test_checkpoints.py",
    "engine/test_never_guesses.py",
    "engine/test_failures.py",
    "train/test_from_python.py",
    "doom/test_options.py",
    "sampling/test_worker_sampler.py",
    "engine/test_startup.py",
    "cli/test_demo.py",
    "test_package.py",
    "test_sb3.py",
    "engine/test_recovery.py",
    "test_chaos.py",
]

PRELOADED = [
    "hypothesis",
    "numpy.testing",
    "psutil",
    "pytest",
    "threadpoolctl",
    "vecenv._engine.transport.launch",
    "vecenv._recovery.worker.commands",
    "vecenv.doom",
    "vecenv.sampling",
]
PRELOADED_WITH_TORCH = [
    *PRELOADED,
    "stable_baselines3",
    "vecenv.torch",
    "vecenv.train._networks.agent",
]
TORCH_SERVER = multiprocessing.forkserver.ForkServer()


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and so would every script that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.option.loadscopereorder = False  # xdist would start the files with the most tests.
    # Idle threads of OpenBLAS spin for 0.1 s after each fork, and those of OpenMP between calls.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # Ray lowers its workers' priority, and they would starve beside the other tests.
    os.environ.setdefault("RAY_worker_niceness", "0")


def pytest_collection_modifyitems(items):
    places = {ROOT / "tests" / name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_collection_finish():
    """Otherwise each full garbage collection walks all of torch and Ray."""
    gc.collect()
    gc.freeze()


def _start(server, modules):
    server.set_forkserver_preload(modules)
    # The server ignores our `sys.path`, and might preload another checkout.
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
        server.ensure_running()


@pytest.fixture(scope="session")
def fork_server():
    _start(multiprocessing.forkserver, PRELOADED)


@pytest.fixture(scope="session")
def torch_server():
    _start(TORCH_SERVER, PRELOADED_WITH_TORCH)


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
    # A default worker does not run the caller's script again, and so neither may these.
    prepare = multiprocessing.spawn.get_preparation_data
    monkeypatch.setattr(
        multiprocessing.spawn,
        "get_preparation_data",
        lambda name: {key: value for key, value in prepare(name).items() if "main" not in key},
    )


@pytest.fixture
def torch_workers(preloaded_workers, torch_server, monkeypatch):
    """Like `preloaded_workers`, from a second server that has spent the seconds on torch."""
    connect = TORCH_SERVER.connect_to_new_process
    monkeypatch.setattr(multiprocessing.forkserver, "connect_to_new_process", connect)


def _descendants(pid):
    """psutil would read every process of the machine, twice for each test."""
    if not Path("/proc/thread-self/children").exists():
        return {child.pid for child in psutil.Process(pid).children(recursive=True)}
    found = set()
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                found.update(map(int, (thread / "children").read_text().split()))
    return found.union(*map(_descendants, found))


def _children():
    # multiprocessing keeps these helpers for the life of the interpreter.
    helpers = {
        multiprocessing.resource_tracker._resource_tracker._pid,
        multiprocessing.forkserver._forkserver._forkserver_pid,
        TORCH_SERVER._forkserver_pid,
    }
    return set(filter(alive, _descendants(os.getpid()) - helpers))


@pytest.fixture(scope="session")
def working_folders(tmp_path_factory):
    return tmp_path_factory.mktemp("cwd")


@pytest.fixture(autouse=True)
def outside_the_checkout(working_folders, monkeypatch):
    """Some envs leave files in the working folder, as MuJoCo does its log."""
    monkeypatch.chdir(tempfile.mkdtemp(dir=working_folders))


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


@pytest.fixture(autouse=True)
def the_test_is_the_script(request, monkeypatch):
    """Describing all the suite's modules would slow every start, and carry state between tests."""
    here = Program.here

    def without_tests():
        suite = str(ROOT / "tests")
        files = {name: file for name, file in here().files.items() if not file.startswith(suite)}
        return Program([inspect.getsource(request.function)], files)

    monkeypatch.setattr(Program, "here", without_tests)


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
