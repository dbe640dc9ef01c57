"""Whether envs reach outside their process, so that a replay would act on the world again."""

import contextlib
import copy
import os
import stat
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from vecenv._core.errors import ignoring
from vecenv._core.hooks import inner_layers_of
from vecenv._core.sandbox import STATELESS_DEVICES, Reach
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.hosts import ForkFailed, ProcessHost
from vecenv._engine.worker.status import (
    IN_POLICY,
    LOADING_POLICY,
    PROGRESS,
    REACHED_OUTSIDE,
    RUNNING,
)

_USES_A_SOCKET, _STARTS_A_PROCESS = "it uses a socket", "it starts a process"
_EVENTS = {
    **{f"socket.{name}": _USES_A_SOCKET for name in ("bind", "connect", "sendmsg", "sendto")},
    **{f"os.{name}": _STARTS_A_PROCESS for name in ("fork", "forkpty", "posix_spawn", "system")},
    "subprocess.Popen": _STARTS_A_PROCESS,
}
"""Python's audit events, each of which comes just before the deed."""
_STEPS_TO_PROBE = 8
_DOOM = ("vecenv.doom", "vizdoom")


class ReplayStopped(BaseException):
    """No `Exception`, which an env's retry loop would catch."""


class Outside:
    """`replay` is the vector env's keyword. Only "auto" needs anything to be watched."""

    def __init__(
        self, replay: bool | str, envs: list[ManagedEnv], host: ProcessHost, status: memoryview
    ) -> None:
        self.reason = "" if replay else "replay is turned off"
        """Why no action may be played again, or nothing."""
        self._watches, self._host, self._status = replay == "auto", host, status
        self._has_engines = any(map(_is_doom, envs))
        self._replays = threading.local()
        if self._watches and not self.look():
            sys.addaudithook(self._audit)
            self._probe(envs[0])

    def look(self) -> str:
        """The `reason`, after a look at what the envs hold now."""
        if self._watches and not self.reason:
            self.reason = self._host.way_out(self._has_engines)
            if self._status[REACHED_OUTSIDE]:
                self.reason = self.reason or "it has reached outside its process before"
        return self.reason

    @contextlib.contextmanager
    def forbidden(self) -> Iterator[None]:
        """Raise `ReplayStopped` in place of anything that reaches outside in this thread."""
        if self.reason or self._status[REACHED_OUTSIDE]:
            self.look()
            raise ReplayStopped
        earlier, self._replays.running = getattr(self._replays, "running", False), True
        try:
            yield
        finally:
            self._replays.running = earlier
        if self.reason:  # The env has caught it all the same.
            raise ReplayStopped

    def _probe(self, env: ManagedEnv) -> None:
        """A few steps in a sandbox show a connection for each step, also one that C code makes."""

        def play() -> str:
            with contextlib.suppress(Exception, ReplayStopped), self.forbidden():
                space = copy.deepcopy(env.wrapped.action_space)
                space.seed(0)
                env.reset(None, None)
                for _ in range(_STEPS_TO_PROBE):
                    self._status[PROGRESS] += 1
                    if any(env.step(space.sample())[2:4]):
                        env.reset(None, None)
            return self.reason

        try:
            self.reason = self._host.in_fork(play, Reach.NETWORK | Reach.PROCESSES)
        except ForkFailed as failure:
            self.reason = "it uses a socket or starts a process" * failure.reached_out

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        deed = _opening(arguments[0]) if event == "open" else _EVENTS.get(event)
        if (
            deed
            and self._status[RUNNING] not in (IN_POLICY, LOADING_POLICY)
            and _is_caused_by_an_env()
        ):
            self.reason = self.reason or deed
            if getattr(self._replays, "running", False):
                raise ReplayStopped
            self._status[REACHED_OUTSIDE] = True


def _opening(path: Any) -> str:
    with ignoring(Exception):
        mode = os.stat(path).st_mode if not isinstance(path, int) else 0
        is_way_out = stat.S_ISCHR(mode) or stat.S_ISBLK(mode) or stat.S_ISFIFO(mode)
        if is_way_out and os.fsdecode(path) not in STATELESS_DEVICES:
            return f"it opens {os.fsdecode(path)}"
    return ""


def _is_caused_by_an_env() -> bool:
    """Whether an env has caused the audit event. vecenv's own, such as starting a Doom engine, and
    those of an import do not count.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    modules = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
    caller = next((name for name in modules if name not in sys.stdlib_module_names), "vecenv")
    return caller != "vecenv" and not any(f.f_code.co_name == "_find_and_load" for f in frames)


def _is_doom(env: ManagedEnv) -> bool:
    layers = inner_layers_of(env.unwrapped) or [env.unwrapped]
    return any(kind.__module__.startswith(_DOOM) for x in layers for kind in type(x).__mro__)
