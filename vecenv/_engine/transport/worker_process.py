"""The parent's handle on one worker process, and the watchdog that finds hangs and deaths."""

import contextlib
import io
import linecache
import logging
import mmap
import os
import re
import select
import signal
import time
import weakref
from typing import Any

from vecenv._core import processes, system
from vecenv._core.errors import WorkerCrash, WorkerTimeout, name_envs
from vecenv._core.messages import (
    CODE_AT,
    PLAIN_STEP_REPLY,
    READ_BYTES,
    Command,
    result_of,
    take_message,
)
from vecenv._engine.transport.base import AwakeClock, Fault
from vecenv._engine.transport.board import BoardFiles
from vecenv._engine.transport.forks import EARLIER_COPY_STAYS
from vecenv._engine.transport.launch import Launcher, Process, Successor
from vecenv._engine.transport.worker_main import (
    READ_THE_TERMINAL,
    STACK_SIGNAL,
    Descriptors,
    WorkerOptions,
)
from vecenv._engine.worker import status
from vecenv._engine.worker.status import LOADING_POLICY, NO_ENV

# The parent's handle on one worker process.

_STACK_LINE = re.compile(r'^  File "(.*)", line (\d+) in .*', re.MULTILINE)
_THREAD_IN_STACK = re.compile(rf" in {status.THREAD_NAME.format(r'([0-9]+)')}$", re.MULTILINE)
_WAKING_SECONDS = 10
_LOOKS_FOR_THE_GIL = 10


