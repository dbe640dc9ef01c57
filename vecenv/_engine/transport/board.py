"""How a worker and its parent exchange messages: by two pipes, or on the board in shared memory."""

import io
import itertools
import mmap
import os
import struct
import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from vecenv._core import system
from vecenv._core.messages import HEADER, PLAIN_STEP_REPLY, READ_BYTES, take_message
from vecenv._core.system import fence, yield_core
from vecenv._engine.worker.server import Server

# A worker's connection to its parent, by two pipes.


class Connection:
    """Commands come out in the order in which they were sent. It ends the worker if orphaned."""

    def __init__(self, commands: int, replies: int, spin: bool, wakeup: int | None = None) -> None:
        os.set_blocking(commands, False)
        self._read = io.FileIO(commands, closefd=False).read  # It gives None if nothing is there.
        self._inbox = bytearray()
        self._replies = replies
        self._block = system.sleeper(commands, wakeup)
        self._waiter = Waiter(spin)
        self._writing = threading.RLock()

    def serve(self, server: Server) -> None:
        """Wait for commands and answer them. It may return at any time, and does before it would
        wait while the server has resets to prepare.
        """
        message = (self._inbox and self.take()) or self._waiter.wait(self.take, self._take_asleep)
        if reply := message and server.answer(message):
            self.send(reply)

    def answer_next(self, server: Server) -> bool:
        """False if no command has arrived."""
        if reply := (message := self.take()) and server.answer(message):
            self.send(reply)
        return bool(message)

    def take(self) -> bytes | None:
        """The next command, if all of it has arrived."""
        inbox = self._inbox
        if inbox and (message := take_message(inbox)):
            return message
        data = self._read(READ_BYTES)
        if not data:
            if data is not None:
                system.kill_group(os.getpgrp())
            return None
        size = len(data) - HEADER.size
        if not inbox and size >= 0 and HEADER.unpack_from(data)[0] == size:
            return data
        inbox += data
        return take_message(inbox)

    def stop_spinning(self) -> None:
        self._waiter = Waiter(False)

    def drop_commands(self) -> None:
        """Discard the commands for an earlier worker, which may have left one half read."""
        self._inbox.clear()
        while self._read(READ_BYTES):
            pass

    def send(self, reply: bytes) -> None:
        self._write(reply)

    def send_failure(self, reply: bytes) -> None:
        self._write(reply)

    def send_aside(self, message: bytes) -> None:
        """Send what is no reply, from any thread. The parent reads it before the next reply."""
        self._write(message)

    def _take_asleep(self) -> bytes | None:
        self._block()
        return self.take()

    def _write(self, message: bytes) -> None:
        try:
            with self._writing:
                sent = os.write(self._replies, message)
                while sent < len(message):
                    sent += os.write(self._replies, memoryview(message)[sent:])
        except BrokenPipeError:
            system.kill_group(os.getpgrp())


# The hand-off: poll and yield the core for a moment, then block.

Found = TypeVar("Found")

_SHORTEST_SPIN = 0.001
_LONGEST_SPIN = 0.005
_LONGEST_REST = 256
_CALM = 0.41


class Waiter:
    """Says how long to spin before a blocking wait, for as long as that pays.

    Waking a blocked process costs tens of microseconds, as much as a whole step of cheap envs.
    But spinning wastes CPU time when answers are slow, and yielding to a busy stranger gives away
    a whole time slice. Both show as a spin that overruns, and each overrun in a row doubles the
    number of waits that block at once. Those give nothing away, so they show how long answers
    really take, and the next spins may last three times as long.
    """

    def __init__(self, spin: bool) -> None:
        self.seconds = _SHORTEST_SPIN * spin
        """For the next wait. After it call `note`, unless it was shorter and this is not wary."""
        self.is_wary = True
        self._rest = 0.0 if spin else float("inf")
        self._next_rest = 1.0
        self._limit = _SHORTEST_SPIN

    def wait(self, attempt: Callable[[], Found], block: Callable[[], Found]) -> Found:
        """Repeat a call that never blocks until it finds something. If it does not, `block`."""
        began, found = perf_counter(), None
        while not found and perf_counter() - began < self.seconds:
            yield_core()
            found = attempt()
        found = found or block()
        self.note(perf_counter() - began)
        return found

    def note(self, waited: float) -> None:
        if not self.seconds:
            self._rest -= 1.0
            wanted = min(3 * waited, _LONGEST_SPIN) if waited < _LONGEST_SPIN else 0.0
            self._limit += (max(wanted, _SHORTEST_SPIN) - self._limit) / 8
        elif waited >= self.seconds:
            self._rest = self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
        else:
            self._next_rest = self._next_rest * 0.75 + 0.1
        self.seconds = 0.0 if self._rest >= 1.0 else self._limit
        self.is_wary = self._next_rest > _CALM


