"""Starting a worker: as a fresh interpreter, or through one of multiprocessing's contexts."""

import contextlib
import multiprocessing
import multiprocessing.process
import multiprocessing.reduction
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from vecenv._core import processes, system
from vecenv._core.trees import map_leaves
from vecenv._engine.transport.worker_main import Descriptors, WorkerOptions, run

_BOOT = """\
import pickle, sys
with open({descriptor}, "rb") as orders:
    sys.path[:], sys.argv[:] = pickle.load(orders)
    orders = pickle.load(orders)
from vecenv._engine.transport.worker_main import run_interpreter
run_interpreter(*orders)
"""


class Process(Protocol):
    pid: int
    descriptor: int | None
    """One that tells of its end, and that a fork of this process inherits."""

    def exit_code(self, wait: bool) -> int | None: ...


class Launcher:
    """Remembers the caller's surroundings, so that a rebuilt worker finds the same ones."""

    def __init__(self, context: str | None) -> None:
        self._context: Any = context and multiprocessing.get_context(context)
        self.forks = context == "fork"
        self._folder = os.getcwd()
        self._path = [os.fspath(entry) for entry in sys.path]
        self._argv = list(map(str, sys.argv))
        self._environment = dict(os.environ)
        self.descriptors_each = 6 if context else 4
        """Three pipes and the status page, and two more that multiprocessing's contexts keep."""

    def launch(self, descriptors: Descriptors, options: WorkerOptions, factories: Any) -> Process:
        environment = worker_environment(self._environment, options.threads)
        if self._context:
            return self._launch_in_context(environment, descriptors, options, factories)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        authkey = bytes(multiprocessing.current_process().authkey)
        # Not on the command line, which is short, and which every user can read.
        with open(system.nameless_file(), "r+b") as orders:
            pickle.dump((self._path, self._argv), orders)
            pickle.dump((authkey, descriptors, options), orders)
            orders.flush()
            orders.seek(0)
            popen = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT.format(descriptor=orders.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[orders.fileno(), *descriptors.listed()],
                cwd=self._folder,
                env=environment,
                # A group, not a session: a session is scheduled apart, which defeats yielding.
                process_group=0,
            )
        return _Interpreter(popen)

    def _launch_in_context(
        self,
        environment: dict[str, str],
        descriptors: Descriptors,
        options: WorkerOptions,
        factories: Any,
    ) -> Process:
        if not self.forks:
            descriptors = map_leaves(lambda fd: fd if fd is None else _Duplicate(fd), descriptors)
            factories = None
        process = self._context.Process(
            target=_run_in_context,
            args=(environment, descriptors, options, factories),
            name="vecenv worker",
            daemon=False,  # Envs may start processes of their own.
        )
        # A spawned child imports the script before our code runs, and takes no `env` argument.
        spawned = self._context.get_start_method() == "spawn"
        with swapped_environment(environment) if spawned else contextlib.nullcontext():
            process.start()
        # The transport ends its workers. multiprocessing would first wait for them at exit.
        multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
        return _ContextProcess(process)


def _run_in_context(environment: dict[str, str], *arguments: Any) -> None:
    adopt_environment(environment)
    run(*arguments)


class _Duplicate:
    """A descriptor that is pickled for a child, and unpickles as the child's copy."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (multiprocessing.reduction.DupFd(self._descriptor),)


def _detach(duplicate: Any) -> int:
    return int(duplicate.detach())


class _Interpreter:
    """`Popen`'s own waiting swallows an alarm's TimeoutError, and Ctrl-C can leave it locked."""

    descriptor: int | None = None

    def __init__(self, popen: subprocess.Popen[bytes]) -> None:
        self._popen, self.pid = popen, popen.pid

    def exit_code(self, wait: bool) -> int | None:
        if self._popen.returncode is None:
            try:
                ended, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
            except ChildProcessError:
                ended, status = self.pid, 0
            if ended:
                self._popen.returncode = os.waitstatus_to_exitcode(status)
        return self._popen.returncode


class Successor:
    """A worker that a frozen copy has started, and so as a rule no child of ours."""

    def __init__(self, pid: int, group: int) -> None:
        self.pid, self._group = pid, group
        self.descriptor = processes.open_pidfd(pid)
        self._code: int | None = None

    def exit_code(self, wait: bool) -> int | None:
        while self._code is None:
            # Once the copy is gone, init reaps it, and its id may become a stranger's.
            is_listed = processes.group_of(self.pid) == self._group
            code = processes.exit_code(self.pid) if is_listed else processes.UNKNOWN_EXIT
            if code is not None:
                self._note_end(code)
            elif wait:
                time.sleep(0.001)
            else:
                break
        return self._code

    def _note_end(self, code: int) -> None:
        self._code, pidfd, self.descriptor = code, self.descriptor, None
        if pidfd is not None:
            if code == processes.UNKNOWN_EXIT:
                self._code = processes.reaped_exit_code(pidfd)
            os.close(pidfd)


class _ContextProcess:
    def __init__(self, process: Any) -> None:
        self._process, self.pid = process, process.pid
        self.descriptor: int | None = process.sentinel

    def exit_code(self, wait: bool) -> int | None:
        if wait:
            self._process.join()
        return self._process.exitcode


# A worker's environment variables, and the thread counts that follow from them.

# With these, a child that imports MPI would take itself for a rank, and hang.
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
_OPENMP, _OPENCV = "OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"
_BLAS = {"openblas": "OPENBLAS_NUM_THREADS", "mkl": "MKL_NUM_THREADS", "blis": "BLIS_NUM_THREADS"}


def worker_environment(callers: Mapping[str, str], cores: int) -> dict[str, str]:
    """One thread for each library, or as many as the user asks for and the worker has `cores`."""

    def threads(name: str, default: str) -> str:
        asked = re.match(r"\s*([1-9]\d*)", callers.get(name, ""))
        return str(min(int(asked[1]), cores)) if asked else default

    openmp = threads(_OPENMP, "1")
    return {
        # Or each worker, and each run, would have the strings of a set in an order of its own.
        "PYTHONHASHSEED": "0",
        **{name: value for name, value in callers.items() if not name.startswith(_MPI_PREFIXES)},
        **{name: threads(name, openmp) for name in _BLAS.values()},
        _OPENMP: openmp,
        _OPENCV: threads(_OPENCV, "1"),
    }


def adopt_environment(environment: dict[str, str]) -> None:
    """Take over environment variables in a process whose libraries have already read other ones."""
    import threadpoolctl

    _replace(environment)
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        library.set_num_threads(int(environment[_BLAS.get(library.internal_api, _OPENMP)]))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(int(environment[_OPENMP]))
    if "cv2" in sys.modules and environment[_OPENCV] == "1":
        sys.modules["cv2"].setNumThreads(0)  # Not 1, which hangs after a fork.


@contextlib.contextmanager
def swapped_environment(environment: dict[str, str]) -> Iterator[None]:
    earlier = dict(os.environ)
    try:
        _replace(environment)
        yield
    finally:
        _replace(earlier)


def _replace(environment: dict[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
