"""The transport to worker processes on this machine, and how they share its cores."""

import io
import math
import secrets
import select
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from vecenv._core import processes, system
from vecenv._core.errors import ignoring
from vecenv._core.messages import CODE_AT, FAILED, LOG, Command, command, frame, result_of
from vecenv._core.pickling import dumps
from vecenv._core.records import Failure
from vecenv._engine.transport.base import Awaited, AwakeClock, Fault, Replies, Transport
from vecenv._engine.transport.board import ParentBoard, Waiter
from vecenv._engine.transport.launch import Launcher
from vecenv._engine.transport.worker_main import WorkerOptions
from vecenv._engine.transport.worker_process import Watchdog, WorkerProcess
from vecenv._engine.worker.logs import SendLog, deliver_log
from vecenv._engine.worker.status import CLOSING, WorkerPosition

# The parent's side: moving messages to and from worker processes.

_CHECK_SECONDS = 0.02
_FLUSH_SECONDS = 3.0
_SPARE_DESCRIPTORS = 64


def room_for_workers(wanted: int, launcher: Launcher) -> int:
    """How many of them the limit on file descriptors allows, once it is raised if need be."""
    each = launcher.descriptors_each
    free = system.free_descriptors(each * wanted + _SPARE_DESCRIPTORS)
    return max(min((free - 16) // each, wanted), 0)


def _milliseconds(seconds: float | None) -> float:
    """To block for, before the workers are checked."""
    return 1000 * (_CHECK_SECONDS if seconds is None else min(seconds, _CHECK_SECONDS))


class SubprocessTransport(Transport):
    def __init__(
        self,
        shares: list[range],
        launcher: Launcher,
        *,
        shared_memory: bool,
        pin: bool | None,
        worker_timeout: float | None,
        on_log: SendLog = deliver_log,
        foreign_files: frozenset[tuple[int, int]] = frozenset(),
    ) -> None:
        if (room := room_for_workers(len(shares), launcher)) < len(shares):
            raise ValueError(
                f"{len(shares)} workers need {launcher.descriptors_each} file descriptors each, "
                f"and the hard limit leaves room for {room}. Lower num_workers, or raise the "
                "limit with `ulimit -n`."
            )
        self.shares = shares
        self._on_log, self._foreign_files = on_log, foreign_files
        self.inherits_factories = launcher.forks
        self._launcher = launcher
        self._timeout = worker_timeout
        self._cores = Cores(len(shares), pin)
        self._waiter = Waiter(self._cores.spins)
        self._watchdog = Watchdog(worker_timeout, _CHECK_SECONDS)
        self._next_check = 0.0
        self._processes: dict[int, WorkerProcess] = {}
        self._poller = select.poll()
        self._watched: dict[int, WorkerProcess] = {}
        """By the descriptors in `_poller`: reply pipes, and command pipes that were full."""
        self._ready: Sequence[tuple[int, int]] = []
        self._memory = io.FileIO(system.nameless_file()) if shared_memory else None
        self.memory_fd = self._memory.fileno() if self._memory else None
        self.board: ParentBoard | None = None
        if system.HAS_WAKEUPS and system.STORES_KEEP_ORDER:
            self.board = ParentBoard(len(shares), self._waiter, self._block)
            self._poller.register(self.board.files.parent_wakeup, select.POLLIN)

    def start(self, worker: int, factories: Sequence[Any]) -> None:
        if old := self._processes.get(worker):
            self._cores.take_back()
            self._ignore(old)
            old.close()
        if self.board:
            self.board.excuse(worker)
        cores = self._cores
        options = WorkerOptions(
            worker, cores.core_of(worker), cores.spins, cores.threads, self._foreign_files
        )
        process = WorkerProcess(worker, self.shares[worker], old)
        try:
            board = self.board.files if self.board else None
            process.launch(self._launcher, self.memory_fd, board, options, factories)
            self._processes[worker] = process
        except BaseException:
            process.close()
            raise
        self._watch(process, process.replies_fd, select.POLLIN)

    def wake_copy(self, worker: int, pid: int) -> bool:
        if not (process := self._processes.get(worker)):
            return False
        self._cores.take_back()
        self._ignore(process)
        if not process.make_way_for(pid):
            return False
        if self.board:
            self.board.excuse(worker)
        if not process.wake(pid):
            return False
        self._watch(process, process.replies_fd, select.POLLIN)
        return True

    def send(self, worker: int, message: bytes) -> None:
        process = self._processes[worker]
        if not process.write(message):
            self._watch(process, process.commands_fd, select.POLLOUT)
        if self.board:
            self.board.note_mail(worker)

    def give_way(self) -> None:
        self._cores.give_way(self.pids())

    def take_back_cores(self) -> None:
        self._cores.take_back()

    def cancel_rollouts(self, cancelled: bool) -> None:
        for process in self._processes.values():
            if not process.closed:
                process.cancel_rollouts(cancelled)

    def finish_sending(self) -> None:
        while unfinished := [p for p in self._processes.values() if not p.write(b"")]:
            poller = select.poll()
            for process in unfinished:
                poller.register(process.commands_fd, select.POLLOUT)
            if not poller.poll(1000):  # They are busy or stuck, which `wait` deals with.
                return

    def wait(self, seconds: float | None, awaited: Awaited, together: bool) -> None:
        if self.board and self.board.is_posted:
            self._ready = ()
            return self.board.sleep(seconds)
        poll, milliseconds = self._poller.poll, _milliseconds(seconds)
        if together and not any(process.outbox for process in self._processes.values()):
            last = self._processes[awaited()[-1]].poll_replies
            self._waiter.wait(partial(last, 0), partial(last, milliseconds))
            self._ready = poll(0)
        else:
            self._ready = poll(0) or self._waiter.wait(
                partial(poll, 0), partial(poll, milliseconds)
            )

    def _block(self, seconds: float | None) -> None:
        self._ready = self._poller.poll(_milliseconds(seconds))

    def receive(self, awaited: Awaited) -> Replies:
        replies: Replies = {}
        board = self.board if self.board and self.board.is_posted else None
        if board and (answers := board.take_replies()) is not None:
            replies, board = {worker: [reply] for worker, reply in answers.items()}, None
            if not self._ready:
                return replies
        ready, self._ready = self._ready, []
        for descriptor, _ in ready:
            if not (process := self._watched.get(descriptor)):
                if self.board:  # It rang just too late to wake us.
                    system.clear_wakeup(self.board.files.parent_wakeup)
            elif descriptor == process.replies_fd:
                if own := self._read(process):
                    replies[process.number] = [*replies.get(process.number, ()), *own]
            elif process.write(b""):
                self._unwatch(process, descriptor)
        if (now := time.monotonic()) > self._next_check:
            self._next_check = now + _CHECK_SECONDS
            busy = {w for w in awaited() if not (board and board.has_answered(w))}
            for worker, process in self._processes.items():
                is_busy = worker in busy and not process.ended
                if is_busy and worker in replies:  # One thread's reply says nothing of the others.
                    is_busy = process.has_threads and isinstance(replies[worker][-1], bytes)
                if fault := self._watchdog.check(process, is_busy):
                    replies[worker] = [*replies.get(worker, ()), fault]
                    self._ignore(process)
        return replies

    def flush(self, worker: int, patient: bool) -> bool:
        self._ready = ()
        if self.board:
            self.board.is_posted = False
        process = self._processes.get(worker)
        if not process or not process.built or process.exited():
            return False
        limit = self._timeout or _FLUSH_SECONDS
        if patient:
            limit = (self._timeout or math.inf) * len(process.env_ids)
        # An interrupt may have lost part of a reply, so look for the echo in the raw bytes.
        token = secrets.token_bytes(16)
        echo, tail = frame(Command.ECHO, dumps(token)), b""
        self._ignore(process)
        process.cancel_rollouts(True)
        process.write(command(Command.ECHO, token))
        clock = AwakeClock(limit, _CHECK_SECONDS)
        while echo not in tail:
            if clock.read() > limit or process.exited():
                return False
            if process.poll_replies(1000 * _CHECK_SECONDS if process.write(b"") else 1):
                tail = tail[-len(echo) :] + self._skim(process)
        process.cancel_rollouts(False)
        process.inbox.clear()
        process.messages_after(tail.partition(echo)[2])
        self._watch(process, process.replies_fd, select.POLLIN)
        return True

    def spare(self) -> Transport:
        return SubprocessTransport(
            self.shares,
            self._launcher,
            shared_memory=False,
            pin=self._cores.pins,
            worker_timeout=self._timeout,
            foreign_files=frozenset().union(*map(processes.files_written_by, self.pids())),
        )

    def close(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            running = [process for process in self._processes.values() if not process.exited()]
            for process in running:
                process.cancel_rollouts(CLOSING)
                process.outbox += command(Command.CLOSE, min(timeout / 10, 1.0))
            while running and time.monotonic() < deadline:
                for process in running:
                    process.write(b"")
                # A worker that is writing a large reply gets no further until it is read.
                ended = [process for process in running if process.exited()]
                if not any([self._skim(process) for process in running]):  # noqa: C419
                    running = [process for process in running if process not in ended]
                    time.sleep(0.002 if running else 0)
        finally:
            for resource in (*self._processes.values(), self._memory, self.board):
                if resource:
                    resource.close()

    def pids(self) -> tuple[int, ...]:
        return tuple(process.pid for process in self._processes.values())

    def _read(self, process: WorkerProcess) -> list[bytes | Fault]:
        messages = process.read()
        if messages is None:
            self._ignore(process)
            return [process.crashed()]
        replies: list[bytes | Fault] = []
        for message in messages:
            if message[CODE_AT] == FAILED:
                self._ignore(process)
                failure: Failure = result_of(message)
                position = WorkerPosition(failure.env_id, failure.progress, failure.step)
                return [*replies, Fault.raised(failure.error.unpack(), position)]
            if message[CODE_AT] == LOG:
                self._on_log(message)
                continue
            if not process.built:
                self._watchdog.note_built(process)
            replies.append(message)
        return replies

    def _skim(self, process: WorkerProcess) -> bytes:
        """Read replies that nobody wants, and pass on the logs among them."""
        data = process.read_raw()
        for message in process.messages_after(data):
            if message[CODE_AT] == LOG:
                with ignoring(Exception):  # After an interrupt, this may be no message at all.
                    self._on_log(message)
        return data

    def _watch(self, process: WorkerProcess, descriptor: int, event: int) -> None:
        self._watched[descriptor] = process
        self._poller.register(descriptor, event)

    def _unwatch(self, process: WorkerProcess, descriptor: int) -> None:
        if self._watched.get(descriptor) is process:
            del self._watched[descriptor]
            self._poller.unregister(descriptor)

    def _ignore(self, process: WorkerProcess) -> None:
        self._unwatch(process, process.replies_fd)
        self._unwatch(process, process.commands_fd)


# How workers share the cores, with each other and with the caller.


class _Move(NamedTuple):
    pid: int
    home: set[int]
    away: set[int]


class Cores:
    def __init__(self, workers: int, pin: bool | None) -> None:
        self._allowed = allowed = system.allowed_cores()
        usable = system.usable_cores()
        # Under a quota below the mask, every container on the host would pick the same cores.
        self.pins = workers == len(allowed) == usable if pin is None else pin
        self.threads = 1 if self.pins else max(usable // workers, 1)
        # Under a quota the parent polls on a core of its own, and that is charged too.
        self.spins = workers <= len(allowed) and system.cpu_quota() >= min(
            workers + 1, len(allowed)
        )
        self._moves: list[_Move] = []

    def core_of(self, worker: int) -> int | None:
        return self._allowed[worker % len(self._allowed)] if self.pins else None

    def give_way(self, pids: Sequence[int]) -> None:
        """If the workers fill the cores, keep them off the caller's until `take_back`.

        A lower priority would not do. A worker would starve behind the caller while others finish,
        it would starve behind strangers too, and only root could raise it again.
        """
        allowed, ours = set(self._allowed), system.current_core()
        if ours is None or not len(pids) >= len(allowed) > 1:
            return
        for worker, pid in enumerate(pids):
            home = {core} if (core := self.core_of(worker)) is not None else allowed
            if ours in home:
                self._moves.append(move := _Move(pid, home, allowed - {ours}))
                system.move_family(pid, move.home, move.away)

    def take_back(self) -> None:
        while self._moves:
            pid, home, away = self._moves[-1]
            system.move_family(pid, away, home)
            self._moves.pop()
