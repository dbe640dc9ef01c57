"""The limit: the same envs stepped bare, in one free-running pinned process per core."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from vecenv._bench.race import Contender, Slice, combined
from vecenv._core.system import allowed_cores, kill_group, usable_cores

# Pinned before any other import, so that thread pools and Doom's engines inherit the core.
_SERVE = (
    "from vecenv._core.system import pin_to; pin_to({core}); "
    "from vecenv._bench.bare import serve; serve({descriptor})"
)
_CLOSE_SECONDS = 10


@contextlib.contextmanager
def limit(factory: Callable[[], Any], num_envs: int, threads: int = 1) -> Iterator[Contender]:
    """A contender that no engine can beat with these envs. Between its slices it sleeps."""
    count = min(usable_cores(), num_envs)
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(_bare_process(core)) for core in allowed_cores()[:count]]
        for index, pipe in enumerate(pipes):
            pipe.send_bytes(cloudpickle.dumps((factory, range(index, num_envs, count), threads)))
        for pipe in pipes:
            _reply(pipe)

        def contender(seconds: float) -> Slice:
            for pipe in pipes:
                pipe.send(seconds)
            return combined([_reply(pipe) for pipe in pipes])

        yield contender


@contextlib.contextmanager
def _bare_process(core: int) -> Iterator[Connection]:
    ours, theirs = Pipe()
    with ours:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _SERVE.format(core=core, descriptor=theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        try:
            yield ours
        finally:
            # Closing our end would not do: a forked peer may hold a copy of it.
            with contextlib.suppress(OSError):
                ours.send(None)
            try:
                process.wait(_CLOSE_SECONDS)
            except subprocess.TimeoutExpired:
                kill_group(process.pid)
                process.wait()


def _reply(pipe: Connection) -> Any:
    try:
        reply = pipe.recv()
    except (EOFError, ConnectionError):
        raise RuntimeError("A process died while stepping the env bare, for the limit.") from None
    if isinstance(reply, str):
        raise RuntimeError(f"The env failed while it was stepped bare, for the limit:\n{reply}")
    return reply
