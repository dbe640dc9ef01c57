"""Workers in subprocesses: moving their messages, and watching for deaths and hangs."""

import contextlib
import functools
import os
import secrets
import select
import time
from collections.abc import Sequence
from typing import Any

from vecenv._base import system
from vecenv._base.errors import VecEnvError
from vecenv._engine.crew.base import Crew, Event, Fault, raised
from vecenv._engine.crew.child import DESCRIPTORS_EACH, Child
from vecenv._engine.crew.launch import Launcher
from vecenv._engine.protocol.board import BY_PIPE, Board
from vecenv._engine.protocol.messages import (
    CODE_AT,
    FAILED,
    PLAIN_STEP_REPLY,
    READ_BYTES,
    Command,
    command,
    dumps,
    frame,
    result_of,
    take_message,
)
from vecenv._engine.protocol.waiting import Waiter
from vecenv._engine.worker.process import Place

_CHECK_SECONDS = 0.02
_FLUSH_SECONDS = 3.0
_ATOMIC_BYTES = select.PIPE_BUF


class ProcessCrew(Crew):
    def __init__(
        self,
        shares: list[range],
        *,
        shared_memory: bool,
        context: str | None,
        pin: bool | None,
        worker_timeout: float | None,
    ) -> None:
        _check_descriptors(len(shares))
        self.shares = shares
        self.inherits_factories = context == "fork"
        self._launcher = Launcher(context)
        self._timeout = worker_timeout
        self._slowest_start: float | None = None
        self._cores = system.allowed_cores()
        usable = system.usable_cores()
        # Under a quota below the mask, every container on the host would pick the same cores.
        self._pin = len(shares) == len(self._cores) == usable if pin is None else pin
        self._spin = len(shares) <= usable
        self._waiter = Waiter(self._spin)
        self._children = [Child(number, share) for number, share in enumerate(shares)]
        self._replaced: set[int] = set()
        self._poller = select.poll()
        self._single_polls: list[Any] = [None] * len(shares)
        self._readable: dict[int, Child] = {}
        self._writable: dict[int, Child] = {}
        self._next_check = 0.0
        self.memory_fd = system.nameless_file() if shared_memory else None
        self._board = Board(len(shares)) if system.HAS_BELLS and system.STORES_KEEP_ORDER else None
        self._on_board: set[Child] = set()
        """Those whose part in a round is left to `wait`."""

    def start(self, worker: int, factories: Sequence[Any]) -> None:
        old = self._children[worker]
        if hasattr(old, "pid"):
            self._replaced.add(worker)
        self._ignore(old)
        old.end()
        child = Child(worker, self.shares[worker])
        core = self._cores[worker % len(self._cores)] if self._pin else None
        shared = (self.memory_fd, *(self._board.files if self._board else ()))
        try:
            child.launch(self._launcher, shared, Place(worker, core, self._spin), factories)
        except BaseException:
            child.end()
            raise
        self._children[worker] = child
        self._listen(child)

    def send(self, worker: int, message: bytes) -> None:
        child = self._children[worker]
        if child.inherited:
            raise VecEnvError(
                "These envs belong to the process that this one was forked from. "
                "Make new envs here, or use them only there."
            )
        child.owed += 1
        child.progress = None
        if not child.outbox and len(message) <= _ATOMIC_BYTES:
            try:
                os.write(child.commands, message)  # All or nothing, at this size.
                return
            except BlockingIOError:
                pass
            except BrokenPipeError:  # Its death shows on the reply pipe.
                return
        child.outbox += message
        child.write_some()
        if child.outbox:
            self._writable[child.commands] = child
            self._poller.register(child.commands, select.POLLOUT)

    def post_round(self, messages: list[bytes]) -> bool:
        if self._board is None or self._children[0].inherited:
            return False
        return self._board.post(messages)

    def wait_for_round(self, seconds: float | None) -> list[bytes] | None:
        board = self._board
        assert board is not None
        replies = self._waiter.spin(board.replies)
        if not replies:
            board.sleep(_milliseconds(seconds))
            replies = board.replies()
        if replies and BY_PIPE not in replies:
            return replies
        for child in self._children:
            child.owed += 1
            child.progress = None
        self._on_board = set(self._children)
        return None

    def wait(self, seconds: float | None, last: int | None = None) -> list[Event]:
        milliseconds, poll, spin = _milliseconds(seconds), self._poller.poll, self._waiter.spin
        if self._on_board and self._board and not self._writable:
            self._board.sleep(milliseconds, self._readable)
            ready = poll(0)
        elif last is None or self._writable:
            ready = poll(0) or spin(functools.partial(poll, 0)) or poll(milliseconds)
        else:
            if not spin(functools.partial(self._single_polls[last], 0)):
                self._single_polls[last](milliseconds)
            ready = poll(0)
        events = self._take_from_board() if self._on_board else []
        for descriptor, _ in ready:
            child = self._readable.get(descriptor)
            if child is None:
                self._write_more(descriptor)
                continue
            data = os.read(descriptor, READ_BYTES)
            if data == PLAIN_STEP_REPLY and not child.inbox:
                child.owed -= 1
                events.append((child.number, data))
            else:
                self._receive(child, data, events)
        if time.monotonic() > self._next_check:
            self._check_health(events)
        return events

    def flush(self, worker: int) -> bool:
        child = self._children[worker]
        if child.torn or not child.built or child.exited():
            return False
        # An interrupt may have lost part of a reply, so look for the echo in the raw bytes.
        token = secrets.token_bytes(16)
        echo = frame(Command.ECHO, dumps(token))
        self._ignore(child)
        child.outbox += command(Command.ECHO, token)
        poller = select.poll()
        poller.register(child.replies, select.POLLIN)
        deadline, tail = time.monotonic() + (self._timeout or _FLUSH_SECONDS), b""
        while tail != echo:
            if time.monotonic() > deadline or child.exited():
                return False
            if child.outbox:
                child.write_some()
            if poller.poll(1):
                tail = (tail + os.read(child.replies, READ_BYTES))[-len(echo) :]
        child.inbox.clear()
        child.owed = 0
        self._listen(child)
        return True

    def close(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            running = [child for child in self._children if not child.exited() and not child.torn]
            for child in running:
                child.outbox += command(Command.CLOSE, min(timeout / 10, 1.0))
            while running and time.monotonic() < deadline:
                # A worker that is writing a large reply gets no further until it is read.
                if not any([_exchange_blindly(child) for child in running]):  # noqa: C419
                    time.sleep(0.002)
                running = [child for child in running if not child.exited()]
        finally:
            for child in self._children:
                child.end()
            if self.memory_fd is not None:
                os.close(self.memory_fd)
                self.memory_fd = None
            if self._board:
                self._board.close()
                self._board = None

    def pids(self) -> tuple[int, ...]:
        return tuple(child.pid for child in self._children)

    def _take_from_board(self) -> list[Event]:
        assert self._board is not None
        events: list[Event] = []
        for child in list(self._on_board):
            if reply := self._board.reply_of(child.number):
                self._on_board.remove(child)
                if reply != BY_PIPE:
                    child.owed -= 1
                    events.append((child.number, reply))
        return events

    def _receive(self, child: Child, data: bytes, events: list[Event]) -> None:
        if not data:
            self._ignore(child)
            events.append((child.number, child.crashed()))
            return
        child.inbox += data
        child.progress = None
        while (reply := take_message(child.inbox)) is not None:
            child.owed -= 1
            if reply[CODE_AT] == FAILED:
                env_id, position, packed = result_of(reply)
                self._ignore(child)
                events.append((child.number, raised(packed.unpack(), env_id, position)))
                return
            if not child.built:
                child.built = True
                if child.number not in self._replaced:
                    seconds = time.monotonic() - child.launched_at
                    self._slowest_start = max(seconds, self._slowest_start or 0.0)
            events.append((child.number, reply))

    def _write_more(self, descriptor: int) -> None:
        if child := self._writable.get(descriptor):
            child.write_some()
            child.progress = None
            if not child.outbox:
                del self._writable[descriptor]
                self._poller.unregister(descriptor)

    def _check_health(self, events: list[Event]) -> None:
        """Find what the pipes do not show: hangs, and deaths while a child holds a pipe open."""
        now = time.monotonic()
        self._next_check = now + _CHECK_SECONDS
        for child in [child for child in self._readable.values() if child.owed]:
            fault: Fault | None = None
            if child.exited():
                if not self._single_polls[child.number](0):  # Its last replies come first.
                    self._ignore(child)
                    fault = child.crashed()
            elif self._timeout is not None and (limit := self._limit_overrun(child, now)):
                self._ignore(child)
                fault = child.overran(limit)
            if fault:
                events.append((child.number, fault))

    def _limit_overrun(self, child: Child, now: float) -> str | None:
        assert self._timeout is not None
        if not child.built:
            if child.number not in self._replaced or self._slowest_start is None:
                return None
            # Start-up has no limit, but a rebuild that hangs must not hang the caller.
            allowed = self._timeout + 5 + 5 * self._slowest_start
            late = now - child.launched_at > allowed
            return f"the {allowed:.0f} s allowed for a rebuild" if late else None
        progress = child.doing()
        # Bytes moving either way count as progress, as do bytes that wait for the parent.
        if progress != child.progress or self._single_polls[child.number](0):
            child.progress, child.progress_at = progress, now
        late = now - child.progress_at > self._timeout
        return f"worker_timeout={self._timeout:g} s" if late else None

    def _listen(self, child: Child) -> None:
        self._readable[child.replies] = child
        self._poller.register(child.replies, select.POLLIN)
        single = select.poll()
        single.register(child.replies, select.POLLIN)
        self._single_polls[child.number] = single.poll

    def _ignore(self, child: Child) -> None:
        self._on_board.discard(child)
        for table, descriptor in (
            (self._readable, child.replies),
            (self._writable, child.commands),
        ):
            if table.pop(descriptor, None):
                self._poller.unregister(descriptor)


def _exchange_blindly(child: Child) -> bool:
    """Send what is queued and discard what has arrived. Return whether anything had."""
    if child.outbox:
        child.write_some()
    with contextlib.suppress(BlockingIOError):
        return bool(os.read(child.replies, READ_BYTES))
    return False


def _milliseconds(seconds: float | None) -> float:
    """How long to block before the workers' health is due for a check."""
    return 1000 * (_CHECK_SECONDS if seconds is None else min(seconds, _CHECK_SECONDS))


def _check_descriptors(workers: int) -> None:
    used, allowed = system.descriptor_use()
    needed = DESCRIPTORS_EACH * workers + 16
    if used + needed > allowed:
        raise ValueError(
            f"{workers} workers need up to {needed} file descriptors, but {used} of the {allowed} "
            "allowed are in use. Lower num_workers, or raise the limit with `ulimit -n`."
        )
