"""The parent's handle on one worker process."""

import contextlib
import mmap
import os
import signal
import time
import weakref
from typing import Any

from vecenv._base import system
from vecenv._base.errors import WorkerCrash, WorkerTimeout
from vecenv._engine.crew.base import Fault, name_envs
from vecenv._engine.crew.launch import Launcher
from vecenv._engine.protocol.status import BEAT, NO_ENV, PAGE_BYTES, RUNNING, STACK_AT, status_of
from vecenv._engine.worker.process import STACK_SIGNAL, Descriptors, Place

DESCRIPTORS_EACH = 6
"""Three pipes and the status page, and two more that multiprocessing's contexts keep."""


class Child:
    def __init__(self, number: int, env_ids: range) -> None:
        self.number = number
        self.env_ids = env_ids
        self.commands = self.replies = self._lifeline = -1
        self.inbox = bytearray()
        self.outbox = bytearray()
        """What did not fit into the command pipe yet."""
        self.torn = False
        """Whether an interrupt may have lost part of a command."""
        self.owed = 0
        self.built = False
        self.inherited = False
        """Whether this is a fork's copy of the handle."""
        self.launched_at = self.progress_at = time.monotonic()
        self.progress: tuple[int, int] | None = None
        self._process: Any = None
        self._exit_code: int | None = None

    def launch(
        self, launcher: Launcher, shared: tuple[int | None, ...], place: Place, factories: Any
    ) -> None:
        """`shared` is the end of `Descriptors`, which all workers have in common."""
        _children.add(self)
        with contextlib.ExitStack() as theirs:

            def lend(descriptor: int) -> int:
                theirs.callback(os.close, descriptor)
                return descriptor

            commands, self.commands = os.pipe()
            lend(commands)
            self.replies, replies = os.pipe()
            lend(replies)
            lifeline, self._lifeline = os.pipe()
            lend(lifeline)
            page = lend(system.nameless_file())
            os.ftruncate(page, PAGE_BYTES)
            self._page = mmap.mmap(page, PAGE_BYTES)
            with status_of(self._page) as status:
                status[RUNNING] = NO_ENV
            os.set_blocking(self.commands, False)
            os.set_blocking(self.replies, False)
            descriptors = Descriptors(commands, replies, lifeline, page, *shared)
            self._process = launcher.launch(descriptors, place, factories)
            self.pid: int = self._process.pid

    def doing(self) -> tuple[int, int]:
        """The env that is running, and the beat."""
        with status_of(self._page) as status:
            return status[RUNNING], status[BEAT]

    def exited(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def write_some(self) -> None:
        self.torn, was_torn = True, self.torn
        try:
            del self.outbox[: os.write(self.commands, self.outbox)]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # Its death shows on the reply pipe.
            self.outbox.clear()
        self.torn = was_torn

    def crashed(self) -> Fault:
        """End what is left of a worker whose pipe has closed or that has exited, and say why."""
        deadline = time.monotonic() + 0.5
        while not self.exited() and time.monotonic() < deadline:
            time.sleep(0.0005)
        doing, stack = self.doing(), self._stack()
        self.end()
        code = self._exit_code or 0
        cause = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
        hint = " If nobody killed it, check for lack of memory." if code == -signal.SIGKILL else ""
        message = self._describe(cause, doing[0], hint, stack)
        return Fault(WorkerCrash(message, self.env_ids), *doing, cause, fatal=True)

    def overran(self, limit: str) -> Fault:
        """End a worker that is stuck, and say where."""
        doing = self.doing()
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, STACK_SIGNAL)
            os.kill(self.pid, signal.SIGCONT)
        deadline, stack = time.monotonic() + 0.25, ""
        while time.monotonic() < deadline:
            time.sleep(0.005)
            stack, earlier = self._stack(), stack
            if stack and stack == earlier:
                break
        self.end()
        message = self._describe(f"overran {limit}", doing[0], " It was ended.", stack)
        return Fault(WorkerTimeout(message, self.env_ids), *doing, "timeout", fatal=True)

    def end(self) -> None:
        """Kill the worker and whatever it started, and free what the parent holds of it."""
        if self._process is not None:
            system.kill_group(self.pid)
            self._process.kill()  # It may not have formed its group yet.
            self._exit_code = self._process.wait()
            self._process = None
            self._page.close()
        self.close_pipes()

    def close_pipes(self) -> None:
        descriptors = (self.commands, self.replies, self._lifeline)
        self.commands = self.replies = self._lifeline = -1
        for descriptor in descriptors:
            if descriptor >= 0:
                os.close(descriptor)

    def _stack(self) -> str:
        return self._page[STACK_AT:].rstrip(b"\0").decode(errors="replace").strip()

    def _describe(self, cause: str, env_id: int, hint: str, stack: str) -> str:
        doing = "no env was running"
        if env_id != NO_ENV:
            doing = f"env {env_id} was {'running' if self.built else 'being built'}"
        who = f"Worker {self.number} (pid {self.pid}, {name_envs(self.env_ids)})"
        return f"{who} {cause} while {doing}.{hint}" + (stack and f"\nIts last stack:\n{stack}")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _close_pipes_in_fork() -> None:
    # A fork that kept a lifeline open would keep the workers alive after the parent's death.
    for child in list(_children):
        child.close_pipes()
        child.inherited = True


_children: weakref.WeakSet[Child] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_pipes_in_fork)