class WorkerProcess:
    def __init__(self, number: int, env_ids: range, earlier: "WorkerProcess | None") -> None:
        self.number, self.env_ids, self.replaces = number, env_ids, earlier is not None
        self._reached_outside: int = earlier._reached_outside if earlier else 0
        self.inbox = bytearray()
        self.outbox = bytearray()
        """What did not fit into the command pipe yet."""
        self.built = self.closed = False
        self.launched_at = time.monotonic()
        self._written: list[int | None] = []
        self._pipes: list[io.FileIO] = []
        self._page: Any = None
        self._process: Process | None = None
        self._leader: Process | None = None
        """The first worker of this handle. Its id names the group, which successors stay in."""
        self._session = os.getsid(0)
        self._board: BoardFiles | None = None
        self._woken_copy: int | None = None
        """It is the worker's parent, and its only copy until the worker has made another."""
        self._last_cause = ""

    def launch(
        self,
        launcher: Launcher,
        memory: int | None,
        board: BoardFiles | None,
        options: WorkerOptions,
        factories: Any,
    ) -> None:
        if launcher.forks:
            held = [fd for handle in list(_handles) for fd in handle._held_descriptors()]
            options = options._replace(of_other_workers=tuple(held))
        self._board = board
        _handles.add(self)
        with contextlib.ExitStack() as theirs:

            def pipe(mode: str) -> int:
                """Keep the end for `mode`, and return the worker's."""
                ours, other = os.pipe()[:: 1 if mode == "r" else -1]
                self._pipes.append(io.FileIO(ours, mode))
                theirs.callback(os.close, other)
                os.set_blocking(ours, False)
                return other

            commands, replies, lifeline = pipe("w"), pipe("r"), pipe("w")
            self._commands, self._replies, _ = self._pipes
            self.commands_fd, self.replies_fd = self._commands.fileno(), self._replies.fileno()
            poller = select.poll()
            poller.register(self.replies_fd, select.POLLIN)
            self.poll_replies = poller.poll
            page = theirs.enter_context(io.FileIO(system.nameless_file())).fileno()
            os.ftruncate(page, status.PAGE_BYTES + status.ROW_BYTES * len(self.env_ids))
            self._page = mmap.mmap(page, 0)
            status.set_in(self._page, status.RUNNING, status.NO_ENV)
            status.set_in(self._page, status.REACHED_OUTSIDE, self._reached_outside)
            descriptors = Descriptors(commands, replies, lifeline, page, memory, board)
            self._process = self._leader = launcher.launch(descriptors, options, factories)
            self.pid = self._process.pid

    @property
    def has_threads(self) -> bool:
        return bool(status.read_in(self._page, status.HAS_THREADS))

    def position(self) -> status.WorkerPosition:
        """Which env is running.

        Of envs on threads, it is the one that has been at work for longest.
        """
        return self._position_of(self._busy_threads()[:1])

    def cancel_rollouts(self, cancelled: int) -> None:
        status.set_in(self._page, status.CANCELLED, cancelled)

    @property
    def ended(self) -> bool:
        """Whether the worker's end has been dealt with."""
        return self._process is None

    def exited(self) -> bool:
        return self._process is None or self._process.exit_code(wait=False) is not None

    def write(self, message: bytes) -> bool:
        """Queue `message`, and write what fits. True if nothing is left."""
        self.outbox += message
        try:
            while self.outbox:
                # Through `map`, so that no interrupt can come between the write and its record.
                if not self._written:
                    self._written += map(self._commands.write, (self.outbox,))
                count = self._written[0]
                del self.outbox[: count or 0], self._written[0]
                if not count:
                    return False
        except BrokenPipeError:  # Its death shows on the reply pipe.
            self.outbox.clear()
        return True

    def read(self) -> list[bytes] | None:
        """The messages that have arrived whole, or None if the pipe has closed."""
        data = self._replies.read(READ_BYTES)
        if data == PLAIN_STEP_REPLY and not self.inbox:
            return [data]
        if data == b"":
            return None
        messages = self.messages_after(data or b"")
        if self._woken_copy and any(map(_replaces_the_copy, messages)):
            if group := self._group():
                processes.end_member(group, self._woken_copy)
            self._woken_copy = None
        return messages

    def read_raw(self) -> bytes:
        return self._replies.read(READ_BYTES) or b""

    def messages_after(self, data: bytes) -> list[bytes]:
        self.inbox += data
        return list(iter(lambda: take_message(self.inbox), None))

    def crashed(self) -> Fault:
        """End what is left of a worker whose pipe has closed or that has exited, and say why."""
        deadline = time.monotonic() + 0.5
        while not self.exited() and time.monotonic() < deadline:
            time.sleep(0.0005)
        stack, suspects = self._stack(), self._busy_threads()
        if named := _THREAD_IN_STACK.search(stack):
            suspects = [s for s in suspects if self.env_ids[s.row] == int(named[1])]
        position, code = self._position_of(suspects[:1]), self._kill()
        if len(suspects) > 1:
            position = position._replace(env_id=status.ONE_OF_SEVERAL, progress=0)
        cause = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
        hint = " If nobody killed it, check for lack of memory." if code == -signal.SIGKILL else ""
        if code == READ_THE_TERMINAL:
            cause = "was stopped for reading the terminal"
            hint = " Only your own process can: ask there, and pass the answer to the factory."
        if code == processes.UNKNOWN_EXIT:  # It may be the last fault again, so it counts as that.
            cause = "ended"
        else:
            self._last_cause = cause
        self._close_unless_copied()
        message = self._describe(cause, position.env_id, hint, stack)
        error = WorkerCrash(message, self.env_ids)
        return Fault(error, position, self._last_cause or cause, fatal=True)

    def overran(self, limit: str) -> Fault:
        """End a worker that is stuck, and say where."""
        stuck = self._stuck_thread()
        position = self._position_of(stuck)
        if not self.exited():
            thread_id = stuck[0].thread_id if stuck else self.pid
            processes.signal_thread(self.pid, thread_id, STACK_SIGNAL)
            processes.send_signal(self.pid, signal.SIGCONT)
        deadline, stack = time.monotonic() + 0.25, ""
        while time.monotonic() < deadline:
            time.sleep(0.005)
            stack, earlier = self._stack(), stack
            if stack and stack == earlier:
                break
        self._close_unless_copied()
        message = self._describe(f"overran {limit}", position.env_id, " It was ended.", stack)
        return Fault(WorkerTimeout(message, self.env_ids), position, "timeout", fatal=True)

    def make_way_for(self, copy: int) -> bool:
        """End the worker and all of its group but this frozen copy, and drop their traces."""
        self._kill()
        group = self._group()
        if self.closed or not group or processes.group_of(copy) != group:
            return False
        if not processes.empty_group(group, but=copy):
            return False
        while self.read_raw():
            pass
        for leftovers in (self.inbox, self.outbox, self._written):
            leftovers.clear()
        self._page[status.STACK_AT : status.PAGE_BYTES] = bytes(status.PAGE_BYTES - status.STACK_AT)
        status.set_in(self._page, status.RUNNING, status.NO_ENV)
        return True

    def wake(self, copy: int) -> bool:
        """Have the copy start a worker on the same pipes."""
        group, deadline = self._group(), time.monotonic() + _WAKING_SECONDS
        status.set_in(self._page, status.SUCCESSOR, 0)
        status.set_in(self._page, status.WAKE, copy)
        while not (pid := status.read_in(self._page, status.SUCCESSOR)):
            is_gone = processes.group_of(copy) != group or processes.exit_code(copy) is not None
            if is_gone or time.monotonic() > deadline:
                return False
            processes.send_signal(copy, signal.SIGCONT)
            time.sleep(0.001)
        self._process, self.pid, self._woken_copy = Successor(pid, group), pid, copy
        return True

    def close(self) -> None:
        """Kill the worker and its process group, and free what the parent holds of it."""
        if group := self._group():
            system.kill_group(group)
        self._kill()
        if group and (processes.reap_group(group) or self._has_copy()):
            processes.empty_group(group)
        self._leader = None
        if self._page is not None and not self._page.closed:
            self._reached_outside = status.read_in(self._page, status.REACHED_OUTSIDE)
        for resource in (*self._pipes, self._page):
            if resource is not None:
                resource.close()
        self.closed = True

    def _held_descriptors(self) -> list[int]:
        """The descriptors that this handle holds, besides the pipes, which a fork closes."""
        ends = [process.descriptor for process in (self._leader, self._process) if process]
        return [] if self.closed else [fd for fd in (*ends, *(self._board or ())) if fd is not None]

    def _close_unless_copied(self) -> None:
        if self._has_copy():
            self._kill()
        else:
            self.close()

    def _has_copy(self) -> bool:
        return bool(status.read_in(self._page, status.HAS_COPY))

    def _group(self) -> int:
        """0 if there is none, or if it has died out and a stranger has its id."""
        leader = self._leader
        if not leader:
            return 0
        is_reaped = leader.exit_code(wait=False) is not None
        if is_reaped and processes.is_strangers_group(leader.pid, self._session):
            return 0
        return leader.pid

    def _kill(self) -> int:
        if self._process is None:
            return 0
        if not self.exited():
            processes.send_signal(self.pid, signal.SIGKILL)
        code, self._process = self._process.exit_code(wait=True), None
        return code or 0

    def _stack(self) -> str:
        written = self._page[status.STACK_AT : status.PAGE_BYTES]
        return written.rstrip(b"\0").decode(errors="replace").strip()

    def _busy_threads(self) -> list[status.BusyThread]:
        if not self.has_threads or status.position_in(self._page).env_id != status.NO_ENV:
            return []
        return status.busy_threads_in(self._page)

    def _position_of(self, threads: list[status.BusyThread]) -> status.WorkerPosition:
        position = status.position_in(self._page)
        for thread in threads:
            position = position._replace(env_id=self.env_ids[thread.row], progress=thread.progress)
        return position

    def _stuck_thread(self) -> list[status.BusyThread]:
        """The one that began first, unless another holds the GIL, so that none has moved on."""
        threads = self._busy_threads()
        if len(threads) > 1:
            computing = threads
            for _ in range(_LOOKS_FOR_THE_GIL):
                computing = [t for t in computing if processes.is_computing(self.pid, t.thread_id)]
                time.sleep(0.002)
            # A younger one may simply be at work, unless it has been so for nearly as long.
            longest = time.monotonic_ns() - threads[0].began
            threads = [t for t in computing if t.began - threads[0].began < longest / 2] or threads
        return threads[:1]

    def _describe(self, cause: str, env_id: int, hint: str, stack: str) -> str:
        doing = "no env was running" if env_id == status.NO_ENV else "the policy was running"
        if env_id == status.ONE_OF_SEVERAL:
            doing = "several of its envs were running"
        if env_id >= 0:
            doing = f"env {env_id} was {'running' if self.built else 'being built'}"
        who = f"Worker {self.number} (pid {self.pid}, {name_envs(self.env_ids)})"
        stack = _STACK_LINE.sub(_with_source, stack)
        return f"{who} {cause} while {doing}.{hint}" + (stack and f"\nIts last stack:\n{stack}")