# The board: shared memory that carries a step of all envs, at next to no cost for each worker.
#
# The parent posts the command, flips the parity bit and signals one eventfd for any sleepers. A
# worker leaves its reply, and then sets its mark to the parity. Each of these bits has one writer
# at a time, and they say who may touch the rest, so nothing is locked.
#
# A side that falls asleep at the very moment when the other looks can miss its wakeup. A fence
# before each look would cost cheap envs 3% of their speed. So each side looks again, behind a
# fence, before it sleeps itself or turns away.

BOX_BYTES = 1 << 18
"""The largest message. Only pages that are written take memory."""

# The parent's cache line of flags, and a box for all. Then a line for each worker, and their boxes.
_LINE = _COMMON_BOX = 64
_FIRST_LINE = _COMMON_BOX + BOX_BYTES
_COMMON_BODY = _COMMON_BOX + HEADER.size
_PARITY, _PARENT_ASLEEP = range(2)
_MARK, _REPLY_KIND, _ASLEEP, _MAIL = range(4)
_PLAIN, _IN_BOX, _BY_PIPE = range(3)
_SEE_OWN_BOX = struct.pack("i", -HEADER.size)
"""In the common box, a message of no length at all."""


class BoardFiles(NamedTuple):
    memory: int
    worker_wakeup: int
    parent_wakeup: int


class _Side:
    def __init__(self, files: BoardFiles) -> None:
        self.files = files
        self._page = mmap.mmap(files.memory, 0)
        workers = len(self._page) // (_LINE + BOX_BYTES) - 1
        self._lines = lines = range(_FIRST_LINE, _FIRST_LINE + workers * _LINE, _LINE)
        self._boxes = range(lines.stop, len(self._page), BOX_BYTES)
        self._marks, self._kinds, self._sleepers = (
            slice(lines.start + flag, lines.stop, _LINE) for flag in (_MARK, _REPLY_KIND, _ASLEEP)
        )

    def all_answered(self) -> bool:
        return self._page[_PARITY] ^ 1 not in self._page[self._marks]

    def _message_in(self, box: int) -> bytes:
        return self._page[box : box + HEADER.size + HEADER.unpack_from(self._page, box)[0]]


class ParentBoard(_Side):
    """A `Board`. `block` sleeps until `parent_wakeup` or a worker's pipe wakes it."""

    def __init__(self, workers: int, waiter: Waiter, block: Callable[[float | None], Any]) -> None:
        memory = system.nameless_file()
        os.ftruncate(memory, (1 + workers) * (_LINE + BOX_BYTES))
        super().__init__(BoardFiles(memory, system.new_wakeup(), system.new_wakeup()))
        self._owned = [io.FileIO(descriptor) for descriptor in self.files]
        self._waiter, self._block = waiter, block
        self._all_plain = bytes([_PLAIN] * workers)
        self._unanswered = 1
        """The mark of a worker that has yet to answer."""
        self._has_woken = False
        self.waited = 0.0
        self.is_posted = False
        """Whether it holds a step whose replies have not been taken."""

    def post(self, command: bytes, per_worker: list[bytes] | None) -> bool:
        page = self._page
        if not per_worker and (end := _COMMON_BOX + len(command)) <= _FIRST_LINE:
            page[_COMMON_BOX:end] = command
        elif per_worker and max(map(len, per_worker)) <= BOX_BYTES:
            page[_COMMON_BOX : _COMMON_BOX + len(_SEE_OWN_BOX)] = _SEE_OWN_BOX
            for box, command in zip(self._boxes, per_worker, strict=True):
                page[box : box + len(command)] = command
        else:
            return False
        self.is_posted = True
        page[_PARITY], self._unanswered = self._unanswered, page[_PARITY]
        self._has_woken = 1 in page[self._sleepers]
        if self._has_woken:
            system.wake(self.files.worker_wakeup)
        return True

    def wake_stragglers(self) -> None:
        fence()  # Either a worker sees the step, or we see that it sleeps.
        workers = zip(self._page[self._marks], self._page[self._sleepers], strict=True)
        if not self._has_woken and (self._unanswered, True) in workers:
            self._has_woken = True
            system.wake(self.files.worker_wakeup)

    def collect(self, seconds: float | None) -> Sequence[bytes] | None:
        began, page, waiter = perf_counter(), self._page, self._waiter
        waited = 0.0
        while waited < waiter.seconds:
            yield_core()
            waited = perf_counter() - began
            if self._unanswered not in page[self._marks]:
                break
        else:
            self.sleep(seconds)
            waited = perf_counter() - began
            if not self.all_answered():
                self.waited = waited
                waiter.note(waited)
                return None
        if waiter.is_wary or waited >= waiter.seconds:
            waiter.note(waited)
        self.waited, kinds = waited, page[self._kinds]
        if kinds == self._all_plain:
            self.is_posted = False
            return ()
        if _BY_PIPE in kinds:
            return None
        self.is_posted = False
        return [self._message_in(box) for box in itertools.compress(self._boxes, kinds)]

    def take_replies(self) -> dict[int, bytes] | None:
        """The replies that do not come by pipe, by worker. None until all workers have answered."""
        if not self.all_answered():
            return None
        self.is_posted = False
        return {
            worker: PLAIN_STEP_REPLY if kind == _PLAIN else self._message_in(self._boxes[worker])
            for worker, kind in enumerate(self._page[self._kinds])
            if kind != _BY_PIPE
        }

    def note_mail(self, worker: int) -> None:
        """Its pipe has been written to. A worker that polls sees that with no system call."""
        self._page[self._lines[worker] + _MAIL] = True

    def has_answered(self, worker: int) -> bool:
        line = self._lines[worker]
        kind, mark = self._page[line + _REPLY_KIND], self._page[line + _MARK]
        return mark == self._page[_PARITY] and kind != _BY_PIPE

    def excuse(self, worker: int) -> None:
        """Answer for a worker that has ended. Its successor gets the command by pipe."""
        line = self._lines[worker]
        self._page[line + _REPLY_KIND], self._page[line + _MARK] = _BY_PIPE, self._page[_PARITY]

    def sleep(self, seconds: float | None) -> None:
        """Block until woken, unless all have answered.

        The last one to answer signals `parent_wakeup`.
        """
        page = self._page
        page[_PARENT_ASLEEP] = True
        self.wake_stragglers()  # Its fence also has the last worker see the flag, or us its mark.
        if not self.all_answered():
            self._block(seconds)
            system.clear_wakeup(self.files.parent_wakeup)
        page[_PARENT_ASLEEP] = False

    def close(self) -> None:
        self._page.close()
        for file in self._owned:
            file.close()


