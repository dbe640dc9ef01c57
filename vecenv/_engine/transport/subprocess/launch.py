"""Starting a worker: as a fresh interpreter, or through one of multiprocessing's contexts."""

import contextlib
import multiprocessing
import multiprocessing.process
import multiprocessing.reduction
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, Protocol

from vecenv._data.trees import map_leaves
from vecenv._engine.transport.subprocess.main import Descriptors, WorkerOptions, run

_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS")
_BOOT = """\
import sys
sys.path[:], sys.argv[:] = {path!a}, {argv!a}
from vecenv._engine.transport.subprocess.main import BoardFiles, Descriptors, WorkerOptions, run
run({descriptors!a}, {options!a})
"""


class Process(Protocol):
    pid: int

    def exit_code(self, wait: bool) -> int | None: ...


class Launcher:
    """Remembers the caller's surroundings, so that a rebuilt worker finds the same ones."""

    def __init__(self, context: str | None) -> None:
        self._context: Any = context and multiprocessing.get_context(context)
        self.forks = context == "fork"
        self._folder = os.getcwd()
        self._path = [os.fspath(entry) for entry in sys.path]
        self._argv = list(map(str, sys.argv))
        self._environment = _worker_environment()

    def launch(self, descriptors: Descriptors, options: WorkerOptions, factories: Any) -> Process:
        if self._context:
            return self._launch_in_context(descriptors, options, factories)
        boot = _BOOT.format(
            path=self._path, argv=self._argv, descriptors=descriptors, options=options
        )
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        popen = subprocess.Popen(
            [sys.executable, *flags, "-c", boot],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors.listed(),
            cwd=self._folder,
            env=self._environment,
            # A group, not a session: a session is scheduled apart, which defeats yielding.
            process_group=0,
        )
        return _Interpreter(popen)

    def _launch_in_context(
        self, descriptors: Descriptors, options: WorkerOptions, factories: Any
    ) -> Process:
        if not self.forks:
            descriptors = map_leaves(lambda fd: fd if fd is None else _Duplicate(fd), descriptors)
            factories = None
        process = self._context.Process(
            target=_run_in_context,
            args=(self._environment, descriptors, options, factories),
            name="vecenv worker",
            daemon=False,  # Envs may start processes of their own.
        )
        # A spawned child loads BLAS before any of our code runs, and takes no `env` argument.
        spawned = self._context.get_start_method() == "spawn"
        with _thread_limits(self._environment) if spawned else contextlib.nullcontext():
            process.start()
        # The transport ends its workers. multiprocessing would first wait for them at exit.
        multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
        return _ContextProcess(process)


def _worker_environment() -> dict[str, str]:
    # With MPI's variables, a child that imports MPI would take itself for a rank, and hang.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMPI_", "PMI_"))}
    if "OMP_NUM_THREADS" not in environment:  # If set, the BLAS libraries follow it.
        for name in _THREAD_VARIABLES:
            environment.setdefault(name, "1")
    environment.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    return environment


@contextlib.contextmanager
def _thread_limits(environment: dict[str, str]) -> Iterator[None]:
    added = [name for name in _THREAD_VARIABLES if name in environment and name not in os.environ]
    os.environ.update({name: environment[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _run_in_context(environment: dict[str, str], *arguments: Any) -> None:
    os.environ.clear()
    os.environ.update(environment)
    if "cv2" in sys.modules and environment["OPENCV_FOR_THREADS_NUM"] == "1":
        sys.modules["cv2"].setNumThreads(0)  # Not 1, which hangs after a fork.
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


class _ContextProcess:
    def __init__(self, process: Any) -> None:
        self._process, self.pid = process, process.pid

    def exit_code(self, wait: bool) -> int | None:
        if wait:
            self._process.join()
        return self._process.exitcode