def _replaces_the_copy(reply: bytes) -> bool:
    return reply[CODE_AT] == Command.FREEZE and result_of(reply) != EARLIER_COPY_STAYS


def _with_source(line: re.Match[str]) -> str:
    """faulthandler names each line of a stack, but cannot read it."""
    source = linecache.getline(line[1], int(line[2])).strip()
    return line[0] + (source and f"\n    {source}")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _close_pipes_in_fork() -> None:
    # A fork that kept a lifeline open would keep the workers alive after the parent's death.
    for handle in list(_handles):
        for pipe in handle._pipes:
            pipe.close()


_handles: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_pipes_in_fork)


# Finding what the pipes do not show: hangs, and deaths while a child holds a pipe open.

logger = logging.getLogger("vecenv")

_LOADING_SECONDS = 30
_STALL_SECONDS = 20.0


class Watchdog:
    def __init__(self, worker_timeout: float | None, interval: float) -> None:
        self._timeout = worker_timeout
        self._clock = AwakeClock(worker_timeout or _STALL_SECONDS, interval)
        self._slowest_start = 0.0
        self._progress: dict[int, tuple[object, float]] = {}
        """Where each busy worker was last seen, and since when."""
        self._stalled: set[int] = set()

    def note_built(self, process: WorkerProcess) -> None:
        process.built = True
        if not process.replaces:
            self._slowest_start = max(time.monotonic() - process.launched_at, self._slowest_start)

    def check(self, process: WorkerProcess, busy: bool) -> Fault | None:
        """`busy`: whether the worker owes a reply. If it is dead or stuck, it is ended."""
        # Bytes that wait for the parent are progress, unless they are the logs of a stuck env.
        if not busy or (process.poll_replies(0) and process.position().env_id == NO_ENV):
            self._progress.pop(process.number, None)
            return None
        if process.exited():  # Its last replies come first.
            return None if process.poll_replies(0) else process.crashed()
        if self._timeout is None:
            self._report_a_stall(process)
            return None
        if not (process.built or process.replaces):
            return None
        if process.position().env_id == LOADING_POLICY:  # That may import torch.
            allowed = self._timeout + _LOADING_SECONDS
            limit = f"the {allowed:.0f} s allowed for loading the policy"
            progress: object = (process.pid, process.position())
        elif process.built:
            allowed, limit = self._timeout, f"worker_timeout={self._timeout:g} s"
            progress = (process.pid, process.position(), len(process.outbox))
        else:  # Start-up has no limit, but a rebuild that hangs must not hang the caller.
            allowed = self._timeout + 5 + 5 * self._slowest_start
            limit, progress = f"the {allowed:.0f} s allowed for a rebuild", process.pid
        return process.overran(limit) if self._seconds_at(process, progress) > allowed else None

    def _report_a_stall(self, process: WorkerProcess) -> None:
        """Warn of an env that stays in one call.

        It warns once for each env, whose steps may simply be slow.
        """
        position = process.position()
        env_id, seconds = position.env_id, self._seconds_at(process, (process.pid, position))
        if (
            seconds > _STALL_SECONDS
            and process.built
            and env_id >= 0
            and env_id not in self._stalled
        ):
            self._stalled.add(env_id)
            logger.warning(
                "Env %d (in the process %d) has been in one call for %.0f s, and is still waited "
                "for. To end such a call, set worker_timeout.",
                *(env_id, process.pid, seconds),
            )

    def _seconds_at(self, process: WorkerProcess, progress: object) -> float:
        now = self._clock.read()
        earlier, since = self._progress.get(process.number, (None, now))
        if earlier != progress:
            self._progress[process.number], since = (progress, now), now
        return now - since