class BoardConnection(Connection, _Side):
    """A worker's side: it takes commands from the board, and from the pipe."""

    def __init__(
        self, commands: int, replies: int, spin: bool, files: BoardFiles, worker: int
    ) -> None:
        Connection.__init__(self, commands, replies, spin, files.worker_wakeup)
        _Side.__init__(self, files)
        line, self._box = self._lines[worker], self._boxes[worker]
        self._mark, self._kind, self._asleep, self._mail = range(line, line + 4)
        self._common_size = memoryview(self._page)[_COMMON_BOX : _COMMON_BOX + 4].cast("i")
        self._owes_board = self._pipe_first = False

    def serve(self, server: Server) -> None:
        page, mark, kind, size = self._page, self._mark, self._kind, self._common_size
        waiter, answer = self._waiter, server.answer
        while not self._inbox:
            began, waited = perf_counter(), 0.0
            while waited < waiter.seconds:
                yield_core()
                waited = perf_counter() - began
                if page[mark] != page[_PARITY] or page[self._mail]:
                    break
            else:
                self._sleep()
                waited = perf_counter() - began
            if waiter.is_wary or waited >= waiter.seconds:
                waiter.note(waited)
            if page[mark] == page[_PARITY]:
                break
            self._owes_board = True
            reply = answer(
                page[_COMMON_BOX : _COMMON_BODY + size[0]] or self._message_in(self._box)
            )
            if reply is not PLAIN_STEP_REPLY or self._pipe_first:
                self.send(reply)
            else:
                self._owes_board, page[kind], page[mark] = False, _PLAIN, page[_PARITY]
                if page[_PARENT_ASLEEP]:
                    self._wake_parent()
            if server.unprepared:
                return
        page[self._mail] = False
        if not self.answer_next(server) and self._inbox:  # The rest of it is on its way.
            self._sleep()

    def take(self) -> bytes | None:
        if not self._is_posted():
            message = super().take()
            if not (message and self._is_posted()):
                return message
            # A step is posted only while the pipe is empty, so one that shows now came first.
            self._inbox[:0] = message
        self._owes_board = True
        common = self._page[_COMMON_BOX : _COMMON_BODY + self._common_size[0]]
        return common or self._message_in(self._box)

    def send(self, reply: bytes) -> None:
        if not self._owes_board:
            return self._write(reply)
        page, by_pipe = self._page, self._pipe_first or len(reply) > BOX_BYTES
        self._owes_board = False
        if by_pipe:
            self._pipe_first = False
        else:
            page[self._box : self._box + len(reply)] = reply
        page[self._kind], page[self._mark] = _BY_PIPE if by_pipe else _IN_BOX, page[_PARITY]
        fence()
        if page[_PARENT_ASLEEP]:
            self._wake_parent()
        if by_pipe:
            self._write(reply)

    def send_failure(self, reply: bytes) -> None:
        """An env can fail between commands, so the next step must make the parent read on."""
        self._pipe_first = True
        self.send(reply)

    def send_aside(self, message: bytes) -> None:
        self._write(message)
        self._pipe_first = True

    def _wake_parent(self) -> None:
        if self.all_answered():
            system.wake(self.files.parent_wakeup)

    def _is_posted(self) -> bool:
        return self._page[self._mark] != self._page[_PARITY]

    def _sleep(self) -> None:
        """The parent signals `worker_wakeup` for the next step."""
        self._page[self._asleep] = True
        fence()
        if not self._is_posted():
            if self._page[_PARENT_ASLEEP]:
                self._wake_parent()
            self._block()
        self._page[self._asleep] = False
